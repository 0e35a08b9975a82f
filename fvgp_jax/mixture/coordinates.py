"""Learned coordinates for a table's inputs, in which one length scale serves everywhere.

A column of numbers gets a rising warp, a rounded polyline, which is steep where the distribution
changes fast. Each level of a category gets a place in a few coordinates of its own. A rare
level's has a variational posterior, since a point estimate from a few rows would learn their noise.
"""

from dataclasses import field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax.data.levels import Categories

# The quantiles at which a warp may bend: close together at the ends, where growth often is.
_KNOTS = 0.002 + 0.996 * np.sin(np.linspace(0, np.pi / 2, 13)) ** 2
_BEND_UNIT, _BEND_SPREAD = 0.25, 0.4  # of a step in the log slope: Adam's unit, and the prior's
_MOST_BEYOND = 0.1  # of a column's values, for a refit
# A level with so many stations has a point estimate: the bound would prune effects that are real.
_PLENTY, _SURE = 200, -20.0  # and the log doubt below which there is no slope
EMBEDDING = 3  # coordinates for each category


class Encoded(NamedTuple):
    """Inputs as their places between the knots, (N, D), and the numbers of their levels, (N, G)."""

    places: Array
    levels: Array


class Warp(NamedTuple):
    """What is learned of the coordinates.

    Attributes:
        log_rate: The inverse length scale of each column of numbers, then of each category.
        bends: The steps of each warp's log slope, (D, S).
        embedding, log_doubt: The places of all categories' levels, and the log of their standard
            deviations. Both (L, E).
    """

    log_rate: Array
    bends: Array
    embedding: Array
    log_doubt: Array

    def penalty(self) -> Array:
        """Minus the log prior of the bends, plus the places' divergence from theirs."""
        bends = self.bends * _BEND_UNIT / _BEND_SPREAD
        return jnp.sum(bends**2) / 2 + divergence(self.embedding, self.log_doubt.clip(_SURE))


def divergence(mean: Array, log_std: Array) -> Array:
    """Of independent normal distributions from the standard one."""
    return jnp.sum(mean**2 + jnp.exp(2 * log_std) - 1 - 2 * log_std) / 2


@pytree
class Coordinates:
    """What the data fix of them.

    Attributes:
        categories: The columns that hold codes.
        knots, heights: For the other columns, (D, S + 1); and the first warp's rises, (D, S).
        codes: For each category, its sorted codes.
    """

    categories: Categories = field(metadata=STATIC)
    knots: Array
    heights: Array
    codes: list[Array]

    @staticmethod
    def of(x: np.ndarray, categories: Categories) -> Coordinates:
        """A first warp lies halfway between the column as it is and its ranks."""
        numbers = np.delete(x, categories, axis=1)
        knots = np.quantile(numbers, _KNOTS, axis=0, method="nearest").T
        is_rare = knots[:, 0] == knots[:, -1]  # nearly all rows have one value
        knots[is_rare, 0], knots[is_rare, -1] = numbers.min(0)[is_rare], numbers.max(0)[is_rare]
        rises = np.sqrt(np.diff(knots) * np.diff(_KNOTS))
        at_knots = np.pad(rises.cumsum(axis=1), ((0, 0), (1, 0)))
        spread = [np.interp(*each).std() for each in zip(numbers.T, knots, at_knots, strict=True)]
        heights = rises / np.where(np.array(spread) > 0, spread, 1)[:, None]
        codes: list[Array] = [np.unique(x[:, d]) for d in categories]
        return Coordinates(categories, knots, heights.astype(x.dtype), codes)

    def knows(self, x: Array) -> bool:
        """Whether all levels in x are certain to be among those that were seen."""
        seen = zip(self.categories, self.codes, strict=True)
        return all(not is_traced(x, own) and np.isin(x[:, d], own).all() for d, own in seen)

    def covers(self, x: np.ndarray) -> bool:
        """Whether x has no new level, and few numbers beyond the knots."""
        numbers, ends = np.delete(x, self.categories, axis=1), np.asarray(self.knots)[:, [0, -1]].T
        beyond = ((numbers < ends[0]) | (numbers > ends[1])).mean(axis=0)
        return self.knows(x) and bool(np.all(beyond < _MOST_BEYOND))

    def encoded(self, x: Array) -> Encoded:
        """The knots are at 0, 1, ..., S. Beyond them, places grow as a logarithm."""
        xp = namespace(self, x)
        numbers = x[:, np.delete(np.arange(x.shape[1]), self.categories)]
        first, last, widths = self.knots[:, 0], self.knots[:, -1], xp.diff(self.knots)
        past = numbers[..., None] - self.knots[None, :, :-1]
        within = xp.where(widths[None] > 0, past / xp.where(widths > 0, widths, 1)[None], past >= 0)
        beyond = numbers - xp.clip(numbers, first[None], last[None])
        beyond = xp.arcsinh(beyond / xp.where(last > first, last - first, np.inf)[None])
        levels, start = [xp.zeros((len(x), 0), np.int32)], 0
        for d, codes in zip(self.categories, self.codes, strict=True):
            levels.append(start + xp.searchsorted(codes, x[:, d, None]).clip(max=len(codes) - 1))
            start += len(codes)
        return Encoded(within.clip(0, 1).sum(axis=2) + beyond, xp.hstack(levels).astype(np.int32))

    def stand_ins(self, warp: Warp, x: Array, count: int) -> Array:
        """So many copies of x, (count, N, D), in which an unseen level runs through seen ones."""
        xp, start = namespace(self, warp, x), 0
        columns = [xp.broadcast_to(column, (count, len(x))) for column in x.T]
        for d, codes in zip(self.categories, self.codes, strict=True):
            ranked = codes[warp.embedding[start : start + len(codes), 0].argsort()]
            evenly = ranked[(2 * np.arange(count) + 1) * len(codes) // (2 * count)]
            columns[d] = xp.where(xp.isin(x[:, d], codes)[None], columns[d], evenly[:, None])
            start += len(codes)
        return xp.stack(columns, axis=-1)

    def first_warp(self, levels: Array, values: np.ndarray) -> Warp:
        """Levels start at what their values, (N,), are like, so that no name or order matters."""
        count = sum(map(len, self.codes))
        rows = np.bincount(levels.ravel(), minlength=count)
        waves = np.column_stack([values, np.cos(2 * values), np.sin(2 * values)]).clip(-3, 3)
        waves = np.repeat(waves - waves.mean(axis=0), levels.shape[1], axis=0)
        sums = np.column_stack([np.bincount(levels.ravel(), wave, count) for wave in waves.T])
        means = sums / (rows[:, None] + 5)
        embedding = means / 2 / (np.sqrt(np.sum(means**2, axis=0) / max(count, 1)) + 1e-9)
        columns = len(self.knots) + len(self.codes)
        log_rate = np.full(columns, -0.3 - np.log(columns) / 2)  # so that two rows are alike
        log_doubt = 0 * embedding - np.log1p(rows[:, None]) / 2
        log_doubt[rows >= _PLENTY] = 2 * _SURE
        return Warp(log_rate, 0 * self.heights, embedding, log_doubt)

    def warped(self, warp: Warp, x: Encoded, draw: Array | float = 0) -> Array:
        """The coordinates, (N, D + G E), with levels at the standard normal `draw`, (N, G, E)."""
        xp, (count, segments) = namespace(self, warp, x), self.heights.shape
        rate = xp.exp(warp.log_rate)
        log_slope = _BEND_UNIT * xp.cumsum(warp.bends, axis=1)
        rises = self.heights * xp.exp(log_slope - log_slope.mean(axis=1, keepdims=True))
        steps = np.arange(segments, dtype=x.places.dtype)[None, None]
        t, turns = xp.clip(x.places[..., None] - steps, 0, 1), self._turns(log_slope)[None]
        # Corners are rounded near their knots only: a full cubic would blur a step, as in prices.
        ramps = t + t * (1 - t) * (turns[..., :-1] * (1 - t) ** 3 + turns[..., 1:] * t**3)
        ramps -= steps < segments // 2
        beyond = x.places - xp.clip(x.places, 0, segments)
        numbers = (ramps * rises[None]).sum(axis=2) + beyond * self.heights.sum(axis=1)[None]
        places = warp.embedding[x.levels] + xp.exp(warp.log_doubt[x.levels]) * draw
        levels = places * rate[None, count:, None]
        return xp.hstack([numbers * rate[None, :count], levels.reshape(len(numbers), -1)])

    def straightened(self, warp: Warp, x: Array) -> Array:
        """Inputs, (N, D + G), with their numbers warped and their codes as they are."""
        numbers = self.warped(warp, self.encoded(x))[:, : len(self.knots)]
        order = np.r_[np.delete(np.arange(x.shape[1]), self.categories), self.categories].argsort()
        return namespace(numbers).hstack([numbers, x[:, np.array(self.categories, int)]])[:, order]

    def _turns(self, log_slope: Array) -> Array:
        """How much steeper a warp is at each knot, (D, S + 1), than over the segment after it.

        Its slope there is the harmonic mean of both segments', so it has no kink and still rises.
        """
        xp, has_width = namespace(self, log_slope), self.heights > 0
        first = np.diff(_KNOTS).astype(log_slope.dtype)[None] / xp.where(has_width, self.heights, 1)
        turns = xp.tanh(-xp.diff(log_slope + xp.log(first)) / 2)
        return xp.pad(turns * (has_width[:, 1:] & has_width[:, :-1]), ((0, 0), (1, 1)))
