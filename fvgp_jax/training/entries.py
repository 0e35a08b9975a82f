"""The name of each entry of the parameters, and the column in whose units it is."""

import functools
import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import is_traced
from fvgp_jax.data.data import Data
from fvgp_jax.data.schema import DURATION, NUMBER, TIME, Column, are_names
from fvgp_jax.kernels.base import Columns, as_kernel, parts_of
from fvgp_jax.model.model import Model
from fvgp_jax.parameters.columns import Unit
from fvgp_jax.parameters.trees import Params

_TIMES = TIME, DURATION
_UNRESOLVED = 0.1  # of the least gap between two times: data can say nothing of a shorter length
_MEAN_AND_NOISE_UNITS = {
    "mean": Unit.PER_OUTPUT,
    "slope": Unit.PER_COLUMN,
    "origin": Unit.POSITION,
    "noise_variance": Unit.PER_OUTPUT,
}


def entry_names(path: tuple[Any, ...], shape: tuple[int, ...]) -> list[str]:
    """A name for each entry of one leaf, such as `trend.lengthscale[0]`."""
    name = jax.tree_util.keystr(path, simple=True, separator=".") or "params"
    return [f"{name}{list(index)}" if np.prod(shape) > 1 else name for index in np.ndindex(shape)]


def entries(model: Model, params: Params, data: Data) -> Iterator[tuple[str, Column]]:
    """For each entry of the params: its name, and a column in whose units it is."""
    columns = data.schema.of_width(data.x.shape[1])
    seen = columns if model.features is None else ()
    of_slopes = params, {"slope_noise_variance": Unit.PER_COLUMN}, columns
    if hasattr(model.mean, "inputs") and hasattr(model.mean, "for_columns"):
        columns = model.mean.inputs(columns)
    readers = [
        (own, as_kernel(part).units(own), inputs)
        for part, own, inputs in parts_of(model.kernel, params, seen)
    ]
    axes: dict[tuple[int, Hashable], list[Column]] = {
        (id(own), key): _last_axis(unit, inputs, data.schema.outputs)
        for own, units, inputs in [*readers, of_slopes, (params, _MEAN_AND_NOISE_UNITS, columns)]
        for key, unit in units.items()
    }
    for path, leaf in jax.tree.leaves_with_path(params):
        keys = [getattr(step, "key", None) for step in path]
        names, along = entry_names(path, leaf.shape), [Column()]
        if keys and None not in keys:
            own = functools.reduce(operator.getitem, keys[:-1], params)
            along = axes.get((id(own), keys[-1])) or along
        if leaf.shape[-1:] != (len(along),):  # one value that all share, or something else
            shared = leaf.size == 1 and len({column.kind for column in along}) == 1
            along = [Column(None, along[0].kind) if shared else Column()]
        if leaf.ndim == 1 and are_names([column.name for column in along]):
            names = [f"{entry_names(path, ())[0]}[{column.name}]" for column in along]
        yield from zip(names, itertools.cycle(along))


def require_resolved_durations(model: Model, longest: Params, data: Data) -> None:
    """Refuse a length that is held far below the spacing of times: days taken for seconds."""
    times = [i for i, column in enumerate(data.schema.columns) if column.kind in _TIMES]
    if not times or is_traced(longest, data):
        return
    rows = np.asarray(data.x)[np.asarray(data.valid)][:, times]
    gaps = np.diff(np.sort(rows, axis=0), axis=0)
    least = gaps[gaps > 0].min() if gaps.any() else 0
    values = (value for leaf in jax.tree.leaves(longest) for value in np.ravel(leaf))
    for (name, column), value in zip(entries(model, longest, data), values, strict=True):
        if column.kind == DURATION and 0 < value < _UNRESOLVED * least:
            raise ValueError(
                f"{name} may be at most {value:g}, which counts as seconds, but the closest times "
                f"are {least:g} seconds apart. Give it as a duration, such as timedelta(days=7)."
            )


def _last_axis(unit: Unit, inputs: Columns, outputs: Sequence[Hashable]) -> list[Column]:
    """The name and the kind of each entry along the last axis of a parameter."""
    if unit is Unit.PER_OUTPUT:
        return [Column(label) for label in outputs]
    if unit is Unit.POSITION:
        return list(inputs)
    return [
        Column(column.name, DURATION if unit is Unit.LENGTH and column.kind in _TIMES else NUMBER)
        for column in inputs
    ]
