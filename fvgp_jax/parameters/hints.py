"""How the pieces of a model propose start values and ranges from the data."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax._base.pytrees import stack_trees
from fvgp_jax.parameters.columns import require_output_numbers
from fvgp_jax.parameters.ranges import Parameter, is_parameter
from fvgp_jax.parameters.trees import Params


@dataclass(frozen=True)
class Hints:
    """What a piece of a model sees when it proposes defaults.

    Attributes:
        x: Its inputs, (N, D). Masked rows repeat a valid one.
        y: The values that it has to explain, (N,).
        valid: (N,) booleans.
        bounds: The user's bounds for this piece's parameters, by name.
        rank: How many equal terms precede it in a sum. Equal terms must start apart.
        outputs: If the rows are of several outputs, which are of each, (T, N) booleans.
    """

    x: Array
    y: Array
    valid: Array
    bounds: dict[str, Any] = field(default_factory=dict)
    rank: int = 0
    outputs: Array | None = None

    @property
    def xp(self) -> Any:
        """The array module to compute with."""
        return namespace(self.x, self.y, self.valid)

    @property
    def series(self) -> Array:
        """Which rows are valid and of each output, (T, N); T is 1 for a single one."""
        return self.valid[None] if self.outputs is None else self.outputs & self.valid[None]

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
        varies = variance > (np.finfo(variance.dtype).eps * centre) ** 2  # by more than rounding
        return xp.sqrt(xp.where(varies, variance, xp.where(centre == 0, 1, centre**2)))

    def per_output(self, outputs: int, propose: Callable[[Hints], Parameter]) -> Parameter:
        """One proposal for each output number in the last column of x, stacked to (outputs,)."""
        number = self.x[:, -1]
        require_output_numbers(self.x, outputs)
        masks = (self.valid & (number == output) for output in range(outputs))
        # An output that was never measured takes its scale from all of them.
        own = (replace(self, valid=mask | (self.valid & ~mask.any())) for mask in masks)
        return stack_trees([propose(hints) for hints in own])


type Defaults = dict[str, Any]  # a Parameter, or more Defaults, for each name

ANY_NAME = "*"  # a key in Defaults: names without a default may be in use too


def with_defaults[Piece: Callable[..., Array]](
    defaults: Callable[[Hints], Defaults],
) -> Callable[[Piece], Piece]:
    """Decorate a kernel, mean or noise function so that `fit` needs no start values for it.

    `defaults(hints)` returns a `Parameter` for each name that the function reads. The result is a
    new function: the one given is left as it was.
    """

    def attach(piece: Piece) -> Piece:
        # Pickle looks a function up by name. Under @, the result takes over that name; if the
        # original keeps it, the result must be a partial, which is pickled by its contents.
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
