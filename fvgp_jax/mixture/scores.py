"""Checking a fit: scores and calibration on stations that it has not seen."""

from typing import Any, NamedTuple

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, on_host
from fvgp_jax._base.padding import capacity, pad_rows
from fvgp_jax._base.precision import jit
from fvgp_jax._base.progress import progress
from fvgp_jax._base.pytrees import take
from fvgp_jax._base.threads import imported
from fvgp_jax.data import inputs
from fvgp_jax.data.tables import Table
from fvgp_jax.mixture.cells import Cells
from fvgp_jax.mixture.components import FAR_TAIL, log_normal_mass
from fvgp_jax.mixture.distribution import Mixture
from fvgp_jax.mixture.fitting import MixtureFit, fit_mixture
from fvgp_jax.mixture.prediction import predict_mixture
from fvgp_jax.mixture.stations import Stations
from fvgp_jax.mixture.vector import VectorMixture

LEVELS = np.linspace(0, 1, 201)


class Scores(NamedTuple):
    """Means over the values of each station. Lower is better. Vector values have only `log_loss`.

    Attributes:
        log_loss: (N,), minus the log density; for a bin or a limit, minus the log mass.
        crps: (N,), in the units of the values. A bin counts at its middle.
        pit: (N, 201), the share of values below the predicted quantile at each of 201 even
            levels from 0 to 1. Calibrated predictions give back the levels. A rounded value, a
            bin or a point mass is spread evenly over the levels that it covers.
    """

    log_loss: np.ndarray
    crps: Any = None
    pit: Any = None

    def coverage(self, level: float) -> float:
        """The share of values inside the central intervals of this level, over all stations."""
        if self.pit is None or not 0 < level < 1:
            raise ValueError("coverage needs single values, and a level between 0 and 1.")
        low, high = np.interp([(1 - level) / 2, (1 + level) / 2], LEVELS, self.pit.mean(axis=0))
        return float(high - low)


def score_mixture(predicted: MixtureFit | Mixture | VectorMixture, stations: Stations) -> Scores:
    """Score a fit, or the distributions already predicted at `stations.x`, on the stations."""
    stations, size = on_host(stations), len(stations.x)
    if isinstance(predicted, MixtureFit):
        stations = stations.continuing(predicted.schema, predicted.x, "stations")
        predicted = predict_mixture(predicted, Table(stations.x, stations.schema))
    dist = on_host(predicted)
    if (
        dist.weights.shape[:-1] != (size,)
        or np.size(dist.component_means) != dist.weights.size * stations.coordinates
    ):
        raise ValueError(
            f"The predicted means have shape {dist.component_means.shape}, but there are {size} "
            f"stations with {stations.coordinates} coordinates."
        )
    if not stations.valid.all():  # a member of a stack, with its padding
        return score_mixture(dist[stations.valid], stations.subset(stations.valid))
    count, padded = stations.moments().count, stations.at_capacity()

    def mean(cells: Cells, values: Array) -> np.ndarray:
        weighted = np.where(cells.weights > 0, np.asarray(values).T, 0) * cells.weights
        return np.asarray(cells.total(weighted.sum(axis=1), len(padded.x))[:size] / count)

    if isinstance(dist, VectorMixture):
        points = padded.points
        return Scores(
            -mean(points, dist[points.station].log_prob(points.values.transpose(2, 0, 1)))
        )
    parts = []
    for cells in (c for c in (padded.points, padded.bins) if len(c.station)):
        here, ends = dist[cells.station], np.asarray(cells.values)
        low, high = ends[:, 0].T, ends[:, -1].T
        middle = (np.where(np.isinf(low), high, low) + np.where(np.isinf(high), low, high)) / 2
        if cells is padded.points:
            log_score = here.log_prob(middle)
            low, high = low - stations.resolution / 2, high + stations.resolution / 2
        else:
            log_score = _log_mass(here, low, high)
        below = np.where(low <= dist.lower, 0, here.cdf(low))
        width = np.maximum(np.asarray(here.cdf(high)) - below, 1e-12)  # we divide by it
        pit = [mean(cells, ((level - below) / width).clip(0, 1)) for level in LEVELS]
        parts.append(
            Scores(-mean(cells, log_score), mean(cells, here.crps(middle)), np.transpose(pit))
        )
    return jax.tree.map(lambda *terms: sum(terms), *parts)


@jit
def _log_mass(dist: Mixture, low: Array, high: Array) -> Array:
    """Of intervals, (..., M); one that reaches a limit includes the mass on it."""
    xp = jax.numpy
    outside = (high < dist.lower) | (low > dist.upper)
    ends = xp.where(low <= dist.lower, -np.inf, low), xp.where(high >= dist.upper, np.inf, high)
    with jax.numpy_rank_promotion("allow"):
        z = (
            (end[..., None] - dist.component_means) / dist.component_variances**0.5 for end in ends
        )
        a, b = (end.clip(-FAR_TAIL, FAR_TAIL) for end in z)
        return xp.where(outside, -np.inf, jax.nn.logsumexp(log_normal_mass(a, b), -1, dist.weights))


def cross_validate(
    stations: Stations, components: int | None = None, *, folds: int = 5, **options: Any
) -> Scores:
    """Score every station by a fit that did not see it. The rest is passed to `fit_mixture`.

    The stations are dealt into `folds` groups in a fixed pseudo-random order.
    """
    size = len(stations.x)
    if inputs.require_count(folds, "folds", least=2) > size:
        raise ValueError(f"folds is {folds}, but there are only {size} stations.")
    groups, parts = np.array_split(np.random.default_rng(0).permutation(size), folds), []
    with progress(folds, "cross-validating") as bar:
        for group in groups:
            fitted = fit_mixture(
                stations.subset(np.setdiff1d(range(size), group)), components, **options
            )
            parts.append(score_mixture(fitted, stations.subset(group)))
            bar.update()
    return take(
        jax.tree.map(lambda *a: np.concatenate(a), *parts), np.concatenate(groups).argsort()
    )


def require_one(dist: Mixture) -> Mixture:
    """The distribution at one location, with arrays (K,)."""
    if not isinstance(dist, Mixture) or dist.weights.size != dist.weights.shape[-1]:
        raise ValueError("dist must be the Mixture at one location. Pick one, as in dist[i].")
    return on_host(dist)[(0,) * (dist.weights.ndim - 1)]


def wasserstein(dist: Mixture, values: Any, weights: Any = None) -> float:
    """The Wasserstein-1 distance from one distribution, `dist[i]`, to observed values, (T,)."""
    ndtr = imported("scipy.special").ndtr
    dist, plain = require_one(dist), {"lower": -np.inf, "upper": np.inf}
    cells = Stations.from_samples(np.zeros(len(values)), values, weights=weights, **plain).points
    y, mass = (part.ravel()[cells.weights.ravel() > 0] for part in (cells.values, cells.weights))
    std, size = dist.component_variances**0.5, capacity(len(y) + 1)

    def integral(t: Array | float) -> Array:  # of the unclipped CDF
        z = np.maximum((np.asarray(t)[..., None] - dist.component_means) / std, -FAR_TAIL)
        return (z * ndtr(z) + np.exp(-(z**2) / 2) / (2 * np.pi) ** 0.5) @ (dist.weights * std)

    def area(levels: np.ndarray) -> np.ndarray:  # under the quantile function, from 0 to each level
        inner = (levels > 0) & (levels < 1)
        q = np.asarray(dist.quantile(pad_rows(np.where(inner, levels, 0.5), size)))[: len(levels)]
        return np.where(
            inner, levels * q - integral(q) + integral(dist.lower), levels * float(dist.mean)
        )

    steps = np.r_[0, np.cumsum(mass[:-1]) / mass.sum(), 1].clip(0, 1)
    crossing = np.asarray(dist.cdf(pad_rows(y, size)))[: len(y)].clip(steps[:-1], steps[1:])
    ends = area(steps)
    # Each value y covers a step of levels, and the quantile function passes y at `crossing`.
    gaps = y * (2 * crossing - steps[:-1] - steps[1:]) + ends[:-1] + ends[1:] - 2 * area(crossing)
    return float(gaps.sum())


def histogram_kl(dist: Mixture, counts: Any, edges: Any) -> float:
    """KL(observed ‖ predicted) over the bins of a histogram, for one distribution, `dist[i]`."""
    bins = Stations.from_histograms([0], [(counts, edges)]).bins
    share, (low, high) = bins.weights / bins.weights.sum(), bins.values.transpose(1, 0, 2)
    log_mass = np.asarray(_log_mass(require_one(dist), low, high))[share > 0]
    return float(share[share > 0] @ (np.log(share[share > 0]) - log_mass))
