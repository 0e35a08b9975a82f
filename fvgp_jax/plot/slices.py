"""A mixture's predictions along one or two inputs, with the others held still."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from fvgp_jax._base.arrays import on_host
from fvgp_jax.data.inputs import as_new_inputs
from fvgp_jax.data.schema import CATEGORY, DURATION, TIME, Column, Schema, duration_unit
from fvgp_jax.mixture import MixtureFit, Stations
from fvgp_jax.mixture.report import input_names, locations, predict_nearby
from fvgp_jax.mixture.scales import Scale
from fvgp_jax.plot.axes import around, label_axis, shown, with_places

_NAMED = 6  # the most held inputs that a title names


class Slice(NamedTuple):
    """A mixture's predictions on a grid of the `free` inputs, through the point `held`, (D,)."""

    fitted: MixtureFit
    x: np.ndarray  # the stations
    columns: tuple[Column, ...]
    free: list[int]
    given: list[int]  # the inputs whose place in `held` the caller chose
    held: np.ndarray
    grid: tuple[np.ndarray, ...]
    predicted: Any

    @staticmethod
    def of(fitted: MixtureFit, free: Any, count: int, at: Any, size: int) -> Slice:
        x, names = locations(fitted), input_names(fitted)
        columns = tuple(map(with_places, fitted.schema.of_width(x.shape[1]), x.T, strict=True))
        free = [_position(name, names) for name in (names if free is None else free)]
        if len(free) != count or len(set(free)) != count:
            raise ValueError(f"This plot needs {count} of the inputs {names}. Say which.")
        if not isinstance(at, Mapping | None):
            raise TypeError("at must be a dict, from the inputs' names or numbers to their values.")
        given = {_position(name, names): value for name, value in (at or {}).items()}
        held = np.array(list(map(_typical, x.T, columns, strict=True)))
        for i, value in given.items():
            name, own = f"at[{names[i]!r}]", Schema.of([columns[i]._replace(name=None)])
            if i in free:
                raise ValueError(f"{name} holds an input that the plot varies. Leave it out.")
            held[i] = as_new_inputs([value], x[:, [i]], own, name).item()
            if columns[i].kind == CATEGORY and held[i] not in x[:, i]:
                raise ValueError(f"{name} is {value!r}, which the data's {columns[i]} are not.")
        grid = np.meshgrid(*(around(x[:, i], columns[i], size, 0) for i in free))
        rows = np.tile(held, (grid[0].size, 1))
        rows[:, free] = np.column_stack([part.ravel() for part in grid])
        predicted = predict_nearby(fitted, rows)
        return Slice(fitted, x, columns, free, list(given), held, tuple(grid), predicted)

    def nearby(self, stations: Stations) -> tuple[np.ndarray, np.ndarray]:
        """The free input and the value of each observation near the slice."""
        if not isinstance(stations, Stations):
            raise TypeError(f"stations must be Stations, not a {type(stations).__name__}.")
        stations = on_host(stations).continuing(self.fitted.schema, self.x, "stations")
        x, near, distance = np.asarray(stations.x), np.array(stations.valid), 0 * stations.x[:, 0]
        for i in set(range(x.shape[1])) - {*self.free}:
            if self.columns[i].kind != CATEGORY:  # by rank, which no unit or outlier changes
                rank = np.sort(self.x[:, i]).searchsorted
                distance += np.abs(rank(x[:, i]) - rank(self.held[i])) / len(self.x)
            elif i in self.given:
                near &= x[:, i] == self.held[i]
            else:
                distance += (x[:, i] != self.held[i]) / 2
        near &= distance <= (np.quantile(distance[near], 0.2) if near.any() else 0)
        places, values = [], []
        points, treatment = stations.points, stations.treatment
        if treatment is not None:  # a -999 would flatten the plot
            strays = treatment.is_stray(points.values, stations.scale or Scale.of())
            points = points._replace(weights=points.weights * ~strays)
        for cells in (points, stations.bins):
            station, ends, _ = cells.entries()
            middle = np.ma.masked_invalid(ends).mean(axis=1).filled(np.nan)  # or the finite end
            places.append(x[station[near[station]], self.free[0]])
            values.append(middle[near[station]])
        return np.concatenate(places), np.concatenate(values)

    def label(self, ax: Axes) -> None:
        """Name the axes, and say in the title where the other inputs are held."""
        for axis, i in zip((ax.xaxis, ax.yaxis), self.free, strict=False):
            label_axis(axis, self.columns[i], f"x[{i}]")
        others = dict.fromkeys([*self.given, *range(len(self.columns))])
        held = [
            f"{input_names(self.fitted)[i]} = {_spelled(self.held[i], self.columns[i])}"
            for i in others
            if i not in self.free
        ]
        title = ", ".join(held[:_NAMED] + ["..."] * (len(held) > _NAMED))
        ax.set_title(title, size="small", parse_math=False, wrap=True)


def _position(name: Any, names: Sequence[str]) -> int:
    """Of an input that is given by its name or by its number."""
    if name in names:
        return names.index(name)
    if isinstance(name, int | np.integer) and -len(names) <= name < len(names):
        return int(name) % len(names)
    raise ValueError(f"{name!r} is none of the inputs {names}, nor the number of one.")


def _typical(values: np.ndarray, column: Column) -> float:
    if column.kind != CATEGORY:
        return np.quantile(values, 0.5, method="lower")
    codes, counts = np.unique(values, return_counts=True)
    return codes[counts.argmax()]


def _spelled(value: Any, column: Column) -> str:
    if column.kind == CATEGORY:
        level = column.levels[shown(value[None], column)[0]]
        return level if isinstance(level, str) else f"{level:.15g}"
    if column.kind == TIME:
        return column.as_datetime(float(value)).isoformat(" ", "seconds")
    size, unit = duration_unit(value) if column.kind == DURATION else (1, "")
    return f"{value / size:.6g} {unit}".rstrip()
