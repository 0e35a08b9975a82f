"""Log densities that are long sums, differentiated in the same pass that adds them up."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from fvgp_jax._base.arrays import Array, PyTree
from fvgp_jax._base.closures import hoist
from fvgp_jax._base.precision import full_precision
from fvgp_jax.solvers.selection import gathered

Moving: TypeAlias = dict[int, Array]  # some of a list of arrays, by their places in it


def guarded(function: Callable[[], Array]) -> Array:
    """`function()`, a log density; -inf with a zero gradient where it is not finite."""
    closed, values = hoist(function)

    def with_gradient(values: list[Array], moving: Moving) -> tuple[Array, Moving]:
        return jax.value_and_grad(lambda moved: closed(_with(values, moved)))(moving)

    return _by_gradient(closed, with_gradient, values)


def summed(
    term: Callable[[PyTree, Array], Array], rows: PyTree, chunks: tuple[Array, Array]
) -> Array:
    """Σ weight × term(gathered rows, sets), for chunks of sets, (C, M, width), and weights, (C,).

    Chunks without weight are skipped. Reverse mode would keep a slope for each entry of each set;
    this keeps one for each row.
    """
    closed, values = hoist(term, gathered(rows, chunks[0][0]), chunks[0][0])
    rows, structure = jax.tree.flatten(rows)
    shared = len(values)  # the leaves are those values, the rows, the sets and the weights

    def of_chunk(leaves: list[Array], sets: Array, moved: Moving) -> Array:
        near = _with(leaves[:shared] + gathered(leaves[shared:-2], sets), moved)
        return closed(near[:shared], jax.tree.unflatten(structure, near[shared:]), sets)

    def value(leaves: list[Array]) -> Array:
        def one(chunk: tuple[Array, Array]) -> Array:
            sets, weight = chunk
            return jax.lax.cond(
                weight > 0, lambda: weight * of_chunk(leaves, sets, {}), lambda: weight
            )

        return jax.lax.map(one, (leaves[-2], leaves[-1])).sum()

    def with_gradient(leaves: list[Array], moving: Moving) -> tuple[Array, Moving]:
        def add(total: Moving, sets: Array, weight: Array) -> tuple[Moving, Array]:
            near = {i: leaf if i < shared else gathered(leaf, sets) for i, leaf in moving.items()}
            part, slopes = jax.value_and_grad(lambda at: weight * of_chunk(leaves, sets, at))(near)
            rows = (sets - 1).clip(0)
            return {
                i: total[i] + slope if i < shared else jnp.asarray(total[i]).at[rows].add(slope)
                for i, slope in slopes.items()
            }, part

        def step(total: Moving, chunk: tuple[Array, Array]) -> tuple[Moving, Array]:
            return jax.lax.cond(
                chunk[1] > 0, add, lambda total, _, zero: (total, zero), total, *chunk
            )

        zeros = jax.tree.map(jnp.zeros_like, moving)
        gradient, parts = jax.lax.scan(step, zeros, (leaves[-2], leaves[-1]))
        return parts.sum(), gradient

    return _by_gradient(value, with_gradient, [*values, *rows, *chunks])


def _with(leaves: list[Array], moved: Moving) -> list[Array]:
    return [moved.get(i, leaf) for i, leaf in enumerate(leaves)]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _by_gradient(value: Callable[..., Array], with_gradient: Any, leaves: list[Array]) -> Array:
    total = value(leaves)
    return jnp.where(jnp.isfinite(total), total, -jnp.inf)


@partial(_by_gradient.defjvp, symbolic_zeros=True)
@full_precision
def _tangent(value: Any, with_gradient: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (leaves,), (tangents,) = primals, tangents
    moving = {i: leaves[i] for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
    total, gradient = with_gradient(leaves, moving)
    tangent, finite = jnp.zeros_like(total), jnp.isfinite(total)
    for i, slope in gradient.items():
        tangent += jnp.sum(jnp.where(finite, slope, 0) * tangents[i]).astype(total.dtype)
    return jnp.where(finite, total, -jnp.inf), tangent
