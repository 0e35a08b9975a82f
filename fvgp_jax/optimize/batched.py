"""Many searches at once. `jax.vmap` of a search comes here, so no member waits for the slowest."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array, PyTree, is_traced
from fvgp_jax._base.closures import hoist
from fvgp_jax._base.placement import on_cpu, replicated
from fvgp_jax._base.pytrees import take
from fvgp_jax._base.tuning import CACHED_ENTRIES, VECTORISED_UP_TO
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.search import Limits, Optimizer, Outcome, Search, minimize, running


def only_if[T](condition: Array, function: Callable[[], T], otherwise: T) -> T:
    """`function()`, which is not differentiated, or `otherwise`.

    Under vmap on a CPU, only the members that need it pay for it.
    """
    if not is_traced(condition):
        return function() if condition else otherwise
    closed, values = hoist(function)

    def chosen(condition: Array, values: list[Array], otherwise: T) -> T:
        return jax.lax.cond(condition, partial(closed, values), lambda: otherwise)

    args = replicated(jax.lax.stop_gradient((condition, values, otherwise)))
    return (jax.custom_batching.sequential_vmap(chosen) if on_cpu() else chosen)(*args)


def minimize_batchable(optimizer: Optimizer, loss: Loss, limits: Limits, start: Array) -> Outcome:
    """`minimize`, for a loss that closes over nothing and is not being differentiated."""
    search = jax.custom_batching.custom_vmap(partial(minimize, optimizer))

    @search.def_vmap
    def search_many(count: int, batched: PyTree, *args: PyTree) -> tuple[Outcome, Outcome]:
        outcomes = _minimize_many(optimizer, count, tuple(batched), replicated(args))
        return outcomes, jax.tree.map(lambda _: True, outcomes)

    return search(loss, limits, start)


def _minimize_many(optimizer: Optimizer, count: int, batched: PyTree, args: PyTree) -> Outcome:
    """Step a few running members at a time; one that stops gives its slot to the next in line.

    On a CPU, members that are not small are searched one after another.
    """

    def members(index: Array | int) -> PyTree:
        return jax.tree.map(lambda leaf, own: leaf[index] if own else leaf, args, batched)

    def first(i: Array) -> Search:
        _, limits, start = members(i)
        return optimizer.start(limits.clip(start))

    def step(i: Array, search: Search) -> Search:
        loss, limits, _ = members(i)
        return optimizer.step(loss, limits, search)

    slots = count
    if on_cpu():
        rows = members(0)[0].rows()
        if rows > VECTORISED_UP_TO:
            return jax.lax.map(
                lambda i: minimize_batchable(optimizer, *members(i)), jnp.arange(count)
            )
        slots = min(CACHED_ENTRIES // rows**2, count)

    def advance(searches: Search) -> Search:
        (index,) = jnp.nonzero(running(searches), size=slots, fill_value=count)
        stepped = jax.vmap(step)(index.clip(max=count - 1), take(searches, index))
        return jax.tree.map(lambda old, new: old.at[index].set(new, mode="drop"), searches, stepped)

    searches = jax.vmap(first)(jnp.arange(count))
    return jax.lax.while_loop(lambda s: running(s).any(), advance, searches).outcome
