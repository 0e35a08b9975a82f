"""L-BFGS in a box: optax supplies the curvature model; the bounds and the line search are here."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fvgp_jax.tracing import Array, select
from fvgp_jax.training.search import Limits, Loss, Search

_NEAR_BOUND = 1e-3  # closer than this, go straight to the bound; creeping up on it jams a search
_REACH = 2.0  # the longest step, unless the last one was long too


class _Line(NamedTuple):
    """The line being searched: trial = clip(point + length direction)."""

    curvature: Any  # optax's state
    direction: Array
    length: Array
    promised: Array  # the gain that the curvature model expects of a full step


@dataclass(frozen=True)
class LBFGS:
    """The default optimiser."""

    def start(self, point: Array) -> Search:
        return _start(point)

    def step(self, loss: Loss, limits: Limits, search: Search) -> Search:
        return advance(search, *loss.with_gradient(search.trial), limits)


def _preconditioner() -> Any:
    import optax  # a quarter of a second, so only once it is needed

    return optax.scale_by_lbfgs(memory_size=20)


@jax.jit
def _start(point: Array) -> Search:
    curvature = jax.tree.map(
        lambda a: a.astype(point.dtype) if a.ndim else a, _preconditioner().init(point)
    )
    one = jnp.ones((), point.dtype)
    return Search.at(point, _Line(curvature, jnp.zeros_like(point), one, one))


@jax.jit
def advance(search: Search, loss: Array, gradient: Array, limits: Limits) -> Search:
    """Take in the loss and gradient at the trial point, and choose the next one."""
    new, better = search.having_seen(loss, gradient)
    line, move = search.memory, search.trial - search.point
    slope, change = jnp.vdot(search.gradient, move), loss - search.loss

    # When even the slope promises nothing, the change in the loss is its rounding error.
    exhausted = ~better & (jnp.abs(slope) < 1e-2 * limits.tolerance)
    rounding = jnp.where(jnp.isfinite(change), jnp.abs(change), 0)
    at_noise_floor = exhausted & (line.promised < 10 * (limits.tolerance + rounding))
    had_memory = line.curvature.count > 1

    turned = _new_line(new, search, limits, forget=~better | (search.steps == 0))
    shrink = jnp.nan_to_num(-slope / (2 * (change - slope)), nan=0.25)  # the parabola's minimum
    shorter = line._replace(length=line.length * jnp.clip(shrink, 0.1, 0.5))
    line = select(better | exhausted, turned, shorter)

    steepness = limits.steepness(new.point, new.gradient)
    settled = better & (-change < limits.tolerance) & (line.promised < limits.tolerance)
    converged = (steepness <= limits.tolerance) | (settled & (steepness < 1e3 * limits.tolerance))
    new = new._replace(trial=limits.clip(new.point + line.length * line.direction), memory=line)
    return new.judged(limits, converged | at_noise_floor, stalled=exhausted & ~had_memory)


def _new_line(new: Search, old: Search, limits: Limits, forget: Array) -> _Line:
    point, gradient = new.point, new.gradient
    wall = jnp.where(gradient > 0, limits.lower, limits.upper)
    free = (jnp.abs(wall - point) > _NEAR_BOUND) & (limits.lower < limits.upper)
    downhill = jnp.where(free, gradient, 0)

    # Powell's damping keeps the curvature positive; where it is not, steps grow fivefold.
    move = jnp.where(free, point - old.point, 0)
    turn = jnp.where(move != 0, gradient - old.gradient, 0)
    expected = jnp.where(move != 0, -old.memory.length * old.gradient, 0)
    seen, modelled = jnp.vdot(move, turn), jnp.vdot(move, expected)
    share = jnp.where(seen < 0.2 * modelled, 0.8 * modelled / (modelled - seen), 1)
    turn = share * turn + (1 - share) * expected
    forget |= ~(jnp.vdot(move, turn) > 0)

    # optax forms the new pair from the differences to its stored point and gradient.
    curvature = jax.tree.map(lambda a: jnp.where(forget, 0, a), old.memory.curvature)
    curvature = curvature._replace(params=point - move, updates=downhill - turn)
    scaled, updated = _preconditioner().update(downhill, curvature, point)
    updated = jax.tree.map(lambda a, like: a.astype(like.dtype), updated, curvature)

    direction = jnp.where(free, -scaled, jnp.where(gradient == 0, 0, wall - point))
    direction = jnp.where(limits.clip(point + direction) == point, 0, direction).astype(point.dtype)
    reach = jnp.maximum(_REACH, 2 * jnp.max(jnp.abs(move), initial=0))
    length = jnp.minimum(1, reach / jnp.max(jnp.abs(direction), initial=0))
    return _Line(updated, direction, length, -jnp.vdot(gradient, direction) / 2)
