"""Pictures of a GP and of its parameters."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes

from fvgp_jax._base.arrays import on_host
from fvgp_jax.data.inputs import as_new_inputs, read_new
from fvgp_jax.data.schema import CATEGORY, Column
from fvgp_jax.data.tables import Table
from fvgp_jax.inference import Posterior, predict
from fvgp_jax.inference.posterior import solved
from fvgp_jax.likelihoods.family import identity
from fvgp_jax.plot.axes import around, given_or_new, label_axis, shown, with_places
from fvgp_jax.training import Samples
from fvgp_jax.training.entries import entry_names

_Z_95 = 1.96  # standard deviations on each side that hold 95% of a normal distribution
_LOG_AXIS = 30  # a trace that spans this factor is unreadable on a linear axis


def _observed(post: Posterior, dimension: int) -> tuple[np.ndarray, np.ndarray, tuple[Column, ...]]:
    data = on_host(solved(post).data)
    if data.x.shape[1] - bool(data.schema.outputs) != dimension:
        raise ValueError(f"This plot needs x of shape (N, {dimension}), not {data.x.shape}.")
    with np.errstate(invalid="ignore"):  # no trials give no dot
        x, y = np.asarray(data.x)[data.valid], np.asarray(data.y / data.size)[data.valid]
    return (
        x,
        y,
        tuple(map(with_places, data.schema.of_width(dimension), x.T[:dimension], strict=True)),
    )


def curve(
    post: Posterior, x_new: Any = None, *, with_noise: bool = False, ax: Axes | None = None
) -> Axes:
    """A fit in one dimension: data, mean and 95% band, at `x_new`, (M,), or around the data.

    Data with several outputs gets a curve for each. A category gets an error bar for each level.
    Counts are shown per trial or per exposure, and the curve through the likelihood's link.
    """
    (x, y, (column,)), schema = _observed(post, 1), post.data.schema
    grid = around(x[:, 0], column, 1000)
    if x_new is not None:
        grid = np.sort(np.ravel(as_new_inputs(x_new, x[:, :1], schema)))
        (given,) = read_new(x_new, "x_new", 1, schema).schema.of_width(1)
        column = with_places(column.including(given.levels), grid)
    link = getattr(post.model.likelihood or identity, "rate", None)
    if link is None:
        raise ValueError("This plot does not know how your likelihood links f to y. Use predict.")
    got = predict(post, Table(grid[:, None], schema), with_noise=with_noise)
    means, variances = (np.reshape(part, (len(grid), -1)).T for part in (got.mean, got.variance))
    ax, several, grid = given_or_new(ax), bool(schema.outputs), shown(grid, column)
    for i, (mean, variance) in enumerate(zip(means, variances, strict=True)):
        own = x[:, -1] == i if several else slice(None)
        names = (None, str(schema.outputs[i]), None) if several else ("data", "mean", "95%")
        (dots,) = ax.plot(shown(x[own, 0], column), y[own], ".", color="0.3", markersize=3)
        (line,) = ax.plot(grid, link(mean), "o" if column.kind == CATEGORY else "-")
        ends, colour = [link(mean + z * variance**0.5) for z in (-_Z_95, _Z_95)], line.get_color()
        fill, width = (ax.vlines, 6) if column.kind == CATEGORY else (ax.fill_between, 0)
        area = fill(grid, *ends, color=colour, alpha=0.25, linewidth=width)
        dots.set_color(colour if several else "0.3")
        for artist, name in zip((dots, line, area), names, strict=True):
            artist.set_label(name and name.replace("$", r"\$"))
    label_axis(ax.xaxis, column, "x")
    return ax


def surface(post: Posterior, *, axes: Any = None) -> Any:
    """A fit in two dimensions, on two axes: the mean, and the standard deviation with the data."""
    x, _, columns = _observed(post, 2)
    if post.data.schema.outputs:
        raise ValueError("This plot shows one output, and the data has several.")
    axes = given_or_new(axes, 1, 2, figsize=(9, 3.6))
    grid = np.meshgrid(around(x[:, 0], columns[0], 100), around(x[:, 1], columns[1], 100))
    got = predict(post, Table(np.column_stack([part.ravel() for part in grid]), post.data.schema))
    panels = (got.mean, "mean", "viridis"), (got.std, "standard deviation", "magma_r")
    for ax, (values, title, colours) in zip(axes, panels, strict=True):
        image = np.reshape(values, grid[0].shape)
        mesh = ax.pcolormesh(
            *map(shown, grid, columns, strict=True), image, cmap=colours, rasterized=True
        )
        ax.figure.colorbar(mesh, ax=ax)
        ax.set_title(title)
        label_axis(ax.xaxis, columns[0], "x[0]")
        label_axis(ax.yaxis, columns[1], "x[1]")
    axes[1].plot(*map(shown, x.T, columns, strict=True), "k.", markersize=2)
    return axes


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
    axes = np.ravel(
        given_or_new(axes, len(series), sharex=True, figsize=(7, 0.6 + 1.1 * len(series)))
    )
    for ax, (name, chains) in zip(axes, series, strict=True):
        ax.plot(chains, linewidth=0.5)
        ax.set_yscale("log" if 0 < _LOG_AXIS * chains.min() < chains.max() else "linear")
        ax.set_ylabel(name, parse_math=False, rotation=0, ha="right", va="center")
    axes[-1].set_xlabel("draw")
    return axes
