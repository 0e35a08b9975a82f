"""Parameters that have an entry for each column of the inputs, or for each output."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace


def per_column(value: Any, x: Array, name: str) -> Array:
    """A parameter that is one number or one per column of x, as (1, D)."""
    xp = namespace(value, x)
    value = xp.asarray(value, x.dtype)
    if value.shape not in ((), (1,), x.shape[1:]):
        raise ValueError(
            f"{name} has shape {value.shape} but the inputs have shape {x.shape}. "
            "Pass one number, or one per column."
        )
    return xp.broadcast_to(value, (1, x.shape[1]))


def require_output_numbers(x: Array, outputs: int) -> None:
    if not is_traced(x) and (unknown := np.setdiff1d(np.asarray(x)[:, -1], range(outputs))).size:
        raise ValueError(
            f"The last column of x must hold output numbers from 0 to {outputs - 1}, as "
            f"Data.from_outputs makes it, but it holds {unknown[0]:g}."
        )


def of_output(values: Array, x: Array) -> Array:
    """For each row of x, (N, D), the entry of `values`, (T, ...), that its last column numbers.

    Where that is no output's number: NaN under a transform, and an error outside one.
    """
    require_output_numbers(x, len(values))
    number = x[:, -1].astype(int)
    number = jnp.where((number == x[:, -1]) & (number >= 0), number, len(values))
    return jnp.asarray(values).at[number].get(mode="fill")
