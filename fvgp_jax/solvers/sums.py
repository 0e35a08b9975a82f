"""Log densities that are long sums, differentiated in the same pass that adds them up."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array, PyTree
from fvgp_jax._base.closures import hoist
from fvgp_jax.solvers.closed_form import Moving, by_gradient, with_moved
from fvgp_jax.solvers.selection import gathered


def guarded(function: Callable[[], Array]) -> Array:
    """`function()`, a log density; -inf with a zero gradient where it is not finite."""
    closed, values = hoist(function)

    def with_gradient(values: list[Array], moving: Moving) -> tuple[Array, Moving]:
        return jax.value_and_grad(lambda moved: closed(with_moved(values, moved)))(moving)

    return _finite(closed, with_gradient, values)


def summed(
    term: Callable[[PyTree, Array], Array], rows: PyTree, sets: Array, chunks: tuple[Array, Array]
) -> Array:
    """Σ weight × term(gathered rows, some sets), for chunks of places among the sets, (C, M), and
    their weights, (C,).

    Chunks without weight are skipped. Reverse mode would keep a slope for each entry of each set;
    this keeps one for each row.
    """

    def sets_at(sets: Array, places: Array) -> Array:
        return jnp.take(sets, places, axis=0, fill_value=0)

    example = sets_at(sets, chunks[0][0])
    closed, values = hoist(term, gathered(rows, example), example)
    rows, structure = jax.tree.flatten(rows)
    shared = len(values)  # the leaves are those values, the rows, the sets and the chunks

    def of_chunk(leaves: list[Array], sets: Array, moved: Moving) -> Array:
        near = with_moved(leaves[:shared] + gathered(leaves[shared:-3], sets), moved)
        return closed(near[:shared], jax.tree.unflatten(structure, near[shared:]), sets)

    def value(leaves: list[Array]) -> Array:
        def one(chunk: tuple[Array, Array]) -> Array:
            places, weight = chunk
            return jax.lax.cond(
                weight > 0,
                lambda: weight * of_chunk(leaves, sets_at(leaves[-3], places), {}),
                lambda: weight,
            )

        return jax.lax.map(one, (leaves[-2], leaves[-1])).sum()

    def with_gradient(leaves: list[Array], moving: Moving) -> tuple[Array, Moving]:
        def add(total: Moving, places: Array, weight: Array) -> tuple[Moving, Array]:
            sets = sets_at(leaves[-3], places)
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

    return _finite(value, with_gradient, [*values, *rows, sets, *chunks])


def _finite(value: Callable[..., Array], with_gradient: Any, leaves: list[Array]) -> Array:
    """`by_gradient`, with -inf for whatever is not finite."""

    def or_failed(total: Array) -> Array:
        return jnp.where(jnp.isfinite(total), total, -jnp.inf)

    def checked(leaves: list[Array], moving: Moving) -> tuple[Array, Moving]:
        total, gradient = with_gradient(leaves, moving)
        return or_failed(total), gradient

    return by_gradient(lambda leaves: or_failed(value(leaves)), checked, leaves)
