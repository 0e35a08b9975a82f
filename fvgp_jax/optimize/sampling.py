"""Draws from the density exp(-loss): find its mode, whiten it there, and run NUTS."""

from collections.abc import Callable
from dataclasses import field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax._base.threads import imported
from fvgp_jax.optimize import nuts
from fvgp_jax.optimize.curvature import hessian
from fvgp_jax.optimize.lbfgs import LBFGS
from fvgp_jax.optimize.loss import Loss, value_and_gradient
from fvgp_jax.optimize.search import Limits, Status, minimize
from fvgp_jax.parameters.trees import Params

_MODE_STEPS = 200  # the mode only places the chains, so a rough one will do
_MIN_CURVATURE = 0.1  # added in all directions, so that a flat one starts with a width of about 3


class Samples(NamedTuple):
    """Draws of the parameters, and whether to trust them. A pytree.

    Attributes:
        params: Every leaf has the leading axes (chains, draws).
        r_hat: Rank-normalised split R-hat (Vehtari et al., 2021), for each entry of the
            parameters. Above about 1.01, the chains disagree.
        effective_size: For each entry, how many independent draws they are worth (bulk ESS).
        divergences: For each chain, how many of its trajectories blew up.
    """

    params: Params
    r_hat: Params
    effective_size: Params
    divergences: Array


@pytree
class _Target:
    """The posterior as a density on all of Rⁿ, where its Laplace approximation is standard normal.

    `free` numbers the n sampled entries of the point. A position z maps to centre + root z, and
    that into the box by a map which is the identity except within about 1 of a bound.
    """

    loss: Loss
    free: Array
    centre: Array
    root: Array
    natural_prior: bool = field(metadata=STATIC)

    def point(self, position: Array) -> tuple[Array, Array]:
        """The point in the box, and the log Jacobian of the map, up to a constant."""
        space, v = self.loss.space, self.centre + self.root @ position
        lower, upper = space.lower[self.free], space.upper[self.free]
        below, above = jax.nn.softplus(lower - v), jax.nn.softplus(v - upper)
        point = (
            jnp.zeros_like(space.lower).at[self.free].set(jnp.clip(v + below - above, lower, upper))
        )
        return point, -jnp.sum(below + above)

    def __call__(self, position: Array) -> Array:
        (point, log_jacobian), space = self.point(position), self.loss.space
        if self.natural_prior:
            log_jacobian += jnp.sum(space.unit * point, where=space.log)
        return log_jacobian - self.loss(point)

    def with_gradient(self, position: Array) -> tuple[Array, Array]:
        """Minus the log density, for an optimiser."""
        value, gradient = on_host(value_and_gradient(self, position))
        return -value, -gradient


def sample_loss(
    key: Array,
    loss: Loss,
    natural_prior: bool,
    plan: nuts.Plan,
    explain_failure: Callable[[Loss], None],
    tolerance: float = 1e-3,
) -> Samples:
    """Draws from the density exp(-loss), for a loss that JAX can trace.

    Args:
        natural_prior: Whether that is a density of the parameters, or of the searched coordinates.
        explain_failure: Raises the reason why the loss is not finite at the start.
        tolerance: Of the search for the mode, around which the chains start.
    """
    lower, upper = loss.space.lower, loss.space.upper
    free = np.arange(len(lower))  # under a transform, frozen entries are idle dimensions
    if not is_traced(lower, upper):
        free = np.flatnonzero(lower < upper)
        if not free.size:
            raise ValueError("Every parameter is frozen, so there is nothing to sample.")
    steps = plan.chains * (plan.draws + plan.warmup)
    numbers = 12 * steps * len(lower) + (10 + 3 * plan.chains) * len(free) ** 2  # mass matrices
    call = f"Making {steps:,} draws of {len(free):,} parameters"
    require_memory(numbers, call, "Make fewer, or freeze some of the parameters.")
    zeros = np.zeros(len(free), lower.dtype)
    target = _Target(loss, free, zeros, np.diag(zeros + 1), natural_prior)
    limits = Limits(
        zeros - np.inf, zeros + np.inf, zeros[0] + tolerance, np.array(_MODE_STEPS, np.int32)
    )
    mode = minimize(LBFGS(), target, limits, zeros)
    if not is_traced(mode) and mode.status == Status.FAILED:
        explain_failure(loss)
    curvature = hessian(target, limits, mode.point)
    spectrum, axes = namespace(curvature).linalg.eigh(curvature)
    root = axes / (abs(spectrum) + _MIN_CURVATURE)[None] ** 0.5
    target = replace(target, centre=mode.point, root=root)
    positions, diverged = nuts.run(key, on_host(target) if plan.devices else target, plan)
    values, r_hat, size = on_host(_summarised(target, positions))
    unflatten = loss.space.unflatten
    return Samples(
        unflatten(values), unflatten(r_hat), unflatten(size), on_host(diverged).sum(axis=1)
    )


@jit
def _summarised(target: _Target, positions: Array) -> tuple[Array, Array, Array]:
    """Parameters, (chains, draws, P), with the R-hat and effective size of each, (P,)."""
    diagnostics = imported("blackjax").diagnostics
    space, (chains, draws, _) = target.loss.space, positions.shape
    points = jax.vmap(jax.vmap(target.point))(positions)[0]
    frozen = space.lower == space.upper
    with jax.numpy_rank_promotion("allow"):
        r_hat = jnp.where(frozen, 1, diagnostics.rhat(points))
        size = jnp.where(frozen, chains * draws, diagnostics.ess_bulk(points))
    return jax.vmap(jax.vmap(space.flat))(points), r_hat, size
