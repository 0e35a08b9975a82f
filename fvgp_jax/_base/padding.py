"""Eager calls pad their inputs to a few fixed sizes, so that nearby sizes share compiled code."""

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array


def capacity(size: int, step: int = 64) -> int:
    """The padded size for `size` points: 32, 72, then steps of 64 or at most 1/16 of the size."""
    if size <= 32:
        return 32
    step = max(step, 1 << size.bit_length() >> 5)
    return -((8 - size) // step) * step + 8  # rows of 2ᵏ numbers would collide in the cache


def pad_rows(array: Array, size: int, *, repeat: bool = False) -> Array:
    """Lengthen the leading axis to `size` with zeros, or by repeating the last row."""
    count, repeat = len(array), repeat and len(array) > 0
    if isinstance(array, jax.core.Tracer):
        widths = [(0, size - count)] + [(0, 0)] * (array.ndim - 1)
        return array if count == size else jnp.pad(array, widths, "edge" if repeat else "constant")
    array = np.asarray(array)
    if count == size:
        return array
    padded = np.empty((size, *array.shape[1:]), array.dtype)
    padded[:count], padded[count:] = array, array[-1] if repeat else 0
    return padded
