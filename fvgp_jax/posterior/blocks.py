"""Evaluate at many points a block at a time, so that memory does not grow with their number."""

from collections.abc import Callable
from typing import TypeVar

import jax

from fvgp_jax.padding import pad_rows
from fvgp_jax.tracing import Array, PyTree, is_traced, map_rows, on_host, placed_like

T = TypeVar("T")


def block_rows(width: int) -> int:
    """Rows per block, if each needs `width` numbers: about 4 MB, but enough for fast BLAS."""
    return min(max(2**19 >> width.bit_length() - 1, 256), 4096)


def map_blocks(function: Callable[[Array], T], x: Array, rows: int, context: PyTree) -> T:
    """`function(x)` for a compiled function that treats the rows of x, (M, ...), separately.

    `context` holds the other arrays that it reads; eager results go to their device.
    """
    count, traced = len(x), is_traced(x, context)
    if count == 0:
        shapes = jax.eval_shape(function, jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype))
        return jax.tree.map(lambda s: jax.numpy.zeros((0, *s.shape[1:]), s.dtype), shapes)
    if traced and count <= rows:
        return function(x)
    if count <= rows:  # few sizes, so that few are compiled
        rows = min(rows, 1 if count == 1 else max(16, 1 << (count - 1).bit_length()))
    blocks = pad_rows(x, -(-count // rows) * rows, repeat=True).reshape(-1, rows, *x.shape[1:])
    results = map_rows(jax.checkpoint(function) if traced else function, blocks, traced=traced)
    joined = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:count], on_host(results))
    return joined if traced else placed_like(joined, context)
