"""Kernels as values that describe themselves, and the one walk over a kernel's parts.

`BaseKernel` lists what the library asks of a kernel, with the answers for one that cannot say.
A new question is a method here, which `Sum`, `Product` and the wrappers pass on to their parts.
"""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.snapshots import Snapshot, is_built_in
from fvgp_jax.data.schema import Column
from fvgp_jax.kernels.markov import NoStateSpace, Part, Term
from fvgp_jax.parameters.columns import Unit
from fvgp_jax.parameters.hints import Defaults, Hints, defaults_of
from fvgp_jax.parameters.trees import Params

type Kernel = Callable[[Array, Array, Params], Array]
type Columns = tuple[Column, ...]
type Convert = Callable[[Kernel, Params, Columns], Kernel]
type Features = Callable[..., Array]  # of key, params, x, count and perhaps the categories

OPERATORS: dict[str, Callable[[object, object], BaseKernel]] = {}  # `composed` provides them


class BaseKernel:
    """A kernel that takes `+` and `*`. Subclasses are frozen dataclasses, so equal by value."""

    __array_ufunc__ = None  # so that NumPy leaves `array * kernel` to us

    def __call__(self, x1: Array, x2: Array, params: Params) -> Array:
        raise NotImplementedError

    def defaults(self, hints: Hints) -> Defaults:
        """A start value and a range for each parameter, from the data."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        """Its name as a term of `+` or `*`. Saved parameters hold it, so it must never change."""
        return _snake_case(type(self).__name__)

    def units(self, params: Params) -> Mapping[str, Unit]:
        """The units of its own parameters that have an entry per column or per output."""
        return {}

    def random_features(self, key: Array, params: Params, x: Array, count: int) -> Array:
        """Independent φ with mean 0 and E[φ(x1) φ(x2)] = k(x1, x2): (N, D) to (N, count)."""
        raise NotImplementedError(
            f"The kernel {self.name} has no random features. Pass anchors=, points that cover "
            "the region of interest, and the draw is made from those."
        )

    def state_space(self, columns: tuple[int, ...]) -> tuple[Term, ...]:
        """The terms of its state-space form, if it sees the input columns with these numbers."""
        raise NoStateSpace(f"The kernel {self.name} has no state-space form.")

    def term_names(self) -> tuple[str, ...]:
        """The keys of `params` under which its terms read their own, also inside a wrapper."""
        return ()

    def summand(self, name: str) -> Kernel:
        """The kernel with one term of its sum, such as "trend.slow". It reads the same `params`."""
        raise ValueError(f"name must be a term of a Sum kernel, but {self.name} has no {name!r}.")

    def map_parts(self, convert: Convert, params: Params, columns: Columns) -> Self:
        """The kernel with `convert(part, its params, its columns)` for each direct part."""
        return self

    def description(self) -> dict[str, Any]:
        """What `save` writes under the name of the class: its dataclass fields."""
        return {
            "inner" if name == "kernel" else name: int(v) if isinstance(v, np.integer) else v
            for name, v in vars(self).items()
        }

    @classmethod
    def from_description(cls, **saved: Any) -> Self:
        """The inverse of `description`."""
        return cls(**{"kernel" if name == "inner" else name: v for name, v in saved.items()})

    def __add__(self, other: Kernel) -> BaseKernel:
        return OPERATORS["+"](self, other)

    def __radd__(self, other: Kernel | int) -> BaseKernel:
        starts_sum = type(other) is int and other == 0  # as in sum([...])
        return self if starts_sum else OPERATORS["+"](other, self)

    def __mul__(self, other: Kernel) -> BaseKernel:
        return OPERATORS["*"](self, other)

    def __rmul__(self, other: Kernel | int) -> BaseKernel:
        starts_product = type(other) is int and other == 1  # as in math.prod([...])
        return self if starts_product else OPERATORS["*"](other, self)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


class Wrapper(BaseKernel):
    """A kernel that is linear in one inner `kernel`, with which it shares its `params`."""

    kernel: Kernel

    def around(self, kernel: Kernel) -> Self:
        """The same wrapper around another kernel."""
        return self.from_description(**self.description() | {"inner": kernel})

    def term_names(self) -> tuple[str, ...]:
        return as_kernel(self.kernel).term_names()

    def summand(self, name: str) -> Kernel:
        return self.around(as_kernel(self.kernel).summand(name))

    def map_parts(self, convert: Convert, params: Params, columns: Columns) -> Self:
        return self.around(convert(self.kernel, params, columns))


@dataclass(frozen=True, eq=False, repr=False)
class Formula(BaseKernel):
    """A built-in kernel without settings. There is one of each, which is saved by its name."""

    function: Kernel
    propose: Callable[[Hints], Defaults]
    features: Features | None
    parameter_units: Mapping[str, Unit]
    form: Part | None = None

    def __post_init__(self) -> None:
        # What help(), pickle and functools.wraps look for in a function.
        copied = {key: getattr(self.function, key) for key in ("__module__", "__name__", "__doc__")}
        vars(self).update(copied, __wrapped__=self.function, defaults=self.defaults)

    def __call__(self, x1: Array, x2: Array, params: Params, **options: Any) -> Array:
        return self.function(x1, x2, params, **options)

    def defaults(self, hints: Hints) -> Defaults:
        return self.propose(hints)

    @property
    def name(self) -> str:
        return self.function.__name__

    def units(self, params: Params) -> Mapping[str, Unit]:
        return self.parameter_units

    def random_features(self, key: Array, params: Params, x: Array, count: int) -> Array:
        return (self.features or super().random_features)(key, params, x, count)

    def state_space(self, columns: tuple[int, ...]) -> tuple[Term, ...]:
        if self.form is None:
            return super().state_space(columns)
        if len(columns) != 1:
            raise NoStateSpace(
                f"The kernel {self.name} sees {len(columns)} columns, and has a state-space form "
                "only for one."
            )
        return (Term((self.form,), columns[0]),)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name


def formula(
    defaults: Callable[[Hints], Defaults],
    features: Features | None = None,
    form: Part | None = None,
    **units: Unit,
) -> Callable[[Kernel], Formula]:
    """Make a function a built-in kernel, with the `Unit` of each parameter that has one."""
    return lambda function: Formula(function, defaults, features, units, form)


@dataclass(frozen=True)
class _Function(BaseKernel):
    """What can be said of a user's function."""

    function: Kernel

    def __call__(self, x1: Array, x2: Array, params: Params) -> Array:
        return self.function(x1, x2, params)

    def defaults(self, hints: Hints) -> Defaults:
        return defaults_of(self.function, hints)

    @property
    def name(self) -> str:
        function = self.function
        while isinstance(function, functools.partial | Snapshot):
            function = function.function if isinstance(function, Snapshot) else function.func
        name = getattr(function, "__name__", _snake_case(type(function).__name__))
        return name if name.isidentifier() else "custom"

    def units(self, params: Params) -> Mapping[str, Unit]:
        """A guess: the names mean what they do in the built-in kernels."""
        is_periodic = isinstance(params, dict) and "period" in params
        return {
            "lengthscale": Unit.PER_COLUMN if is_periodic else Unit.LENGTH,
            **dict.fromkeys(("period", "decay", "width"), Unit.LENGTH),
            **dict.fromkeys(("centre", "centres"), Unit.POSITION),
            "own_variance": Unit.PER_OUTPUT,
        }


def as_kernel(kernel: Kernel) -> BaseKernel:
    """Any kernel as one that can be asked about itself."""
    return kernel if isinstance(kernel, BaseKernel) else _Function(kernel)


def state_space(kernel: Kernel, columns: tuple[int, ...]) -> tuple[Term, ...]:
    """The form of any kernel. A user's subclass inherits none, since it may compute anything."""
    return (as_kernel(kernel) if is_built_in(kernel) else _Function(kernel)).state_space(columns)


def walk(convert: Convert, kernel: Kernel, params: Params = None, columns: Columns = ()) -> Kernel:
    """`convert(part, its params, its columns)` of the kernel and all its parts, innermost first.

    If the `columns` of the inputs are given, those chosen by name come out as numbers.
    """
    if isinstance(kernel, BaseKernel) and is_built_in(kernel):  # a user's subclass may do anything
        kernel = kernel.map_parts(functools.partial(walk, convert), params, columns)
    return convert(kernel, params, columns)


def parts_of(
    kernel: Kernel, params: Params = None, columns: Columns = ()
) -> list[tuple[Kernel, Params, Columns]]:
    """All that `walk` visits."""
    parts = []

    def collect(part: Kernel, own: Params, seen: Columns) -> Kernel:
        parts.append((part, own, seen))
        return part

    walk(collect, kernel, params, columns)
    return parts
