"""Random features of a kernel: φ(x) with mean 0 and E[φ(x1) φ(x2)] = k(x1, x2).

A seed must keep giving the same draw, so no kernel may change how it splits its key.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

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

    # Loops, since each use of a key is slow to compile.
    def of_code(column: Array, code: Array) -> Array:
        words = jnp.append(jax.lax.bitcast_convert_type(code, jnp.uint32), column)
        own = jax.lax.scan(lambda key, word: (jax.random.fold_in(key, word), None), key, words)[0]
        return jax.random.normal(own, (count,), x.dtype)

    def add_column(total: jax.Array, column: Array) -> tuple[jax.Array, None]:
        return total + jax.vmap(of_code, (None, 0))(column, x[:, column]) / lengths[column], None

    x, lengths = jnp.asarray(x), jnp.asarray(per_column(lengthscale, x, "lengthscale"))[0]
    zeros = jnp.zeros((len(x), count), x.dtype)
    return jax.lax.scan(add_column, zeros, np.array(categories, np.uint32))[0] / 2**0.5
