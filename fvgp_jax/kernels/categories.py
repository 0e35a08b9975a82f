"""The built-in kernels for inputs with categories: all levels of a column are equally far apart.

A level counts as a corner of a simplex with sides of length 1, which is one-hot coding over √2.
The corners are never built: all that a kernel needs of them is whether two codes are equal.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.snapshots import is_built_in
from fvgp_jax.data.levels import Categories, first_rows, is_category, without_codes
from fvgp_jax.data.schema import categories_of, describe_category
from fvgp_jax.kernels import formulas
from fvgp_jax.kernels.base import BaseKernel, Columns, Formula, Kernel, as_kernel, walk
from fvgp_jax.kernels.composed import OnColumns, Product, Sum
from fvgp_jax.kernels.coregional import Coregional
from fvgp_jax.kernels.distance import mismatch
from fvgp_jax.kernels.nonstationary import NonStationary, Polynomial
from fvgp_jax.kernels.random_features import level_projections
from fvgp_jax.kernels.spatial import OnSphere
from fvgp_jax.parameters.columns import Unit, per_column
from fvgp_jax.parameters.hints import Defaults, Hints, defaults_of
from fvgp_jax.parameters.ranges import Parameter
from fvgp_jax.parameters.trees import Params

_ROW_UNIT = 2.0**-80  # makes row numbers into codes that no level has


def for_columns(kernel: Kernel, columns: Columns) -> Kernel:
    """The same kernel for inputs with these columns: it picks them by number, and knows codes."""
    return walk(_for_categories, kernel, None, columns)


def _for_categories(part: Kernel, _: Params, columns: Columns) -> Kernel:
    if not (categories := categories_of(columns)):
        return part
    if type(part) is Coregional and len(columns) - 1 in categories:
        raise ValueError(
            "Coregional reads output numbers in the last column of x, but "
            f"{describe_category(columns, -1)}. Give each output a column of y in "
            "Data.from_outputs, or use a kernel such as matern32."
        )
    if is_built_in(part) and isinstance(part, _NO_CHANGE):
        return part
    if type(part) is NonStationary:
        return _NonStationary(part.kernel, part.bumps, categories)
    if type(part) is Polynomial:
        return _Polynomial(part.degree, categories)
    if isinstance(part, Formula) and "period" not in part.parameter_units:
        return _Stationary(part, categories)
    name = as_kernel(part).name
    raise ValueError(
        f"The kernel {name} needs numbers, but {describe_category(columns, categories[0])}, whose "
        f"levels have no order. Split the columns, as in OnColumns({name}, [the numbers]) * "
        "OnColumns(matern32, [the categories])."
    )


@dataclass(frozen=True)
class _Stationary(BaseKernel):
    """A kernel of the scaled distance, in which unequal levels are 1 / lengthscale apart."""

    kernel: Formula
    categories: Categories

    def __call__(self, x1: Array, x2: Array, params: Params) -> Array:
        return self.kernel(x1, x2, params, categories=self.categories)

    def defaults(self, hints: Hints) -> Defaults:
        return self.kernel.defaults(_with_stand_ins(hints, self.categories))

    @property
    def name(self) -> str:
        return self.kernel.name

    def units(self, params: Params) -> Mapping[str, Unit]:
        return self.kernel.units(params)

    def random_features(self, key: Array, params: Params, x: Array, count: int) -> Array:
        if self.kernel.features is None:
            return super().random_features(key, params, x, count)
        return self.kernel.features(key, params, x, count, self.categories)


@dataclass(frozen=True)
class _Polynomial(Polynomial):
    """Equal levels add 1 / (2 lengthscale²) to z1 · z2: each level has an offset, not a slope."""

    categories: Categories = ()

    def __call__(self, x1: Array, x2: Array, params: Params) -> Array:
        z1, z2 = self.scaled(x1, params), self.scaled(x2, params)
        lengths = per_column(params["lengthscale"], x1, "lengthscale")[0]
        shared = sum(~mismatch(x1, x2, d) / (2 * lengths[d] ** 2) for d in self.categories)
        inner = formulas.polynomial(z1.T, z2.T, 1) + shared
        return params["variance"] * inner**self.degree

    def scaled(self, x: Array, params: Params) -> Array:  # type: ignore[override]
        z = super().scaled(without_codes(x, self.categories), params)
        return without_codes(z, self.categories)  # whatever the centre is there

    def defaults(self, hints: Hints) -> Defaults:
        centre = super().defaults(without_categories(hints, self.categories))["centre"]
        return super().defaults(_with_stand_ins(hints, self.categories)) | {"centre": centre}

    def random_features(self, key: Array, params: Params, x: Array, count: int) -> Array:
        def factor(key: Array) -> Array:
            own, other = jax.random.split(key)
            offsets = level_projections(own, x, params["lengthscale"], self.categories, count)
            return z @ jax.random.rademacher(other, (z.shape[1], count), x.dtype) + offsets

        z = jnp.hstack([jnp.ones_like(x[:, :1]), self.scaled(x, params)])
        factors = jax.vmap(factor)(jax.random.split(key, self.degree))
        return jnp.sqrt(params["variance"]) * factors.prod(axis=0)


@dataclass(frozen=True)
class _NonStationary(NonStationary):
    """The amplitude varies along the numbers only. The inner kernel sees every column."""

    categories: Categories = ()

    def amplitude(self, x: Array, params: Params) -> Array:  # type: ignore[override]
        centres = without_codes(params["centres"], self.categories)
        return super().amplitude(without_codes(x, self.categories), params | {"centres": centres})

    def defaults(self, hints: Hints) -> Defaults:
        own = super().defaults(without_categories(hints, self.categories))
        width = frozen_along(own["width"], self.categories, hints)
        return own | {"width": width} | defaults_of(self.kernel, hints)


# These pass the columns on to their parts, or know of the categories already.
_NO_CHANGE = Sum, Product, OnColumns, OnSphere, Coregional, _Stationary, _Polynomial, _NonStationary


def without_categories(hints: Hints, categories: Categories) -> Hints:
    """The hints for a piece that ignores the categories."""
    return replace(hints, x=without_codes(hints.x, categories))


def frozen_along(parameter: Parameter, categories: Categories, hints: Hints) -> Parameter:
    """A parameter with an entry per column, of which training leaves the categories' alone."""
    unused, start = is_category(categories, hints.x.shape[1]), parameter.start
    low, high = (hints.xp.where(unused, start, end) for end in (parameter.low, parameter.high))
    return replace(parameter, low=low, high=high)


def _with_stand_ins(hints: Hints, categories: Categories) -> Hints:
    """The hints with numbers for each category, from which the usual defaults follow.

    They mark the commonest level, and have the spread of the simplex's corners: √((1 - Σ p²) / 2)
    for levels with the shares p. For two levels that is a column of 0 and 1.
    """
    xp, columns = hints.xp, list(hints.x.T)
    for d in categories:
        codes = xp.asarray(columns[d])
        ordered = xp.sort(xp.where(hints.valid, codes, xp.inf))
        counts = xp.searchsorted(ordered, codes, "right") - xp.searchsorted(ordered, codes)
        shares = counts.astype(codes.dtype) / hints.valid.sum().astype(codes.dtype)
        marks = (codes == codes[xp.argmax(counts)]).astype(codes.dtype)
        columns[d] = marks * xp.sqrt(hints.mean(1 - shares) / 2) / hints.spread(marks)
    return replace(hints, x=xp.stack(columns, axis=1))


def coded_by_row(x: Array, known: Array, categories: Categories) -> Array:
    """x, (M, D), with each level of `known`, (N, D), coded by the row in which it first appears.

    A random draw for each code then stays the same when those levels are renamed.
    """
    for d in categories:
        rows = first_rows(x[:, d], known[:, d])
        codes = jnp.where(rows < 0, x[:, d], (rows + 1).astype(x.dtype) * _ROW_UNIT)
        x = jnp.asarray(x).at[:, d].set(codes)
    return x
