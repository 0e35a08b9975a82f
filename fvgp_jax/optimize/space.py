"""The coordinates that optimisers and samplers work in: one flat vector in a box."""

import math
from collections.abc import Iterable
from dataclasses import field
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_traced, namespace, on_host
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax.parameters.ranges import is_parameter
from fvgp_jax.parameters.trees import Params, path_name


@pytree
class Space:
    """A map from a point u, (P,), to params. 0 is the start, and 1 is a change that matters.

    An entry is start exp(unit u) if it is searched in log space, else start + unit u. `low` and
    `high` are its bounds, and `lower` and `upper` the same bounds on u. All are (P,).
    """

    start: Array
    unit: Array
    log: Array
    low: Array
    high: Array
    lower: Array
    upper: Array
    structure: Any = field(metadata=STATIC)
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...] = field(metadata=STATIC)

    @staticmethod
    def of(parameters: PyTree, dtype: Any) -> Space:
        """The space of a tree of `Parameter`s."""
        entries, structure = jax.tree.flatten(on_host(parameters), is_leaf=is_parameter)
        xp = namespace(entries)

        def flat(name: str, dtype: Any = dtype) -> Array:
            parts = [xp.broadcast_to(getattr(e, name), e.start.shape).ravel() for e in entries]
            return xp.concatenate([xp.zeros(0, dtype), *parts]).astype(dtype)

        start, low, high, step = flat("start"), flat("low"), flat("high"), flat("step")
        log = flat("log", bool) & (low > 0)
        unit = step / xp.where(log, start, 1)
        lower, upper = (_coordinate(end, start, unit, log) for end in (low, high))
        # A float32 network keeps its precision inside a float64 problem.
        leaves = tuple((e.start.shape, min(e.start.dtype, np.dtype(dtype))) for e in entries)
        return Space(start, unit, log, low, high, lower, upper, structure, leaves)

    def flat(self, point: Array) -> Array:
        """The parameters at a point, in natural units: (P,) to (P,)."""
        xp = namespace(self, point)
        move = self.unit * point
        values = xp.where(self.log, self.start * xp.exp(self.log * move), self.start + move)
        clipped = xp.minimum(xp.maximum(values, self.low), self.high)  # only by a rounding error
        return clipped if xp is np else values + jax.lax.stop_gradient(clipped - values)

    def slope(self, point: Array) -> Array:
        """The derivative of each parameter in its coordinate, (P,)."""
        return self.unit * namespace(self, point).where(self.log, self.flat(point), 1)

    def require_bounded(self, method: str) -> None:
        """Refuse a concrete space with an infinite side."""
        if is_traced(self):
            return
        open_ended = np.asarray(self.upper) - np.asarray(self.lower) == np.inf
        if open_ended.any():
            path = next(
                p for p, leaf in jax.tree.leaves_with_path(self.unflatten(open_ended)) if leaf.any()
            )
            raise ValueError(
                f"{method} searches the whole range of each parameter, but "
                f"{path_name('params', path)} has none. Give it finite bounds."
            )

    def params(self, point: Array) -> Params:
        """The parameters at a point, (P,), as the user's pytree."""
        return self.unflatten(self.flat(point))

    def unflatten(self, values: Array) -> Params:
        """One value per entry, (..., P), in the structure of the parameters."""
        parts = zip(split(values, [shape for shape, _ in self.leaves]), self.leaves, strict=True)
        return self.structure.unflatten([part.astype(dtype) for part, (_, dtype) in parts])

    def point(self, params: Params) -> Array:
        """The inverse of `params`, (P,)."""
        xp = namespace(self, params)
        values = xp.concatenate([self.start[:0], *map(xp.ravel, jax.tree.leaves(params))])
        return self.coordinates(values)

    def coordinates(self, values: Array) -> Array:
        """The inverse of `flat`: (P,) to (P,)."""
        return _coordinate(values, self.start, self.unit, self.log)


def split(values: Array, shapes: Iterable[tuple[int, ...]]) -> list[Array]:
    """The last axis of `values`, (..., P), cut into arrays of these shapes."""
    end, parts = 0, []
    for shape in shapes:
        begin, end = end, end + math.prod(shape)
        parts.append(values[..., begin:end].reshape(values.shape[:-1] + shape))
    return parts


def _coordinate(values: Array, start: Array, unit: Array, log: Array) -> Array:
    xp = namespace(values, start, unit, log)
    finite = xp.isfinite(values)  # arithmetic on an infinite bound would give NaN gradients
    safe = xp.where(finite, values, start)
    ratio = xp.where(log, safe, 1) / xp.where(log, start, 1)
    return xp.where(finite, xp.where(log, xp.log(ratio), safe - start) / unit, values)
