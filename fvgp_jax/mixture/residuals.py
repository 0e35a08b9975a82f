"""How far each station's values lie from what is expected there."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from fvgp_jax._base.arrays import Array
from fvgp_jax.mixture.components import FAR_TAIL, Channels, log_normal_mass
from fvgp_jax.mixture.stations import Stations

_FARTHEST = 4.0  # standard deviations at which a residual is cut, so that no outlier dominates


class Residuals(NamedTuple):
    """For each station: the mean residual of its values, and their count. Both (N,).

    `within` is the variance of the values of one station, or 0 if too few are repeated.
    """

    mean: np.ndarray
    count: np.ndarray  # type: ignore[assignment]  # hides tuple.count
    within: float

    @staticmethod
    def of(stations: Stations, mean: np.ndarray, std: np.ndarray) -> Residuals:
        """For single values with these expected moments, (N,)."""
        own, counts, z = _scores(stations, mean, std, 0)
        values, count = z * std[own], np.bincount(own, counts, len(mean))
        means = np.bincount(own, counts * values, len(mean)) / count
        squares = counts @ (values - means[own]) ** 2
        within = squares / (count - 1).sum() if are_repeated(count - 1) else 0
        return Residuals(means, count, float(within))


def are_repeated(repeats: Array) -> bool:
    """Whether stations have enough values after their first, (N,), to judge how alike they are."""
    return bool(2 * repeats.sum() > len(repeats))


def moments_of(fields: Array) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the spread, (N, P) each, of mixtures with these fields, (N, K, C)."""
    log_weights, means, log_variances, _ = map(np.asarray, Channels.of(fields))
    weights = softmax(log_weights, axis=1)
    mean = (weights * means).sum(axis=1)
    spread = np.exp(log_variances) + (means - mean[:, None]) ** 2
    return mean, np.sqrt((weights * spread).sum(axis=1))


def correlation(
    stations: Stations, repeats: Array, mean: np.ndarray, std: np.ndarray
) -> tuple[float, float]:
    """Of two residuals at one station, from expected moments, (N, P); and its standard error.

    `repeats` counts each station's values after the first. Of several coordinates, the highest.
    """
    found = [(0.0, 0.0)]
    for p in range(stations.coordinates):
        own, counts, z = _scores(stations, mean[:, p], std[:, p], p)
        itself = counts * np.minimum(counts, 1)  # the part of a weight's square that is no pair
        terms = counts, counts * z, counts * z**2, itself, itself * z**2
        n, sums, squares, single, singles = (
            np.bincount(own, term, len(mean))[repeats > 0] for term in terms
        )
        parts = n * (sums**2 - singles) / (n**2 - single) / (squares.sum() + 1e-30)
        found.append((float(parts.sum()), float(parts.std() * len(parts) ** 0.5)))
    return max(found)


def discounted(stations: Stations, repeats: Array, mean: np.ndarray, std: np.ndarray) -> Stations:
    """With weights that count a station's values for as many independent ones as they are worth.

    They share what the station has of its own, so they are divided by the design effect.
    """
    effect = (1 + repeats * correlation(stations, repeats, mean, std)[0]).astype(stations.x.dtype)
    points, bins = (
        cells._replace(weights=cells.weights / effect[cells.station, None])
        for cells in (stations.points, stations.bins)
    )
    return replace(stations, points=points, bins=bins)


def _scores(
    stations: Stations, mean: np.ndarray, std: np.ndarray, coordinate: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each observation's station, weight, and residual in standard deviations."""
    (own, values, weights), (of_bins, ends, counts) = (
        cells.entries() for cells in (stations.points, stations.bins)
    )
    z = (values[:, coordinate] - mean[own]) / std[own]
    if len(of_bins):
        z = np.r_[z, _mean_between(*((ends - mean[of_bins, None]) / std[of_bins, None]).T)]
    return np.r_[own, of_bins], np.r_[weights, counts], z.clip(-_FARTHEST, _FARTHEST)


def _mean_between(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Of a standard normal value."""
    low, high = (end.clip(-FAR_TAIL, FAR_TAIL) for end in (low, high))
    log_mass = np.asarray(log_normal_mass(low, high))
    at_low, at_high = (np.exp(np.minimum(-(end**2) / 2 - log_mass, 30)) for end in (low, high))
    return np.clip((at_low - at_high) / np.sqrt(2 * np.pi), low, high)
