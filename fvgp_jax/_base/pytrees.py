"""Frozen dataclasses that pass through JAX's transforms, and whole trees of arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import tree_leaves

from fvgp_jax._base.arrays import is_traced, namespace, on_host

STATIC = {"static": True}  # field metadata: part of a pytree's structure, not one of its leaves


def as_numpy_state(instance: Any) -> dict[str, Any]:
    """For pickle: a JAX array would silently come back as float32 in a process without x64."""

    def on_host(leaf: Any) -> Any:
        is_numbers = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.number)
        return np.asarray(leaf) if is_numbers else leaf

    names = (field.name for field in dataclasses.fields(instance))
    return {
        name: jax.tree.map(on_host, getattr(instance, name), is_leaf=_pickles_itself)
        for name in names
    }


def _pickles_itself(node: Any) -> bool:
    """Such a part is left whole: flattening a posterior would factorise it, which needs x64."""
    return getattr(type(node), "__setstate__", None) is from_numpy_state


def read_only[T](tree: T) -> T:
    """The same tree, whose NumPy arrays refuse an edit from now on, as JAX's always do."""
    for leaf in tree_leaves(tree):
        if isinstance(leaf, np.ndarray):
            leaf.flags.writeable = False
    return tree


def from_numpy_state(instance: object, state: dict[str, Any]) -> None:
    """For pickle and `copy`, which make arrays writeable again."""
    read_only([leaf for leaf in tree_leaves(state, _pickles_itself) if not _pickles_itself(leaf)])
    vars(instance).update(state)


@np.printoptions(threshold=10, edgeitems=2)
def brief_repr(instance: Any) -> str:
    """A dataclass's repr with long arrays cut short."""
    parts = (f"{f.name}={getattr(instance, f.name)!r}" for f in dataclasses.fields(instance))
    return f"{type(instance).__name__}({', '.join(parts)})"


def short_repr(instance: Any, array: Any, rank: int, details: Callable[[], str]) -> str:
    """The class and its `details`, unless `array` has over `rank` axes, as in a batch.

    A pytree may also hold tracers, shapes or axes, and then its fields are listed.
    """
    leaves = tree_leaves([getattr(instance, f.name) for f in dataclasses.fields(instance)])
    if not isinstance(array, jax.Array | np.ndarray) or is_traced(leaves):
        return brief_repr(instance)
    batch = f"a batch of shape {array.shape[:-rank]}"
    return f"{type(instance).__name__}({batch if array.ndim > rank else details()})"


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def pytree[T](cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass that JAX transforms can take and return."""
    cls.__getstate__ = as_numpy_state  # type: ignore[method-assign, assignment]
    cls.__setstate__ = from_numpy_state  # type: ignore[attr-defined]
    if "__repr__" not in vars(cls):
        cls.__repr__ = brief_repr  # type: ignore[method-assign, assignment]
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def stack_trees[T](trees: list[T]) -> T:
    """One tree whose leaves have a new leading axis."""
    trees = on_host(trees)
    return jax.tree.map(lambda *leaves: namespace(leaves).stack(leaves), *trees)


def take[T](tree: T, index: Any) -> T:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree if is_traced(index) else on_host(tree))
