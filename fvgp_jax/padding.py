"""Eager calls pad their inputs to a few fixed sizes, so that nearby sizes share compiled code."""

from fvgp_jax.tracing import Array, namespace, on_host


def capacity(size: int) -> int:
    """The padded size for `size` points: 32, 72, then steps of 64 or at most 1/16 of the size."""
    if size <= 32:
        return 32
    step = max(64, 1 << size.bit_length() >> 5)
    return -((8 - size) // step) * step + 8  # rows of 2ᵏ numbers would collide in the cache


def pad_rows(array: Array, size: int, *, repeat: bool = False) -> Array:
    """Lengthen the leading axis to `size` with zeros, or by repeating the last row."""
    array = on_host(array)
    if len(array) == size:
        return array
    xp = namespace(array)
    filler = array[-1:] if repeat and len(array) else xp.zeros((1, *array.shape[1:]), array.dtype)
    return xp.concatenate([array, xp.repeat(filler, size - len(array), axis=0)])
