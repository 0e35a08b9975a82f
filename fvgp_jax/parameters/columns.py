"""Parameters that have an entry for each column of the inputs, or for each output; and choosing
columns by name or number.
"""

import enum
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fvgp_jax._base.arrays import Array, is_traced, namespace
from fvgp_jax.data.schema import Column

type Choice = tuple[int | str, ...]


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


def as_choice(columns: int | str | Sequence[int | str]) -> Choice:
    """One column or several, as a tuple of plain numbers and names."""
    given = np.atleast_1d(np.array(columns, object)).tolist()
    given = [c.item() if isinstance(c, np.generic) else c for c in given]
    if not given or not all(type(column) in (int, str) for column in given):
        raise ValueError(
            f'columns must be numbers or names, such as [0, 2] or "time", not {columns!r}.'
        )
    return tuple(given)


def numbers_of(choice: Choice, columns: Sequence[Column]) -> list[int]:
    """Where the chosen ones stand among these columns."""
    names = {c.name: i for i, c in enumerate(columns) if isinstance(c.name, str)}
    numbers = [names.get(c, c) if isinstance(c, str) else c for c in choice]
    for name in (number for number in numbers if isinstance(number, str)):
        raise ValueError(
            f"The model asks for the column {name!r}, but the inputs have "
            f"{list(names) or 'no names'}. Names are those of the data frame, so a kernel's need a "
            "Model without features; numbers work everywhere."
        )
    if not all(-len(columns) <= int(number) < len(columns) for number in numbers):
        raise ValueError(
            f"columns {list(choice)} do not all exist in inputs of {len(columns)} "
            "columns. They count from 0."
        )
    return list(map(int, numbers))


def chosen(x: Array, choice: Choice) -> Array:
    """Those columns of x, (N, D). It has no names: `numbers_of` must have replaced them."""
    return x[:, np.array(numbers_of(choice, (Column(),) * x.shape[1]))]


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
