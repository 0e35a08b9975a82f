"""From what users pass to checked arrays of the right shapes."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from narwhals.dependencies import is_pandas_like_dataframe, is_pandas_like_series

from fvgp_jax._base.arrays import Array, is_traced, namespace
from fvgp_jax._base.placement import replicated
from fvgp_jax.data.schema import (
    CATEGORY,
    NUMBER,
    TIME,
    Column,
    Schema,
    categories_of,
    describe_category,
    positions,
)
from fvgp_jax.data.tables import Table, Text, read

# Rounding may move a point by this share of the gap between points, and a value by this share of
# the values' range: about the least noise that float32 can model.
_ROUNDING_OF_GAP, _ROUNDING_OF_RANGE = 0.05, 2e-3

GENERATOR = "threefry2x32"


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


def _cast(array: Array, dtype: Any) -> Array:
    if dtype is None:
        return array
    strong = array.dtype == dtype and not getattr(array, "weak_type", False)
    return array if strong else array.astype(dtype)


def as_floats(value: Any, name: str, dtype: Any = np.float64) -> Array:
    """A float array of any shape. Times become Unix seconds and missing entries NaN.

    JAX arrays stay where they are. Anything else becomes a NumPy copy.
    """
    return _cast(np.array(value) if type(value) is float else read(value, name).values, dtype)


def as_table(value: Any, name: str, width: int | None = None, text: Text = Text.REFUSED) -> Table:
    """At least one row, as (N, D) of any precision. A vector is a column, or a row of `width`."""
    array, schema = read(value, name, width, text)
    if array.ndim not in (1, 2) or array.size == 0:
        problem = "is empty" if array.size == 0 else f"has shape {array.shape}"
        raise ValueError(f"{name} {problem}. Pass at least one point, with shape (N, D) or (N,).")
    return Table(array.reshape(len(array), -1), schema)


def as_locations(value: Any, name: str, width: int | None = None) -> Table:
    """`as_table` for the x of data, in which text and categories become codes."""
    return as_table(value, name, width, Text.LEVELS)


def as_numeric_locations(value: Any, name: str, width: int | None = None) -> Table:
    """`as_locations` for the classes, whose kernels would take codes for numbers."""
    table = as_locations(value, name, width)
    for i in categories_of(table.schema.columns):
        raise ValueError(
            f"{name} must hold numbers, but {describe_category(table.schema.columns, i)}. The "
            "classes have no categories: use fit or fit_mixture, or give each level a column of 0 "
            "and 1, as pandas.get_dummies does."
        )
    return table


def rounded(
    table: Table, name: str, dtype: Any, valid: Array | None = None, *, x: bool = True
) -> Array:
    """Locations, or with `x=False` values, in `dtype`. Refuses a too large offset."""
    array = _cast(table.values, dtype)
    if dtype != np.float32 and not table.schema.columns:
        return array
    columns = table.schema.of_width(array.shape[1])
    at_risk = [i for i, column in enumerate(columns) if dtype == np.float32 or column.kind == TIME]
    for i in () if not at_risk or is_traced(array, valid) else at_risk:
        if columns[i].kind == CATEGORY:
            columns[i].require_distinct(dtype, f"{name}, in column {columns[i].name or i!r},")
            continue
        rows = np.isfinite(np.asarray(array)[:, i]) & (True if valid is None else np.asarray(valid))
        given, held = (np.asarray(a)[rows, i] for a in (table.values, array))
        if rows.any() and _loses_digits(given, held, len(columns) if x else 0, columns[i]):
            size, span = np.abs(held).max(), np.ptp(given)
            where = f"{name}, in column {columns[i].name or i!r}," if len(columns) > 1 else name
            raise ValueError(
                f"{where} spans only {span:.3g} at an offset of {size:.3g}, where "
                f"{np.dtype(dtype)} has steps of {np.spacing(size):.3g}. Subtract the offset first"
                f"{', or use float64' if dtype == np.float32 else ''}."
            )
    return array


def _loses_digits(given: np.ndarray, held: np.ndarray, dimension: int, column: Column) -> bool:
    """Whether rounding harms one column of x, which has `dimension` of them; 0 stands for y."""
    size, span = np.abs(held).max(), np.ptp(given)
    error, gaps = np.spacing(size) / 2, len(held) ** (1 / max(dimension, 1))
    allowed = span * (_ROUNDING_OF_GAP / gaps if dimension else _ROUNDING_OF_RANGE)
    if error <= allowed or not size > 2 * span > 0:  # or subtracting the offset would not help
        return False
    if not dimension:
        return bool((held != given).any())
    # Ties suggest that the numbers were rounded before we got them. Times always are.
    distinct = len(np.unique(held))
    inexact = (held != given).any() or distinct < len(held) or column.kind == TIME
    return bool(inexact and error > span * _ROUNDING_OF_GAP / min(gaps, distinct))


def as_new_inputs(x: Any, known: Array, schema: Schema, name: str = "x_new") -> Array:
    """Prediction points as (M, D), matched to the training inputs `known`, (N, D)."""
    return _matched(read_new(x, name, known.shape[1], schema), known, schema, name)


def read_new(x: Any, name: str, width: int, schema: Schema) -> Table:
    """`read` for new points of data that has this schema."""
    return read(x, name, width, Text.ANY_LEVELS if categories_of(schema.columns) else Text.REFUSED)


def _matched(table: Table, known: Array, schema: Schema, name: str) -> Array:
    array, dimension = table.values, known.shape[1]
    if array.ndim < 2 and (dimension == 1 or array.size == 0):
        array = array.reshape(array.size // dimension, dimension)
    if array.ndim == 2 and (array.shape[1] == dimension or (schema.names and table.schema.names)):
        array = schema.aligned(array, table.schema, name, known)
    if schema.names and table.schema.names and array.shape[-1] > dimension:
        surplus = [label for label in table.schema.labels if label not in schema.labels]
        raise ValueError(
            f"{name} has the columns {surplus}, which the training inputs do not have. Pass only "
            f"{list(schema.labels)}."
        )
    if array.ndim != 2 or array.shape[1] != dimension:
        raise ValueError(
            f"{name} has shape {array.shape} but the training inputs have shape {known.shape}. "
            f"Pass shape (M, {dimension}), one row per point."
        )
    array = replicated(_cast(array, known.dtype))
    require_finite(array, name, cure="Remove that row.")
    return array


def as_queries(x: Any, known: Array, schema: Schema) -> tuple[Array, tuple[int, ...]]:
    """`as_new_inputs`, and the shape of an answer for those rows: (M,).

    If the data has T outputs and x has no column of output numbers, each point is asked for every
    output: the rows are (M T, D + 1), and the shape is (M, T).
    """
    name, width, count = "x_new", known.shape[1], len(schema.outputs)
    table = read_new(x, name, width, schema)
    numbered = count and table.values.shape[1:] == (width,)
    numbered = numbered and any(column.kind == NUMBER for column in table.schema.of_width(width))
    if numbered and width == 2 and read_new(x, name, 1, schema).values.ndim == 1:
        raise ValueError(
            "x_new has two numbers, which could be two points or one with its output number. Pass "
            "a column, (M, 1), for all the outputs; or rows [x, output number], (M, 2)."
        )
    if not count or numbered:
        rows = _matched(table, known, schema, name)
        return rows, (len(rows),)
    points = as_new_inputs(x, namespace(known).asarray(known)[:, :-1], schema)
    xp = namespace(points)
    numbers = xp.tile(xp.arange(count, dtype=points.dtype), len(points))
    return xp.column_stack([xp.repeat(points, count, axis=0), numbers]), (len(points), count)


def as_per_output(value: Any, name: str, outputs: tuple[Any, ...]) -> Array:
    """Floats whose last axis, if it has labels, is in the order of the outputs. One row is (T,)."""
    array, schema = read(value, name, len(outputs))
    if len(outputs) > 1 and schema.labels and array.shape[1:] == (len(outputs),):
        array = array[:, np.array(positions(outputs, schema.labels, name))]
    return array[0] if array.shape == (1, len(outputs)) else array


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


def as_sizes(value: Any, name: str, x: Array, valid: Array | bool = True) -> Array | None:
    """The argument `trials` or `exposure` as (N,), if it was given."""
    if value is None:
        return None
    sizes = as_per_point(value, name, x, x.dtype, scalar=True)
    require_non_negative(sizes, name, valid)
    require_whole_trials(sizes, name, valid)
    return sizes


def require_whole_trials(sizes: Array, name: str, valid: Array | bool = True) -> None:
    """Refuse fractions in the valid rows, if the sizes are `trials` and concrete."""
    if name == "trials" and not is_traced(sizes, valid):
        refuse_rows(np.asarray(sizes) % 1 != 0, valid, "trials is no whole number in {row}.")


def as_levels(value: Any, name: str = "q") -> Array:
    """Chances, of any shape."""
    levels = as_floats(value, name)
    if not is_traced(levels) and not np.all((levels >= 0) & (levels <= 1)):
        raise ValueError(f"{name} must lie between 0 and 1, not be {value}. For 95%, pass 0.95.")
    return levels


def as_mask(valid: Any, x: Array) -> Array:
    """The `valid` argument as (N,) booleans. NA, as `np.isfinite` gives for NA, is False."""
    if valid is None:
        return np.ones(len(x), bool)
    mask = as_per_point(valid, "valid", x, np.float32)
    if not is_traced(mask):
        mask = np.where(np.isnan(np.asarray(mask)), 0, mask)
        if not np.isin(mask, (0, 1)).all():
            raise ValueError("valid must hold True or False for each row, not row numbers.")
        if not mask.any():
            raise ValueError("valid masks every row, which leaves the data empty. Keep one.")
    return mask != 0


def refuse_rows(bad: np.ndarray, valid: Array | bool, message: str) -> None:
    """Raise the message, with its `{row}` filled in, if any valid row is bad."""
    rows = np.flatnonzero(bad.reshape(len(bad), -1).any(axis=1) & np.asarray(valid))
    if rows.size:
        more = f" (and {rows.size - 1} more)" if rows.size > 1 else ""
        raise ValueError(message.format(row=f"row {rows[0]}{more}"))


def require_finite(array: Array, name: str, valid: Array | bool = True, cure: str = "") -> None:
    """Refuse NaN and infinity in the valid rows, if the values are concrete."""
    if not is_traced(array, valid) and not np.isfinite(np.asarray(array)).all():
        masks = f"valid=np.isfinite({name}), or in polars {name}.is_finite()"
        cure = cure or f"Remove it, or mask it with {masks}."
        message = f"{name} is NaN or infinite in {{row}}. {cure}"
        refuse_rows(~np.isfinite(np.atleast_1d(array)), valid, message)


def require_non_negative(array: Array, name: str, valid: Array | bool = True) -> None:
    """Refuse negative and non-finite entries in the valid rows, if the values are concrete."""
    require_finite(array, name, valid, "Pass a finite value, or remove that row.")
    if not is_traced(array, valid) and (negative := np.atleast_1d(array) < 0).any():
        refuse_rows(negative, valid, f"{name} is negative in {{row}}. Pass zero or more.")


def require_same_order(**tables: Any) -> None:
    """Refuse pandas objects that hold labels in common, but in different orders.

    Rows are paired by position. Such objects could as well be meant to pair by label.
    """
    for name, table in list(tables.items()):
        if isinstance(table, Mapping):
            tables |= {f"{name}[{label!r}]": column for label, column in table.items()}
    labelled = [
        (name, table.index)
        for name, table in tables.items()
        if is_pandas_like_series(table) or is_pandas_like_dataframe(table)
    ]
    for name, index in labelled[1:]:
        first, labels = labelled[0]
        if index.equals(labels) or (len(index), index.nlevels) != (len(labels), labels.nlevels):
            continue
        own, others = index[index.isin(labels)], labels[labels.isin(index)]
        if len(own) != len(others):
            own, others = own.unique(), others.unique()
        if not own.equals(others):
            raise ValueError(
                f"{first} and {name} have the same index labels in different orders. Pair them "
                f"by label with {name}.loc[{first}.index], or by position with {name}.to_numpy()."
            )


def as_key(key: Any) -> Array:
    """One random key, of the generator whose draws do not depend on padding or on vmap."""
    raw = isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.ndim == 1
    key = jax.random.wrap_key_data(key) if raw else key
    if not isinstance(key, jax.Array) or not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        raise TypeError(f"key must be a random key, as jax.random.key(0), not {key!r}.")
    if key.shape != ():
        raise ValueError(f"key holds {key.shape} keys. Pass one, or use jax.vmap over them.")
    if str(jax.random.key_impl(key)) == GENERATOR:
        return key
    words = jax.random.key_data(key)
    key = jax.random.key(0, impl=GENERATOR)
    for i in range(len(words)):
        key = jax.random.fold_in(key, words[i])
    return key


def require_count(value: Any, name: str, least: int = 1) -> int:
    """A whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
