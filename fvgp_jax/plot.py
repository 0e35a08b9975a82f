"""Pictures of fits; needs the `plot` extra. Each function takes or makes axes, and returns them."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import FixedLocator, MaxNLocator

from fvgp_jax._base.arrays import on_host
from fvgp_jax.data.inputs import as_floats, as_new_inputs, read_new, require_same_order
from fvgp_jax.data.levels import first_rows
from fvgp_jax.data.schema import CATEGORY, DURATION, TIME, Column, duration_unit
from fvgp_jax.data.tables import Table
from fvgp_jax.inference import Posterior, predict
from fvgp_jax.inference.posterior import solved
from fvgp_jax.mixture import Mixture, Scores
from fvgp_jax.mixture.scores import LEVELS, require_one
from fvgp_jax.training import Samples
from fvgp_jax.training.entries import entry_names

_Z_95 = 1.96  # standard deviations on each side that hold 95% of a normal distribution
_LEVEL_TICKS = 20  # the most levels that an axis names
_LOG_AXIS = 30  # a trace that spans this factor is unreadable on a linear axis


def _axes(ax: Any, *grid: int, **options: Any) -> Any:
    if ax is not None:
        return ax
    from matplotlib.pyplot import subplots

    return subplots(*grid, layout="constrained", **options)[1]


def distribution(
    dist: Mixture,
    values: Any = None,
    *,
    weights: Any = None,
    bins: Any = 40,
    ax: Axes | None = None,
) -> Axes:
    """The density predicted for one location, over a histogram of the values observed there.

    Args:
        dist: One distribution, as `predict_mixture(fitted, x_new)[i]`.
        values, weights: Observations, (T,), and how often each was seen.
        bins: Their number, or their edges.
    """
    if values is None and weights is not None:
        raise ValueError("weights belong to values. Pass those too, or neither.")
    require_same_order(values=values, weights=weights)
    dist, ax = require_one(dist), _axes(ax)
    edges = np.asarray(as_floats(bins, "bins"))
    if not edges.ndim:
        low, high = np.asarray(dist.quantile([0.002, 0.998]))
        edges = np.linspace(low, high, int(bins) + 1)
    limits = [float(limit) for limit in (dist.lower, dist.upper) if np.isfinite(float(limit))]
    if values is not None:
        values = np.ravel(as_floats(values, "values"))
        weights = np.ones(len(values)) if weights is None else as_floats(weights, "weights")
        weights = np.where(np.isnan(values), 0, np.ravel(weights))  # a missing value is no value
        counts, _ = np.histogram(values, edges, weights=weights * ~np.isin(values, limits))
        heights = counts / weights.sum() / np.diff(edges)
        ax.stairs(heights, edges, fill=True, color="0.82", label="observed")
    grid = np.linspace(edges[0], edges[-1], 402)[1:-1]
    ax.plot(grid, np.exp(dist.log_prob(grid)), color="C0", label="predicted")
    for limit in limits:
        mass = np.exp(dist.log_prob(limit)).item()
        ax.axvline(limit, color="C0", linestyle=":", label=f"{mass:.0%} exactly at {limit:g}")
    ax.set(xlabel="value", ylabel="density")
    return ax


def _observed(post: Posterior, dimension: int) -> tuple[np.ndarray, np.ndarray, tuple[Column, ...]]:
    data = on_host(solved(post).data)
    if data.x.shape[1] - bool(data.schema.outputs) != dimension:
        raise ValueError(f"This plot needs x of shape (N, {dimension}), not {data.x.shape}.")
    x, y = np.asarray(data.x)[data.valid], np.asarray(data.y)[data.valid]
    return x, y, tuple(map(_with_places, data.schema.of_width(dimension), x.T, strict=True))


def _with_places(column: Column, codes: np.ndarray) -> Column:
    """The column with a level for each of the codes: some may have come as plain numbers."""
    return column.including(codes[~np.isin(codes, column.codes.astype(codes.dtype))].tolist())


def _around(values: np.ndarray, column: Column, count: int) -> np.ndarray:
    if column.kind == CATEGORY:
        return column.codes.astype(values.dtype)
    margin = 0.05 * (np.ptp(values) or 1)
    return np.linspace(values.min() - margin, values.max() + margin, count)


def _shown(values: np.ndarray, column: Column) -> np.ndarray:
    """Numbers as an axis takes them: times as times, and levels side by side."""
    if column.kind == CATEGORY:
        return np.asarray(first_rows(values, column.codes.astype(values.dtype)))
    return np.round(values * 1e6).astype("datetime64[us]") if column.kind == TIME else values


def _label(axis: Any, column: Column, otherwise: str) -> None:
    name = column.name if isinstance(column.name, str) else otherwise
    axis.set_label_text(name, parse_math=False)
    if column.kind == TIME:
        axis.set_major_locator(locator := AutoDateLocator(column.tzinfo, minticks=3, maxticks=7))
        axis.set_major_formatter(ConciseDateFormatter(locator, column.tzinfo))
    elif column.kind == CATEGORY:
        places = range(0, len(column.levels), -(-len(column.levels) // _LEVEL_TICKS))
        names = [v if isinstance(v, str) else f"{v:.15g}" for v in column.levels[:: places.step]]
        axis.set_ticks(places, names, parse_math=False)
    elif column.kind == DURATION:
        low, high = axis.get_view_interval()
        size, unit = duration_unit(high - low)
        ticks = size * np.asarray(MaxNLocator(4).tick_values(low / size, high / size))
        axis.set_major_locator(FixedLocator(ticks.tolist()))
        axis.set_major_formatter(lambda seconds, _: f"{seconds / size:g} {unit}")


def curve(
    post: Posterior, x_new: Any = None, *, with_noise: bool = False, ax: Axes | None = None
) -> Axes:
    """A fit in one dimension: data, mean and 95% band, at `x_new`, (M,), or around the data.

    Data with several outputs gets a curve for each. A category gets an error bar for each level.
    """
    (x, y, (column,)), schema = _observed(post, 1), post.data.schema
    grid = _around(x[:, 0], column, 1000)
    if x_new is not None:
        grid = np.sort(np.ravel(as_new_inputs(x_new, x[:, :1], schema)))
        (given,) = read_new(x_new, "x_new", 1, schema).schema.of_width(1)
        column = _with_places(column.including(given.levels), grid)
    got = predict(post, Table(grid[:, None], schema), with_noise=with_noise)
    means, variances = (np.reshape(part, (len(grid), -1)).T for part in (got.mean, got.variance))
    ax, several, grid = _axes(ax), bool(schema.outputs), _shown(grid, column)
    for i, (mean, variance) in enumerate(zip(means, variances, strict=True)):
        own = x[:, -1] == i if several else slice(None)
        names = (None, str(schema.outputs[i]), None) if several else ("data", "mean", "95%")
        (dots,) = ax.plot(_shown(x[own, 0], column), y[own], ".", color="0.3", markersize=3)
        (line,) = ax.plot(grid, mean, "o" if column.kind == CATEGORY else "-")
        band, colour = _Z_95 * np.sqrt(variance), line.get_color()
        fill, width = (ax.vlines, 6) if column.kind == CATEGORY else (ax.fill_between, 0)
        area = fill(grid, mean - band, mean + band, color=colour, alpha=0.25, linewidth=width)
        dots.set_color(colour if several else "0.3")
        for artist, name in zip((dots, line, area), names, strict=True):
            artist.set_label(name and name.replace("$", r"\$"))
    _label(ax.xaxis, column, "x")
    return ax


def surface(post: Posterior, *, axes: Any = None) -> Any:
    """A fit in two dimensions, on two axes: the mean, and the standard deviation with the data."""
    x, _, columns = _observed(post, 2)
    if post.data.schema.outputs:
        raise ValueError("This plot shows one output, and the data has several.")
    axes = _axes(axes, 1, 2, figsize=(9, 3.6))
    grid = np.meshgrid(_around(x[:, 0], columns[0], 100), _around(x[:, 1], columns[1], 100))
    got = predict(post, Table(np.column_stack([part.ravel() for part in grid]), post.data.schema))
    panels = (got.mean, "mean", "viridis"), (got.std, "standard deviation", "magma_r")
    for ax, (values, title, colours) in zip(axes, panels, strict=True):
        image = np.reshape(values, grid[0].shape)
        mesh = ax.pcolormesh(
            *map(_shown, grid, columns, strict=True), image, cmap=colours, rasterized=True
        )
        ax.figure.colorbar(mesh, ax=ax)
        ax.set_title(title)
        _label(ax.xaxis, columns[0], "x[0]")
        _label(ax.yaxis, columns[1], "x[1]")
    axes[1].plot(*map(_shown, x.T, columns, strict=True), "k.", markersize=2)
    return axes


def calibration(scores: Scores, *, ax: Axes | None = None) -> Axes:
    """The share of held-out values below each predicted quantile; the diagonal is perfect."""
    if scores.pit is None:
        raise ValueError("These scores are of vector values, which have no quantiles.")
    ax = _axes(ax, figsize=(4, 4))
    band = np.quantile(scores.pit, [0.1, 0.9], axis=0)
    ax.fill_between(LEVELS, band[0], band[1], alpha=0.25, linewidth=0, label="80% of stations")
    ax.plot(LEVELS, scores.pit.mean(axis=0), label="all stations")
    ax.plot([0, 1], [0, 1], "k--", linewidth=1)
    ax.set(xlabel="predicted quantile", ylabel="share of values below", aspect="equal")
    ax.legend(frameon=False)
    return ax


def traces(samples: Samples, *, axes: Any = None) -> Any:
    """Every chain of every parameter that moves, one parameter on each of the axes."""
    series = [
        (name, chains)
        for path, leaf in jax.tree.leaves_with_path(on_host(samples.params))
        for name, chains in zip(
            entry_names(path, leaf.shape[2:]), leaf.reshape(*leaf.shape[:2], -1).T, strict=True
        )
        if np.ptp(chains) > 0
    ]
    axes = np.ravel(_axes(axes, len(series), sharex=True, figsize=(7, 0.6 + 1.1 * len(series))))
    for ax, (name, chains) in zip(axes, series, strict=True):
        ax.plot(chains, linewidth=0.5)
        ax.set_yscale("log" if 0 < _LOG_AXIS * chains.min() < chains.max() else "linear")
        ax.set_ylabel(name, parse_math=False, rotation=0, ha="right", va="center")
    axes[-1].set_xlabel("draw")
    return axes
