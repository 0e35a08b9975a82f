"""The one conversion from what users pass (lists, pandas, timestamps, ...) to checked arrays."""

import datetime
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax.tracing import Array, is_traced, namespace

Columns: TypeAlias = tuple[str, ...] | None


def require_precision(dtype: Any) -> np.dtype:
    """The dtype to compute in: float64, unless the caller chose float32."""
    dtype = np.dtype(np.float64 if dtype is None else dtype)
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float64 or float32, not {dtype}.")
    if dtype == np.float64 and not jax.enable_x64.value:
        raise RuntimeError(
            "Gaussian processes need float64, and JAX has it turned off. Call "
            'jax.config.update("jax_enable_x64", True) at the start of your program, '
            "or choose single precision with dtype=jnp.float32."
        )
    return dtype


def _number(value: Any) -> float:
    if isinstance(value, datetime.datetime) and value == value:  # NaT equals nothing
        return (value if value.tzinfo else value.replace(tzinfo=datetime.UTC)).timestamp()
    if isinstance(value, datetime.date) and value == value:
        return (value - datetime.date(1970, 1, 1)).total_seconds()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if value is None or str(value) in ("<NA>", "NaT"):
        return np.nan
    if isinstance(value, np.datetime64 | np.timedelta64):
        return float(as_floats(value, "a time"))
    if isinstance(value, str | bytes):
        raise TypeError(f"found the text {value!r}")
    return float(value)


def as_floats(value: Any, name: str, dtype: Any = np.float64) -> Array:
    """A float array of any shape. Times become Unix seconds and missing entries NaN.

    JAX arrays stay where they are. Anything else becomes a NumPy copy, so that the caller's
    later edits cannot reach it.
    """
    if isinstance(value, list | tuple) and is_traced(value):
        value = jnp.asarray(value)
    if isinstance(value, jax.Array) and not jnp.iscomplexobj(value):
        return value if value.dtype == dtype and not value.weak_type else value.astype(dtype)
    try:
        array = np.asarray(value)
        if array.dtype.kind == "M":
            array = array.astype("datetime64[us]") - np.datetime64(0, "us")
        if array.dtype.kind == "m":
            array = array / np.timedelta64(1, "s")
        if array.dtype.kind == "c":
            raise TypeError("found complex numbers")
        if array.dtype.kind in "OUS":
            array = np.reshape([_number(entry) for entry in array.ravel().tolist()], array.shape)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None
    if np.ma.is_masked(value):
        array = np.where(value.mask, np.nan, array)
    return array.astype(dtype)


def column_names(x: Any) -> Columns:
    """The column names of a data frame; None for anything else."""
    names = tuple(getattr(x, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def as_table(x: Any, dimension: int) -> Any:
    """One row of a data frame as a frame again, so that its names count; anything else as it is."""
    is_row = hasattr(x, "iloc") and x.shape == (dimension,) and dimension > 1
    return x.to_frame().T if is_row else x


def as_inputs(x: Any, name: str = "x", dtype: Any = np.float64) -> Array:
    """Locations as (N, D); a vector is N points in one dimension."""
    array = as_floats(x, name, dtype)
    if array.ndim not in (1, 2) or array.size == 0:
        problem = "is empty" if array.size == 0 else f"has shape {array.shape}"
        raise ValueError(f"{name} {problem}. Pass at least one point, with shape (N, D) or (N,).")
    return array.reshape(len(array), -1)


def column_order(given: Columns, expected: Columns, name: str) -> list[int] | slice:
    """The index that puts columns named `given` in the order `expected`."""
    if given is None or expected is None or given == expected:
        return slice(None)
    if sorted(given) != sorted(expected):
        raise ValueError(
            f"{name} has the columns {list(given)} but the data has {list(expected)}. "
            "Pass the same columns, in any order."
        )
    return [given.index(column) for column in expected]


def as_new_inputs(x: Any, known: Array, columns: Columns = None, name: str = "x_new") -> Array:
    """Prediction points as (M, D), matched to the training inputs `known`, (N, D)."""
    dimension = known.shape[1]
    array = as_floats(x := as_table(x, dimension), name, known.dtype)
    if array.ndim < 2 and (dimension == 1 or array.size in (0, dimension)):
        array = array.reshape(array.size // dimension, dimension)
    order = column_order(column_names(x), columns, name)
    if array.ndim != 2 or array.shape[1] != dimension:
        raise ValueError(
            f"{name} has shape {array.shape} but the training inputs have shape {known.shape}. "
            f"Pass shape (M, {dimension}), one row per point."
        )
    require_finite(array, name, cure="Remove that row.")
    return array if isinstance(order, slice) else array[:, order]


def as_per_point(value: Any, name: str, x: Array, dtype: Any, *, scalar: bool = False) -> Array:
    """One number per row of `x`, as (N,). A column will do, and with `scalar` one number."""
    array = as_floats(value, name, dtype)
    if scalar and array.ndim == 0:
        return namespace(array).full(len(x), array)
    if array.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(
            f"{name} has shape {array.shape} but x has shape {x.shape}. "
            f"Pass one value per row of x{', or one number for all' if scalar else ''}."
        )
    return array.reshape(len(x))


def as_mask(valid: Any, x: Array) -> Array:
    """The `valid` argument as (N,) booleans."""
    if valid is None:
        return np.ones(len(x), bool)
    mask = as_per_point(valid, "valid", x, np.float32)
    if not is_traced(mask):
        mask = np.asarray(mask)
        if not np.isin(mask, (0, 1)).all():
            raise ValueError("valid must hold True or False for each row, not row numbers.")
        if not mask.any():
            raise ValueError("valid masks every row, which leaves the data empty. Keep one.")
    return mask != 0


def _refuse_rows(bad: np.ndarray, valid: Array, message: str) -> None:
    rows = np.flatnonzero(bad.reshape(len(bad), -1).any(axis=1) & np.asarray(valid))
    if rows.size:
        more = f" (and {rows.size - 1} more)" if rows.size > 1 else ""
        raise ValueError(message.format(row=f"row {rows[0]}{more}"))


def require_finite(array: Array, name: str, valid: Array = True, cure: str = "") -> None:
    """Refuse NaN and infinity in the valid rows, if the values are concrete."""
    if not is_traced(array, valid) and not np.isfinite(array).all():
        cure = cure or f"Remove it, or mask it with valid=, as in valid=np.isfinite({name})."
        message = f"{name} is NaN or infinite in {{row}}. {cure}"
        _refuse_rows(~np.isfinite(np.atleast_1d(array)), valid, message)


def require_non_negative(array: Array, name: str, valid: Array = True) -> None:
    """Refuse negative and non-finite entries in the valid rows, if the values are concrete."""
    require_finite(array, name, valid, "Pass a finite value, or remove that row.")
    if not is_traced(array, valid) and (negative := np.atleast_1d(array) < 0).any():
        _refuse_rows(negative, valid, f"{name} is negative in {{row}}. Pass zero or more.")


def require_same_order(**tables: Any) -> None:
    """Refuse pandas objects that hold the same labels in different orders.

    Rows are paired by position. Such objects could as well be meant to pair by label.
    """
    labelled = [(name, t.index) for name, t in tables.items() if hasattr(t, "iloc")]
    for name, index in labelled[1:]:
        first, labels = labelled[0]
        if not index.equals(labels) and len(index) == len(labels) and index.isin(labels).all():
            raise ValueError(
                f"{first} and {name} have the same index labels in different orders. Pair them "
                f"by label with {name}.loc[{first}.index], or by position with {name}.to_numpy()."
            )


def require_count(value: Any, name: str, least: int = 1) -> int:
    """A whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
