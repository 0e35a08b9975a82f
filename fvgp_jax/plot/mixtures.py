"""Pictures of predicted distributions."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fvgp_jax.data.inputs import as_floats, require_count, require_same_order
from fvgp_jax.data.schema import CATEGORY
from fvgp_jax.mixture import Mixture, MixtureFit, Scores, Stations
from fvgp_jax.mixture.scores import LEVELS, require_one
from fvgp_jax.plot.axes import given_or_new, shown
from fvgp_jax.plot.slices import Slice

_ROUNDS, _SPLIT, _PIECES = 10, 32, 7  # so a mode may be 8⁻¹⁰ of a segment wide
_MOST_BARS = 80  # of counts; beyond that, evenly spaced ones are drawn
_MOST_DOTS = 2000  # stations on a map; more would hide it


def distribution(
    dist: Mixture,
    values: Any = None,
    *,
    weights: Any = None,
    bins: Any = 40,
    ax: Axes | None = None,
) -> Axes:
    """The density predicted for one location, over a histogram of the values observed there.

    Counts get a bar for each probability, and a mass on a limit gets a dotted line.

    Args:
        dist: One distribution, as `predict_mixture(fitted, x_new)[i]`.
        values, weights: Observations, (T,), and how often each was seen.
        bins: Their number, or their edges.
    """
    if values is None and weights is not None:
        raise ValueError("weights belong to values. Pass those too, or neither.")
    require_same_order(values=values, weights=weights)
    dist, ax = require_one(dist), given_or_new(ax)
    step = _step(dist)
    edges = _edges(dist, bins, step)
    limits = [] if step else [float(end) for end in (dist.lower, dist.upper) if np.isfinite(end)]
    masses = {limit: mass for limit in limits if (mass := float(dist.pmf(limit))) > 0}
    if values is not None:
        values = np.ravel(as_floats(values, "values"))
        weights = np.ones(len(values)) if weights is None else as_floats(weights, "weights")
        weights = np.where(np.isnan(values), 0, np.ravel(weights))  # a missing value is no value
        counts, _ = np.histogram(values, edges, weights=weights * ~np.isin(values, list(masses)))
        heights = counts / weights.sum() / np.diff(edges) * (step or 1)
        ax.stairs(heights, edges, fill=True, color="0.82", label="observed")
    low, high = np.clip(edges[[0, -1]], float(dist.lower), float(dist.upper))
    if step:
        first, last = np.ceil(low / step - 1e-6), np.floor(high / step + 1e-6)
        stride = max(np.ceil((last - first + 1) / _MOST_BARS), 1)
        y = step * np.arange(first, last + 1, stride)
        ax.bar(y, dist.pmf(y), 0.4 * step * stride, color="C0", label="predicted")
        if step.is_integer():
            ax.locator_params("x", integer=True)
    else:
        ax.plot(*_density_line(dist, low, high), color="C0", label="predicted")
    for limit, mass in masses.items():
        ax.axvline(limit, color="C0", linestyle=":", label=f"{mass:.0%} exactly at {limit:g}")
    ax.set(xlabel="value", ylabel="probability" if step else "density")
    return ax


def _step(dist: Mixture) -> float:
    """The gap between counts; 0 for other values."""
    return 0.0 if dist.scale is None else float(dist.scale.step)


def _edges(dist: Mixture, bins: Any, step: float) -> np.ndarray:
    """The given edges, or even ones over the distribution. Each holds equally many counts."""
    if (edges := np.asarray(as_floats(bins, "bins"))).ndim:
        return edges
    count, (low, high) = require_count(bins, "bins"), map(float, dist.interval(0.996))
    if step:
        width = step * np.ceil((high - low + step) / step / count - 1e-6)
        return np.arange(low - step / 2, high + width, width)
    return np.linspace(low, high if high > low else low + 1, count + 1)


def _density_line(dist: Mixture, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """Points strictly between the ends, and the density there. No mode is too narrow for them.

    Each round splits the segments whose area is furthest from the probability that they span.
    """

    def evaluated(y: np.ndarray) -> np.ndarray:
        y = y.astype(ends.dtype).clip(*np.nextafter(ends, ends[::-1]))  # an end may hold a mass
        return np.array([y, dist.pdf(y), dist.cdf(y)])

    ends = np.array([low, high], dist.weights.dtype)
    shares = np.arange(1, _PIECES + 1) / (_PIECES + 1)
    points = evaluated(np.linspace(low + 1e-6 * (high - low), high, _SPLIT * _PIECES))
    for _ in range(_ROUNDS):
        y, density, cdf = points
        error = np.abs(np.diff(y) * (density[1:] + density[:-1]) / 2 - np.diff(cdf))
        worst = np.argsort(error)[-_SPLIT:, None]
        points = np.hstack([points, evaluated(np.ravel(y[worst] + np.diff(y)[worst] * shares))])
        points = points[:, np.argsort(points[0])]
    return points[0], points[1]


def centiles(
    fitted: MixtureFit,
    along: Hashable = None,
    stations: Stations | None = None,
    *,
    at: Mapping[Any, Any] | None = None,
    levels: Any = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97),
    ax: Axes | None = None,
) -> Axes:
    """Quantiles of the predicted distribution along one input, with the others held still.

    Args:
        along: The input's name or number; needed if there are several.
        stations: Observations to draw. With other inputs, only those of the levels named in `at`
            are drawn, and of these the fifth that is nearest to where the inputs are held.
        at: Values for other inputs, by name or number. The rest are at their median, or at their
            most common level.
        levels: Of the quantiles, between 0 and 1.
    """
    cut = Slice.of(fitted, None if along is None else [along], 1, at, 200)
    levels = np.sort(np.ravel(as_floats(levels, "levels")))
    if not levels.size or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"levels must lie between 0 and 1, not be {levels}. For 97%, pass 0.97.")
    if not isinstance(dist := cut.predicted, Mixture):
        raise ValueError("Values with several coordinates have no centiles. Use statistic_map.")
    column, ax = cut.columns[cut.free[0]], given_or_new(ax)
    grid, are_levels = shown(cut.grid[0], column), column.kind == CATEGORY
    if stations is not None:
        x, y = cut.nearby(stations)
        jitter = np.random.default_rng(0).uniform(-0.3, 0.3, (2, len(x)))  # of levels and counts
        x = shown(x, column) + jitter[0] if are_levels else shown(x, column)
        y = y + _step(dist) * jitter[1]
        ax.plot(x, y, ".", color="0.65", markersize=2, label="observed", rasterized=True)
    curves = np.asarray(dist.quantiles(levels))
    if are_levels:  # a bar across each level's dots
        grid = np.ravel(grid[:, None] + [np.nan, -0.3, 0.3])
        curves = np.repeat(curves, 3, axis=1)
    for level, curve in zip(levels, curves, strict=True):
        ax.plot(grid, curve, linewidth=1 + (level == 0.5), label=f"{100 * level:g}%", color="C0")
    for end in np.unique(curves[:, -1]):  # curves of counts may end together
        names = ", ".join(f"{100 * level:g}" for level in levels[curves[:, -1] == end])
        ax.text(grid[-1], end, f" {names}%", va="center", size="x-small", color="C0")
    ax.margins(x=0.08)
    ax.set_ylabel(str(*fitted.schema.outputs) or "value", parse_math=False)
    cut.label(ax)
    return ax


def statistic_map(
    fitted: MixtureFit,
    statistic: Callable[[Any], Any],
    over: Sequence[Hashable] | None = None,
    *,
    at: Mapping[Any, Any] | None = None,
    label: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Any statistic of the predicted distribution over two inputs, with the stations as dots.

    Args:
        statistic: From the distributions at M points to (M,), as `lambda dist: dist.sf(30)`.
        over: The two inputs' names or numbers; needed if there are more.
        at: Values for other inputs, as for `centiles`.
        label: Of the colour bar.
    """
    if not callable(statistic):
        raise TypeError("statistic must be a function, such as lambda dist: dist.mean.")
    cut = Slice.of(fitted, over, 2, at, 60)
    image = np.asarray(statistic(cut.predicted))
    if image.shape != (cut.grid[0].size,):
        raise ValueError(
            f"statistic gave shape {image.shape} for {cut.grid[0].size} distributions. "
            "Return one number for each."
        )
    ax, columns = given_or_new(ax), [cut.columns[i] for i in cut.free]
    grid = map(shown, cut.grid, columns, strict=True)
    mesh = ax.pcolormesh(*grid, image.reshape(cut.grid[0].shape), rasterized=True)
    ax.figure.colorbar(mesh, ax=ax).set_label(label, parse_math=False)
    seen = np.unique(cut.x[:, cut.free], axis=0)
    seen = np.random.default_rng(0).permutation(seen)[:_MOST_DOTS]
    ax.plot(*map(shown, seen.T, columns, strict=True), "k.", markersize=1.5, alpha=0.4)
    cut.label(ax)
    return ax


def calibration(scores: Scores, *, ax: Axes | None = None) -> Axes:
    """The share of held-out values below each predicted quantile; the diagonal is perfect."""
    if scores.pit is None:
        raise ValueError("These scores are of vector values, which have no quantiles.")
    ax = given_or_new(ax, figsize=(4, 4))
    band = np.quantile(scores.pit, [0.1, 0.9], axis=0)
    ax.fill_between(LEVELS, band[0], band[1], alpha=0.25, linewidth=0, label="80% of stations")
    ax.plot(LEVELS, scores.pit.mean(axis=0), label="all stations")
    ax.plot([0, 1], [0, 1], "k--", linewidth=1)
    ax.set(xlabel="predicted quantile", ylabel="share of values below", aspect="equal")
    ax.legend(frameon=False)
    return ax
