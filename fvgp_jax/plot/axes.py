"""Columns of numbers, times and levels on the axes of a plot."""

from typing import Any

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import FixedLocator, MaxNLocator

from fvgp_jax.data.levels import first_rows
from fvgp_jax.data.schema import CATEGORY, DURATION, TIME, Column, duration_unit

_LEVEL_TICKS = 20  # the most levels that an axis names
_LETTERS = 40  # that fit side by side under a small panel


def given_or_new(ax: Any, *grid: int, **options: Any) -> Any:
    """The caller's axes, or those of a new figure."""
    if ax is not None:
        return ax
    from matplotlib.pyplot import subplots

    return subplots(*grid, layout="constrained", **options)[1]


def with_places(column: Column, codes: np.ndarray) -> Column:
    """The column with a level for each of the codes: some may have come as plain numbers."""
    return column.including(codes[~np.isin(codes, column.codes.astype(codes.dtype))].tolist())


def around(values: np.ndarray, column: Column, count: int, margin: float = 0.05) -> np.ndarray:
    """An even grid over the values and a margin, or all the levels of a category."""
    if column.kind == CATEGORY:
        return column.codes.astype(values.dtype)
    margin = margin * np.ptp(values) if np.ptp(values) else 0.05
    return np.linspace(values.min() - margin, values.max() + margin, count)


def shown(values: np.ndarray, column: Column) -> np.ndarray:
    """Numbers as an axis takes them: times as times, and levels side by side."""
    if column.kind == CATEGORY:
        return np.asarray(first_rows(values, column.codes.astype(values.dtype)))
    return np.round(values * 1e6).astype("datetime64[us]") if column.kind == TIME else values


def label_axis(axis: Any, column: Column, otherwise: str) -> None:
    """Name an axis after its column, and give it ticks that suit the column's kind."""
    name = column.name if isinstance(column.name, str) else otherwise
    axis.set_label_text(name, parse_math=False)
    if column.kind == TIME:
        axis.set_major_locator(locator := AutoDateLocator(column.tzinfo, minticks=3, maxticks=7))
        axis.set_major_formatter(ConciseDateFormatter(locator, column.tzinfo))
    elif column.kind == CATEGORY:
        places = range(0, len(column.levels), -(-len(column.levels) // _LEVEL_TICKS))
        names = [v if isinstance(v, str) else f"{v:.15g}" for v in column.levels[:: places.step]]
        crowded = axis.axis_name == "x" and len(names) * max(map(len, names)) > _LETTERS
        slant = {"rotation": 45, "rotation_mode": "xtick"} if crowded else {}
        axis.set_ticks(places, names, parse_math=False, **slant)
    elif column.kind == DURATION:
        low, high = axis.get_view_interval()
        size, unit = duration_unit(high - low)
        ticks = size * np.asarray(MaxNLocator(4).tick_values(low / size, high / size))
        axis.set_major_locator(FixedLocator(ticks.tolist()))
        axis.set_major_formatter(lambda seconds, _: f"{seconds / size:g} {unit}")
