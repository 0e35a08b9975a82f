"""The one conversion to numbers, column by column: of frames, dicts, lists, times and masks."""

import datetime
import enum
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
from narwhals import dependencies

from fvgp_jax._base.arrays import Array, is_traced, namespace
from fvgp_jax.data.levels import encoded, spelled_numbers
from fvgp_jax.data.schema import CATEGORY, DURATION, TIME, Column, Schema, are_names

_SECOND = np.timedelta64(1, "s")
_PLAIN = Schema()
_CURE = ". Convert "  # in a message, it follows the name of the column


class Text(enum.Enum):
    """What `read` makes of text and of categories."""

    REFUSED = enum.auto()  # as in values; a category of numbers is those numbers
    LEVELS = enum.auto()  # as in the data's x: unless the text plainly is numbers or times
    ANY_LEVELS = enum.auto()  # as in new points, where the data has said what each column is


class Table(NamedTuple):
    """Floats, with NaN for what was missing, and what their columns were."""

    values: Array
    schema: Schema


def read(value: Any, name: str, width: int | None = None, text: Text = Text.REFUSED) -> Table:
    """Anything like an array as floats of its own shape; a table as (N, D).

    JAX arrays stay as they are. Anything else becomes a float64 NumPy copy, so that the caller's
    later edits cannot reach it. A vector of `width` > 1 entries is one row, (1, width).
    """
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.shape != (width,):
        return Table(value.astype(np.float64), _PLAIN)  # the usual case, without the search below
    if isinstance(value, Table):
        return value
    try:
        if (columns := _columns_of(value, width)) is not None:
            return _joined(columns, text)
        array = _as_array(value)
        if width and width > 1 and array.shape == (width,):
            array = array[None]
        if array.ndim == 2 and array.dtype.kind not in "biuf" and array.size:
            return _joined([(None, column) for column in array.T], text)
        numbers, column = _column(array, value, text)
        return Table(numbers, _PLAIN if column is None else Schema((column,)))
    except (TypeError, ValueError, OverflowError, nw.exceptions.NarwhalsError) as error:
        wanted = "real numbers" if text is Text.REFUSED else "real numbers or levels"
        raise ValueError(f"{name} must be a rectangular array of {wanted}: {error}") from None


def is_table(value: Any) -> bool:
    """Whether `value` has labelled columns: a data frame, a dict or a structured array."""
    if isinstance(value, np.ndarray | np.void):
        return value.dtype.names is not None
    is_dict = isinstance(value, Mapping) and not hasattr(value, "toarray")  # SciPy's dok is a dict
    return is_dict or dependencies.is_into_dataframe(value)


def is_named_column(value: Any) -> bool:
    """Whether `value` is a series with a name."""
    series = _series(value)
    return series is not None and isinstance(series.name, str) and series.name != ""


def is_time(value: Any) -> bool:
    """Whether `value` is one time or one duration."""
    return isinstance(value, datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64)


def _columns_of(value: Any, width: int | None) -> list[tuple[Hashable, Any]] | None:
    if isinstance(value, jax.Array | float | int):
        return None
    if isinstance(value, list | tuple):
        if (row := _labelled_row(value)) and len(row) == width:
            return list(row.items())
        if not value or not (first := _labelled_row(value[0])):
            return None
        rows = [_labelled_row(row) for row in value]
        if any(row.keys() != first.keys() for row in rows):
            raise ValueError(f"not all of its rows have the columns {list(first)}")
        return [(label, [row[label] for row in rows]) for label in first]
    if isinstance(value, np.ndarray | np.void):
        return [(label, value[label]) for label in value.dtype.names or ()] or None
    if hasattr(value, "toarray"):
        raise TypeError("it is sparse, so pass its .toarray()")
    if isinstance(value, Mapping):
        return list(value.items())
    if dependencies.is_pandas_like_series(value) and len(value) == width and width > 1:
        return list(_labelled_row(value).items()) or None
    if dependencies.is_pandas_like_dataframe(value) and not value.columns.is_unique:
        if are_names(list(value.columns)):
            raise ValueError(f"its columns {list(value.columns)} need different names")
        value = value.set_axis(range(value.shape[1]), axis=1)
    frame = nw.from_native(value, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("it is a lazy frame, so collect it first")
    if not isinstance(frame, nw.DataFrame):
        return None
    return list(zip(frame.columns, frame.iter_columns(), strict=True))


def _labelled_row(value: Any) -> Mapping[Hashable, Any]:
    """A row of a frame, a dict or a named tuple, by name; empty for anything else."""
    if dependencies.is_pandas_like_series(value):
        return dict(value.items()) if are_names(list(value.index)) else {}
    names = getattr(value, "_fields", ())
    if names and not any(name.startswith("_") for name in names):  # pandas' _1, _2 are no names
        return value._asdict()
    return value if isinstance(value, Mapping) else {}


def _joined(columns: list[tuple[Hashable, Any]], text: Text) -> Table:
    parts, described = [], []
    for i, (label, values) in enumerate(columns):
        try:
            numbers, column = _column(_as_array(values), values, text)
        except (TypeError, ValueError) as error:
            found, stop, cure = str(error).partition(_CURE)
            where = f"in column {i if label is None else label!r}"
            raise TypeError(f"{found} {where}{stop}{cure}") from None
        parts.append(numbers)
        label = label if isinstance(label, int | None) else str(label)
        described.append((column or Column())._replace(name=label))
    shapes = {part.shape for part in parts if part.ndim}  # a single value fills its column
    if len(shapes) > 1 or any(len(shape) > 1 for shape in shapes) or not parts:
        raise ValueError(f"its columns have the shapes {[part.shape for part in parts]}")
    xp, shape = namespace(parts), shapes.pop() if shapes else (1,)
    return Table(xp.stack([xp.broadcast_to(p, shape) for p in parts], axis=1), Schema.of(described))


def _series(value: Any) -> Any:
    """A column of any frame library as narwhals sees it; None for anything else."""
    if isinstance(value, np.ndarray | jax.Array | float | int | list | tuple):
        return None
    if dependencies.is_pandas_index(value):
        value = value.to_series()
    series = nw.from_native(value, series_only=True, pass_through=True)
    return series if isinstance(series, nw.Series) else None


def _zone_of(value: Any) -> str | None:
    series = _series(value)
    if series is None:
        return getattr(getattr(value, "type", None), "tz", None)  # of a bare pyarrow array
    return getattr(series.dtype, "time_zone", None)


def _is_declared_category(value: Any) -> bool:
    if (series := _series(value)) is not None:
        return series.dtype in (nw.Categorical, nw.Enum)
    # A bare array of pandas or of pyarrow.
    return hasattr(value, "categories") or hasattr(value, "dictionary")


def _column(array: Array, source: Any, text: Text) -> tuple[Array, Column | None]:
    """`_numbers`, or the codes of levels, for an array that was made from `source`."""
    declared = text is not Text.REFUSED and _is_declared_category(source)
    may_be_text = text is not Text.REFUSED and array.dtype.kind in "OUST"
    entries = array.ravel().tolist() if may_be_text else []
    words = [entry for entry in entries if isinstance(entry, str | bytes)]
    if not (declared or words):
        return _numbers(array, _zone_of(source))
    codes, levels = encoded(entries or list(array.ravel()))  # tolist would make times integers
    if not declared and text is Text.LEVELS:
        cure = f"{_CURE}it to numbers or times, or give it a category dtype to mean levels."
        if len(words) < np.count_nonzero(~np.isnan(codes)):
            raise TypeError(f"found the text {words[0]!r} among other values{cure}")
        for word in spelled_numbers(levels):
            raise TypeError(f"found a number or a time as the text {word!r}{cure}")
    return codes.reshape(array.shape), Column(None, CATEGORY, None, levels)


def _as_array(value: Any) -> Array:
    if isinstance(value, jax.Array | np.ma.MaskedArray):
        return value
    if (series := _series(value)) is not None:
        return series.to_numpy()
    if not isinstance(value, list | tuple):
        return np.asarray(value)
    if is_traced(value):
        return jnp.asarray(value)
    masked = any(isinstance(entry, np.ma.MaskedArray) for entry in value)
    array = np.ma.stack(value) if masked else np.asarray(value)
    # NumPy would make a number beside a duration a duration too, and a time in ns an integer.
    return array if masked or array.dtype.kind in "biufc" else np.array(_nested(value), object)


def _nested(value: Any) -> Any:
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return [_nested(entry) for entry in value] if is_sequence else value


def _numbers(array: Array, zone: str | None) -> tuple[Array, Column | None]:
    """Floats of the same shape; and what they stand for, if not for numbers."""
    if isinstance(array, np.ma.MaskedArray):
        missing = np.ma.getmaskarray(array)
        numbers = np.full(array.shape, np.nan)
        numbers[~missing], column = _numbers(array.data[~missing], zone)
        return numbers, column
    kind = array.dtype.kind
    if kind == "c":
        raise TypeError("found complex numbers")
    if isinstance(array, jax.Array):
        return array, None
    if kind in "mM":
        return _seconds(array), Column(None, TIME if kind == "M" else DURATION, zone)
    if kind not in "OUST":
        return array.astype(np.float64), None
    entries = [_entry(entry) for entry in array.ravel().tolist()]
    found = dict.fromkeys(column for _, column in entries if column)
    if len({bool(column.zone) for column in found if column.kind == TIME}) > 1:
        raise ValueError("found times with a zone and times without one")
    return np.reshape([number for number, _ in entries], array.shape), next(iter(found), None)


def _seconds(times: np.ndarray) -> np.ndarray:
    """Times as floats. Converting whole seconds and their fraction apart avoids an overflow."""
    whole = times.astype(f"{times.dtype.kind}8[s]")
    since = whole - np.datetime64(0, "s") if times.dtype.kind == "M" else whole
    return np.asarray(since / _SECOND + (times - whole) / _SECOND)


def _entry(value: Any) -> tuple[float, Column | None]:
    if isinstance(value, float | int):
        return float(value), None
    if isinstance(value, str | bytes):
        raise TypeError(f"found the text {value!r}")
    if value is None or str(value) in ("<NA>", "NaT"):
        return np.nan, None
    value, zone = getattr(value, "start_time", value), None  # a period of pandas
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value, zone = value.astimezone(datetime.UTC).replace(tzinfo=None), str(value.tzinfo)
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value, None) - datetime.datetime.min
    if not is_time(value):
        return float(value), None
    is_duration = isinstance(value, datetime.timedelta | np.timedelta64)
    time = getattr(value, "asm8", value)  # pandas' own, with its nanoseconds
    seconds, column = _numbers(np.asarray(time, "m8" if is_duration else "M8"), zone)
    return float(seconds), column
