"""Prior means: functions `mean(x, params) -> (N,)` of the raw inputs x, (N, D).

A mean that picks columns says so through the methods `for_columns` and `inputs`, as `Linear` does.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax.data.schema import CATEGORY, Column, describe_category
from fvgp_jax.parameters.columns import Choice, as_choice, chosen, numbers_of, of_output, per_column
from fvgp_jax.parameters.hints import Defaults, Hints, with_defaults
from fvgp_jax.parameters.ranges import Hyperprior, Parameter
from fvgp_jax.parameters.trees import Params

_RIDGE = 1e-3  # lets the least-squares start take constant and repeated columns
# The priors' scales, in spreads of y. A wider one would let the mean drift with a large variance.
_MEAN_SCALE, _SLOPE_SCALE = 2, 10


@with_defaults(lambda hints: {})
def zero(x: Array, params: Params) -> Array:
    """0 everywhere. Maps (N, D) to (N,)."""
    return namespace(x).zeros(len(x), x.dtype)


def _constant_defaults(hints: Hints) -> Defaults:
    centre, spread = hints.mean(hints.y), hints.spread(hints.y)
    return {"mean": Parameter.location(centre, spread, Hyperprior(centre, _MEAN_SCALE * spread))}


@with_defaults(_constant_defaults)
def constant(x: Array, params: Params) -> Array:
    """`params["mean"]` everywhere. Maps (N, D) to (N,)."""
    return params["mean"] + zero(x, params)


def _linear_defaults(hints: Hints) -> Defaults:
    xp, origin, spread = hints.xp, hints.mean(hints.x), hints.spread(hints.x)
    scaled = (hints.x - origin[None]) / spread[None] * hints.valid[:, None]
    ridge = _RIDGE * xp.eye(len(origin), dtype=origin.dtype)
    slope = xp.linalg.solve(scaled.T @ scaled + ridge, scaled.T @ (hints.y - hints.mean(hints.y)))
    step = hints.spread(hints.y) / spread
    return _constant_defaults(hints) | {
        "slope": Parameter.location(
            slope / spread, step, Hyperprior(0 * step, _SLOPE_SCALE * step)
        ),
        "origin": Parameter.frozen(origin),
    }


@with_defaults(_linear_defaults)
def linear(x: Array, params: Params) -> Array:
    """mean + slope · (x - origin). Maps (N, D) to (N,).

    `slope` and `origin` are (D,). `origin` may be left out, and is then 0. `fit` fixes it at
    the centre of the data, so that `mean` does not depend on where the zero of x is.
    """
    origin = per_column(params.get("origin", 0), x, "origin")
    return params["mean"] + (x - origin) @ per_column(params["slope"], x, "slope")[0]


@dataclass(frozen=True, init=False)
class Linear:
    """`linear` in the given columns alone, such as `Linear(["height", "rain"])`. (N, D) to (N,).

    `slope` and `origin` have an entry for each of them, in that order.
    """

    columns: Choice

    def __init__(self, columns: int | str | Sequence[int | str]) -> None:
        object.__setattr__(self, "columns", as_choice(columns))

    def __call__(self, x: Array, params: Params) -> Array:
        return linear(chosen(x, self.columns), params)

    def defaults(self, hints: Hints) -> Defaults:
        return _linear_defaults(replace(hints, x=chosen(hints.x, self.columns)))

    def for_columns(self, columns: tuple[Column, ...]) -> Linear:
        """The same mean for inputs with these columns: it picks them by number."""
        numbers = numbers_of(self.columns, columns)
        for category in (i for i in numbers if columns[i].kind == CATEGORY):
            raise ValueError(
                f"means.Linear needs numbers, but {describe_category(columns, category)}, whose "
                "levels have no order. For an offset per level, add OnColumns(kernels.linear, "
                "that column) to the kernel."
            )
        by_number = copy.copy(self)
        Linear.__init__(by_number, numbers)
        return by_number

    def inputs(self, columns: tuple[Column, ...]) -> tuple[Column, ...]:
        """Those of these columns along which `slope` and `origin` run."""
        return tuple(columns[i] for i in numbers_of(self.columns, columns))


@dataclass(frozen=True)
class PerOutput:
    """`params["mean"]`, (outputs,), picked by the last column of x. Maps (N, D) to (N,)."""

    outputs: int

    def __call__(self, x: Array, params: Params) -> Array:
        return of_output(params["mean"], x)

    def defaults(self, hints: Hints) -> Defaults:
        return {"mean": hints.per_output(self.outputs, lambda h: _constant_defaults(h)["mean"])}
