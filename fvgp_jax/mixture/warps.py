"""Choosing a warp under which the values' spread is about the same everywhere."""

import numpy as np

from fvgp_jax.data.levels import Categories, is_category
from fvgp_jax.mixture.measurement import Observations, Tally, ends_abruptly_at
from fvgp_jax.mixture.scales import Scale

# Positive values are warped if they span this factor and their quantile skewness passes this bound
# plus so many standard errors; or, skewed or not, if plenty of them come near 0 and stop there.
_SPAN, _SKEWNESS, _SKEWNESS_SIGMAS = 4, 0.1, 1.5
_PLENTY, _NEAR_ZERO = 100, 0.1  # values, and the ratio of their 5% quantile to their 95% quantile
_FEWEST_NEAR_100 = 5  # values from 99 to 100, and none beyond, that mark percentages
_LARGEST_UNIT = 4  # times the largest values: the warp is then a log over all the data
_MUCH_CENSORED = 0.05  # a share of censored values that hides how far the tail reaches
_SAMPLE, _PAIRS = 4000, 1000  # values among which neighbours are sought, and pairs of them
_FINE = 0.1  # of the spread between neighbours: a smaller step changes a variance by under 0.2%
_WINDOW = 0.1  # the share of the values around a tie over which their density is measured
_FEWEST_TIED = 5  # values in a heap; fewer are equal by chance
_HEAPED = 0.05  # the share of the values that may lie in ties too wide for the latent resolution


def whole_of_shares(values: Tally) -> float:
    """1 for shares and 100 for percentages, if positive values come near that and stop; else 0."""
    low, high = values.quantile([0.01, 0.99])
    if 0 <= 1 - high < (high - low) / 2 and ends_abruptly_at(values.mirrored(), -1):
        return 1
    near = values.between(99, 100).total >= _FEWEST_NEAR_100
    return 100 if near and ends_abruptly_at(values.mirrored(), -100) else 0


def calls_for_log(values: Tally, bins: Observations) -> bool:
    """Whether a mixture of positive values as they are would put mass below 0, or lack a tail."""
    least, low, median, high, most = values.quantile([0.01, 0.05, 0.5, 0.95, 0.99])
    skewed = high + low - 2 * median > (high - low) * (
        _SKEWNESS + _SKEWNESS_SIGMAS / values.total**0.5
    )
    near_zero = values.total >= _PLENTY and low <= _NEAR_ZERO * high
    censored = _censored(bins) > _MUCH_CENSORED * values.total
    return bool(near_zero or ((skewed or censored) and most > _SPAN * least))


def _censored(table: Observations) -> float:
    return table.weights[table.high[:, 0] == np.inf].sum()


def neighbouring_values(
    table: Observations, x: np.ndarray, categories: Categories, lower: float
) -> np.ndarray:
    """Pairs of values above a limit, (2, pairs), at one station or at stations close together."""
    table = table.where(table.middle > lower) if (table.middle > lower).any() else table
    order = np.lexsort((table.middle, table.station))
    below, rng = np.cumsum(table.weights[order]), np.random.default_rng(0)
    size = int(np.clip(np.round(below[-1]), 2, _SAMPLE))
    sample = rng.permutation(
        order[np.searchsorted(below, (np.arange(size) + 0.5) / size * below[-1])]
    )
    at, values = x[table.station[sample]], table.middle[sample]
    numbers = at[:, ~is_category(categories, x.shape[1])]
    numbers = (numbers - numbers.mean(axis=0)[None]) / np.maximum(numbers.std(axis=0), 1e-300)[None]
    # Squared distances, up to a constant per row. Rounded, so that ties fall alike in any units.
    distances = np.round((numbers**2).sum(axis=1)[None] - 2 * numbers[:_PAIRS] @ numbers.T, 9)
    for d in categories:
        distances += at[:_PAIRS, d, None] != at[None, :, d]
    own = np.arange(len(distances))
    distances[own, own] = np.inf
    # Of equally near values each takes the next in the sample, so that they do not all take one.
    nearest = distances == distances.min(axis=1, keepdims=True)
    later = nearest & (np.arange(size)[None] > own[:, None])
    partner = np.where(later.any(axis=1), later.argmax(axis=1), nearest.argmax(axis=1))
    return np.stack([values[own], values[partner]])


def _shift(values: Tally, step: float) -> float:
    """How far a warp reaches below 0, so that values of 0 are a mass in the latent tail."""
    zeros, rest = values.between(0, 0).total, values.where(values.values > 0)
    if not zeros:
        return 0
    return max(float(rest.quantile(zeros / values.total / 2)), step / 2) if rest.total else 1


def fitted_scale(
    table: Observations, pairs: np.ndarray, floor: float, top: float, step: float, *, counts: bool
) -> Scale:
    """The scale whose warp approaches these ends, where they are finite."""
    if np.isinf(floor):
        return Scale.of(step=step)
    values = table.tally()
    above = values._replace(values=values.values - floor)
    origin = floor - (step / 2 if counts else _shift(above, step))
    if np.isfinite(top):
        below = values._replace(values=values.values - top).mirrored()
        return Scale.of(origin, top + _shift(below, step) - origin, bounded=True)
    typical, largest = np.median(pairs) - origin, values.quantile(0.999) - origin
    most = int(np.log2(_LARGEST_UNIT * max(largest / typical, 1)))
    scales = [Scale.of(origin, typical * 2.0**k, step=step * counts) for k in range(most, -5, -1)]
    if _censored(table) > _MUCH_CENSORED * values.total:
        return scales[0]

    def loss(scale: Scale) -> float:
        """Box and Cox's criterion, for latent differences that follow Laplace's distribution."""
        z = scale.to_latent(pairs)
        return np.log(_spread(z) + 1e-300) + np.log(scale.slope(z)).mean()

    return min(scales, key=loss)


def _spread(pairs: np.ndarray) -> float:
    """Of normal values, their standard deviation."""
    return np.abs(pairs[0] - pairs[1]).mean() * np.pi**0.5 / 2


def latent_rounding(
    table: Observations, pairs: np.ndarray, scale: Scale, step: float, lower: float, upper: float
) -> tuple[float, float]:
    """The latent step from which a point counts as a bin, and the resolution of the other points.

    That resolution also covers heaps, such as round wages: a tie is as wide as the stretch that
    its values would fill at the density around it.
    """
    coarse = _FINE * _spread(scale.to_latent(pairs))
    values = table.where(table.exact).tally()
    values = values.where((values.values > lower) & (values.values < upper))
    if len(values.values) < 2:
        return 0, coarse
    z = values._replace(values=scale.to_latent(values.values))
    steps, shares = step / scale.slope(z.values), z.weights / z.total
    if scale.step and shares[steps > coarse].sum() > 0.5:
        return 0, coarse  # bins alone compile faster than bins and points
    levels = (np.cumsum(shares)[None] - shares[None] / 2 + [[-_WINDOW / 2], [_WINDOW / 2]]).clip(
        0, 1
    )
    heaps = shares * np.diff(z.quantile(levels), axis=0)[0] / np.diff(levels, axis=0)[0]
    widths = np.maximum(steps, heaps * (z.weights >= _FEWEST_TIED))
    typical = Tally.of(widths, z.weights, z.rows).quantile(1 - _HEAPED)
    return coarse, min(coarse, float(typical))
