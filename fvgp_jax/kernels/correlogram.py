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
_WAVES = 4  # half cycles along each column of a pair, up to which their joint pattern is sought
_PAIRED = 2**11, 2**7  # the most rows and columns in which it is
_IDLE = 30.0  # standard deviations of a column, a length at which it all but drops out


@pytree
class FinerScales:
    """A `Seeker` of length scales, for inputs (N, D) whose rows are in T `series`, (T, N).

    Its first clue shortens the most telling column. With several columns, a second has the scales
    along a curve that fills the space, and a third the distance of nearest neighbours. With three
    or more, two clues keep only the most telling column or pair: idle ones may hide them.
    """

    x: Array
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
        quantiles = (
            xp.where(valid[:, None], x, np.inf).argsort(axis=0).argsort(axis=0) / valid.sum()
        )
        quantiles = quantiles.astype(x.dtype)
        keys = x.T if width == 1 else xp.vstack([x.T, _z_order(quantiles)[None]])
        orders = xp.lexsort([keys, xp.broadcast_to(group, keys.shape)])
        residuals = xp.where(valid, residuals[:size], 0)
        std = xp.sqrt(residuals @ residuals / valid.sum()) + np.finfo(x.dtype).tiny
        residuals = xp.clip(residuals / std, -_CLIP, _CLIP)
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
        evidence = [score[best] - math.sqrt(_SIGNIFICANT**2 + 2 * math.log(width))]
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
            pair, excess = _most_telling_pair(quantiles, residuals, valid)
            spread = self.reach * xp.std(x, axis=0, where=valid[:, None])
            spread = xp.where(spread > 0, spread, value)
            idle = _IDLE * spread
            values += [
                xp.where(xp.arange(width) == best, values[0], idle),
                xp.where(pair, spread, idle),
            ]
            evidence += [evidence[0], excess]
        if len(value) < width:  # one length scale for all columns
            values = [xp.exp(xp.log(row).mean(keepdims=True)) for row in values]
        return Clues(xp.stack(values), xp.stack(evidence))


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


def _most_telling_pair(quantiles: Array, residuals: Array, valid: Array) -> tuple[Array, Array]:
    """The two columns whose joint waves explain most, as booleans (D,); and the evidence for it."""
    xp, (size, width) = namespace(quantiles, residuals, valid), quantiles.shape
    rows, most = slice(0, size, -(-size // _PAIRED[0])), min(width, _PAIRED[1])
    turns = np.arange(1, _WAVES + 1, dtype=residuals.dtype)[None, None]
    waves = xp.cos(np.pi * quantiles[rows, :most, None] * turns).reshape(-1, most * _WAVES)
    sums = (2 * (waves.T * residuals[None, rows]) @ waves).reshape(most, _WAVES, most, _WAVES)
    chi2 = (sums**2).sum(axis=(1, 3)) / (valid[rows].sum() + 1) * np.tri(most, k=-1, dtype=bool)
    first, second = xp.divmod(chi2.argmax(), most)
    z = xp.sqrt(2 * chi2.max()) - math.sqrt(2 * _WAVES**2 - 1)  # Fisher's normal approximation
    pair = (xp.arange(width) == first) | (xp.arange(width) == second)
    return pair, z - math.sqrt(_SIGNIFICANT**2 + 2 * math.log(math.comb(most, 2)))


def _z_order(quantiles: Array) -> Array:
    """Morton's key of each row, (N,), from the bits of its ranks: close keys are close points."""
    width = min(quantiles.shape[1], _KEY_BITS)
    depth = min(_KEY_BITS // width, len(quantiles).bit_length())
    cells = (quantiles[:, :width] * 2**depth).astype(np.int32)
    level = np.arange(depth, dtype=np.int32)[:, None, None]
    places = level * width + np.arange(width, dtype=np.int32)[None, None]
    return (((cells[None] >> level) & 1) << places).sum(axis=(0, 2)).astype(quantiles.dtype)
