"""What lets one piece of code serve both eager calls and calls under jit, vmap or grad."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.tree_util import tree_leaves

Array: TypeAlias = Any  # a JAX array, a tracer, or a NumPy array
PyTree: TypeAlias = Any
T = TypeVar("T")

STATIC = {"static": True}  # field metadata: part of a pytree's structure, not one of its leaves


def as_numpy_state(instance: Any) -> dict[str, Any]:
    """For pickle: a JAX array would silently come back as float32 in a process without x64."""

    def on_host(leaf: Any) -> Any:
        is_numbers = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.number)
        return np.asarray(leaf) if is_numbers else leaf

    names = (field.name for field in dataclasses.fields(instance))
    return {name: jax.tree.map(on_host, getattr(instance, name)) for name in names}


def read_only(tree: T) -> T:
    """The same tree, whose NumPy arrays refuse an edit from now on, as JAX's always do."""
    for leaf in tree_leaves(tree):
        if isinstance(leaf, np.ndarray):
            leaf.flags.writeable = False
    return tree


def from_numpy_state(instance: object, state: dict[str, Any]) -> None:
    """For pickle and `copy`, which make arrays writeable again."""
    vars(instance).update(read_only(state))


@np.printoptions(threshold=10, edgeitems=2)
def brief_repr(instance: Any) -> str:
    """A dataclass's repr with long arrays cut short."""
    parts = (f"{f.name}={getattr(instance, f.name)!r}" for f in dataclasses.fields(instance))
    return f"{type(instance).__name__}({', '.join(parts)})"


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def pytree(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass that JAX transforms can take and return."""
    cls.__getstate__ = as_numpy_state  # type: ignore[method-assign, assignment]
    cls.__setstate__ = from_numpy_state  # type: ignore[attr-defined]
    cls.__repr__ = brief_repr  # type: ignore[method-assign, assignment]
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf is a tracer, so that its value cannot be read now."""
    return any(isinstance(leaf, Tracer) for leaf in tree_leaves(trees))


def namespace(*trees: PyTree) -> Any:
    """`jax.numpy` if any leaf is a JAX array, else `numpy`, which compiles nothing."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in tree_leaves(trees)) else np


def on_host(tree: T) -> T:
    """The tree with every concrete leaf as a NumPy array."""
    leaves, structure = jax.tree_util.tree_flatten(tree)
    leaves = [a if isinstance(a, Tracer) else np.asarray(a) for a in leaves]
    return jax.tree_util.tree_unflatten(structure, leaves)


def _device_of(source: PyTree) -> Any:
    """The one device that the user put `source` on, or None."""
    for leaf in tree_leaves(source):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer) and leaf.committed:
            devices = leaf.devices()
            return next(iter(devices)) if len(devices) == 1 else None
    return None


def placed_like(tree: T, source: PyTree) -> T:
    """A result as JAX arrays, on the device that `source` was put on (else the default one)."""
    return tree if is_traced(tree) else jax.device_put(tree, _device_of(source))


def following(tree: T, source: PyTree) -> T:
    """Arguments for compiled code, moved only if `source` was: jit takes NumPy arrays faster."""
    return tree if _device_of(source) is None else placed_like(tree, source)


def replicated(tree: T) -> T:
    """Traced arrays whole on each device, where a mesh's explicit axes make sharding their type."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return tree
    whole = jax.sharding.PartitionSpec()
    return jax.tree.map(lambda a: jax.sharding.reshard(a, whole) if is_traced(a) else a, tree)


def stack_trees(trees: list[T]) -> T:
    """One tree whose leaves have a new leading axis."""
    trees = on_host(trees)
    return jax.tree.map(lambda *leaves: namespace(leaves).stack(leaves), *trees)


def take(tree: T, index: Any) -> T:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree if is_traced(index) else on_host(tree))


def select(condition: Array, chosen: T, other: T) -> T:
    """`where` on whole trees, for a scalar condition."""
    if not is_traced(condition):
        return chosen if condition else other
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def while_loop(running: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    """`lax.while_loop` under a transform, and a Python loop over compiled steps outside one.

    Outside, Ctrl-C works between steps, and the parts of a step are compiled separately, so
    that a part which does not depend on the data's size is compiled once for all sizes.
    """
    while not is_traced(keep_going := running(state)):
        if not keep_going:
            return state
        state = step(state)
    return jax.lax.while_loop(running, step, state)


def repeat(counts: range, step: Callable[[Any, T], T], state: T, *, traced: bool) -> T:
    """`state = step(i, state)` for each i: one compiled loop, or a Python one."""
    if traced:
        return jax.lax.fori_loop(counts.start, counts.stop, step, state)
    for i in counts:
        state = step(i, state)
    return state


def map_rows(function: Callable[[PyTree], T], rows: PyTree, *, traced: bool) -> T:
    """Apply `function` along the leading axis, one entry at a time, and stack the results."""
    if traced:
        return jax.lax.map(function, rows)
    count = len(jax.tree.leaves(rows)[0])
    return stack_trees([function(take(rows, i)) for i in range(count)])


def hoist(function: Callable[..., T], *args: PyTree) -> tuple[Callable[..., T], list[Array]]:
    """Return `(closed, values)` such that `closed(values, *args) == function(*args)`.

    `values` are the arrays that `function` closes over, which a custom derivative rule must
    receive as arguments. `jax.closure_convert` would leave traced integers and masks behind.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr, structure = traced.jaxpr, jax.tree.structure(shapes)

    def closed(values: list[Array], *args: PyTree) -> T:
        leaves = jax.core.eval_jaxpr(jaxpr, values, *jax.tree.leaves(args))
        return jax.tree.unflatten(structure, leaves)

    return closed, list(traced.consts)


def call_host(function: Callable[..., Array], result: jax.ShapeDtypeStruct, *args: Array) -> Array:
    """`jax.pure_callback` on NumPy arrays. Its threads may have x64 off, so doubles go as bits."""
    doubles = [a.dtype == np.float64 for a in args]
    as_bits = result.dtype == np.float64

    def callback(*given: Array) -> np.ndarray:
        arrays = zip(map(np.ascontiguousarray, given), doubles, strict=True)
        value = function(*(a.view(np.float64)[..., 0] if double else a for a, double in arrays))
        value = np.ascontiguousarray(value, result.dtype)
        return value[..., None].view(np.uint32) if as_bits else value

    cast = jax.lax.bitcast_convert_type
    sent = (cast(a, np.uint32) if double else a for a, double in zip(args, doubles, strict=True))
    spec = jax.ShapeDtypeStruct((*result.shape, 2), np.uint32) if as_bits else result
    value = jax.pure_callback(callback, spec, *sent, vmap_method="sequential")
    return cast(value, np.float64) if as_bits else value
