"""What a table of values says about how they were measured: rounding, hard limits and strays."""

from typing import Any, NamedTuple

import numpy as np

from fvgp_jax.data import inputs
from fvgp_jax.mixture.scales import Scale

FEWEST_VALUES = 20  # from which a scale or a stray can be told

# Values pile up on their extreme if it is this many times as common as any of the next three, plus
# this many Poisson standard deviations; and if it holds this share of all values.
_PILE_FACTOR, _PILE_SIGMAS, _PILE_SHARE = 3, 5, 1e-3
_FEWEST = 5  # distinct values, and ties at the extreme, from which a pile can be told
# Strays may make up this share of the values, and one row more if its share is no larger than this.
_STRAY_SHARE, _ROW_SHARE = 2e-3, 0.01
_MISSING = 10 ** np.arange(2, 10) - 1  # ±99, ±999, ...: far out, strays however many they are
# A stray lies beyond the rest by so many times their range, and so many times the span of their ten
# outermost values. The largest value of a Cauchy sample passes the second test 3% of the time.
_GAP_IN_RANGES, _GAP_IN_TAILS, _TAIL = 2, 30, 10
_ABRUPT = 20  # values end abruptly if at most one in so many of those expected lies beyond
_OUTVOTED = 200  # values against which a single one never counts, however near it lies
_EXPECTED = 10  # values that the next count would have had, for its absence to mean a limit
_MOST_PER_ROW = 4  # values that one row is evidence of there, since weights may be a survey's
_MOST_LEVELS = 21  # of a rating
_RARE, _TALLIED = 10, 3  # the count of a rare entry; the rows of a tally for each station and value


class Observations(NamedTuple):
    """A long table. An observation lies between `low` and `high`, which are equal for a point."""

    station: np.ndarray  # (T,)
    low: np.ndarray  # (T, P)
    high: np.ndarray
    weights: np.ndarray  # (T,)
    rows: np.ndarray  # (T,), how many of the user's rows each stands for

    @property
    def exact(self) -> np.ndarray:
        return np.all(self.low == self.high, axis=1)

    @property
    def middle(self) -> np.ndarray:
        """Of single values, (T,)."""
        return middle(self.low[:, 0], self.high[:, 0])

    def where(self, kept: np.ndarray) -> Observations:
        return Observations(*(part[kept] for part in self))

    def tally(self) -> Tally:
        return Tally.of(self.middle, self.weights, self.rows)


def middle(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Of bins. One that is open on one side counts at its other end."""
    return (np.where(np.isinf(low), high, low) + np.where(np.isinf(high), low, high)) / 2


class Tally(NamedTuple):
    """Distinct values in increasing order, their weights, and how many rows hold each; all (U,)."""

    values: np.ndarray
    weights: np.ndarray
    rows: np.ndarray
    most_strays: float  # the weight that may be set aside

    @staticmethod
    def of(values: Any, weights: Any, rows: Any, *, strays: bool = False) -> Tally:
        distinct, which = np.unique(values, return_inverse=True)
        total, most = weights.sum(), 0
        if strays and total >= FEWEST_VALUES:
            most = _STRAY_SHARE * total + max(1, min((weights / rows).max(), _ROW_SHARE * total))
        return Tally(distinct, np.bincount(which, weights), np.bincount(which, rows), most)

    def including(self, table: Observations) -> Tally:
        parts = zip(self[:3], (table.middle, table.weights, table.rows), strict=True)
        return Tally.of(*map(np.concatenate, parts))._replace(most_strays=self.most_strays)

    def where(self, kept: np.ndarray) -> Tally:
        return Tally(self.values[kept], self.weights[kept], self.rows[kept], self.most_strays)

    def between(self, least: float, most: float) -> Tally:
        return self.where((self.values >= least) & (self.values <= most))

    def mirrored(self) -> Tally:
        return Tally(-self.values[::-1], self.weights[::-1], self.rows[::-1], self.most_strays)

    def quantile(self, levels: Any) -> np.ndarray:
        below = np.cumsum(self.weights)
        return self.values[np.searchsorted(below[:-1], np.multiply(levels, below[-1]))]

    @property
    def total(self) -> float:
        return float(self.weights.sum())


def as_counts(table: Observations) -> np.ndarray:
    """Weights scaled so that a station's total is at least its effective size, (Σw)² / Σw²."""
    total, squares = (np.bincount(table.station, table.weights**n) for n in (1, 2))
    return table.weights * np.maximum(1, total / squares)[table.station]


def rows_as_counts(table: Observations) -> np.ndarray:
    """Frequencies as they are. Other weights, such as a survey's, sum to their effective size."""
    weights, totals = table.weights, np.bincount(table.station, table.weights)
    if len(weights) > len(totals) and np.allclose(totals / totals[0], 1, rtol=1e-3):
        return as_counts(table)  # each station's distribution, in shares of one total
    # A table of frequencies has rare entries, or else lists the same few values at each station.
    if (weights % 1 == 0).all() and (
        np.quantile(weights, 0.05) <= _RARE
        or len(weights) >= _TALLIED * max(len(totals), len(np.unique(table.low, axis=0)))
    ):
        return weights
    return weights * (weights.sum() / (weights @ weights))


def rounding_step(low: np.ndarray, high: np.ndarray, given: Any, level: float = 0.5) -> np.ndarray:
    """The resolution of each coordinate, (P,): a quantile of the gaps between distinct values."""
    if given is not None:
        step = np.asarray(inputs.as_floats(given, "resolution"))
        inputs.require_non_negative(step, "resolution")
        if step.shape not in ((), low.shape[1:]):
            raise ValueError(f"resolution has shape {step.shape}. Pass one per coordinate, or one.")
        return np.broadcast_to(step, low.shape[1:])
    widths = (high - low)[np.isfinite(high - low) & (high > low)]
    if widths.size:
        return widths.min(keepdims=True)
    gaps = [np.diff(np.unique(column[np.isfinite(column)])) for column in low.T]
    return np.array([np.quantile(gap, level) if gap.size else 0 for gap in gaps])


def without_far_strays(tally: Tally) -> tuple[float, float]:
    """The range that leaves out a few values far from all others, such as -999; else infinite."""
    return _above_gap(tally), -_above_gap(tally.mirrored())


def _above_gap(tally: Tally) -> float:
    values, few = tally.values, tally.most_strays
    weights = tally.weights * ~(np.isin(np.abs(values), _MISSING) & (few > 0))
    # The rest would start at `first`, and would end before any strays on the other side.
    last = len(values) - 1 - np.searchsorted(np.cumsum(weights[::-1]), few, "right")
    first = 1 + np.flatnonzero(np.cumsum(weights) <= few)
    first = first[first < last]
    gap, tail = values[first] - values[first - 1], values[np.minimum(first + _TAIL, last)]
    far = gap > _GAP_IN_RANGES * (values[last:][:1] - values[first])
    first = first[far & (gap > _GAP_IN_TAILS * (tail - values[first]))]
    return values[first[-1] - 1 : first[-1] + 1].mean() if first.size else -np.inf


def ends_abruptly_at(tally: Tally, bound: float) -> bool:
    """Whether what lies below a bound is at most a few strays, apart from the rest."""
    beyond = tally.values < bound
    weight = tally.weights[beyond].sum()
    if not beyond.any() or beyond.all() or weight > tally.most_strays:
        return not beyond.any()
    rest = tally.where(~beyond)
    edge = rest.quantile(_ABRUPT * weight / rest.total) - rest.values[0]
    lone = weight <= 1 and rest.total >= _OUTVOTED
    return bool(lone or rest.values[0] - tally.values[beyond][-1] > edge)


def pile(tally: Tally) -> float:
    """The least value but for strays, if far more common than chance makes the next; else -inf."""
    before = np.cumsum(tally.weights) - tally.weights
    few = (before <= tally.most_strays) & (_ABRUPT * before <= tally.weights)
    for i in np.flatnonzero((few & (tally.rows >= _FEWEST))[: 1 - _FEWEST]):
        neighbour = tally.weights[i + 1 : i + 4].max()
        by_chance = _PILE_FACTOR * neighbour + _PILE_SIGMAS * neighbour**0.5
        piles_up = tally.weights[i] > max(by_chance, _PILE_SHARE * tally.total)
        if piles_up and ends_abruptly_at(tally, tally.values[i]):
            return tally.values[i]
    return -np.inf


def least_level(tally: Tally) -> float:
    """The least count but for strays, if a geometric tail would have gone on; else -inf."""
    weights = tally.weights
    before = (np.cumsum(weights) - weights)[:-1]
    expected = np.minimum(weights, _MOST_PER_ROW * tally.rows)[:-1] * np.minimum(
        weights[:-1] / weights[1:], 1
    )
    ends = (before <= tally.most_strays) & (expected >= np.maximum(_EXPECTED, _ABRUPT * before))
    return tally.values[ends.argmax()] if ends.any() else -np.inf


def count_step(tally: Tally) -> float:
    """1 for counts, the gap between the levels of a rating, and 0 for other values."""
    if tally.total < FEWEST_VALUES or len(tally.values) < 2:
        return 0

    def multiples(step: float) -> Tally | None:
        fits = Scale.of(step=step).is_possible(tally.values)
        enough = tally.weights[~fits].sum() <= tally.most_strays and fits.sum() > 1
        return tally.where(fits) if enough else None

    whole = multiples(1)
    if whole and ends_abruptly_at(whole, 0) and np.diff(whole.values).min() < 1.5:
        return 1 if whole.values[-1] < 2**31 else 0  # all large floats are whole
    common = tally.values[tally.weights > tally.most_strays]
    step = float(f"{np.diff(common).min():.13g}") if 1 < len(common) <= _MOST_LEVELS else 0
    levels = multiples(step) if step and np.ptp(common) < _MOST_LEVELS * step else None
    rating = levels and np.isfinite([least_level(levels), least_level(levels.mirrored())]).all()
    return step if rating else 0
