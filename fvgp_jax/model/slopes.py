"""`SlopeModel`: a model whose functions take readings of values and slopes, as well as points."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax import means, noise
from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.precision import jit
from fvgp_jax.data.data import Data
from fvgp_jax.data.readings import observed_slopes, read_off, split, value_readings
from fvgp_jax.data.schema import Column
from fvgp_jax.kernels.base import as_kernel, parts_of
from fvgp_jax.kernels.coregional import Coregional
from fvgp_jax.kernels.smoothness import is_rough, matches_differences, matern_params
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import has_own_function, is_rowwise
from fvgp_jax.parameters.columns import per_column
from fvgp_jax.parameters.trees import Params

SLOPE_NOISE = "slope_noise_variance"  # the name of the parameter, (D,)

_SMOOTH_KERNELS = "Use a smoother kernel, such as matern52 or squared_exponential."


@dataclass(frozen=True, kw_only=True)
class SlopeModel(Model):
    """It tells readings, (R, 2 D + 1), from points, (M, D), by their width. So do their features.

    What a transform hides cannot be refused. A slope that does not exist is then NaN in the noise
    or in the covariance, which makes the factorisation fail.

    Attributes:
        width: D.
        barred: The columns along which the model has no slope.
        has_slope_noise: Whether `params` has a noise variance for the slopes.
    """

    width: int
    barred: tuple[int, ...] = field(repr=False)
    has_slope_noise: bool = field(repr=False)

    def features_at(self, params: Params, x: Array) -> Array:
        plain = partial(super().features_at, params)
        if x.shape[1] == self.width or self.features is None:
            return plain(x)
        points, directions, _ = split(x)
        return jnp.hstack([*jax.jvp(plain, (points,), (directions,)), x[:, -1:]])

    def mean_at(self, params: Params, x: Array) -> Array:
        plain = partial(super().mean_at, params)
        if x.shape[1] == self.width:
            return plain(x)
        if self.mean is means.zero or self.mean is means.constant:  # NumPy compiles nothing
            return plain(x) * x[:, -1]
        return on_host(read_off(plain, x))

    def noise_at(self, params: Params, x: Array) -> Array:
        if x.shape[1] == self.width:
            return super().noise_at(params, x)
        (points, directions, is_value), xp = split(x), namespace(x, params)
        own = 0 * x[:, -1]
        if self.has_slope_noise:
            own = (directions * per_column(_slope_noise(params), points, SLOPE_NOISE)).sum(axis=1)
        if self.barred:
            own = xp.where(directions[:, np.array(self.barred)].any(axis=1), math.nan, own)
        return xp.where(is_value, super().noise_at(params, points), own)

    def covariance(self, params: Params, features1: Array, features2: Array) -> Array:
        plain = partial(super().covariance, params)

        def column(points2: Array) -> Array:
            return self.read(params, lambda points1: plain(points1, points2), features1)

        matrix = self.read(params, column, features2, axis=1)
        for own in matern_params(self.kernel, params):
            matrix = jnp.where(jnp.all(own["smoothness"] > 1), matrix, math.nan)
        return matrix

    def variance(self, params: Params, features: Array) -> Array:
        """For a user's kernel, `Prior.block` takes the diagonal of every matrix from here."""
        variance = super().variance(params, features)
        if not (has_own_function(self.kernel) and self._are_readings(params, features)):
            return variance
        params, features, found = jax.lax.stop_gradient((params, features, variance))

        def entry(a: Array, b: Array) -> Array:
            return Model.covariance(self, params, a[None], b[None])[0, 0]

        points, directions, is_value = split(features)
        sound = jax.vmap(partial(matches_differences, entry))(points, directions, found)
        return jnp.where(is_value | sound, variance, math.nan)

    def read(
        self, params: Params, function: Callable[[Array], Array], features: Array, axis: int = 0
    ) -> Array:
        """A function of the features of points, (N, F), at those of points or of readings."""
        if self._are_readings(params, features):
            return read_off(function, features, axis)
        return function(features)

    def _are_readings(self, params: Params, features: Array) -> bool:
        if self.features is None:
            return features.shape[1] != self.width
        point = jax.ShapeDtypeStruct((1, self.width), features.dtype)
        return features.shape[1] != jax.eval_shape(self.features_at, params, point).shape[1]


def read_with(
    model: Model, params: Params, function: Callable[[Array], Array], features: Array
) -> Array:
    """`SlopeModel.read` for any model."""
    if isinstance(model, SlopeModel):
        return model.read(params, function, features)
    return function(features)


def are_values(model: Model, x: Array) -> Array:
    """Which rows of the x that the solver was given are values and no slopes, (N,)."""
    return split(x)[2] if isinstance(model, SlopeModel) else np.ones(len(x), bool)


def point_of(model: Model, row: Array) -> Array:
    """For a message: the point, (D,), of one row that may be a reading."""
    return row[: model.width] if isinstance(model, SlopeModel) else row


def _slope_noise(params: Params) -> Array:
    if not isinstance(params, dict) or SLOPE_NOISE not in params:
        raise ValueError(
            f"The data has slopes, whose noise the model reads from params[{SLOPE_NOISE!r}]. Add "
            "it to params, as one number or one per column, or learn no noise with noise=None."
        )
    return params[SLOPE_NOISE]


def discrete_columns(model: Model, width: int) -> dict[int, str]:
    """The columns of x that are no quantities, and what they hold."""
    pieces = [model.mean, model.noise, *(part for part, _, _ in parts_of(model.kernel))]
    numbered = any(isinstance(p, Coregional | means.PerOutput | noise.PerOutput) for p in pieces)
    outputs = {width - 1: "output numbers"} if numbered else {}
    return dict.fromkeys(model.categories, "the levels of a category") | outputs


def _obstacles(model: Model, width: int) -> dict[int, str]:
    """The columns along which a model has no slope, each with the reason."""
    # Each column is named by its number. Features may mix them all.
    columns = tuple(map(Column, range(width))) if model.features is None else ()
    reasons = {
        i: f"the kernel {as_kernel(part).name} is too rough to have one. {_SMOOTH_KERNELS}"
        for part, _, seen in parts_of(model.kernel, None, columns)
        if is_rough(part)
        for i in range(width)
        if not columns or Column(i) in seen
    }
    for i, content in discrete_columns(model, width).items():
        reasons[i] = f"it holds {content}. Fill that column of slopes with NaN."
    return reasons


def with_slopes(model: Model, width: int, wanted: Sequence[int], *, noisy: bool) -> SlopeModel:
    """A model that knows its columns, for slopes along the `wanted` ones; or a refusal."""
    if model.solver is not None and not model.solver.takes_slopes:
        raise ValueError(
            f"Slopes need the exact solver, not {model.solver}. Use Model(solver=Exact()), if need "
            "be on a part of the data. On any solver, jax.grad of predict's mean gives its slope."
        )
    if not is_rowwise(model):
        raise ValueError("Slopes need a kernel and a mean that are written in jax.numpy.")
    obstacles = _obstacles(model, width)
    for i in (i for i in wanted if i in obstacles):
        raise ValueError(f"There is no slope along column {i} of x: {obstacles[i]}")
    own: dict[str, Any] = {"width": width, "barred": tuple(obstacles), "has_slope_noise": noisy}
    return SlopeModel(**vars(model) | own)


def for_observed_slopes(model: Model, data: Data) -> SlopeModel:
    """The model for data with slopes. It keeps the exact solver at any size."""
    width, observed = data.x.shape[1], observed_slopes(data)
    model = model.with_column_numbers(data.schema, width)
    if is_traced(observed):  # some slope is meant to be there, so one column must allow it
        wanted = list(range(width)) if len(_obstacles(model, width)) == width else []
    else:
        wanted = np.flatnonzero(observed.any(axis=0)).tolist()
    return with_slopes(model, width, wanted, noisy=model.noise is not None)


def require_smooth(model: Model, params: Params, x: Array) -> None:
    """If the kernel has values at these concrete readings but no slopes, raise the cause."""
    if not isinstance(model, SlopeModel):
        return
    for own in matern_params(model.kernel, params):
        if np.any(own["smoothness"] <= 1):
            raise ValueError(
                f"The kernel matern has a smoothness of {float(np.min(own['smoothness'])):g}, "
                "which is too rough to have slopes. Keep it above 1."
            )
    if x.shape[1] == model.width or not has_own_function(model.kernel):
        return
    of_values, of_slopes = (
        np.isfinite(_variance(model, params, rows)).all()
        for rows in (value_readings(split(x)[0]), x)
    )
    if of_values and not of_slopes:
        raise ValueError(
            "The model's kernel has no slopes: where two points coincide, its second derivative "
            "does not match its values nearby. Either it is too rough, as with a cusp or a term of "
            "white noise, or it takes the square root of a squared distance, which autodiff gets "
            "wrong there. In place of the root, write kernels.profiles.matern52("
            "kernels.squared_distance(x1, x2, lengthscale)) or the like."
        )


@jit(static_argnums=0)
def _variance(model: Model, params: Params, x: Array) -> Array:
    return model.variance(params, model.features_at(params, x))
