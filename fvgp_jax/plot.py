"""Pictures of fits; needs the `plot` extra. Each function takes or makes axes, and returns them."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes

from fvgp_jax.inputs import as_floats
from fvgp_jax.mixture import Mixture, Scores
from fvgp_jax.mixture.scores import LEVELS, require_one
from fvgp_jax.posterior import Posterior, predict
from fvgp_jax.posterior.prediction import new_inputs, require_posterior
from fvgp_jax.tracing import on_host
from fvgp_jax.training import Samples
from fvgp_jax.training.report import entry_names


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
    dist, ax = require_one(dist), _axes(ax)
    edges = np.asarray(bins, float)
    if not edges.ndim:
        low, high = np.asarray(dist.quantile([0.002, 0.998]))
        edges = np.linspace(low, high, int(bins) + 1)
    limits = [float(limit) for limit in (dist.lower, dist.upper) if np.isfinite(limit)]
    if values is not None:
        values = np.ravel(as_floats(values, "values"))
        weights = np.ones(len(values)) if weights is None else np.ravel(weights)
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


def _observed(post: Posterior, dimension: int) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    require_posterior(post)
    data = on_host(post.data)
    if data.x.shape[1:] != (dimension,):
        raise ValueError(f"This plot needs x of shape (N, {dimension}), not {data.x.shape}.")
    names = data.columns or (("x",) if dimension == 1 else ("x[0]", "x[1]"))
    return data.x[data.valid], data.y[data.valid], names


def _around(values: np.ndarray, count: int) -> np.ndarray:
    margin = 0.05 * (np.ptp(values) or 1)
    return np.linspace(values.min() - margin, values.max() + margin, count)


def curve(
    post: Posterior, x_new: Any = None, *, with_noise: bool = False, ax: Axes | None = None
) -> Axes:
    """A fit in one dimension: data, mean and 95% band, at `x_new`, (M,), or around the data."""
    (x, y, (name,)), ax = _observed(post, 1), _axes(ax)
    grid = _around(x, 1000) if x_new is None else np.sort(np.ravel(new_inputs(post, x_new)))
    mean, variance = np.asarray(predict(post, grid, with_noise=with_noise))
    ax.plot(x[:, 0], y, ".", color="0.3", markersize=3, label="data")
    (line,) = ax.plot(grid, mean, label="mean")
    band = 1.96 * np.sqrt(variance)
    ax.fill_between(
        grid, mean - band, mean + band, color=line.get_color(), alpha=0.25, linewidth=0, label="95%"
    )
    ax.set_xlabel(name, parse_math=False)
    return ax


def surface(post: Posterior, *, axes: Any = None) -> Any:
    """A fit in two dimensions, on two axes: the mean, and the standard deviation with the data."""
    (x, _, names), axes = _observed(post, 2), _axes(axes, 1, 2, figsize=(9, 3.6))
    grid = np.meshgrid(_around(x[:, 0], 100), _around(x[:, 1], 100))
    got = predict(post, np.column_stack([part.ravel() for part in grid]))
    for ax, values, title, colours in zip(
        axes,
        (got.mean, got.std),
        ("mean", "standard deviation"),
        ("viridis", "magma_r"),
        strict=True,
    ):
        mesh = ax.pcolormesh(
            *grid, np.reshape(values, grid[0].shape), cmap=colours, rasterized=True
        )
        ax.figure.colorbar(mesh, ax=ax)
        ax.set_title(title)
        ax.set_xlabel(names[0], parse_math=False)
        ax.set_ylabel(names[1], parse_math=False)
    axes[1].plot(*x.T, "k.", markersize=2)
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
        ax.set_yscale("log" if 0 < 30 * chains.min() < chains.max() else "linear")
        ax.set_ylabel(name, parse_math=False, rotation=0, ha="right", va="center")
    axes[-1].set_xlabel("draw")
    return axes
