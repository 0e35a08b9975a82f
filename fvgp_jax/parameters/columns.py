"""Parameters that have an entry for each column of the inputs, or for each output."""

import enum

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fvgp_jax._base.arrays import Array, is_traced, namespace


class Unit(enum.Enum):
    """What the entries along a parameter's last axis belong to, and what they measure."""

    LENGTH = enum.auto()  # one per column, in the units of its differences
    POSITION = enum.auto()  # one per column, in its own units
    PER_COLUMN = enum.auto()  # one per column, in other units or none
    PER_OUTPUT = enum.auto()


def per_column(value: ArrayLike, x: Array, name: str) -> Array:
    """A parameter that is one number or one per column of x, as (1, D)."""
    xp = namespace(value, x)
    array = xp.asarray(value, x.dtype)
    if array.shape not in ((), (1,), x.shape[1:]):
        raise ValueError(
            f"{name} has shape {array.shape} but the inputs have shape {x.shape}. "
            "Pass one number, or one per column."
        )
    return xp.broadcast_to(array, (1, x.shape[1]))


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
