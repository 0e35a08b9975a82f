"""L-BFGS in a box: optax supplies the curvature model; the bounds and the line search are here.

Outside a transform this bookkeeping runs in NumPy, where it needs no compilation.
"""

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.control import select
from fvgp_jax._base.threads import imported, in_background
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.search import Limits, Search

_NEAR_BOUND = 1e-3  # closer than this, go straight to the bound; creeping up on it jams a search
_REACH = 2.0  # the longest step, unless the last one was long too


class _Curvature(NamedTuple):
    """optax's memory: the last steps, and how the gradient changed over each."""

    count: Array
    moves: Array
    turns: Array
    weights: Array

    @staticmethod
    def unknown(like: np.ndarray) -> "_Curvature":
        pairs = np.zeros((np.clip(2 * len(like), 8, 20), len(like)), like.dtype)
        return _Curvature(np.int32(0), pairs, pairs, np.zeros(len(pairs), like.dtype))


class _Line(NamedTuple):
    """The line being searched: trial = clip(point + length direction)."""

    curvature: _Curvature
    direction: Array
    length: Array
    promised: Array  # the gain that the curvature model expects of a full step


@dataclass(frozen=True)
class LBFGS:
    """The default optimiser, which may know the curvature from an earlier search."""

    known: _Curvature | None = None

    @staticmethod
    def continuing(search: Search, factor: float) -> "LBFGS":
        """For a loss that is about `factor` times the one searched before."""
        count, moves, turns, weights = on_host(search.memory[0].curvature)
        return LBFGS(_Curvature(count, moves, turns * factor, weights / factor))

    def start(self, point: Array) -> Search:
        zeros, one = np.zeros(point.shape, point.dtype), np.ones((), point.dtype)
        return Search.at(
            point, (_Line(self.known or _Curvature.unknown(zeros), zeros, one, one), 0 * one)
        )

    def step(self, loss: Loss, limits: Limits, search: Search) -> Search:
        with _compiling(search.point):
            value, gradient = on_host(loss.with_gradient(search.trial))
        with np.errstate(all="ignore"):  # failed trials are infinite, and are never selected
            return advance(search, value, gradient, limits)


def advance(search: Search, loss: Array, gradient: Array, limits: Limits) -> Search:
    """Take in the loss and gradient at the trial point, and choose the next one."""
    xp = namespace(loss)
    new, better = search.having_seen(loss, gradient)
    (line, rounding), move = search.memory, search.trial - search.point
    slope, change = search.gradient @ move, loss - search.loss

    # Over a short move the gradients fix the change. If it is far off, the loss's rounding rules.
    excess = abs(change - (slope + gradient @ move) / 2)
    short = (abs(move).max(initial=0) < 1e-3) & xp.isfinite(excess)
    excess = excess * (excess > 0.05 * (abs(slope) + abs(gradient @ move)))
    rounding = xp.where(short, xp.maximum(excess, rounding / 2), rounding)
    overshot = (gradient @ move > 0) & (excess == 0)  # a sharp optimum: a shorter step will gain
    exhausted = ~better & ~overshot & (abs(slope) < 1e-2 * limits.tolerance + rounding)
    at_noise_floor = exhausted & (line.promised < 10 * limits.tolerance + 100 * rounding)
    stalled = exhausted & (on_host(line.curvature.count) <= 1)  # else forget, and try again

    shrink = xp.fmin(xp.fmax(slope / (2 * (slope - change)), 0.1), 0.5)  # a parabola's minimum
    shorter = line._replace(length=line.length * shrink)
    line = select(better | exhausted, _new_line(new, search, limits), shorter)

    steepness = limits.steepness(new.point, new.gradient)
    settled = better & (-change < limits.tolerance) & (line.promised < limits.tolerance)
    converged = (steepness <= limits.tolerance) | (settled & (steepness < 1e3 * limits.tolerance))
    trial = limits.clip(new.point + line.length * line.direction)
    new = new._replace(trial=trial, memory=(line, rounding))
    return new.judged(limits, converged | at_noise_floor, stalled)


def _new_line(new: Search, old: Search, limits: Limits) -> _Line:
    xp, point, gradient = namespace(new.point, new.gradient), new.point, new.gradient
    last: _Line = old.memory[0]
    wall = xp.where(gradient > 0, limits.lower, limits.upper)
    free = abs(wall - point) > _NEAR_BOUND

    # Powell's damping keeps the curvature positive; where it is not, steps grow fivefold.
    move = free * (point - old.point)
    turn = (move != 0) * (gradient - old.gradient)
    expected = (move != 0) * (-last.length * old.gradient)
    seen, modelled = move @ turn, move @ expected
    share = xp.where(seen < 0.2 * modelled, 0.8 * modelled / (modelled - seen), 1)
    turn = share * turn + (1 - share) * expected
    scaled, curvature = _precondition(last.curvature, move, turn, free * gradient, old.steps == 0)

    direction = xp.where(free, -on_host(scaled), xp.where(gradient == 0, 0, wall - point))
    direction = xp.where(limits.clip(point + direction) == point, 0, direction)
    reach = xp.maximum(_REACH, 2 * abs(move).max(initial=0))
    length = xp.minimum(1, reach / abs(direction).max(initial=0))
    return _Line(curvature, direction, length, -gradient @ direction / 2)


@jax.jit
def _precondition(
    curvature: _Curvature, move: Array, turn: Array, gradient: Array, first: Array
) -> tuple[Array, _Curvature]:
    """Learn a pair, or forget all if it is unusable; then apply the inverse Hessian's model."""
    optax = imported("optax")

    # The first point has no pair of its own. It learns the last known one again, if there is one.
    last = jax.tree.map(lambda a: a[(curvature.count - 2) % len(curvature.moves)], curvature[1:3])
    move, turn = select(first, last, (move, turn))
    curvature = curvature._replace(count=curvature.count - first)
    count, *pairs = (jnp.where(move @ turn > 0, part, 0) for part in curvature)
    # optax forms the pair from the differences to its stored point and gradient.
    state: Any = optax.ScaleByLBFGSState(count, -move, gradient - turn, *pairs)
    scaled, state = optax.scale_by_lbfgs(len(curvature.moves)).update(
        gradient, state, jnp.zeros_like(move)
    )
    return scaled, _Curvature(state.count, *state[3:])


_compiled: set[tuple[int, np.dtype]] = set()


def _compiling(point: Array) -> contextlib.AbstractContextManager[None]:
    """The first time, compile optax's part on another core, while the likelihood is compiled."""
    if (len(point), point.dtype) in _compiled or is_traced(point):
        return contextlib.nullcontext()
    imported("optax")
    _compiled.add((len(point), point.dtype))
    zeros = np.zeros(point.shape, point.dtype)
    arguments = _Curvature.unknown(zeros), zeros, zeros, zeros, np.True_
    return in_background(partial(_precondition, *arguments))
