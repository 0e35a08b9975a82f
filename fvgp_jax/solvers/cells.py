"""Cells of near rows that may merge into one site, since the noise hides their differences."""

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.precision import jit
from fvgp_jax.model.prior import Prior, is_rowwise
from fvgp_jax.solvers import neighbors
from fvgp_jax.solvers.metric import Metric
from fvgp_jax.solvers.protocol import Sites
from fvgp_jax.solvers.repeats import change
from fvgp_jax.solvers.selection import prediction_width, repeat_offsets, searched

# Over a cell, the variances of the function's differences from the centre add up to under this
# share of the noise: that costs 2% of the error and of a band. It pays if the sites are halved.
_HIDDEN, _USUAL_COUNT, _LEAST_GAIN = 0.25, 20, 2
_LEAST_NOISE = 1e-5  # of the variance, for cells


def cell_levels(sites: Sites, variance: Array) -> Array:
    """How many sizes of cells are worth a search, for this prior variance: with little noise, 0."""
    is_noisy = sites.finite_noise > _LEAST_NOISE * variance
    return (neighbors.NESTED * is_noisy).max().astype(np.int32)


def cell_offsets(prior: Prior, sites: Sites, metric: Metric, count: int, levels: Array) -> Array:
    """`repeat_offsets` where the points of a cell count as equal to its centre.

    Much noise calls for the average of far more points than `count` neighbours are. So a cell is
    the largest, of the first `levels`, in which the noise hides the function's change.
    """
    if not is_rowwise(prior.model):  # each pair of points would be a call of the host
        return repeat_offsets(sites.points, sites.valid)
    shape = 1 + neighbors.NESTED, len(sites.noise)
    nested = searched(neighbors.cell_centres, shape, levels, sites.points, sites.valid, *metric)
    return _hiding(prior, sites, nested, count, levels)


@jit(static_argnames="count")
def _hiding(prior: Prior, sites: Sites, nested: Array, count: int, levels: Array) -> Array:
    prior, (points, noise) = jax.lax.stop_gradient((prior, sites))
    rows = jnp.arange(len(noise), dtype=nested.dtype)
    hidden = _HIDDEN * min(_USUAL_COUNT / count, 1)  # so that more neighbours bring it nearer exact
    equal = nested[0] - 1

    def sites_in(centres: Array) -> Array:
        return jnp.sum(sites.valid & (centres == rows))

    def grown(level: Array, so_far: Array) -> Array:
        centres = nested[level + 1] - 1
        in_cell = jnp.zeros_like(noise).at[centres].add(change(prior, points, centres) / noise)
        return jnp.where(in_cell[centres] < hidden, centres, so_far)

    cells = jax.lax.fori_loop(0, levels, grown, equal)
    helps = sites_in(equal) > jnp.maximum(prediction_width(count), _LEAST_GAIN * sites_in(cells))
    return rows - jnp.where(helps, cells, equal)
