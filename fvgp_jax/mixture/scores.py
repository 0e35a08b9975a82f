"""Checking a fit: scores and calibration on stations that it has not seen."""

from typing import Any, NamedTuple

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, on_host
from fvgp_jax._base.padding import capacity, pad_rows
from fvgp_jax._base.progress import progress
from fvgp_jax._base.pytrees import take
from fvgp_jax.data import inputs
from fvgp_jax.data.tables import Table
from fvgp_jax.mixture.arguments import closed_above
from fvgp_jax.mixture.cells import Cells
from fvgp_jax.mixture.distribution import Mixture
from fvgp_jax.mixture.fitted import MixtureFit
from fvgp_jax.mixture.fitting import fit_mixture
from fvgp_jax.mixture.measurement import middle
from fvgp_jax.mixture.prediction import predict_mixture
from fvgp_jax.mixture.scales import Scale
from fvgp_jax.mixture.stations import Stations
from fvgp_jax.mixture.vector import VectorMixture

LEVELS = np.linspace(0, 1, 201)
_BELOW_ALL = 1e-12  # a level under whose quantile the CDF has no area to speak of


class Scores(NamedTuple):
    """Means over the values of each station. Lower is better. Vector values have only `log_loss`.

    Attributes:
        log_loss: (N,), minus the log density; for a bin or a limit, minus the log mass.
        crps: (N,), in the units of the values. A bin counts at its middle.
        pit: (N, 201), the share of values below the predicted quantile at each of 201 even
            levels from 0 to 1. Calibrated predictions give back the levels. A rounded value, a
            bin or a point mass is spread evenly over the levels that it covers. That is the
            randomised PIT, averaged over its randomness.
        counts: (N,), the number of values at each station.
    """

    log_loss: np.ndarray
    crps: Any = None
    pit: Any = None
    counts: Any = None

    def __repr__(self) -> str:
        shown = (f"{name}={getattr(self, name)}" for name in ("log_loss", "crps", "counts"))
        return f"Scores({', '.join(shown)})"

    def mean(self, per: str = "value") -> Scores:
        """Over all stations, with each "value" or each "station" alike. `counts` is summed."""
        if per not in ("value", "station"):
            raise ValueError(f"per must be 'value' or 'station', not {per!r}.")
        weights = self.counts if per == "value" else None
        means = jax.tree.map(lambda a: np.average(a, 0, weights), self._replace(counts=None))
        return means._replace(counts=None if self.counts is None else self.counts.sum())

    def coverage(self, level: float, per: str = "station") -> float:
        """The share of values inside the central intervals of this level; `per` as for `mean`."""
        if self.pit is None or not 0 < level < 1:
            raise ValueError("coverage needs single values, and a level between 0 and 1.")
        pit = self.mean(per).pit if self.pit.ndim > 1 else self.pit
        low, high = np.interp([(1 - level) / 2, (1 + level) / 2], LEVELS, pit)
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
        log_prob = dist[points.station].log_prob(points.values.transpose(2, 0, 1))
        return Scores(-mean(points, log_prob), counts=count)
    parts = []
    for cells in (c for c in (padded.points, padded.bins) if len(c.station)):
        here, ends = dist[cells.station], np.asarray(cells.values)
        low, high = ends[:, 0].T, ends[:, -1].T
        y = middle(low, high)
        if cells is padded.points:
            scale = here.scale or Scale.of(dtype=y.dtype)
            low, high = scale.recorded_as(y, stations.resolution[0], here.lower, here.upper)
        log_below, log_mass = np.asarray(
            here._log_masses(np.stack([np.full_like(low, -np.inf), low]), np.stack([low, high]))
        )
        below = np.where(low <= here.lower, 0, np.exp(log_below))
        log_score = here.log_prob(y) if cells is padded.points else log_mass
        pit = _pit(cells, below.T, np.exp(log_mass).T, size) / count[:, None]
        parts.append(Scores(-mean(cells, log_score), mean(cells, here.crps(y)), pit))
    return jax.tree.map(lambda *terms: sum(terms[1:], terms[0]), *parts)._replace(counts=count)


def _pit(cells: Cells, below: np.ndarray, mass: np.ndarray, size: int) -> np.ndarray:
    """The weight under each level, (size, 201), of entries that cover `mass` from `below` on."""
    row, column = np.nonzero(cells.weights)
    start, weights = cells.station[row] * np.int64(len(LEVELS)), cells.weights[row, column]
    below, mass = below[row, column], mass[row, column]
    # An entry counts in full from the level `full` on, and in part at those from `first` to there.
    full = np.searchsorted(LEVELS, below + mass).clip(1, len(LEVELS) - 1)
    first = np.minimum(np.searchsorted(LEVELS, below, "right"), full)
    pit = np.bincount(start + full, weights, size * len(LEVELS)).reshape(size, -1)
    np.cumsum(pit, axis=1, out=pit)
    entry = np.repeat(np.arange(len(row)), full - first)
    level = np.arange(len(entry)) + (full - np.cumsum(full - first))[entry]
    share = (LEVELS[level] - below[entry]) / mass[entry]
    np.add.at(pit.ravel(), start[entry] + level, weights[entry] * share)
    return pit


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
    dist = require_one(dist)
    stations = Stations.from_samples(np.zeros(len(values)), values, weights=weights, scale="real")
    _, y, mass = stations.points.entries()
    y, size = y[:, 0], capacity(len(y) + 2)

    def area(levels: np.ndarray) -> np.ndarray:  # under the quantile function, from 0 to each level
        inner = (levels > 0) & (levels < 1)
        q = dist.quantile(
            pad_rows(np.r_[_BELOW_ALL, np.where(inner, levels, 0.5)], size, repeat=True)
        )
        # The CRPS at q has the slope 2 cdf(q) - 1, which gives the area under the CDF up to q.
        q, twice = np.asarray(q)[: len(levels) + 1], np.asarray(dist.crps(q) + q)[: len(levels) + 1]
        return np.where(
            inner, levels * q[1:] - (twice[1:] - twice[0]) / 2, levels * float(dist.mean)
        )

    steps = np.r_[0, np.cumsum(mass[:-1]) / mass.sum(), 1].clip(0, 1)
    crossing = np.asarray(dist.cdf(pad_rows(y, size)))[: len(y)].clip(steps[:-1], steps[1:])
    ends = area(steps)
    # Each value y covers a step of levels, and the quantile function passes y at `crossing`.
    gaps = y * (2 * crossing - steps[:-1] - steps[1:]) + ends[:-1] + ends[1:] - 2 * area(crossing)
    return float(gaps.sum())


def histogram_kl(dist: Mixture, counts: Any, edges: Any) -> float:
    """KL(observed ‖ predicted) over the bins of a histogram, for one distribution, `dist[i]`."""
    dist = require_one(dist)
    _, ends, counts = Stations.from_histograms([0], [(counts, edges)], scale="real").bins.entries()
    if dist.scale and dist.scale.step:
        last = closed_above(np.asarray(inputs.as_floats(edges, "edges")).ravel())[-2:]
        ends[ends[:, 0] == last[0], 1] = last[1]
    share = counts / counts.sum()
    return float(share @ (np.log(share) - np.asarray(dist._log_masses(*ends.T))))
