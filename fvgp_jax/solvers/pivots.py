"""Which rows serve as inducing points. Only correlations count, so any kernel and units will do."""

from typing import NamedTuple

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace
from fvgp_jax._base.control import repeat
from fvgp_jax._base.threads import threads_for
from fvgp_jax.model.prior import Prior
from fvgp_jax.solvers.gaussian import JITTER
from fvgp_jax.solvers.projection import put
from fvgp_jax.solvers.triangular import with_diagonal

_CANDIDATES, _CANDIDATES_EACH = 1024, 3  # the least rows to choose from: in all, and per point
_PROBES = 32  # random vectors that estimate what a candidate would explain, to about a quarter
EXHAUSTED = 10  # floors of the noise: a candidate with less variance left has only rounding
_COMPARED, _STEP = 160, 16  # rows in a fingerprint, and one in so many of them finds its nearest
# Changes of a fingerprint that call for new points: about those of all length scales by a factor of
# 1.6, or of some of them by 2.
_SHIFT, _DISTORTION = 1.0, 0.4


def candidate_count(most: int, size: int) -> int:
    """How many of so many rows are considered for `most` points."""
    return min(max(_CANDIDATES, _CANDIDATES_EACH * most), size)


def projected(points: Array, valid: Array) -> Array:
    """A number for each point, (N,), that sorts them alike in any order of rows and in any units.

    Unequal points have unequal ones, since the direction is generic. Masked ones have infinity.
    """
    xp, weights = namespace(points, valid), np.random.default_rng(0).uniform(1, 2, points.shape[1])
    points = xp.where(valid[:, None], points, points[valid.argmax()][None]).astype(float)
    total = xp.zeros(len(points))
    for column, weight in zip(points.T, weights.tolist(), strict=True):  # BLAS rounds rows unalike
        low, high = column.min(), column.max()
        total += (column - low) * (weight / xp.where(high > low, high - low, 1))
    return xp.where(valid, total, np.inf)


def spread_rows(points: Array, valid: Array, size: int) -> Array:
    """So many numbers of valid rows, spread over the points. Of fewer, the last repeats."""
    xp, places, total = namespace(points, valid), np.arange(size), valid.sum()
    # One from each of equal runs of the sorted rows; not the first, which a grid would alias.
    share = (places + np.random.default_rng(0).uniform(size=size)) / size
    picks = xp.where(total > size, (share * total).astype(total.dtype), places)
    return projected(points, valid).argsort()[xp.minimum(picks, total - 1)]


def _sample(prior: Prior, points: Array, valid: Array, size: int, most: int) -> tuple[Array, ...]:
    """So many row numbers, whether each is of use, and their correlations, (size, size)."""
    xp, rows = namespace(points, valid), spread_rows(points, valid, size)
    found = prior.cross(points[rows], points[rows], min(most, len(points)))
    matrix, variance = jax.lax.stop_gradient(found) if is_traced(found) else found
    usable = valid[rows] & (variance > 0) & (xp.diff(rows, prepend=-1) != 0)
    scale = xp.where(usable, variance**-0.5, 0)
    matrix = np.require(matrix.T, requirements="W") if xp is np else matrix.T  # it is large
    matrix *= scale[None]
    matrix *= scale[:, None]
    return rows, usable, with_diagonal(matrix, usable.astype(matrix.dtype))


class _Greedy(NamedTuple):
    """Of C candidates, after some have been chosen. E is what those leave of the correlations.

    Attributes:
        factor: The rows of the Cholesky factor so far, (M, C).
        probed: Random combinations of the rows of E, (probes, C).
        left: The diagonal of E.
        nearest: The highest correlation with a chosen one.
        places: The order of the chosen ones, from 1; else 0.
    """

    factor: Array
    probed: Array
    left: Array
    nearest: Array
    places: Array


def ranks(prior: Prior, points: Array, valid: Array, most: int) -> Array:
    """For each row, (N,), its place among up to `most` chosen ones, counted from 1; else 0.

    Each in turn explains the most of the variance that the earlier ones have left, which lowers the
    trace in the bound fastest: in a pivoted Cholesky factorisation, column j gains |E_j|² / E_jj.
    Once only rounding is left, each is the farthest from the others, ready for shorter scales.
    """
    size = candidate_count(most, len(points))
    rows, usable, matrix = _sample(prior, points, valid, size, most)
    xp, floor, count = namespace(matrix), JITTER[matrix.dtype], min(most, size)
    probes = np.random.default_rng(1).choice([-1, 1], (size, _PROBES)).astype(matrix.dtype)

    def choose(i: Array, now: _Greedy) -> _Greedy:
        (factor, probed, left, nearest, places), free = now, usable & (now.places == 0)
        is_open = left > EXHAUSTED * floor
        gains = xp.fmax(xp.einsum("ij,ij->j", probed, probed) / (left + floor), 0)
        best = xp.where(free, xp.where(is_open, 1 + gains / floor, -nearest), -np.inf).argmax()
        earlier = factor[:i] if prior.eager else factor
        column = matrix[best] - earlier[:, best] @ earlier
        column *= is_open[best] / xp.sqrt(left[best] + floor)
        probed -= xp.outer(column @ probes, column)
        place = xp.where(free[best], i + 1, places[best]).astype(places.dtype)
        left, nearest = (left - column**2).clip(0), xp.maximum(nearest, matrix[best])
        return _Greedy(put(factor, i, column), probed, left, nearest, put(places, best, place))

    with threads_for(0):
        factor, ones = xp.zeros((count, size), matrix.dtype), xp.ones(size, matrix.dtype)
        start = _Greedy(factor, probes.T @ matrix, ones, 0 * ones, xp.zeros(size, np.int32))
        places = repeat(range(count), choose, start, traced=not prior.eager).places
    spare = len(points)  # a row that takes the writes of the candidates that are of no use
    return put(xp.zeros(spare + 1, np.int32), xp.where(usable, rows, spare), places)[:spare]


def fingerprint(prior: Prior, points: Array, valid: Array, most: int) -> Array:
    """For a few rows and some others, log(1 - correlation); 0 where the two are one."""
    matrix = _sample(prior, points, valid, min(_COMPARED, len(points)), most)[2]
    others = with_diagonal(matrix, 0 * matrix[0])[::_STEP]
    return namespace(matrix).log((1 - others).clip(JITTER[matrix.dtype]))


def alike(first: Array, second: Array) -> bool:
    """Whether two fingerprints have changed little, and evenly, between the nearest rows."""
    nearest = np.column_stack([first.argmin(axis=1), second.argmin(axis=1)])
    change = np.take_along_axis(second - first, nearest, axis=1)
    return bool(abs(change.mean()) < _SHIFT and change.std() < _DISTORTION)
