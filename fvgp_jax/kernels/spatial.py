"""Kernels for maps: a kernel of the scaled distance, with that distance measured another way."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax.data.schema import NUMBER, categories_of, describe_category
from fvgp_jax.kernels.base import BaseKernel, Columns, Convert, Formula, Kernel, Wrapper, as_kernel
from fvgp_jax.kernels.random_features import random_features
from fvgp_jax.kernels.stationary import compact, matern32
from fvgp_jax.parameters.columns import as_choice, chosen, numbers_of, per_column
from fvgp_jax.parameters.hints import Defaults, Hints, defaults_of, joined
from fvgp_jax.parameters.ranges import Hyperprior, Parameter
from fvgp_jax.parameters.trees import Params

__all__ = ["Anisotropic", "OnSphere"]

_MOST_TILT, _TILT_SCALE = 10.0, 1.0  # in two columns, a tilt of t makes axes of the ratio eᵗ


def _require_radial(wrapper: Wrapper) -> None:
    kernel, name = wrapper.kernel, type(wrapper).__name__
    is_radial = isinstance(kernel, Formula) and "period" not in kernel.parameter_units
    is_own = callable(kernel) and not isinstance(kernel, BaseKernel | type)
    if not (is_own or is_radial) or kernel is compact:
        raise TypeError(
            f"{name} takes a kernel of the scaled distance, such as matern32, not {kernel!r}. "
            f"Sums and products go outside it, as in {name}(...) + {name}(...)."
        )


class Axes(NamedTuple):
    """Length scales, (D,), the longest first; and the unit vector along each, as rows, (D, D)."""

    lengths: np.ndarray
    directions: np.ndarray


@dataclass(frozen=True)
class Anisotropic(Wrapper):
    """A kernel of the scaled distance whose axes may point in any direction, (N1, N2).

    r² = zᵀ R z with z = (x1 - x2) / lengthscale, so `lengthscale` is still that along each column.
    R is a correlation matrix, set by `tilt`, (D (D - 1) / 2,), which has no units. With no tilt
    this is the inner kernel. In two columns, r² = z₁² + z₂² - 2 tanh(tilt) z₁ z₂.
    """

    kernel: Kernel = matern32

    def __post_init__(self) -> None:
        _require_radial(self)

    def __call__(self, x1: Array, x2: Array, params: Params) -> Array:
        origin = jax.lax.stop_gradient(x2[:1].sum(axis=0, keepdims=True))  # an offset costs digits
        return self.kernel(_sheared(x1 - origin, params), _sheared(x2 - origin, params), params)

    def defaults(self, hints: Hints) -> Defaults:
        zero = np.zeros(math.comb(hints.x.shape[1], 2), hints.x.dtype)
        if not zero.size:
            raise ValueError("Anisotropic needs two columns or more. Use its inner kernel alone.")
        prior = Hyperprior(0.0, _TILT_SCALE)
        tilt = Parameter(zero, zero - _MOST_TILT, zero + _MOST_TILT, zero + 1, False, prior)
        return joined(defaults_of(self.kernel, hints), {"tilt": tilt})

    def random_features(self, key: Array, params: Params, x: Array, count: int) -> Array:
        return random_features(self.kernel, key, params, _sheared(x, params), count)

    def map_parts(self, convert: Convert, params: Params, columns: Columns) -> Self:
        for category in categories_of(columns):
            raise ValueError(
                f"Anisotropic needs numbers, but {describe_category(columns, category)}, whose "
                "levels have no order. Split the columns, as in OnColumns(Anisotropic(...), [the "
                "numbers]) * OnColumns(matern32, [the categories])."
            )
        return super().map_parts(convert, params, columns)

    @staticmethod
    def axes(params: Params) -> Axes:
        """The principal axes that `lengthscale` and `tilt` stand for, in the units of x.

        It takes this kernel's params, or a whole `Fit`.
        """
        params = on_host(getattr(params, "params", params))
        width = (1 + math.isqrt(1 + 8 * np.size(params["tilt"]))) // 2
        steps = _sheared(np.eye(width), params) / np.reshape(params["lengthscale"], (1, -1))
        directions, rates, _ = np.linalg.svd(steps)
        directions = directions.T[::-1]
        return Axes(1 / rates[::-1], directions * np.where(directions[:, :1] < 0, -1, 1))

    @staticmethod
    def from_axes(lengths: Array, directions: Array) -> dict[str, np.ndarray]:
        """The inverse of `axes`, for lengths (D,) along the perpendicular rows of (D, D)."""
        lengths, rows = np.asarray(lengths, float), np.asarray(directions, float)
        if lengths.ndim != 1 or rows.shape != 2 * lengths.shape or not (lengths > 0).all():
            raise ValueError(
                f"Pass D lengths above 0 and (D, D) directions, not {lengths} and {rows}."
            )
        norms = np.linalg.norm(rows, axis=1, keepdims=True)
        rows = rows / np.where(norms > 0, norms, 1)
        if not np.allclose(rows @ rows.T, np.eye(len(rows)), atol=1e-3):
            raise ValueError(f"The rows of directions must be perpendicular, not {directions}.")
        lower = np.linalg.qr(rows / lengths[:, None]).R.T
        lower *= np.sign(lower.diagonal())
        ratios = lower / lower.diagonal()[:, None]
        tilt = -np.arcsinh(ratios[np.tril_indices(len(rows), -1)])
        return {"lengthscale": 1 / np.linalg.norm(lower, axis=1), "tilt": tilt}


def _sheared(x: Array, params: Params) -> Array:
    """x, (N, D), mapped so that the plain scaled distance is r. Units stay those of each column."""
    xp, width = namespace(x, params), x.shape[1]
    x = xp.asarray(x, xp.result_type(x, 1.0))
    tilt, below = xp.asarray(params["tilt"], x.dtype).ravel(), np.tri(width, k=-1, dtype=bool)
    if len(tilt) not in (1, below.sum()):
        raise ValueError(
            f"tilt has {len(tilt)} entries but the inputs have shape {x.shape}. Pass one for each "
            "pair of columns."
        )
    places = below.cumsum().reshape(below.shape) - 1
    root = xp.eye(width, dtype=x.dtype) - below * xp.sinh(tilt)[places % len(tilt)]
    root = root / xp.sqrt((root**2).sum(axis=1, keepdims=True))  # R = root rootᵀ
    lengths = per_column(params["lengthscale"], x, "lengthscale")
    # No matrix product, which may round equal rows apart: a rough kernel's gradient would notice.
    terms = [x[:, d, None] * row[None] for d, row in enumerate(root * lengths / lengths.T)]
    return sum(terms[1:], terms[0])


@dataclass(frozen=True)
class OnSphere(Wrapper):
    """A kernel of the straight distance between places on a sphere, (N1, N2).

    It sees two columns only, given by name or number and in degrees: `OnSphere(matern, "lon",
    "lat")`. `lengthscale` is one number in the units of `radius`, which is the Earth's in km.
    """

    kernel: Kernel
    longitude: int | str
    latitude: int | str
    radius: float = 6371.0

    def __post_init__(self) -> None:
        _require_radial(self)
        columns = as_choice([self.longitude, self.latitude])
        if len(set(columns)) != 2:
            raise ValueError(f"longitude and latitude must be two columns, not {columns}.")
        if not (isinstance(self.radius, numbers.Real) and 0 < float(self.radius) < math.inf):
            raise ValueError(f"radius must be a number above 0, not {self.radius!r}.")
        vars(self).update(longitude=columns[0], latitude=columns[1], radius=float(self.radius))

    def __call__(self, x1: Array, x2: Array, params: Params) -> Array:
        if isinstance(params, dict) and np.size(params.get("lengthscale", 1)) != 1:
            raise ValueError("On a sphere, lengthscale must be one number for all directions.")
        return self.kernel(self.in_space(x1), self.in_space(x2), params)

    def in_space(self, x: Array) -> Array:
        """Cartesian coordinates: (N, D) to (N, 3). Beyond a pole: NaN, or an error if concrete."""
        xp, (longitude, latitude) = namespace(x), chosen(x, (self.longitude, self.latitude)).T
        beyond = abs(latitude) > 90
        if not is_traced(beyond) and beyond.any():
            raise ValueError(
                f"Latitudes run from -90 to 90 degrees, but column {self.latitude} holds "
                f"{latitude[beyond][0]:g}. OnSphere takes the longitude first."
            )
        return xp.where(beyond[:, None], xp.nan, self.radius * unit_vectors(longitude, latitude))

    def defaults(self, hints: Hints) -> Defaults:
        places = self.in_space(hints.x)
        # A small region is flat along one axis. Mirrored onto the diagonal, it spreads along all.
        first = hints.xp.asarray(places)[hints.valid.argmax()] / self.radius
        normal = (first + hints.xp.where(first.sum() < 0, -1, 1) / 3**0.5).astype(places.dtype)
        places = places - 2 * (places @ normal)[:, None] * normal[None] / (normal @ normal)
        own = defaults_of(self.kernel, replace(hints, x=places))
        return own | {name: _for_all_axes(own[name]) for name in own.keys() & {"lengthscale"}}

    @property
    def name(self) -> str:
        return as_kernel(self.kernel).name

    def random_features(self, key: Array, params: Params, x: Array, count: int) -> Array:
        return random_features(self.kernel, key, params, self.in_space(x), count)

    def map_parts(self, convert: Convert, params: Params, columns: Columns) -> Self:
        if not columns:
            return super().map_parts(convert, params, columns)
        east, north = numbers_of((self.longitude, self.latitude), columns)
        for column in (columns[i] for i in (east, north) if columns[i].kind != NUMBER):
            raise ValueError(f"OnSphere needs degrees, but column {column.name!r} holds {column}.")
        seen = columns[east], columns[east], columns[north]  # what x, y and z are made from
        return type(self)(convert(self.kernel, params, seen), east, north, self.radius)


def unit_vectors(longitude: Array, latitude: Array) -> Array:
    """From degrees, (N,) each, to places on the unit sphere, (N, 3)."""
    xp = namespace(longitude, latitude)
    # One place gets exactly one set of coordinates: at 180° east or west, and at a pole.
    east = xp.radians(longitude - 360 * xp.floor((longitude + 180) / 360))
    north = xp.radians(latitude)
    ring = xp.where(abs(latitude) == 90, xp.sin(xp.radians(90 - xp.abs(latitude))), xp.cos(north))
    return xp.stack([ring * xp.cos(east), ring * xp.sin(east), xp.sin(north)], axis=1)


def _for_all_axes(lengths: Parameter) -> Parameter:
    """One length for one per axis: their root mean square, which no rotation changes."""

    def shared(values: Array) -> Array:
        return (values**2).mean() ** 0.5 if np.ndim(values) and values.dtype != bool else values

    return replace(jax.tree.map(shared, replace(lengths, seek=None)), seek=lengths.seek)
