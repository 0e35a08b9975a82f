"""Draws from the density exp(-loss): find its mode, open its box, and run chains there."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import pytree
from fvgp_jax._base.threads import imported
from fvgp_jax.optimize import nuts
from fvgp_jax.optimize.curvature import hessian
from fvgp_jax.optimize.lbfgs import LBFGS
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.multistart import BestOf, Proposer, spread_starts
from fvgp_jax.optimize.search import Limits, Status
from fvgp_jax.parameters.trees import Params

_MIN_CURVATURE = 0.1  # added in all directions, so that a flat one starts with a width of about 3
_LINEAR = 2.0  # standard deviations from the mode, within which the map is all but linear
_WALL = 0.25  # in standard deviations; a thicker wall bends a ridge that runs into it


class Samples(NamedTuple):
    """Draws of the parameters, and whether to trust them. A pytree.

    Attributes:
        params: Every leaf has the leading axes (chains, draws).
        r_hat: Rank-normalised split R-hat (Vehtari et al., 2021), for each entry of the
            parameters. Above about 1.01, the chains disagree.
        effective_size: For each entry, how many independent draws they are worth (bulk ESS).
        divergences: For each chain, how many of its NUTS trajectories blew up.
    """

    params: Params
    r_hat: Params
    effective_size: Params
    divergences: Array


@pytree
class _Target:
    """The density on all of space, by a map that leaves the surroundings of the mode as they are.

    Further out it is a sinh, which draws long tails in: they would widen the sampler's frame, in
    which the bulk then needs short steps. Near a bound it flattens. `std` and `mode` are (P,).
    """

    loss: Loss
    mode: Array
    std: Array

    def point(self, place: Array) -> tuple[Array, Array]:
        """From (..., P), points in the box, and the log Jacobian up to a constant, (...)."""
        xp, ends = namespace(self.std, place), (self.loss.space.lower, self.loss.space.upper)
        reach, wall = _LINEAR * self.std, _WALL / _LINEAR
        lower, upper = (xp.arcsinh((end - self.mode) / reach) for end in ends)
        z = (place - self.mode) / reach
        below, above = (xp.logaddexp(0, d / wall) for d in (lower - z, z - upper))
        z = z + wall * (below - above)
        point = xp.clip(self.mode + reach * xp.sinh(z), *ends)
        return point, xp.sum(xp.logaddexp(z, -z) - below - above, axis=-1)

    def __call__(self, place: Array) -> Array:
        point, log_jacobian = self.point(place)
        return log_jacobian - self.loss(point)


def sample_loss(
    key: Array,
    loss: Loss,
    searched: Loss,
    propose: Proposer | None,
    plan: nuts.Plan,
    explain_failure: Callable[[Loss], None],
    tolerance: float,
) -> Samples:
    """Draws from exp(-loss) as a density of the searched coordinates. JAX must trace the loss.

    Args:
        searched: The same loss for the search of its mode, in a form that may compile less.
        propose: Where else that search should look.
        explain_failure: Raises the reason why the loss is not finite at the start.
        tolerance: Of that search. The mode only places the chains, so a rough one will do.
    """
    lower, upper = loss.space.lower, loss.space.upper
    free = np.arange(len(lower))  # under a transform, frozen entries are idle dimensions
    if not is_traced(lower, upper):
        free = np.flatnonzero(lower < upper)
        if not free.size:
            raise ValueError("Every parameter is frozen, so there is nothing to sample.")
    steps = plan.chains * (plan.draws + plan.warmup)
    numbers = 12 * steps * len(lower) + 22 * len(free) ** 2  # the curvature and the frames
    call = f"Making {steps:,} draws of {len(free):,} parameters"
    require_memory(numbers, call, "Make fewer, or freeze some of the parameters.")
    limits = Limits.of(loss.space, tolerance)
    mode = BestOf(LBFGS())(searched, limits, spread_starts(loss.space, 1), propose)
    if not is_traced(mode) and mode.status == Status.FAILED:
        explain_failure(loss)
    frame, frozen = _laplace(searched, limits, mode.point, free), lower == upper
    xp = namespace(frame, frozen)
    target = _Target(loss, frame.centre, xp.where(frozen, 1, xp.linalg.norm(frame.root, axis=1)))
    spread = plan.devices or plan.threads > 1
    places, diverged = nuts.run(key, on_host(target) if spread else target, frame, plan)
    with jax.numpy_rank_promotion("allow"):
        points = target.point(places)[0]
        values, (r_hat, size) = loss.space.flat(points), on_host(_diagnostics(points, frozen))
    params, r_hat, size = map(loss.space.unflatten, (values, r_hat, size))
    return Samples(params, r_hat, size, diverged.sum(axis=1))


def _laplace(loss: Loss, limits: Limits, mode: Array, free: np.ndarray) -> nuts.Frame:
    """A normal density with the curvature at the mode, in the entries that `free` numbers."""
    curvature, slope = hessian(loss, limits, mode), on_host(loss.with_gradient(mode)[1])
    xp, width = namespace(curvature), limits.upper - limits.lower
    # The bounds confine an entry too: to an exponential density where the mode is on one, and to
    # no more than the variance of a uniform density.
    confined = xp.where(width > 0, slope**2 + 12 / xp.where(width > 0, width, 1) ** 2, 0)
    spectrum, axes = xp.linalg.eigh((curvature + xp.diag(confined))[free][:, free])
    scales = (abs(spectrum) + _MIN_CURVATURE)[None] ** 0.5
    root = axes / scales
    if len(free) < len(mode):
        root = np.eye(len(mode), dtype=root.dtype)[:, free] @ root
    return nuts.Frame(mode, root, axes * scales)


@jit
def _diagnostics(points: Array, frozen: Array) -> tuple[Array, Array]:
    """The R-hat and the effective size of each entry: (chains, draws, P) to (P,)."""
    diagnostics, (chains, draws, _) = imported("blackjax").diagnostics, points.shape
    r_hat, size = diagnostics.rhat(points), diagnostics.ess_bulk(points)
    return jnp.where(frozen, 1, r_hat), jnp.where(frozen, chains * draws, size)
