"""The two kinds of array: NumPy's, which compile nothing, and JAX's, which may be traced."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import take_current_trace
from jax.tree_util import tree_leaves

# A tracer is a jax.Array, and so is what users get back.
type Array = jax.Array | np.ndarray
type PyTree = Any

_CACHE_LINE = 64  # bytes


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf is a tracer, so that its value cannot be read now."""
    return _holds(trees, Tracer)


def namespace(*trees: PyTree) -> Any:
    """`jax.numpy` if any leaf is a JAX array, else `numpy`, which compiles nothing."""
    return jnp if _holds(trees, jax.Array) else np


def _holds(trees: PyTree, kind: Any) -> bool:
    # This runs dozens of times in a small call, and a check against a class of JAX's is slow.
    for leaf in tree_leaves(trees):
        if type(leaf) is not np.ndarray and isinstance(leaf, kind):
            return True
    return False


def on_host[T](tree: T) -> T:
    """The tree with every concrete leaf as a NumPy array."""
    leaves, structure = jax.tree_util.tree_flatten(tree)
    leaves = [a if isinstance(a, Tracer) else np.asarray(a) for a in leaves]
    return jax.tree_util.tree_unflatten(structure, leaves)


with jax.core.eval_context(), take_current_trace() as _evaluation:
    _NO_TRANSFORM = _evaluation


def is_eager() -> bool:
    """Whether no transform is under way, whose tracers a user's function could close over."""
    with take_current_trace() as trace:
        return trace is _NO_TRANSFORM


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that begin on a cache line, which JAX takes over on a CPU without a copy."""
    itemsize, size = np.dtype(dtype).itemsize, math.prod(shape)
    memory = np.zeros(size + _CACHE_LINE // itemsize, dtype)
    start = -memory.ctypes.data % _CACHE_LINE // itemsize
    return memory[start : start + size].reshape(shape)
