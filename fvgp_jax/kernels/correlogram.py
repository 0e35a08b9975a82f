"""Length scales at which a fit's residuals are still correlated, along columns and in space."""

import math
from dataclasses import field
from typing import ClassVar

import numpy as np

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax.parameters.ranges import Clues

_SIGNIFICANT = 2.0  # standard errors, for one ordering; it grows slowly with their number
_LENGTH = 0.5  # of the most telling window, which is about a third of a cycle
_CLIP = 3.0  # standard deviations, so that a few outliers neither hide a pattern nor fake one
_KEY_BITS = 30
_AROUND = 12  # rows each way along the curve, among which a nearest neighbour is sought
_COMPARED = 2**13  # rows times columns for which that is done
_NEIGHBORS = 2.0  # their distances in a length scale
_MUTUAL = 1.6  # most rows are their neighbour's neighbour too, and so count twice
_WAVES = 4  # half cycles along a column, up to which its pattern, or that of a pair, is sought
_PAIRED = 2**11, 2**7  # the most rows in which it is, and the most columns that are paired
_TELLING = 1.0  # standard errors: a search drops a column more easily than it finds one
_IDLE = 30.0  # standard deviations of a column, a length at which it all but drops out


@pytree
class FinerScales:
    """A `Seeker` of length scales, for inputs (N, D) and values (N,) in T `series`, (T, N).

    Its first clue shortens the most telling column. With several columns, a second has the scales
    along a curve that fills the space, and a third the distance of nearest neighbours. With three
    or more, two clues keep only the telling columns, or the best pair: idle ones may hide them.
    """

    x: Array
    y: Array
    series: Array
    reach: float = field(metadata=STATIC)
    factors: ClassVar[tuple[float, ...]] = ()

    @property
    def count(self) -> int:
        return 2 * min(self.x.shape[1], 3) - 1

    def __call__(self, residuals: Array, value: Array) -> Clues:
        xp, (size, width) = namespace(self, residuals, value), self.x.shape
        x, valid = xp.asarray(self.x), xp.any(self.series, axis=0)
        group = xp.where(valid, self.series.argmax(axis=0), len(self.series))
        ranks = xp.where(valid[:, None], x, np.inf).argsort(axis=0).argsort(axis=0)
        quantiles = (ranks / valid.sum()).astype(x.dtype)
        keys = x.T if width == 1 else xp.vstack([x.T, _z_order(quantiles)[None]])
        orders = xp.lexsort([keys, xp.broadcast_to(group, keys.shape)])
        residuals = _standardised(residuals[:size], valid)
        score, window = _most_correlated(residuals[orders], valid.sum())

        def pairs(near: Array, far: Array) -> Array:
            """The differences of two sets of rows; 0 unless they are valid and of one series."""
            return (x[far] - x[near]) * (valid[near] & (group[far] == group[near]))[..., None]

        def lengths(i: Array | int) -> Array:
            far = orders[i][xp.minimum(xp.arange(size) + window[i], size - 1)]
            typical = _median_above_zero(xp.abs(pairs(orders[i], far)))
            return xp.where(typical < np.inf, _LENGTH * self.reach * typical, value)

        best = xp.argmax(score[:width])
        values = [xp.where(xp.arange(width) == best, lengths(best), value)]
        evidence = [score[best] - _threshold(width)]
        if width > 1:
            places = np.arange(0, size, -(-size * width // _COMPARED))[:, None]
            near, along = orders[-1][places], lengths(-1)
            around = orders[-1][np.clip(places + np.arange(-_AROUND, _AROUND + 1), 0, size - 1)]
            apart = xp.sqrt(((pairs(near, around) / along[None, None]) ** 2).sum(axis=2))
            nearest = xp.arange(len(near)), xp.where(apart > 0, apart, np.inf).argmin(axis=1)
            products = residuals[near[:, 0]] * residuals[around[nearest]] * (apart[nearest] > 0)
            distance = xp.minimum(_median_above_zero(apart[nearest][:, None]), 1)
            values += [along, _NEIGHBORS * self.reach * distance * along]
            z = products.sum() / xp.sqrt(_MUTUAL * (products != 0).sum() + 1)
            evidence += [score[-1] - _SIGNIFICANT, z - _SIGNIFICANT]
        if width > 2:
            y = _standardised(self.y - xp.mean(self.y, where=valid), valid)
            alone, in_pairs = _wave_scores(quantiles, y, residuals, valid)
            spread = self.reach * xp.std(x, axis=0, where=valid[:, None])
            spread = xp.where(spread > 0, spread, value)
            kept, relative = (alone > _TELLING) | (xp.arange(width) == best), value / spread
            # A column may show in y, and yet the fit has not set it apart from the idle ones.
            lost = (2 * kept.sum() <= width) & (
                2 * relative > xp.where(kept, np.inf, relative).min()
            )
            pair = in_pairs == in_pairs.max()
            values += [
                xp.where(kept, xp.minimum(values[0], 2 * spread), _IDLE * spread),
                xp.where(pair, spread, _IDLE * spread),
            ]
            evidence += [
                xp.maximum(evidence[0], (alone * lost).max() - _threshold(width)),
                in_pairs.max() - _threshold(math.comb(width, 2)),
            ]
        if len(value) < width:  # one length scale for all columns
            values = [xp.exp(xp.log(row).mean(keepdims=True)) for row in values]
        return Clues(xp.stack(values), xp.stack(evidence))


def _threshold(tests: int) -> float:
    return math.sqrt(_SIGNIFICANT**2 + 2 * math.log(tests))


def _standardised(values: Array, valid: Array) -> Array:
    xp = namespace(values, valid)
    values = xp.where(valid, values, 0)
    std = xp.sqrt(values @ values / valid.sum()) + np.finfo(values.dtype).tiny
    return xp.clip(values / std, -_CLIP, _CLIP)


def _median_above_zero(values: Array) -> Array:
    """Of each column, (N, D) to (D,); infinite if it has none."""
    xp, (size, width) = namespace(values), values.shape
    ordered = xp.sort(xp.where(values > 0, values, np.inf), axis=0)
    return ordered[(values > 0).sum(axis=0) // 2 % size, np.arange(width)]


def _most_correlated(rows: Array, count: Array) -> tuple[Array, Array]:
    """For each row of `count` values and then zeros, (O, N): the largest excess of the variance of
    its moving sums over white noise's, in standard errors, and the window that has it; both (O,).
    """
    xp, size = namespace(rows), rows.shape[1]
    spectrum = xp.fft.rfft(rows, 2 * size)
    covariance = xp.fft.irfft(xp.abs(spectrum) ** 2)[:, : size // 4 + 2]
    lag = np.arange(1, covariance.shape[1], dtype=rows.dtype)[None]
    correlation = covariance[:, 1:] / xp.maximum(covariance[:, :1], 1)
    excess = correlation.cumsum(axis=1) - (lag * correlation).cumsum(axis=1) / (lag + 1)
    score = excess * xp.sqrt(count * 6 * (lag + 1) / (lag * (2 * lag + 1))) * (4 * lag <= count)
    return score.max(axis=1), score.argmax(axis=1) + 2


def _wave_scores(quantiles: Array, y: Array, residuals: Array, valid: Array) -> tuple[Array, Array]:
    """How much slow waves explain, in standard errors: of y along each column, and of the residuals
    along each column and its best partner. Both (D,).
    """
    xp, (size, width) = namespace(quantiles, y, residuals, valid), quantiles.shape
    rows, most = slice(0, size, -(-size // _PAIRED[0])), min(width, _PAIRED[1])
    turns, count = np.arange(1, _WAVES + 1, dtype=y.dtype)[None, None], valid[rows].sum() + 1
    waves = 2**0.5 * xp.cos(np.pi * quantiles[rows, :, None] * turns)
    alone = ((waves * y[rows, None, None]).sum(axis=0) ** 2).sum(axis=1)
    waves = waves[:, :most].reshape(len(waves), -1)
    sums = ((waves.T * residuals[None, rows]) @ waves).reshape(most, _WAVES, most, _WAVES)
    paired = (sums**2).sum(axis=(1, 3)) * np.tri(most, k=-1, dtype=bool)
    paired = xp.pad(xp.maximum(paired.max(axis=0), paired.max(axis=1)), (0, width - most))
    return _normal_score(alone / count, _WAVES), _normal_score(paired / count, _WAVES**2)


def _normal_score(chi2: Array, degrees: int) -> Array:
    """Fisher's approximation."""
    return (2 * chi2) ** 0.5 - (2 * degrees - 1) ** 0.5


def _z_order(quantiles: Array) -> Array:
    """Morton's key of each row, (N,), from the bits of its ranks: close keys are close points."""
    width = min(quantiles.shape[1], _KEY_BITS)
    depth = min(_KEY_BITS // width, len(quantiles).bit_length())
    cells = (quantiles[:, :width] * 2**depth).astype(np.int32)
    level = np.arange(depth, dtype=np.int32)[:, None, None]
    places = level * width + np.arange(width, dtype=np.int32)[None, None]
    return (((cells[None] >> level) & 1) << places).sum(axis=(0, 2)).astype(quantiles.dtype)
