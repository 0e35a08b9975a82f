"""From the arguments of the `from_` methods of `Stations` to checked NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fvgp_jax._base.arrays import Array, is_traced
from fvgp_jax.data import inputs
from fvgp_jax.data.schema import Schema, are_names
from fvgp_jax.data.tables import Text, is_table


def grid_masses(pair: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """A `(grid, density)` pair as the sorted grid and each point's share of the mass, both (T,)."""
    grid, density = vector_pair(pair, name, "(grid, density)", extra=0)
    grid, density = np.sort(grid), density[np.argsort(grid)]
    mass = np.maximum(density, 0) * (np.gradient(grid) if len(grid) > 1 else 1)
    if not mass.any():
        raise ValueError(f"{name} has no mass. Leave that station out, of the locations too.")
    return grid, mass / mass.sum()


def closed_above(edges: np.ndarray) -> np.ndarray:
    """Edges whose last bin holds a count that lies on its upper end, as in `np.histogram`."""
    return np.r_[edges[:-1], edges[-1] + 1e-4 * (edges[-1] - edges[-2])]


def per_station(x: Any, entries: Any, name: str) -> list[Any]:
    """An argument with one entry for each row of x, as a list."""
    inputs.require_same_order(**{"x": x, name: entries})
    if isinstance(entries, Mapping):
        raise TypeError(
            f"{name} is a dict, whose order need not be that of x. Pass a list, with one entry for "
            "each row of x."
        )
    return list(inputs.as_floats(entries, name) if is_table(entries) else entries)


def require_same_values(names: Any, expected: Any, name: str) -> None:
    if len(names or ()) > 1 and are_names(expected or ()) and names != expected:
        raise ValueError(
            f"{name} has values with the columns {list(names)}. "
            f"Pass {list(expected)}, in that order."
        )


def host_table(value: Any, name: str, text: Text = Text.LEVELS) -> tuple[np.ndarray, Schema]:
    if is_traced(value):
        raise TypeError(f"{name} is traced. Build Stations outside jit and vmap, and pass them in.")
    values, schema = inputs.as_table(value, name, text=text)
    return np.asarray(values, np.float64), schema


def open_above(values: np.ndarray, censored: Any, valid: Array) -> np.ndarray:
    """The upper ends of values, (T, 1), of which some are only known to be at least that."""
    mask = np.asarray(inputs.as_per_point(censored, "censored", values, float))
    if not np.isin(mask[np.asarray(valid)], (0, 1)).all():
        raise ValueError("censored must hold True or False for each row.")
    if values.shape[1] > 1:
        raise ValueError("censored applies to single values, not to vectors.")
    if mask[np.asarray(valid)].all():
        raise ValueError("Every value is censored, which leaves nothing to say how large they are.")
    return np.where(mask[:, None] == 1, np.inf, values)


def station_array(value: Any, name: str, *, finite: bool = True) -> np.ndarray:
    array = np.atleast_1d(inputs.as_floats(value, name))
    if array.size == 0:
        raise ValueError(f"{name} is empty. Give that station a value, or leave it out of x too.")
    checked = array if finite else np.where(np.isinf(array), 0, array)
    inputs.require_finite(checked, name, cure="Remove that entry.")
    return array


def vector_pair(pair: Any, name: str, form: str, extra: int) -> tuple[np.ndarray, np.ndarray]:
    if is_table(pair) or not hasattr(pair, "__len__") or len(pair) != 2:
        raise ValueError(f"{name} must be a pair {form}.")
    first, second = station_array(pair[0], name), station_array(pair[1], name, finite=not extra)
    if max(first.shape) != first.size or second.size != first.size + extra:
        raise ValueError(
            f"{name} has shapes {first.shape} and {second.shape}. Pass {form} as vectors of "
            f"lengths n and {'n + 1' if extra else 'n'}."
        )
    return first.ravel(), second.ravel()
