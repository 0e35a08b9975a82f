"""Lay the user's start values, bounds and frozen names over the defaults, entry by entry."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_traced, namespace, on_host
from fvgp_jax.data.data import Data
from fvgp_jax.data.inputs import as_floats
from fvgp_jax.parameters.hints import ANY_NAME
from fvgp_jax.parameters.ranges import LOCATION_RANGE, Bounds, Parameter, is_parameter
from fvgp_jax.parameters.trees import is_number_list, path_name

_WIDENING = 100  # a scale that starts outside its default range may move by this factor each way


def as_bounds(bounds: Any, data: Data) -> PyTree:
    """A tree of `Bounds`. A pair of numbers, or an array of pairs (..., 2), is one too."""

    def is_range(node: Any) -> bool:
        return is_number_list(node) or isinstance(node, Bounds)

    def convert(path: tuple[Any, ...], node: Any) -> Bounds:
        name = path_name("bounds", path)
        if not isinstance(node, Bounds):
            pairs = on_host(data.parameter(node, name))
            if pairs.shape[-1:] != (2,):
                raise ValueError(f"{name} is {node!r}. Pass Bounds(low, high).")
            node = Bounds(pairs[..., 0], pairs[..., 1])
        low, high = on_host((data.parameter(node.low, name), data.parameter(node.high, name)))
        if not is_traced(low, high) and not np.all(low <= high):
            raise ValueError(f"{name} runs from {low} to {high}. The low end must come first.")
        return Bounds(low, high)

    if type(bounds) is list and bounds and all(type(row) in (list, tuple) for row in bounds):
        bounds = as_floats(bounds, "bounds")  # one pair per entry of a flat vector
    return jax.tree.map_with_path(convert, bounds, is_leaf=is_range)


def as_flags(fixed: Any) -> dict[str, bool]:
    """One name or several, as `{name: True}`."""
    names = [fixed] if isinstance(fixed, str) else list(fixed)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"fixed takes names, or a dict of names and values, not {name!r}.")
    return dict.fromkeys(names, True)


def overridden(default: Any, start: Any, bounds: Any, fixed: Any, *, path: str = "") -> PyTree:
    """A tree of `Parameter`s. Any argument may be None; one bound or flag may cover a branch."""
    if isinstance(default, dict) and not isinstance(start, dict | None):
        raise TypeError(f"params{path} must be a dict with the names {_names(default)}.")
    if isinstance(default, dict) or (default is None and type(start) is dict):
        default, start = {ANY_NAME: None} if default is None else default, start or {}
        names = _names(default | start if ANY_NAME in default else default)
        for argument, given in {"params": start, "bounds": bounds, "fixed": fixed}.items():
            for name in given if isinstance(given, dict) else ():
                if name not in names:
                    raise ValueError(
                        f"{argument}{path} names {name!r}, which is not one of {names}. Check the "
                        "spelling; a parameter of your own needs a start value in params."
                    )
        return {
            name: overridden(
                *(_entry(tree, name) for tree in (default, start, bounds, fixed)),
                path=f"{path}[{name!r}]",
            )
            for name in names
        }
    if is_parameter(default) or isinstance(start, np.ndarray | jax.Array):
        if not isinstance(start, np.ndarray | jax.Array | None) or isinstance(fixed, dict):
            raise TypeError(f"params{path} is one array, with no named parts.")
        return _parameter(default, start, bounds, fixed, path)
    if isinstance(fixed, dict):
        raise TypeError(f"fixed names parts of params{path}, which is no dict. Use equal bounds.")
    if bounds is None or isinstance(bounds, Bounds):
        bounds = jax.tree.map(lambda _, whole=bounds: whole, start)
    return jax.tree.map_with_path(
        lambda at, leaf, own: _parameter(None, leaf, own, fixed, path_name(path, at)), start, bounds
    )


def _names(tree: dict[str, Any]) -> list[str]:
    return [name for name in tree if name != ANY_NAME]


def _entry(tree: Any, name: str) -> Any:
    return tree.get(name) if isinstance(tree, dict) else tree


def _parameter(
    default: Parameter | None, start: Array | None, bounds: Any, fixed: Any, path: str
) -> Parameter:
    if start is None:
        assert default is not None  # `overridden` only visits names that have one of the two
        parameter = default
    elif default is None:
        parameter = _without_default(start, bounds)
    else:
        parameter = _restarted(default, start, path)
    if bounds is not None:
        parameter = bounded(parameter, bounds, start is not None, path)
    if fixed:
        return replace(parameter, low=parameter.start, high=parameter.start)
    if not is_traced(parameter) and np.any(parameter.start < parameter.low):
        raise ValueError(f"params{path} is {start}. Start it above zero, or freeze it with fixed=.")
    return parameter


def _without_default(start: Array, bounds: Any) -> Parameter:
    """A parameter known only by its start, whose size is the best guess at its scale."""
    xp = namespace(start, bounds)
    # The sizes of a network's single weights say nothing about how far they should move.
    like_weights = (start < 0).any() & (start.size > 1) & (bounds is None)
    step = xp.where(like_weights | (start == 0), 1, xp.abs(start))
    return Parameter(start, -np.inf, np.inf, step, log=True, is_own=True)


def _restarted(default: Parameter, start: Array, path: str) -> Parameter:
    """The default moved to the user's start, with its range widened if that lies outside."""
    xp = namespace(default, start)
    fields = default.start, default.low, default.high, default.step, default.log
    (old, low, high, step, log), prior = map(xp.asarray, fields), default.prior
    frozen = xp.all(low == high)
    if start.shape != old.shape and start.size == 1:  # one value shared by all columns
        old, low, high, step = old.mean(), low.min(), high.max(), step.mean()
        prior = jax.tree.map(lambda a: xp.asarray(a).mean(), prior)
    elif start.shape != old.shape:
        raise ValueError(f"params{path} has shape {start.shape} but the model needs {old.shape}.")
    is_scale = log & (low > 0)
    step = step * xp.where(is_scale & (start > 0), start / xp.where(is_scale, old, 1), 1)
    wide_low = xp.where(
        is_scale, xp.where(start > 0, start / _WIDENING, low), start - LOCATION_RANGE * step
    )
    wide_high = xp.where(is_scale, start * _WIDENING, start + LOCATION_RANGE * step)
    outside = (start < low) | (start > high)
    low = xp.where(outside, xp.minimum(low, wide_low), low)
    high = xp.where(outside, xp.maximum(high, wide_high), high)
    low, high = xp.where(frozen, start, low), xp.where(frozen, start, high)
    return replace(default, start=start, low=low, high=high, step=step, prior=prior, usual=old)


def bounded(parameter: Parameter, bounds: Any, own_start: bool, path: str) -> Parameter:
    """The parameter within other bounds. A start that is not the user's own moves into them."""
    if not isinstance(bounds, Bounds):
        raise TypeError(f"bounds{path} must be one Bounds(low, high), not {bounds!r}.")
    xp = namespace(parameter, bounds)
    start, low, high = xp.asarray(parameter.start), bounds.low, bounds.high
    try:
        low, high = xp.broadcast_to(low, start.shape), xp.broadcast_to(high, start.shape)
    except ValueError:
        raise ValueError(
            f"bounds{path} has ends of shapes {low.shape} and {high.shape}, but the parameter has "
            f"shape {start.shape}. Pass numbers, or arrays of that shape."
        ) from None
    inside = xp.clip(start, low, high).astype(start.dtype)
    if own_start and not is_traced(inside) and np.any(inside != start):
        raise ValueError(
            f"params{path} starts at {start}, outside its bounds from {low} to {high}. "
            "Move the start or widen the bounds."
        )
    is_scale = parameter.log & (low > 0) & (start > 0)
    step = parameter.step * xp.where(is_scale, inside / xp.where(is_scale, start, 1), 1)
    return replace(parameter, start=inside, low=low, high=high, step=step)
