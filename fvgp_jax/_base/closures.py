"""Functions that JAX cannot take as they are: closures, and code that runs on the host."""

from collections.abc import Callable

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree
from fvgp_jax._base.placement import replicated


def hoist[T](function: Callable[..., T], *args: PyTree) -> tuple[Callable[..., T], list[Array]]:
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


def gathering_batches[T](function: Callable[[], T]) -> T:
    """`function()`, which is not differentiated. Under vmap each device gets the whole batch, if a
    mesh's explicit axes would make its sharding a type, which loops and gathers cannot follow.
    """
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return function()
    closed, values = hoist(function)
    call = jax.custom_batching.custom_vmap(closed)

    @call.def_vmap
    def for_batch(count: int, batched: PyTree, values: list[Array]) -> tuple[T, PyTree]:
        axes = [0 if own else None for own in batched[0]]
        result = jax.vmap(closed, (axes,))(replicated(values))
        return result, jax.tree.map(lambda _: True, result)

    return call(jax.lax.stop_gradient(values))
