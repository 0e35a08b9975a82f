"""Random features of a kernel: φ(x) with mean 0 and E[φ(x1) φ(x2)] = k(x1, x2).

A seed must keep giving the same draw, so no kernel may change how it splits its key.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array
from fvgp_jax.data.levels import Categories
from fvgp_jax.kernels.base import Kernel, as_kernel
from fvgp_jax.parameters.columns import per_column
from fvgp_jax.parameters.trees import Params


def random_features(kernel: Kernel, key: Array, params: Params, x: Array, count: int) -> Array:
    """`count` independent features of any kernel at x, (N, D), as (N, count)."""
    return as_kernel(kernel).random_features(key, params, x, count)


def fourier_features(
    key: Array,
    variance: Array,
    z: Array,
    count: int,
    scales: Callable[[Array], Array | float] = lambda key: 1,
    offsets: Array | None = None,
) -> Array:
    """Random Fourier features of variance E exp(-s² |z1 - z2|² / 2): z, (N, D), to (N, count).

    `scales(key)` draws s, (1, count). `offsets` are the `level_projections` of further columns.
    """
    key, scale_key = jax.random.split(key)
    direction_key, phase_key = jax.random.split(key)
    directions = jax.random.normal(direction_key, (z.shape[1], count), z.dtype)
    phases = 2 * jnp.pi * jax.random.uniform(phase_key, (1, count), z.dtype)
    scale = scales(scale_key)
    phases = phases if offsets is None else phases + scale * offsets
    return jnp.sqrt(2 * variance) * jnp.cos(z @ (scale * directions) + phases)


def level_projections(
    key: Array, x: Array, lengthscale: Array, categories: Categories, count: int
) -> Array:
    """The levels in x, (N, D), along `count` standard normal directions: (N, count).

    Each code seeds its own normal numbers, of variance 1 / (2 lengthscale²), so there is no table
    of levels, and one that the data lacks is like any other.
    """

    def of_code(key: Array, code: Array) -> Array:
        for word in jax.lax.bitcast_convert_type(code, jnp.uint32).ravel():
            key = jax.random.fold_in(key, word)
        return jax.random.normal(key, (count,), x.dtype)

    lengths = per_column(lengthscale, x, "lengthscale")[0]
    draws = (
        jax.vmap(of_code, (None, 0))(jax.random.fold_in(key, d), x[:, d]) / lengths[d]
        for d in categories
    )
    return sum(draws, jnp.zeros((), x.dtype)) / 2**0.5
