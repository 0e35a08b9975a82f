"""`sample_params`: the posterior of the parameters, by the No-U-Turn sampler."""

import warnings
from collections.abc import Sequence
from dataclasses import field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax.data import Data
from fvgp_jax.devices import Devices, as_devices
from fvgp_jax.inputs import require_count
from fvgp_jax.model import Model
from fvgp_jax.parameters import Params
from fvgp_jax.tracing import STATIC, Array, is_traced, namespace, on_host, placed_like, pytree
from fvgp_jax.training import nuts
from fvgp_jax.training.curvature import hessian
from fvgp_jax.training.lbfgs import LBFGS
from fvgp_jax.training.objective import ConvergenceWarning, LogPrior, require_start, training_loss
from fvgp_jax.training.search import Limits, Loss, minimize
from fvgp_jax.training.subsets import settled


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
        devices: JAX devices to shard the chains over.
    """
    loss = settled(training_loss(model, data, params, bounds, fixed, log_prior), data)[0]
    if not loss.is_traced():
        require_start(loss)
    samples = sample_loss(
        key, loss, log_prior is not None, chains, draws, warmup, as_devices(devices)
    )
    if is_traced(samples):
        return samples
    worst = max(leaf.max(initial=1) for leaf in jax.tree.leaves(samples.r_hat))
    if not worst < 1.1 or samples.divergences.sum() > 0.02 * chains * draws:
        warnings.warn(
            f"The chains may not have converged: R-hat reaches {worst:.2f}, with "
            f"{samples.divergences.sum()} divergences. A log_prior or tighter bounds usually help.",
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


def sample_loss(
    key: Array,
    loss: Loss,
    natural_prior: bool,
    chains: int,
    draws: int,
    warmup: int,
    devices: Devices = None,
) -> Samples:
    """Draws from the density exp(-loss), for a loss that JAX can trace."""
    plan = (
        require_count(chains, "chains"),
        require_count(draws, "draws", 8),
        require_count(warmup, "warmup", 20),
    )
    limits = Limits.of(loss.space, 1e-3)
    free = np.arange(len(limits.lower))  # under a transform, frozen entries are idle dimensions
    if not is_traced(limits):
        free = np.flatnonzero(limits.lower < limits.upper)
        if not free.size:
            raise ValueError("Every parameter is frozen, so there is nothing to sample.")
    mode = minimize(LBFGS(), loss, limits, np.zeros(limits.lower.shape, limits.lower.dtype)).point
    curvature = hessian(loss, limits, mode)[free][:, free]
    xp, mode, lower, upper = (
        namespace(curvature),
        mode[free],
        limits.lower[free],
        limits.upper[free],
    )
    # Invert the map into the box, staying a little way off the bounds, where it is flat.
    margin = xp.minimum((upper - lower) / 4, 0.01) + 1e-30
    gaps = xp.maximum(mode - lower, margin), xp.maximum(upper - mode, margin)
    centre = mode + xp.log(-xp.expm1(-gaps[0])) - xp.log(-xp.expm1(-gaps[1]))
    slope = xp.expm1(-gaps[0]) * xp.expm1(-gaps[1]) / -xp.expm1(-gaps[0] - gaps[1])
    spectrum, axes = xp.linalg.eigh(curvature * slope[:, None] * slope[None])
    root = axes / xp.sqrt(xp.abs(spectrum) + 0.3)[None]
    target = _Target(loss, free, centre, root, natural_prior)
    positions, diverged = nuts.run(key, on_host(target) if devices else target, *plan, devices)
    values, r_hat, size = on_host(_summarised(target, positions))
    unflatten = loss.space.unflatten
    return Samples(
        unflatten(values), unflatten(r_hat), unflatten(size), on_host(diverged).sum(axis=1)
    )


@jax.jit
def _summarised(target: _Target, positions: Array) -> tuple[Array, Array, Array]:
    """Parameters, (chains, draws, P), with the split R-hat and effective size of each, (P,)."""
    from blackjax import diagnostics

    space, (chains, draws, _) = target.loss.space, positions.shape
    points = jax.vmap(jax.vmap(target.point))(positions)[0]
    halves = points[:, : draws // 2 * 2].reshape(2 * chains, draws // 2, -1)
    frozen = space.lower == space.upper
    with jax.numpy_rank_promotion("allow"):
        r_hat = jnp.where(frozen, 1, diagnostics.potential_scale_reduction(halves))
        size = jnp.where(frozen, chains * draws, diagnostics.effective_sample_size(halves))
    return jax.vmap(jax.vmap(space.flat))(points), r_hat, size
