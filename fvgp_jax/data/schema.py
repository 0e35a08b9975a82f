"""What the columns of a table were before they became numbers, and matching two tables by that."""

import datetime
import reprlib
import zlib
import zoneinfo
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fvgp_jax._base.arrays import Array, is_traced
from fvgp_jax.data.levels import Categories, Level, code_of, could_be_text

NUMBER, TIME, DURATION, CATEGORY = "number", "time", "duration", "category"

# Numbers may stand for times, as seconds. We suspect another unit if new times lie this many spans
# away from the data's numbers, or if new numbers differ from the data's times by this factor, which
# milliseconds (1,000) exceed.
_PLAUSIBLE_SPANS, _PLAUSIBLE_FACTOR = 10, 500
_YEAR = 3e7  # seconds; times this near to 1970 are small numbers themselves


class Column(NamedTuple):
    """Times are held as Unix seconds, durations as seconds, and levels as codes."""

    name: Hashable = None
    kind: str = NUMBER
    zone: str | None = None  # of a time that had one: "Europe/Berlin", "UTC" or "UTC+01:00"
    levels: tuple[Level, ...] = ()  # of a category, as they first appeared

    def __repr__(self) -> str:
        levels = f", levels={reprlib.repr(self.levels)}" if self.levels else ""  # may be thousands
        return f"Column(name={self.name!r}, kind={self.kind!r}, zone={self.zone!r}{levels})"

    def __str__(self) -> str:
        if self.kind == CATEGORY:
            return f"levels such as {self.levels[0]!r}" if self.levels else "levels"
        zone = f" in {self.zone}" if self.zone else " without a zone" if self.kind == TIME else ""
        return f"{self.kind}s{zone}"

    @property
    def codes(self) -> np.ndarray:
        """What stands for each of the levels in x, (L,)."""
        return np.array([code_of(level) for level in self.levels], float)

    def including(self, levels: Iterable[Level]) -> Column:
        """The same column with these levels too, if it is a category."""
        if self.kind != CATEGORY:
            return self
        return self._replace(levels=tuple(dict.fromkeys((*self.levels, *levels))))

    def require_distinct(self, dtype: Any, label: str) -> None:
        """Refuse levels whose codes this precision cannot tell apart."""
        seen: dict[float, Level] = {}
        for code, level in zip(self.codes.astype(dtype).tolist(), self.levels, strict=True):
            if seen.setdefault(code, level) != level:
                raise ValueError(
                    f"{label} has the levels {seen[code]!r} and {level!r}, whose codes are equal "
                    f"in {np.dtype(dtype)}. Use float64, or rename one."
                )

    @property
    def tzinfo(self) -> datetime.tzinfo | None:
        """The zone to show its times in; UTC for one that has no standard name."""
        if self.zone is None:
            return None
        if self.zone.startswith(("UTC+", "UTC-")):
            return datetime.datetime.strptime(self.zone[3:], "%z").tzinfo
        try:
            return zoneinfo.ZoneInfo(self.zone)
        except zoneinfo.ZoneInfoNotFoundError, ValueError:
            return datetime.UTC

    def as_datetime(self, seconds: float) -> datetime.datetime:
        """The time that Unix seconds stand for, in this column's zone if it has one."""
        epoch = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC if self.zone else None)
        time = epoch + datetime.timedelta(seconds=seconds)
        return time.astimezone(self.tzinfo) if self.zone else time


@dataclass(frozen=True)
class Schema:
    """The names and kinds of the columns of x, and the labels of the outputs.

    Attributes:
        columns: The leading columns of x; any others are numbers without a name.
        outputs: A label for each column of the values, if there are several.
    """

    columns: tuple[Column, ...] = ()
    outputs: tuple[Hashable, ...] = ()

    @staticmethod
    def of(columns: Sequence[Column]) -> Schema:
        """The schema of these columns. Plain numbers have the same one however they were passed."""
        plain = all(column == Column() for column in columns)
        return Schema(() if plain else tuple(columns))

    @property
    def labels(self) -> tuple[Hashable, ...]:
        """Of the columns that have one: a name, or the number that pandas gave it."""
        return tuple(column.name for column in self.columns if column.name is not None)

    @property
    def names(self) -> tuple[Any, ...] | None:
        """The labels if they are text, else None."""
        return self.labels if are_names(self.labels) else None

    def checksums(self, width: int) -> np.ndarray:
        """Of each column's name, (width,), or 0 if it has none. Unlike names, they pass jit."""
        names = (column.name for column in self.of_width(width))
        return np.array(
            [zlib.crc32(ascii(n).encode()) * isinstance(n, str) for n in names], np.uint32
        )

    def of_width(self, width: int) -> tuple[Column, ...]:
        """One `Column` for each column of x."""
        return (*self.columns, *[Column()] * width)[:width]

    def aligned(self, x: Array, given: Schema, name: str, known: Array) -> Array:
        """x, (M, D), whose columns are `given`, in the column order of `known`, (N, D)."""
        if given.columns == self.columns:
            return x
        width = x.shape[1]
        order = self.order(given, name, width)
        x = x if order == sorted(order) else x[:, np.array(order)]
        theirs = given.of_width(width)
        for i, own in enumerate(self.of_width(min(width, known.shape[1]))):
            other = theirs[order[i]]
            if not _comparable(own, other, known, x, i):
                note = "" if CATEGORY in (own.kind, other.kind) else "; numbers count as seconds"
                raise ValueError(
                    f"{name} has {other} in column {own.name or i!r}, but the data has {own} "
                    f"there. Give both in the same form{note}."
                )
            if other.levels and known.dtype == np.float32:
                label = f"Column {own.name or i!r}, with {name},"
                own.including(other.levels).require_distinct(known.dtype, label)
        return x

    def including(self, others: Mapping[str, Schema], width: int) -> Schema:
        """The same schema with the levels of others too, each under the name of its argument."""
        if not categories_of(self.columns):
            return self
        matched = [
            [given.of_width(width)[i].levels for i in self.order(given, name, width)]
            for name, given in others.items()
        ]
        columns = (
            own.including(level for levels in matched for level in levels[i])
            for i, own in enumerate(self.columns)
        )
        return replace(self, columns=tuple(columns))

    def order(self, given: Schema, name: str, width: int) -> list[int]:
        """Where each of the `width` columns stands among the given ones."""
        order = positions(self.labels, given.labels, name, spare=width - len(self.labels))
        return order + [i for i in range(width) if i not in order]


def categories_of(columns: Sequence[Column]) -> Categories:
    """The numbers of the columns that are categories."""
    return tuple(i for i, column in enumerate(columns) if column.kind == CATEGORY)


def describe_category(columns: Sequence[Column], i: int) -> str:
    """For a message: "column 'town' is a category"."""
    name = columns[i].name
    return f"column {range(len(columns))[i] if name is None else name!r} is a category"


def duration_unit(seconds: float) -> tuple[int, str]:
    """The seconds in the unit that suits a duration, and its name."""
    units = ((86400, "days"), (3600, "hours"), (60, "minutes"))
    return next((unit for unit in units if abs(seconds) >= 2 * unit[0]), (1, "seconds"))


def are_names(labels: Sequence[Hashable]) -> bool:
    """Whether there are labels, and all are text."""
    return bool(labels) and all(isinstance(label, str) for label in labels)


def positions(
    wanted: Sequence[Hashable],
    among: Sequence[Hashable],
    name: str,
    spare: int = 0,
    *,
    of_data: bool = True,
) -> list[int]:
    """Where each wanted label stands among others, of which `spare` may be left over.

    The wanted labels are the data's and the others those of the argument `name`, or without
    `of_data` the reverse. Labels that are not text are matched if they agree, else by position.
    """
    if set(wanted) <= set(among) and len(among) <= len(wanted) + spare:
        return [among.index(label) for label in wanted]
    if all(any(isinstance(label, str) for label in labels) for labels in (wanted, among)):
        expected, given = (wanted, among) if of_data else (among, wanted)
        raise ValueError(
            f"{name} has the columns {list(given)} but the data has {list(expected)}. "
            "Pass the same columns, in any order."
        )
    return list(range(len(wanted)))


def _comparable(own: Column, other: Column, known: Array, x: Array, i: int) -> bool:
    if CATEGORY in (own.kind, other.kind):
        return own.kind == CATEGORY and _could_be_levels(own, other, x, i)
    if own.kind == other.kind:  # a time without a zone counts as UTC, so it matches only that zone
        return bool(own.zone) == bool(other.zone) or "UTC" in (own.zone, other.zone)
    if NUMBER not in (own.kind, other.kind) or is_traced(known, x) or not len(x):
        return NUMBER in (own.kind, other.kind)
    old, new = np.asarray(known)[:, i], np.asarray(x)[:, i]
    low, high = np.nanmin(old), np.nanmax(old)
    if own.kind == NUMBER:
        reach = _PLAUSIBLE_SPANS * ((high - low) or abs(high))
        return bool(((new >= low - reach) & (new <= high + reach)).any())
    size = max(abs(low), abs(high))
    least = size / _PLAUSIBLE_FACTOR if own.kind == TIME and size > _YEAR else 0
    return not ((abs(new) < least) | (abs(new) > (size or np.inf) * _PLAUSIBLE_FACTOR)).all()


def _could_be_levels(own: Column, other: Column, x: Array, i: int) -> bool:
    """Text in place of numbers, or the reverse, is a mistake that would pass for unseen levels."""
    types, given = ({type(level) for level in column.levels} for column in (own, other))
    if other.kind == CATEGORY:
        return not (types and given) or bool(types & given)
    return other.kind == NUMBER and (
        types != {str} or is_traced(x) or could_be_text(np.asarray(x)[:, i])
    )
