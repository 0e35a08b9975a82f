"""The sites that maximise the bound, by natural-gradient ascent (Khan and Lin, 2017).

Anderson's mixing of the last steps accelerates it. A step that lowers the bound is tried again
without that, and then ever shorter, so the iteration converges for any smooth likelihood.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fvgp_jax._base.arrays import Array, is_eager, namespace
from fvgp_jax._base.control import select, while_loop
from fvgp_jax.data.data import Data
from fvgp_jax.inference.bound import Bound, Factored, Point
from fvgp_jax.inference.sites import Approximation
from fvgp_jax.model.prior import Prior

_MEMORY = 5  # earlier steps that are mixed into the next
_LONGER, _SHORTER = 1.5, 3  # factors on the length, after a step that gained or failed
_PATIENCE = 20  # steps that show nothing but rounding, or fail, after which there is no more
_MOST_STEPS = 500
_UNFINISHED = 1e-3  # nats a row; if so much is left to gain at the end, the iteration has failed
# The mean alone takes up to so many steps, until it has this share of the precisions' gain left.
_MEAN_STEPS, _MEAN_LEFT, _MEAN_LENGTHS = 8, 0.01, (0.1, 3.0)

type Enough = Callable[[Array], Array]  # from the bound, what may be left to gain


class _Ascent(NamedTuple):
    """The best point so far, and what the last steps have shown. Slopes are at its mean.

    Attributes:
        trial: The sites to try next, (2, N).
        moves, changes: The last differences of the sites and of what is `wanted`, (H, 2, N).
        length: The share of what is wanted that a step takes.
        least: The least that was left to gain.
        idle: The number of steps since that fell or the bound rose.
    """

    best: Point
    trial: Array
    moves: Array
    changes: Array
    length: Array
    least: Array
    idle: Array
    steps: Array


def _shifted(sites: Array, distance: Array) -> Array:
    """Precisions and slopes, (..., 2, N), with the slopes taken so much further on, (N,)."""
    precision, slope = sites[..., 0, :], sites[..., 1, :]
    distance = distance.reshape(*[1] * (precision.ndim - 1), -1)
    return namespace(sites, distance).stack([precision, slope - precision * distance], axis=-2)


def _with_best_mean(factored: Factored, enough: Enough) -> Point:
    """Steps of the mean alone, where they are cheap. They save two thirds of the factorisations."""
    (point, with_mean, solve), length = factored, 1.0
    for _ in range(_MEAN_STEPS):
        if solve is None or not point.gains[1] > max(
            _MEAN_LEFT * point.gains[0], enough(point.found.bound) / 2
        ):
            break
        found, slope = point.found, point.wanted[1]
        solved = solve(slope / found.precision)
        move = (slope - solved) / found.precision
        new = with_mean(found.mean + length * move, found.slope + length * solved)
        secant = length * (slope @ move) / ((slope - new.wanted[1]) @ move)
        if new.found.bound > found.bound - point.rounding:
            point, length = new, float(np.clip(secant, *_MEAN_LENGTHS)) if secant > 0 else 1.0
        else:
            length /= _SHORTER
    return point


def _next_sites(best: Point, moves: Array, changes: Array, length: Array) -> Array:
    """A step from the mix of the last points that wants the least, unless that leads downhill."""
    xp, units = namespace(best), best.units
    wanted, earlier = (units * best.wanted).ravel(), (units[None] * changes).reshape(_MEMORY, -1)
    gram = earlier @ earlier.T
    ridge = np.finfo(gram.dtype).eps ** 0.5 * gram.diagonal() + (gram.diagonal() == 0)
    weights = xp.linalg.solve(gram + xp.diag(ridge), earlier @ wanted)
    mixed = length * best.wanted - xp.tensordot(weights, moves + length * changes, 1)
    step = xp.where((units * mixed).ravel() @ wanted > 0, mixed, length * best.wanted)
    precision, slope = best.sites + step
    least = best.found.precision + xp.minimum(best.wanted[0], 0)  # which may round to 0
    least = xp.maximum(least / 2, np.finfo(gram.dtype).eps * best.found.precision)
    return xp.stack([xp.maximum(precision, least), slope])


def _step(bound: Bound, enough: Enough, now: _Ascent) -> _Ascent:
    old, xp, is_first = now.best, namespace(now), now.steps == 0
    new = _with_best_mean(bound.at(now.trial, old.found.mean, old.found.slope), enough)
    gain, rounding = new.found.bound - old.found.bound, xp.minimum(new.rounding, old.rounding)
    better, distance = gain > -rounding, new.found.mean - old.found.mean
    latest = new.sites - _shifted(old.sites, distance), new.wanted - _shifted(old.wanted, distance)
    remembered = [
        xp.concatenate([last[None], _shifted(earlier[:-1], distance)])
        for last, earlier in zip(latest, (now.moves, now.changes), strict=True)
    ]
    moves, changes = select(better & ~is_first, remembered, [xp.zeros_like(now.moves)] * 2)
    shorter = xp.where(now.moves.any(), now.length, now.length / _SHORTER)
    length = xp.where(better, xp.minimum(_LONGER * now.length, 1), shorter)
    best = select(better | is_first, new, old)
    least = xp.minimum(now.least, best.gains.sum())
    # A step that was taken and gained nothing counts for two that failed.
    idle = xp.where((gain > rounding) | (least < now.least / 2), 0, now.idle + 1 + better)
    trial = _next_sites(best, moves, changes, length)
    return _Ascent(best, trial, moves, changes, length, least, idle.astype(np.int32), now.steps + 1)


@np.errstate(all="ignore")  # a step that fails is not finite, and is never selected
def best_sites(
    prior: Prior,
    data: Data,
    start: Approximation,
    tolerance: float,
    share: float = 0,
    rule: type[Bound] = Bound,
) -> Approximation:
    """The best approximation, from the sites of `start`. It is not differentiable.

    It ends when what is left to gain is below `tolerance`, or below this share of the difference
    from the start's bound. In an eager call the loop is Python's, and its arrays are NumPy's.
    """
    bound = rule.of(prior, data)
    trial = bound.starting(start)
    xp = namespace(trial)
    zeros, zero = xp.zeros((_MEMORY, *trial.shape), trial.dtype), xp.zeros((), trial.dtype)
    nowhere = Approximation(trial[0], zeros[0, 0], bound.mean, zeros[0, 0], zero - np.inf)
    numbers = zero + 1, zero + np.inf, *[xp.zeros((), np.int32)] * 2
    first = _Ascent(Point(nowhere, zeros[0], zero), trial, zeros, zeros, *numbers)

    def enough(value: Array) -> Array:
        apart = xp.where(start.bound > -np.inf, xp.abs(value - start.bound), 0)
        return xp.maximum(tolerance, share * apart)

    def is_open(best: Point) -> Array:
        return (best.gains.sum() > enough(best.found.bound)) & (best.found.bound > -np.inf)

    def running(now: _Ascent) -> Array:
        may_go_on = (now.idle < _PATIENCE) & (now.steps < _MOST_STEPS)
        return (now.steps == 0) | (is_open(now.best) & may_go_on)

    best = while_loop(running, partial(_step, bound, enough), first, traced=not is_eager()).best
    failed = is_open(best) & (best.gains.sum() > _UNFINISHED * len(data.y))
    return best.found._replace(bound=xp.where(failed, -np.inf, best.found.bound))
