"""Work through many rows a block at a time, so that memory does not grow with their number."""

from collections.abc import Callable

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_eager, is_traced, on_host
from fvgp_jax._base.control import map_rows
from fvgp_jax._base.padding import pad_rows
from fvgp_jax._base.placement import on_cpu, placed_like
from fvgp_jax._base.pytrees import stack_trees, take
from fvgp_jax._base.threads import map_on_cores
from fvgp_jax._base.tuning import BLOCKS_ELSEWHERE, BLOCKS_ON_CPU


def map_blocks[T](
    function: Callable[[PyTree], T],
    rows: PyTree,
    size: int,
    *,
    traced: bool,
    threaded: bool = False,
) -> T:
    """`function(rows)` in blocks of `size`, for a function that treats each row on its own.

    `threaded` is for a compiled function whose steps are too small for XLA to share among cores.
    """
    count = len(jax.tree.leaves(rows)[0])
    if count <= size and not traced:
        block = jax.tree.map(lambda a: pad_rows(a, size, repeat=True), rows)
        return take(function(block), slice(count))
    padded = -(-count // size) * size
    blocks = jax.tree.map(
        lambda a: pad_rows(a, padded, repeat=True).reshape(padded // size, size, *a.shape[1:]), rows
    )
    if threaded and not traced and is_eager() and on_cpu():

        def one(i: int) -> T:
            return on_host(function(take(blocks, i)))

        results = stack_trees([one(0), *map_on_cores(one, range(1, padded // size))])  # 0 compiles
    else:
        results = on_host(map_rows(function, blocks, traced=traced))
    return jax.tree.map(lambda a: a.reshape(padded, *a.shape[2:])[:count], results)


def block_size(count: int, width: int) -> int:
    """How many of `count` points to take at once, if each needs about `width` numbers.

    It is one of few sizes, so that few are compiled.
    """
    numbers, least, most = BLOCKS_ON_CPU if on_cpu() else BLOCKS_ELSEWHERE
    most = min(max(numbers >> width.bit_length() - 1, least), most)
    return min(most, 1 if count == 1 else max(16, 1 << (count - 1).bit_length()))


def map_points[T](
    function: Callable[[Array], T], x: Array, width: int, context: PyTree, *, threaded: bool = False
) -> T:
    """A compiled function of points x, (M, D), that needs about `width` numbers per point.

    `context` holds the other arrays that it reads; eager results go to their device.
    """
    if len(x) == 0:
        shapes = jax.eval_shape(function, jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype))
        return jax.tree.map(lambda s: jax.numpy.zeros((0, *s.shape[1:]), s.dtype), shapes)
    size = block_size(len(x), width)
    if is_traced(x, context):  # with a checkpoint, a gradient recomputes each block and stores none
        few = len(x) <= size
        return function(x) if few else map_blocks(jax.checkpoint(function), x, size, traced=True)
    if len(x) == size:
        return function(x)
    return placed_like(map_blocks(function, x, size, traced=False, threaded=threaded), context)


def map_unpadded[T](function: Callable[[Array], T], x: Array, most: int) -> T:
    """A function of concrete points x, (M, D), in about equal blocks of at most so many."""
    if len(x) <= most:
        return function(x)
    parts = map(function, np.array_split(np.asarray(x), -(-len(x) // most)))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
