"""Pictures of fits; needs the `plot` extra. Each function takes or makes axes, and returns them."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fvgp_jax.inputs import as_floats
from fvgp_jax.mixture import Mixture


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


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
    if dist.weights.size != dist.weights.shape[-1]:
        raise ValueError(f"dist holds {dist.weights.shape[:-1]} distributions. Pick one: dist[i].")
    ax = _axes(ax)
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
