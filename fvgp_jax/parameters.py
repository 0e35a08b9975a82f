"""Parameters: their conversion, their bounds, and how a model's pieces propose defaults."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax.inputs import as_floats
from fvgp_jax.tables import is_time
from fvgp_jax.tracing import Array, PyTree, is_traced, namespace, pytree, stack_trees

Params: TypeAlias = PyTree
Piece = TypeVar("Piece", bound=Callable[..., Array])


@pytree
class Bounds:
    """The range of one parameter, ends included. Each end is a number or has its shape.

    Equal ends freeze the parameter. A range above zero is searched in log space.
    """

    low: Any = -np.inf
    high: Any = np.inf


@pytree
class Parameter:
    """A parameter's start value and range, in natural units.

    `step` is a change of the size that matters to the fit; it sets the optimiser's scale.
    `log` allows log space where the range is above zero. It is False for a location, such
    as a mean, whose sign depends on where the user's zero is.
    """

    start: Array
    low: Array
    high: Array
    step: Array
    log: Array

    @staticmethod
    def positive(start: Array, low: Array, high: Array) -> "Parameter":
        """A scale, searched in log space."""
        return Parameter(start, low, high, start, True)

    @staticmethod
    def location(start: Array, step: Array) -> "Parameter":
        """A value of either sign, within a thousand steps of its start."""
        return Parameter(start, start - 1e3 * step, start + 1e3 * step, step, False)

    @staticmethod
    def frozen(value: Array) -> "Parameter":
        """A value that training leaves alone, unless the user gives it bounds."""
        xp = namespace(value)
        return Parameter(value, value, value, xp.where(value == 0, 1, xp.abs(value)), True)


def is_parameter(node: Any) -> bool:
    return isinstance(node, Parameter)


@dataclass(frozen=True)
class Hints:
    """What a piece of a model sees when it proposes defaults.

    Attributes:
        x: Its inputs, (N, D). Masked rows repeat a valid one.
        y: The values that it has to explain, (N,).
        valid: (N,) booleans.
        bounds: The user's bounds for this piece's parameters, by name.
        rank: How many equal terms precede it in a sum. Equal terms must start apart.
    """

    x: Array
    y: Array
    valid: Array
    bounds: dict[str, Any] = field(default_factory=dict)
    rank: int = 0

    @property
    def xp(self) -> Any:
        """The array module to compute with."""
        return namespace(self.x, self.y, self.valid)

    def mean(self, values: Array) -> Array:
        """The mean of the valid rows; exact if they are all equal."""
        xp = self.xp
        first = xp.asarray(values)[xp.argmax(self.valid)]
        weights = self.valid.astype(values.dtype)
        return first + weights @ (values - first[None]) / weights.sum()

    def spread(self, values: Array) -> Array:
        """The standard deviation of the valid rows; their size, or 1, if they are all equal."""
        xp = self.xp
        centre = self.mean(values)
        variance = self.mean((values - centre[None]) ** 2)
        return xp.sqrt(xp.where(variance > 0, variance, xp.where(centre == 0, 1, centre**2)))

    def per_output(self, outputs: int, propose: Callable[["Hints"], Parameter]) -> Parameter:
        """One proposal for each output number in the last column of x, stacked to (outputs,)."""
        number = self.x[:, -1]
        _require_output_numbers(self.x, outputs)
        masks = (self.valid & (number == output) for output in range(outputs))
        # An output that was never measured takes its scale from all of them.
        own = (replace(self, valid=mask | (self.valid & ~mask.any())) for mask in masks)
        return stack_trees([propose(hints) for hints in own])


def _require_output_numbers(x: Array, outputs: int) -> None:
    if not is_traced(x) and (unknown := np.setdiff1d(np.asarray(x)[:, -1], range(outputs))).size:
        raise ValueError(
            f"The last column of x must hold output numbers from 0 to {outputs - 1}, as "
            f"Data.from_outputs makes it, but it holds {unknown[0]:g}."
        )


def of_output(values: Array, x: Array) -> Array:
    """For each row of x, (N, D), the entry of `values`, (T, ...), that its last column numbers.

    Where that is no output's number: NaN under a transform, and an error outside one.
    """
    _require_output_numbers(x, len(values))
    number = x[:, -1].astype(int)
    number = jnp.where((number == x[:, -1]) & (number >= 0), number, len(values))
    return jnp.asarray(values).at[number].get(mode="fill")


Defaults: TypeAlias = dict[str, Any]  # a Parameter, or more Defaults, for each name
ANY_NAME = "*"  # a key in Defaults: names without a default may be in use too


def with_defaults(defaults: Callable[[Hints], Defaults]) -> Callable[[Piece], Piece]:
    """Decorate a kernel, mean or noise function so that `fit` needs no start values for it.

    `defaults(hints)` returns a `Parameter` for each name that the function reads. The result is a
    new function: the one given is left as it was.
    """

    def attach(piece: Piece) -> Piece:
        # Pickle finds a decorated function by its name, and a wrapped one by its parts.
        has_name = getattr(inspect.getmodule(piece), getattr(piece, "__name__", ""), None) is piece
        new: Any = functools.partial(piece)
        if inspect.isfunction(piece) and not has_name:
            new = functools.wraps(piece)(lambda *args, **kwargs: piece(*args, **kwargs))
        new.defaults = defaults
        return new

    return attach


def joined(first: Defaults, second: Defaults) -> Defaults:
    """The defaults of two pieces that read the same `params`."""
    for name in first.keys() & second.keys():
        if isinstance(first[name], dict) != isinstance(second[name], dict):
            raise name_clash(name)
    return first | second


def name_clash(name: str) -> ValueError:
    """The error for a term of a kernel whose parameters would stand in the place of another."""
    return ValueError(
        f"The kernel has a term named {name!r}, and another piece of the model reads a parameter "
        "of that name. Rename the term."
    )


def defaults_of(piece: Any, hints: Hints) -> Defaults:
    """The defaults that a piece proposes. A plain function proposes none, and may read any name."""
    return piece.defaults(hints) if hasattr(piece, "defaults") else {ANY_NAME: None}


def starts_of(defaults: Defaults) -> Params:
    """The start values in a tree of `Parameter`s."""
    return jax.tree.map(lambda parameter: parameter.start, defaults, is_leaf=is_parameter)


def merged(base: Params, extra: Params) -> Params:
    """`base` with the entries that `extra` names replaced, at any depth of dicts."""
    if isinstance(base, dict) and isinstance(extra, dict):
        return base | {name: merged(base.get(name), value) for name, value in extra.items()}
    return base if extra is None else extra


def nested(tree: PyTree, is_path: Callable[[str], bool]) -> PyTree:
    """A dict whose keys such as "trend.variance" become nested dicts, where `is_path` says so."""
    if type(tree) is not dict:
        return tree
    result: PyTree = {}
    for name, branch in tree.items():
        dotted = isinstance(name, str) and "." in name and is_path(name)
        for key in reversed(name.split(".")) if dotted else [name]:
            branch = {key: branch}
        result = merged(result, branch)
    return result


def path_name(root: str, path: tuple[Any, ...]) -> str:
    """A leaf's name as the user would write it: `params['trend']['variance']`."""
    return root + jax.tree_util.keystr(path)


def is_number_list(node: Any) -> bool:
    """Whether a node is a list or a tuple of numbers, times or durations."""
    is_list = type(node) in (list, tuple) and len(node) > 0
    return is_list and all(isinstance(entry, Real) or is_time(entry) for entry in node)


def as_params(
    params: Params, dtype: Any, name: str = "params", read: Callable[[Any, str], Array] = as_floats
) -> Params:
    """Parameters as float arrays. A list of numbers is one array; float32 arrays stay float32.

    `read(leaf, its name)` converts what is no array or float yet.
    """
    if "params" in getattr(params, "_fields", ()) and hasattr(params, "log_likelihood"):
        raise TypeError(f"{name} is a whole {type(params).__name__}. Pass its .params.")

    def convert(path: tuple[Any, ...], leaf: Any) -> Array:
        if isinstance(leaf, jax.Array | np.ndarray) and leaf.dtype == jnp.float32:
            return as_floats(leaf, name, np.float32)
        if isinstance(leaf, jax.Array | np.ndarray | float):
            return as_floats(leaf, name, dtype)
        return as_floats(read(leaf, path_name(name, path)), name, dtype)

    return jax.tree.map_with_path(convert, params, is_leaf=is_number_list)


def require_finite_params(params: Params, name: str = "params") -> None:
    """Refuse concrete parameters that are NaN or infinite."""
    for path, leaf in jax.tree.leaves_with_path(params):
        if not isinstance(leaf, jax.core.Tracer) and not np.isfinite(leaf).all():
            raise ValueError(f"{path_name(name, path)} is {leaf}. Pass finite values.")


def per_column(value: Any, x: Array, name: str) -> Array:
    """A parameter that is one number or one per column of x, as (1, D)."""
    xp = namespace(value, x)
    value = xp.asarray(value, x.dtype)
    if value.shape not in ((), (1,), x.shape[1:]):
        raise ValueError(
            f"{name} has shape {value.shape} but the inputs have shape {x.shape}. "
            "Pass one number, or one per column."
        )
    return xp.broadcast_to(value, (1, x.shape[1]))
