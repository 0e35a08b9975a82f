"""Kernels made of other kernels. They are equal by value, so building one never recompiles."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from fvgp_jax.parameters import Defaults, Hints, Parameter, Params, defaults_of
from fvgp_jax.tracing import Array

Kernel: TypeAlias = Callable[[Array, Array, Params], Array]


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

    `OnColumns(periodic, 0)` or `OnColumns(matern32, [1, 2])`.
    """

    kernel: Kernel
    columns: tuple[int, ...]

    def __init__(self, kernel: Kernel, columns: int | Sequence[int]) -> None:
        numbers = np.atleast_1d(columns)
        if numbers.dtype.kind not in "iu" or numbers.ndim != 1 or not numbers.size:
            raise ValueError(f"columns must be column numbers, such as [0, 2], not {columns!r}.")
        object.__setattr__(self, "kernel", kernel)
        object.__setattr__(self, "columns", tuple(numbers.tolist()))

    def chosen(self, x: Array) -> Array:
        """The columns that the kernel sees."""
        if not all(-x.shape[1] <= column < x.shape[1] for column in self.columns):
            raise ValueError(
                f"columns {list(self.columns)} do not all exist in inputs of shape {x.shape}. "
                "They count from 0."
            )
        return x[:, np.array(self.columns)]

    def __call__(self, x1: Array, x2: Array, params: Params) -> Array:
        return self.kernel(self.chosen(x1), self.chosen(x2), params)

    def defaults(self, hints: Hints) -> Defaults:
        return defaults_of(self.kernel, replace(hints, x=self.chosen(hints.x)))
