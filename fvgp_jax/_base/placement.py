"""Results go to the device that their inputs were put on."""

from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.tree_util import tree_leaves

from fvgp_jax._base.arrays import PyTree, is_traced
from fvgp_jax._base.precision import jit


def _device_of(source: PyTree) -> Any:
    """The one device that the user put `source` on, or None."""
    for leaf in tree_leaves(source):
        if (
            type(leaf) is not np.ndarray
            and isinstance(leaf, jax.Array)
            and not isinstance(leaf, Tracer)
            and leaf.committed
        ):
            devices = leaf.devices()
            return next(iter(devices)) if len(devices) == 1 else None
    return None


def placed_like(tree: PyTree, source: PyTree) -> PyTree:
    """A result as JAX arrays, on the device that `source` was put on (else the default one)."""
    if is_traced(tree):
        return tree
    device = _device_of(source)
    if device is None and all(getattr(leaf, "size", 0) == 1 for leaf in tree_leaves(tree)):
        return _identity(tree)  # a sixth of the time of device_put, and these shapes are few
    return jax.device_put(tree, device)


@jit
def _identity[T](tree: T) -> T:
    return tree


def to_device_of[T](tree: T, source: PyTree) -> T:
    """Arguments for compiled code, moved only if `source` was: jit takes NumPy arrays faster."""
    return tree if _device_of(source) is None else placed_like(tree, source)


def replicated[T](tree: T) -> T:
    """Traced arrays whole on each device, where a mesh's explicit axes make sharding their type."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return tree
    whole = jax.sharding.PartitionSpec()
    return jax.tree.map(lambda a: jax.sharding.reshard(a, whole) if is_traced(a) else a, tree)


def on_cpu(source: PyTree = None) -> bool:
    """Whether JAX would compute with `source` on a CPU."""
    device = _device_of(source) or jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"
