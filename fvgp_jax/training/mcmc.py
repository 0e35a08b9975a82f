"""`sample_params`: the posterior of the parameters, by the No-U-Turn sampler."""

import warnings
from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.devices import as_devices
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.placement import placed_like
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax._base.threads import imported
from fvgp_jax.data.data import Data
from fvgp_jax.data.inputs import as_key
from fvgp_jax.model.model import Model
from fvgp_jax.optimize import nuts
from fvgp_jax.optimize.curvature import hessian
from fvgp_jax.optimize.lbfgs import LBFGS
from fvgp_jax.optimize.loss import Loss, value_and_gradient
from fvgp_jax.optimize.search import Limits, Status, minimize
from fvgp_jax.parameters.trees import Params
from fvgp_jax.training.objective import ConvergenceWarning, LogPrior, explain_failure, training_loss
from fvgp_jax.training.warm_start import warm_start


class Samples(NamedTuple):
    """Draws of the parameters, and whether to trust them. A pytree.

    Attributes:
        params: Every leaf has the leading axes (chains, draws).
        r_hat: For each entry of the parameters; above about 1.01, the chains disagree.
        effective_size: For each entry, how many independent draws they are worth.
        divergences: For each chain, how many of its trajectories blew up.
    """

    params: Params
    r_hat: Params
    effective_size: Params
    divergences: Array


def sample_params(
    key: Array,
    model: Model,
    data: Data,
    *,
    params: Params = None,
    bounds: Any = None,
    fixed: Any = None,
    log_prior: LogPrior | None = None,
    chains: int = 4,
    draws: int = 500,
    warmup: int = 150,
    target_acceptance: float = 0.8,
    devices: Sequence[Any] | None = None,
) -> Samples:
    """Draw from the posterior of the parameters, within their bounds. Works under jit and vmap.

    Chains start around the optimum that `fit` finds. The other arguments are those of `fit`.

    Args:
        key: A JAX random key.
        log_prior: A log density of params in natural units; it is flat, in those units, for any
            entry that it ignores. Without one, the prior is uniform in the searched coordinates:
            in the logarithm, for a range above zero.
        chains, draws: How many chains, and how many draws to keep of each.
        warmup: Steps per chain in which the step size and the mass matrix adapt.
        target_acceptance: Nearer 1, steps are shorter: slower, with fewer divergences.
        devices: JAX devices to shard the chains over.
    """
    key = as_key(key)
    loss = training_loss(model, data, params, bounds, fixed, log_prior, compiled=True)
    loss = warm_start(loss, data).loss
    plan = nuts.Plan(chains, draws, warmup, target_acceptance, as_devices(devices))
    samples = sample_loss(key, loss, log_prior is not None, plan)
    if is_traced(samples):
        return samples
    worst = max(leaf.max(initial=1) for leaf in jax.tree.leaves(samples.r_hat))
    if not worst < 1.1 or samples.divergences.sum() > 0.02 * chains * draws:
        warnings.warn(
            f"The chains may not have converged: R-hat reaches {worst:.2f}, with "
            f"{samples.divergences.sum()} divergences. A log_prior, tighter bounds or a higher "
            "target_acceptance usually help.",
            ConvergenceWarning,
            2,
        )
    return placed_like(samples, data)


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
    key: Array, loss: Loss, natural_prior: bool, plan: nuts.Plan, tolerance: float = 1e-3
) -> Samples:
    """Draws from the density exp(-loss), for a loss that JAX can trace.

    `tolerance` is that of the search for the mode, around which the chains start.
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
    target: Any = _Target(loss, free, zeros, np.diag(zeros + 1), natural_prior)
    limits = Limits(zeros - np.inf, zeros + np.inf, zeros[0] + tolerance, np.int32(200))
    mode = minimize(LBFGS(), target, limits, zeros)
    if not is_traced(mode) and mode.status == Status.FAILED:
        explain_failure(loss)
    curvature = hessian(target, limits, mode.point)
    spectrum, axes = namespace(curvature).linalg.eigh(curvature)
    target = replace(target, centre=mode.point, root=axes / (abs(spectrum) + 0.1)[None] ** 0.5)
    positions, diverged = nuts.run(key, on_host(target) if plan.devices else target, plan)
    values, r_hat, size = on_host(_summarised(target, positions))
    unflatten = loss.space.unflatten
    return Samples(
        unflatten(values), unflatten(r_hat), unflatten(size), on_host(diverged).sum(axis=1)
    )


@jax.jit
def _summarised(target: _Target, positions: Array) -> tuple[Array, Array, Array]:
    """Parameters, (chains, draws, P), with the split R-hat and effective size of each, (P,)."""
    diagnostics = imported("blackjax").diagnostics
    space, (chains, draws, _) = target.loss.space, positions.shape
    points = jax.vmap(jax.vmap(target.point))(positions)[0]
    halves = points[:, : draws // 2 * 2].reshape(2 * chains, draws // 2, -1)
    frozen = space.lower == space.upper
    with jax.numpy_rank_promotion("allow"):
        r_hat = jnp.where(frozen, 1, diagnostics.potential_scale_reduction(halves))
        size = jnp.where(frozen, chains * draws, diagnostics.effective_sample_size(halves))
    return jax.vmap(jax.vmap(space.flat))(points), r_hat, size
