"""Kernels made of other kernels. They are equal by value, so building one never recompiles."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import jax
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax.kernels.base import (
    OPERATORS,
    BaseKernel,
    Columns,
    Convert,
    Kernel,
    Wrapper,
    as_kernel,
    state_space,
)
from fvgp_jax.kernels.markov import NoStateSpace, Term
from fvgp_jax.kernels.random_features import random_features
from fvgp_jax.parameters.columns import as_choice, chosen, numbers_of
from fvgp_jax.parameters.hints import Defaults, Hints, defaults_of
from fvgp_jax.parameters.ranges import Parameter
from fvgp_jax.parameters.trees import Params

__all__ = ["OnColumns", "Product", "Sum"]

# Parameters that may stand beside the terms in `params`: the mean's, the noise's and a wrapper's.
_RESERVED = {
    *("mean", "slope", "origin", "noise_variance"),
    *("variance", "weights", "centres", "width", "mixing", "own_variance"),
}


@dataclass(frozen=True, init=False, repr=False)
class _Terms(BaseKernel):
    terms: tuple[tuple[str, Kernel], ...]
    _automatic: frozenset[str] = field(default=frozenset(), compare=False)  # names that `of` chose
    _operator: ClassVar[Callable[[Array, Array], Array]]

    def __init__(self, /, **terms: Kernel) -> None:
        if not terms or not all(map(callable, terms.values())):
            raise TypeError(
                f"{type(self).__name__} takes kernels by name, as in "
                f"{type(self).__name__}(trend=matern52, season=periodic), not {terms}."
            )
        object.__setattr__(self, "terms", tuple(terms.items()))

    @classmethod
    def of(cls, *operands: object) -> Self:
        """What the operator gives: one flat list of terms, in which the user's names stay."""
        terms = [term for operand in operands for term in cls._terms_in(operand)]
        given = [name for name, _ in terms if name is not None]
        for twice in (name for name in given if given.count(name) > 1):
            raise ValueError(
                f"Both sides have a term named {twice!r}. Rename one, or keep the sides apart with "
                f"{cls.__name__}(left=..., right=...)."
            )
        named: dict[str, Kernel] = {}
        for name, kernel in terms:
            if name is None:
                name = _unused(as_kernel(kernel).name, {*_RESERVED, *given, *named})
            named[name] = kernel
        result = cls(**named)
        object.__setattr__(result, "_automatic", frozenset(named.keys() - given))
        return result

    @classmethod
    def _terms_in(cls, operand: object) -> list[tuple[str | None, Kernel]]:
        """Automatic names are dropped and chosen afresh, so that brackets make no difference."""
        if type(operand) is cls:
            return [(None if name in operand._automatic else name, k) for name, k in operand.terms]
        if callable(operand) and not isinstance(operand, type):
            return [(None, operand)]
        raise TypeError(
            f"+ and * combine a kernel with another kernel, not with {operand!r}. Numbers belong "
            'in params: every kernel has its own factor, as in params={"variance": 2.0}, and a '
            "constant offset is the model's mean."
        )

    def __call__(self, x1: Array, x2: Array, params: Params) -> Array:
        matrices = (kernel(x1, x2, params[name]) for name, kernel in self.terms)
        return functools.reduce(type(self)._operator, matrices)

    def random_features(self, key: Array, params: Params, x: Array, count: int) -> Array:
        # Independent features add for a sum of kernels, and multiply for a product.
        key, _ = jax.random.split(key)
        features = (
            random_features(kernel, jax.random.fold_in(key, i), params[name], x, count)
            for i, (name, kernel) in enumerate(self.terms)
        )
        return functools.reduce(type(self)._operator, features)

    def _forms(self, columns: tuple[int, ...]) -> list[list[Term]]:
        forms = [[t.named(name) for t in state_space(k, columns)] for name, k in self.terms]
        if len({term.column for form in forms for term in form}) > 1:
            raise NoStateSpace("The kernel's terms see several columns, and not all the same one.")
        return forms

    def term_names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.terms)

    def map_parts(self, convert: Convert, params: Params, columns: Columns) -> Self:
        own = params if isinstance(params, dict) else {}
        return type(self)(**{name: convert(k, own.get(name), columns) for name, k in self.terms})

    def description(self) -> dict[str, Any]:
        return {"terms": self.terms}

    @classmethod
    def from_description(cls, **saved: Any) -> Self:
        return cls(**dict(saved["terms"]))

    def __repr__(self) -> str:
        terms = (f"{name}={getattr(k, '__name__', k)}" for name, k in self.terms)
        return f"{type(self).__name__}({', '.join(terms)})"

    def _term_defaults(self, i: int, hints: Hints) -> Defaults:
        name, kernel = self.terms[i]
        rank = hints.rank + sum(kernel == earlier for _, earlier in self.terms[:i])
        bounds = hints.bounds.get(name)
        own = replace(hints, bounds=bounds if isinstance(bounds, dict) else {}, rank=rank)
        return defaults_of(kernel, own)


def _unused(name: str, taken: set[str]) -> str:
    candidates = itertools.chain([name], (f"{name}_{i}" for i in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


class Sum(_Terms):
    """The sum of named kernels, (N1, N2). Each reads `params[name]`.

    `Sum(trend=matern52, season=periodic)` reads `params["trend"]["variance"]`, and so on.
    `matern52 + periodic` is `Sum(matern52=matern52, periodic=periodic)`.
    """

    _operator = operator.add

    def defaults(self, hints: Hints) -> Defaults:
        share = replace(hints, y=hints.y / len(self.terms) ** 0.5)
        return {name: self._term_defaults(i, share) for i, (name, _) in enumerate(self.terms)}

    def state_space(self, columns: tuple[int, ...]) -> tuple[Term, ...]:
        return tuple(itertools.chain(*self._forms(columns)))

    def summand(self, name: str) -> Kernel:
        (first, _, rest), terms = name.partition("."), dict(self.terms)
        if first not in terms:
            raise ValueError(
                f"name must be a term of a Sum kernel, one of {list(terms)}, not {first!r}."
            )
        return Sum(**{first: as_kernel(terms[first]).summand(rest) if rest else terms[first]})


class Product(_Terms):
    """The product of named kernels, (N1, N2). Each reads `params[name]`. `*` makes one too.

    Only the product of the variances matters, so `fit` fixes all but the first at 1.
    """

    _operator = operator.mul

    def defaults(self, hints: Hints) -> Defaults:
        first, *others = self.term_names()
        unitless = replace(hints, y=(hints.y - hints.mean(hints.y)) / hints.spread(hints.y))
        defaults = {first: self._term_defaults(0, hints)}
        for i, name in enumerate(others, start=1):
            defaults[name] = with_unit_variance(self._term_defaults(i, unitless))
        return defaults

    def state_space(self, columns: tuple[int, ...]) -> tuple[Term, ...]:
        choices = itertools.product(*self._forms(columns))
        return tuple(functools.reduce(operator.mul, factors) for factors in choices)


OPERATORS.update({"+": Sum.of, "*": Product.of})


def with_unit_variance(defaults: Defaults) -> Defaults:
    """For a kernel that another factor scales: its variance, if it has one, frozen at 1."""
    frozen = {"variance": Parameter.frozen(np.ones(()))} if "variance" in defaults else {}
    return defaults | frozen


@dataclass(frozen=True, init=False)
class OnColumns(Wrapper):
    """A kernel that sees only the given columns of the inputs, (N1, N2). It reads `params` as is.

    `OnColumns(periodic, 0)`, `OnColumns(matern32, [1, 2])` or `OnColumns(periodic, "time")`.
    """

    kernel: Kernel
    columns: tuple[int | str, ...]

    def __init__(self, kernel: Kernel, columns: int | str | Sequence[int | str]) -> None:
        object.__setattr__(self, "kernel", kernel)
        object.__setattr__(self, "columns", as_choice(columns))

    def __call__(self, x1: Array, x2: Array, params: Params) -> Array:
        return self.kernel(self.chosen(x1), self.chosen(x2), params)

    def defaults(self, hints: Hints) -> Defaults:
        return defaults_of(self.kernel, replace(hints, x=self.chosen(hints.x)))

    @property
    def name(self) -> str:
        return as_kernel(self.kernel).name

    def random_features(self, key: Array, params: Params, x: Array, count: int) -> Array:
        key, _ = jax.random.split(key)
        return random_features(self.kernel, key, params, self.chosen(x), count)

    def state_space(self, columns: tuple[int, ...]) -> tuple[Term, ...]:
        return state_space(self.kernel, tuple(self.chosen(np.array([columns]))[0].tolist()))

    def map_parts(self, convert: Convert, params: Params, columns: Columns) -> Self:
        if not columns:
            return super().map_parts(convert, params, columns)
        numbers = numbers_of(self.columns, columns)
        return type(self)(convert(self.kernel, params, tuple(columns[i] for i in numbers)), numbers)

    def chosen(self, x: Array) -> Array:
        """The columns that the kernel sees."""
        return chosen(x, self.columns)
