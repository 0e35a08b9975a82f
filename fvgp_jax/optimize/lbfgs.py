"""L-BFGS in a box: optax supplies the curvature model; the bounds and the line search are here.

The notation is that of Nocedal and Wright, "Numerical Optimization": s is a difference of
positions, and y that of their gradients. Outside a transform only optax's part is compiled.
"""

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.control import select
from fvgp_jax._base.precision import jit
from fvgp_jax._base.threads import imported, in_background
from fvgp_jax._base.tuning import LBFGS_WIDTH
from fvgp_jax.optimize.search import Differentiable, Limits, Search

_PAIRS = 10  # of s and y that are kept; twice as many would save only 2% of the evaluations
_NEAR_BOUND = 1e-3  # entries this close go straight to the bound, so that steps do not shrink to 0
_MAX_STEP = 1.0  # in any entry, or twice the last step: a longer leap may land on a plateau
_DAMPING = 0.2  # Powell's value: the least share of the modelled curvature that a pair may show
_BACKTRACK = 0.1, 0.5  # the usual limits of the factor by which a failed step is shortened
_SHORT_STEP = (
    1e-3  # over a shorter one, the trapezoid rule on the gradients gives the loss's change
)
_TRAPEZOID_ERROR = 0.05  # relative; a smaller mismatch may be a stiff direction, and not rounding
_NEGLIGIBLE = 1e-2  # times the tolerance: backtracking ends when a step can gain no more
_ROUNDING_MARGIN = 100  # times the rounding error, of which one sample may be far too low
_HOPELESS = 3e-3  # of what a search lacks to beat another: the gain at which it gives up
_MAX_GRADIENT = 1e3  # times the tolerance; if it is steeper, a small predicted gain is not trusted
_TRUSTED_PAIRS = 3  # nor is it with fewer, which may have seen nothing of a flat ridge


class _Curvature(NamedTuple):
    """A model of the inverse Hessian: a diagonal, (P,), corrected by pairs of s and y.

    The pairs are rows, oldest first, and scaled so that s · y = 1. Unused rows are 0, and so is
    the last, which optax overwrites.
    """

    position_differences: Array
    gradient_differences: Array
    diagonal: Array

    @staticmethod
    def without_pairs(diagonal: Array) -> _Curvature:
        pairs = np.zeros((_PAIRS + 1, len(diagonal)), diagonal.dtype)
        return _Curvature(pairs, pairs, diagonal)

    def has_pairs(self, least: int = 1) -> Array:
        return self.position_differences[-1 - least] @ self.gradient_differences[-1 - least] > 0

    def updated(self, s: Array, y: Array) -> _Curvature:
        """With one more pair. The diagonal is NaN unless s · y > 0.

        It follows the diagonal of the BFGS update (Gilbert and Lemaréchal, 1989), which saves a
        fifth of the evaluations that a multiple of the identity needs.
        """
        xp = namespace(s, y)
        scale = xp.sqrt(s @ y)
        s, y = s / scale, y / scale
        hessian = (y * y) @ self.diagonal / self.diagonal
        along = s * s * hessian
        diagonal = 1 / (hessian * (1 - along / along.sum()) + y * y)
        return _Curvature(
            xp.concatenate([self.position_differences[1:-1], s[None], 0 * s[None]]),
            xp.concatenate([self.gradient_differences[1:-1], y[None], 0 * y[None]]),
            diagonal / ((y * y) @ diagonal),
        )

    def times(self, gradient: Array) -> Array:
        """The model applied to a gradient, by optax, in coordinates where the diagonal is 1."""
        root = self.diagonal**0.5
        s, y = self.position_differences / root[None], self.gradient_differences * root[None]
        if is_traced(gradient):
            return root * _two_loop(s, y, root * gradient)
        product = _two_loop(_padded(s), _padded(y), _padded(root * gradient))
        return root * np.asarray(product)[: len(root)]


class _Line(NamedTuple):
    """The line being searched: trial = clip(point + length direction)."""

    curvature: _Curvature
    direction: Array
    length: Array
    predicted_gain: Array  # of a full step, by the curvature model
    rounding_error: Array  # of the loss, as last seen


@dataclass(frozen=True)
class LBFGS:
    """The default optimiser, which may know the curvature from an earlier search."""

    known: _Curvature | None = None

    @staticmethod
    def continuing(search: Search, factor: float) -> LBFGS:
        """For a loss that is about `factor` times the one searched before."""
        s, y, diagonal = search.state.curvature
        return LBFGS(_Curvature(s / factor**0.5, y * factor**0.5, diagonal / factor))

    def extended(self, size: int, diagonal: Array) -> LBFGS:
        """For `size` entries and further ones, with this diagonal of the inverse Hessian."""
        *pairs, own = self.known or _Curvature.without_pairs(np.ones(size, diagonal.dtype))
        s, y = (np.pad(rows, ((0, 0), (0, len(diagonal)))) for rows in pairs)
        return LBFGS(_Curvature(s, y, np.concatenate([own, diagonal])))

    def start(self, point: Array) -> Search:
        zeros, zero = np.zeros(point.shape, point.dtype), np.zeros((), point.dtype)
        curvature = self.known or _Curvature.without_pairs(zeros + 1)
        return Search.at(point, _Line(curvature, zeros, zero, zero, zero))

    def step(self, loss: Differentiable, limits: Limits, search: Search) -> Search:
        with compiling(search.trial):
            value, gradient = on_host(loss.with_gradient(search.trial))
        with np.errstate(all="ignore"):  # failed trials are infinite, and are never selected
            return _advance(search, value, gradient, limits)


def _advance(old: Search, loss: Array, gradient: Array, limits: Limits) -> Search:
    """Take in the loss and gradient at the trial point, and choose the next one."""
    xp, line, (new, better) = namespace(loss), old.state, old.having_seen(loss, gradient)
    tolerance = xp.fmax(limits.tolerance, _HOPELESS * (new.loss - limits.to_beat))
    step, change = old.trial - old.point, loss - old.loss
    slope, end_slope = old.gradient @ step, gradient @ step

    # With little noise, or in float32, rounding in the loss can exceed the tolerance. Measure it.
    mismatch = xp.abs(change - (slope + end_slope) / 2)
    is_rounding = mismatch > _TRAPEZOID_ERROR * (xp.abs(slope) + xp.abs(end_slope))
    short = (xp.abs(step).max(initial=0) < _SHORT_STEP) & xp.isfinite(mismatch)
    rounding = select(short, mismatch * is_rounding, line.rounding_error)

    # A line that has nothing left to gain is given up for steepest descent, unless it was that.
    # Past a sharp optimum, a shorter step will gain, and will show the curvature.
    overshot = (end_slope > 0) & ~is_rounding
    exhausted = ~better & ~overshot & (xp.abs(slope) < _NEGLIGIBLE * tolerance + rounding)
    stalled = exhausted & ~line.curvature.has_pairs()
    converged = exhausted & (line.predicted_gain < tolerance + _ROUNDING_MARGIN * rounding)

    # Backtrack to the minimum of the cubic through both ends (Nocedal and Wright, section 3.5).
    d1 = slope + end_slope - 3 * change
    d2 = xp.sqrt(d1 * d1 - slope * end_slope)
    factor = 1 - (end_slope + d2 - d1) / (end_slope - slope + 2 * d2)
    length = line.length * xp.fmin(xp.fmax(factor, _BACKTRACK[0]), _BACKTRACK[1])
    line = select(better | exhausted, _new_line(new, old, limits), line._replace(length=length))

    steepness = limits.steepness(new.point, new.gradient)
    trusted = better & line.curvature.has_pairs(_TRUSTED_PAIRS)
    trusted &= steepness < _MAX_GRADIENT * tolerance
    converged |= (steepness <= tolerance) | (trusted & (line.predicted_gain < tolerance))
    trial = limits.clip(new.point + line.length * line.direction)
    new = new._replace(trial=trial, state=line._replace(rounding_error=rounding))
    return new.with_status(limits, converged, stalled)


def _new_line(new: Search, old: Search, limits: Limits) -> _Line:
    """A projected quasi-Newton step (Bertsekas, 1982) from the best point."""
    xp, point, gradient, last = namespace(new.loss), new.point, new.gradient, old.state
    to_bound = xp.where(gradient > 0, limits.lower, limits.upper) - point
    free = xp.abs(to_bound) > _NEAR_BOUND
    projected = free * gradient

    # Powell's damping (Nocedal and Wright, section 18.3) keeps s · y positive.
    s = free * (point - old.point)
    y, modelled_y = gradient - old.gradient, -last.length * old.gradient
    seen, modelled = s @ y, s @ modelled_y
    share = xp.where(seen < _DAMPING * modelled, (1 - _DAMPING) * modelled / (modelled - seen), 1)
    learned = last.curvature.updated(s, (s != 0) * (share * y + (1 - share) * modelled_y))

    # Without a usable pair, restart with a step of at most unit length. A first point has none.
    unit = xp.ones_like(point) * limits.scale**2
    unit = unit / xp.maximum(1, xp.sqrt(projected**2 @ unit))
    inherited = (old.steps == 0) & last.curvature.has_pairs()
    restarted = select(inherited, last.curvature, _Curvature.without_pairs(unit))
    curvature = select(xp.isfinite(xp.log(learned.diagonal)).all(), learned, restarted)

    direction = xp.where(free, -curvature.times(projected), xp.where(gradient == 0, 0, to_bound))
    longest = xp.maximum(_MAX_STEP, 2 * xp.abs(s / limits.scale).max(initial=0))
    length = xp.minimum(1, longest / xp.abs(direction / limits.scale).max(initial=0))
    return _Line(curvature, direction, length, -gradient @ direction / 2, last.rounding_error)


@jit
def _two_loop(s: Array, y: Array, gradient: Array) -> Array:
    """optax's two-loop recursion. At a count of 0 it adds no pair of its own."""
    optax, weights = imported("optax"), jax.numpy.ones(len(s), s.dtype)
    state = optax.ScaleByLBFGSState(np.int32(0), gradient, gradient, s, y, weights)
    model = optax.scale_by_lbfgs(len(s), scale_init_precond=False)
    return model.update(gradient, state, gradient)[0]


def _padded(array: Array) -> np.ndarray:
    """Widened with zeros, so that one compilation of `_two_loop` serves most models."""
    *rows, width = array.shape
    padded = np.zeros((*rows, max(width, LBFGS_WIDTH)), array.dtype)
    padded[..., :width] = array
    return padded


_compiled: set[tuple[int, np.dtype]] = set()


def compiling(point: Array) -> contextlib.AbstractContextManager[None]:
    """The first time for such points, compile optax's part on another core during the block."""
    kind = max(len(point), LBFGS_WIDTH), point.dtype
    if kind in _compiled or is_traced(point):
        return contextlib.nullcontext()
    imported("optax")
    _compiled.add(kind)
    ones = np.ones(point.shape, point.dtype)
    return in_background(partial(_Curvature.without_pairs(ones).times, ones))
