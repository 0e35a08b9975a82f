"""Control flow that is Python's in an eager call, and `lax`'s under a transform."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer

from fvgp_jax._base.arrays import Array, PyTree, is_traced
from fvgp_jax._base.placement import on_cpu
from fvgp_jax._base.pytrees import stack_trees, take


def select[T](condition: Array | bool, chosen: T, other: T) -> T:
    """`where` on whole trees, for a scalar condition."""
    if not isinstance(condition, Tracer):
        return chosen if condition else other
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def while_loop[T](
    running: Callable[[T], Array], step: Callable[[T], T], state: T, *, traced: bool
) -> T:
    """One compiled loop if `traced`, else a Python loop for as long as the state is concrete.

    In Python, Ctrl-C works between steps, and the parts of a step are compiled separately, so
    that a part which does not depend on the data's size is compiled once for all sizes.
    """
    while not traced and not is_traced(keep_going := running(state)):
        if not keep_going:
            return state
        state = step(state)
    return jax.lax.while_loop(running, step, state)


def repeat[T](counts: range, step: Callable[[Any, T], T], state: T, *, traced: bool) -> T:
    """`state = step(i, state)` for each i: one compiled loop, or a Python one."""
    if traced:
        return jax.lax.fori_loop(counts.start, counts.stop, step, state)
    for i in counts:
        state = step(i, state)
    return state


def map_rows[T](function: Callable[[PyTree], T], rows: PyTree, *, traced: bool) -> T:
    """Apply `function` along the leading axis, one entry at a time, and stack the results."""
    if traced:
        return jax.lax.map(function, rows)
    count = len(jax.tree.leaves(rows)[0])
    return stack_trees([function(take(rows, i)) for i in range(count)])


def tight_scan(step: Callable[..., PyTree], start: PyTree, rows: PyTree, **options: bool) -> PyTree:
    """`lax.scan` for a step of many small operations.

    On a CPU each step gets a copy of its row, since XLA vectorises nothing that reads at an index.
    """
    copy = jax.lax.optimization_barrier if on_cpu() else lambda row: row
    return jax.lax.scan(lambda state, row: step(state, copy(row)), start, rows, **options)
