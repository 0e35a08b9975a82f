"""Random features of a kernel: φ(x) with mean 0 and E[φ(x1) φ(x2)] = k(x1, x2).

A seed must keep giving the same draw, so no kernel may change how it splits its key.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array
from fvgp_jax.kernels.base import Kernel, as_kernel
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
) -> Array:
    """Random Fourier features of variance E exp(-s² |z1 - z2|² / 2): z, (N, D), to (N, count).

    `scales(key)` draws s, (1, count).
    """
    key, scale_key = jax.random.split(key)
    direction_key, phase_key = jax.random.split(key)
    directions = jax.random.normal(direction_key, (z.shape[1], count), z.dtype)
    phases = 2 * jnp.pi * jax.random.uniform(phase_key, (1, count), z.dtype)
    return jnp.sqrt(2 * variance) * jnp.cos(z @ (scales(scale_key) * directions) + phases)
