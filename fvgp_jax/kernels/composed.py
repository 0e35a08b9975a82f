"""Kernels made of other kernels. They are equal by value, so building one never recompiles."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.snapshots import is_built_in
from fvgp_jax.data.schema import Column
from fvgp_jax.parameters.hints import Defaults, Hints, defaults_of
from fvgp_jax.parameters.ranges import Parameter
from fvgp_jax.parameters.trees import Params

Kernel: TypeAlias = Callable[[Array, Array, Params], Array]
Columns: TypeAlias = tuple[Column, ...]
Convert: TypeAlias = Callable[[Kernel, Params, Columns], Kernel]


def map_leaves(convert: Convert, kernel: Kernel, params: Params, columns: Columns) -> Kernel:
    """`kernel` with `convert(leaf, its params, its columns)` for each part that has no parts.

    Columns that were chosen by name come out as numbers.
    """
    if is_built_in(kernel) and hasattr(kernel, "map_parts"):
        return kernel.map_parts(partial(map_leaves, convert), params, columns)
    return convert(kernel, params, columns)


def leaves_of(kernel: Any) -> list[Kernel]:
    """The parts of a kernel that have no parts."""
    if not (is_built_in(kernel) and hasattr(kernel, "map_parts")):
        return [kernel]
    parts = dict(kernel.terms).values() if hasattr(kernel, "terms") else [kernel.kernel]
    return [leaf for part in parts for leaf in leaves_of(part)]


@dataclass(frozen=True, init=False)
class _Terms:
    terms: tuple[tuple[str, Kernel], ...]

    def __init__(self, **terms: Kernel) -> None:
        if not terms or not all(map(callable, terms.values())):
            raise TypeError(
                f"{type(self).__name__} takes kernels by name, as in "
                f"{type(self).__name__}(trend=matern52, season=periodic), not {terms}."
            )
        object.__setattr__(self, "terms", tuple(terms.items()))

    def _matrices(self, x1: Array, x2: Array, params: Params) -> Iterator[Array]:
        return (kernel(x1, x2, params[name]) for name, kernel in self.terms)

    def map_parts(self, convert: Convert, params: Params, columns: Columns) -> Self:
        own = params if isinstance(params, dict) else {}
        return type(self)(**{name: convert(k, own.get(name), columns) for name, k in self.terms})

    def _term_defaults(self, i: int, hints: Hints) -> Defaults:
        name, kernel = self.terms[i]
        rank = hints.rank + sum(kernel == earlier for _, earlier in self.terms[:i])
        bounds = hints.bounds.get(name)
        own = replace(hints, bounds=bounds if isinstance(bounds, dict) else {}, rank=rank)
        return defaults_of(kernel, own)


class Sum(_Terms):
    """The sum of named kernels, (N1, N2). Each reads `params[name]`.

    `Sum(trend=matern52, season=periodic)` reads `params["trend"]["variance"]`, and so on.
    """

    def __call__(self, x1: Array, x2: Array, params: Params) -> Array:
        return sum(self._matrices(x1, x2, params))

    def defaults(self, hints: Hints) -> Defaults:
        share = replace(hints, y=hints.y / len(self.terms) ** 0.5)
        return {name: self._term_defaults(i, share) for i, (name, _) in enumerate(self.terms)}


class Product(_Terms):
    """The product of named kernels, (N1, N2). Each reads `params[name]`.

    Only the product of the variances matters, so `fit` fixes all but the first at 1.
    """

    def __call__(self, x1: Array, x2: Array, params: Params) -> Array:
        return math.prod(self._matrices(x1, x2, params))

    def defaults(self, hints: Hints) -> Defaults:
        first, *others = self.terms
        unitless = replace(hints, y=(hints.y - hints.mean(hints.y)) / hints.spread(hints.y))
        defaults = {first[0]: self._term_defaults(0, hints)}
        for i, (name, _) in enumerate(others, start=1):
            defaults[name] = self._term_defaults(i, unitless)
            if "variance" in defaults[name]:
                defaults[name]["variance"] = Parameter.frozen(np.ones(()))
        return defaults


@dataclass(frozen=True, init=False)
class OnColumns:
    """A kernel that sees only the given columns of the inputs, (N1, N2). It reads `params` as is.

    `OnColumns(periodic, 0)`, `OnColumns(matern32, [1, 2])` or `OnColumns(periodic, "time")`.
    """

    kernel: Kernel
    columns: tuple[int | str, ...]

    def __init__(self, kernel: Kernel, columns: int | str | Sequence[int | str]) -> None:
        given = np.atleast_1d(np.array(columns, object)).tolist()
        given = [c.item() if isinstance(c, np.generic) else c for c in given]
        if not given or not all(type(column) in (int, str) for column in given):
            raise ValueError(
                f'columns must be numbers or names, such as [0, 2] or "time", not {columns!r}.'
            )
        object.__setattr__(self, "kernel", kernel)
        object.__setattr__(self, "columns", tuple(given))

    def _numbers(self, columns: Columns) -> list[int]:
        names = {c.name: i for i, c in enumerate(columns) if isinstance(c.name, str)}
        numbers = [names.get(c, c) if isinstance(c, str) else c for c in self.columns]
        for name in (number for number in numbers if isinstance(number, str)):
            raise ValueError(
                f"OnColumns asks for the column {name!r}, but the kernel's inputs have "
                f"{list(names) or 'no names'}. Names are those of the data frame, so they need a "
                "Model without features; numbers work everywhere."
            )
        if not all(-len(columns) <= int(number) < len(columns) for number in numbers):
            raise ValueError(
                f"columns {list(self.columns)} do not all exist in inputs of {len(columns)} "
                "columns. They count from 0."
            )
        return list(map(int, numbers))

    def chosen(self, x: Array) -> Array:
        """The columns that the kernel sees."""
        return x[:, np.array(self._numbers((Column(),) * x.shape[1]))]

    def map_parts(self, convert: Convert, params: Params, columns: Columns) -> "OnColumns":
        numbers = self._numbers(columns)
        return OnColumns(convert(self.kernel, params, tuple(columns[i] for i in numbers)), numbers)

    def __call__(self, x1: Array, x2: Array, params: Params) -> Array:
        return self.kernel(self.chosen(x1), self.chosen(x2), params)

    def defaults(self, hints: Hints) -> Defaults:
        return defaults_of(self.kernel, replace(hints, x=self.chosen(hints.x)))
