"""What the columns of a table were before they became numbers, and matching two tables by that."""

import datetime
import zoneinfo
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fvgp_jax._base.arrays import Array, is_traced

NUMBER, TIME, DURATION = "number", "time", "duration"

# Numbers may stand for times, as seconds. We suspect another unit if new times lie this many spans
# away from the data's numbers, or if new numbers differ from the data's times by this factor, which
# milliseconds (1,000) exceed.
_PLAUSIBLE_SPANS, _PLAUSIBLE_FACTOR = 10, 500
_YEAR = 3e7  # seconds; times this near to 1970 are small numbers themselves


class Column(NamedTuple):
    """Times are held as Unix seconds, and durations as seconds."""

    name: Hashable = None
    kind: str = NUMBER
    zone: str | None = None  # of a time that had one: "Europe/Berlin", "UTC" or "UTC+01:00"

    def __str__(self) -> str:
        zone = f" in {self.zone}" if self.zone else " without a zone" if self.kind == TIME else ""
        return f"{self.kind}s{zone}"

    @property
    def tzinfo(self) -> datetime.tzinfo | None:
        """The zone to show its times in; UTC for one that has no standard name."""
        if self.zone is None:
            return None
        if self.zone.startswith(("UTC+", "UTC-")):
            return datetime.datetime.strptime(self.zone[3:], "%z").tzinfo
        try:
            return zoneinfo.ZoneInfo(self.zone)
        except (zoneinfo.ZoneInfoNotFoundError, ValueError):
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
    def of(columns: Sequence[Column]) -> "Schema":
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

    def of_width(self, width: int) -> tuple[Column, ...]:
        """One `Column` for each column of x."""
        return (*self.columns, *[Column()] * width)[:width]

    def aligned(self, x: Array, given: "Schema", name: str, known: Array) -> Array:
        """x, (M, D), whose columns are `given`, in the column order of `known`, (N, D)."""
        if given.columns == self.columns:
            return x
        width = x.shape[1]
        order = positions(self.labels, given.labels, name, spare=width - len(self.labels))
        order += [i for i in range(width) if i not in order]
        x = x if order == sorted(order) else x[:, np.array(order)]
        theirs = given.of_width(width)
        for i, own in enumerate(self.of_width(width)):
            if not _comparable(own, theirs[order[i]], known, x, i):
                raise ValueError(
                    f"{name} has {theirs[order[i]]} in column {own.name or i!r}, but the data has "
                    f"{own} there. Give both in the same form; numbers count as seconds."
                )
        return x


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
