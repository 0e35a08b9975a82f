"""Which sites a point is conditioned on: the best of the near ones in each view of the kernel.

Sites are numbered from 1; 0 stands for none.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace
from fvgp_jax._base.blocks import map_blocks
from fvgp_jax._base.closures import call_host
from fvgp_jax._base.precision import jit
from fvgp_jax._base.threads import imported
from fvgp_jax._base.tuning import CACHED_ENTRIES, CHOSEN_AT_ONCE
from fvgp_jax.model.prior import Prior
from fvgp_jax.solvers import neighbors
from fvgp_jax.solvers.metric import Metric
from fvgp_jax.solvers.protocol import Sites

_OFFERED = 3  # candidates of all views together, as a multiple of those that are chosen
_LEAST_EXTRA, _MOST_EXTRA = 20, 100  # sites that a prediction uses beyond the likelihood's
_TIE_BREAK = 1e-6  # of two sites that tell as much, the first wins, whatever the rounding


def gathered[T](rows: T, numbers: Array) -> T:
    """The rows with these numbers; any row for 0."""
    return jax.tree.map(lambda leaf: leaf[jnp.maximum(numbers - 1, 0)], rows)


def masked(sites: Sites, numbers: Array) -> Sites:
    """`gathered` sites, unobserved where the number is 0."""
    return sites._replace(noise=jnp.where(numbers > 0, sites.noise, jnp.inf))


def noise_free(valid: Array, dtype: Any) -> Array:
    """The noise of sites whose value is known: above 0, which a kernel's variance may not be."""
    return jnp.where(valid, np.finfo(dtype).tiny, jnp.inf).astype(dtype)


def chunk_size(count: int, width: int, columns: int) -> int:
    """Sets of `width` sites to take at once: their matrices, or their inputs, fit the cache."""
    return min(max(CACHED_ENTRIES // (width * max(width, columns // 8)), 1), count)


def map_sets[T](one: Callable[..., T], columns: int, sets: Array, *rows: Array) -> T:
    """`one(set, *its rows)` for each of the sets, (M, width). A gradient keeps no matrix."""
    chunk = jax.checkpoint(lambda own: jax.vmap(one)(*own))
    return map_blocks(
        chunk, (sets, *rows), chunk_size(len(sets), sets.shape[1], columns), traced=True
    )


def searched(search: Callable[..., Array], shape: tuple[int, ...], *arrays: Array) -> Array:
    """The row numbers that a search on the host gives, also for traced arrays."""
    imported("scipy.spatial")  # here, and not in the thread in which XLA calls the host
    if not is_traced(arrays):
        return search(*map(np.asarray, arrays))
    return call_host(search, jax.ShapeDtypeStruct(shape, np.int32), *jax.lax.stop_gradient(arrays))


def repeat_offsets(points: Array, valid: Array) -> Array:
    """For each row, how many rows earlier the same point first appears: (N,)."""
    return searched(neighbors.repeat_offsets, valid.shape, points, valid)


def prediction_width(count: int) -> int:
    """How many sites a prediction uses, if a conditional uses `count`."""
    return count + min(count + _LEAST_EXTRA, _MOST_EXTRA)


def _per_view(count: int, metric: Metric) -> int:
    return min(count, -(-_OFFERED * count // len(metric.units)))


def in_sequence(prior: Prior, sites: Sites, metric: Metric, count: int) -> Array:
    """The valid sites in order, each after `count` of those before it: (N, count + 1)."""
    each, size = _per_view(count, metric), len(sites.noise)
    search, shape = partial(neighbors.conditioning_sets, each), (size, len(metric.units) * each + 1)
    sets = searched(search, shape, sites.points, sites.valid, *metric)
    if len(metric.units) == 1:
        return sets
    rows = sets[:, :-1], sites.points[sets[:, -1] - 1]
    chosen = map_blocks(
        lambda own: _most_telling(prior, sites, *own, count),
        rows,
        min(size, CHOSEN_AT_ONCE),
        traced=is_traced(sets, prior),
        threaded=True,
    )
    return namespace(chosen).hstack([chosen, sets[:, -1:]])


def around(
    prior: Prior, sites: Sites, metric: Metric, new: Array, nearest: int, count: int
) -> Array:
    """For each new point, (M, F), `count` sites, the most telling first: (M, count)."""
    each = _per_view(count, metric)
    search = partial(neighbors.prediction_sets, -(-nearest * each // count), each)
    shape = len(new), len(metric.units) * each
    sets = searched(search, shape, new, sites.points, sites.valid, *metric)
    return sets if len(metric.units) == 1 else _most_telling(prior, sites, sets, new, count)


@jit(static_argnames="count")
def _most_telling(prior: Prior, sites: Sites, offered: Array, new: Array, count: int) -> Array:
    """Of the sites offered for each new point, take in turn the one that lowers its variance most.

    That is a Cholesky factorisation of their covariance, pivoted by the gain.
    """
    prior, sites, new = jax.lax.stop_gradient((prior, sites, new))
    width, least = offered.shape[1], np.finfo(new.dtype).eps ** 0.5
    favour = (1 - _TIE_BREAK * np.arange(width)).astype(new.dtype)

    def one(numbers: Array, point: Array) -> Array:
        near = masked(gathered(sites, numbers), numbers)
        variance = prior.variance(near.points)
        noise = near.finite_noise + least * variance

        def covariances(point: Array) -> Array:
            return prior.covariance(point[None], near.points)[0]

        def step(state: Any, j: Array) -> tuple[Any, Array]:
            factor, cross, left, is_open = state
            i = jnp.argmax(jnp.where(is_open, favour * abs(cross) * jax.lax.rsqrt(left), -1))
            scale = is_open[i] * jax.lax.rsqrt(left[i])
            column = (covariances(near.points[i]) - factor[:, i] @ factor) * scale
            cross, left = cross - column * cross[i] * scale, jnp.maximum(left - column**2, noise)
            state = factor.at[j].set(column), cross, left, is_open & (jnp.arange(width) != i)
            return state, numbers[i] * is_open[i]

        start = (
            jnp.zeros((count, width), new.dtype),
            covariances(point),
            variance + noise,
            near.valid,
        )
        return jax.lax.scan(step, start, jnp.arange(count))[1]

    def of_chunk(rows: tuple[Array, Array]) -> Array:  # repeats and padding leave chunks empty
        nothing = jnp.zeros((len(rows[0]), count), offered.dtype)
        return jax.lax.cond(rows[0].any(), jax.vmap(one), lambda *_: nothing, *rows)

    size = chunk_size(len(offered), count, new.shape[1])
    return map_blocks(of_chunk, (offered, new), size, traced=True)
