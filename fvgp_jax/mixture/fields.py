"""One GP per field turns its pseudo-observations into a smooth function of x.

field = centre + scale spread^power g(x), where g follows the user's model, whose learned noise is
what one station has of its own. For a component's mean, `spread` is that component's relative
standard deviation: means tend to vary more where components are wide. Other fields have none.
"""

import math
from contextlib import AbstractContextManager
from dataclasses import field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_traced, namespace, on_host
from fvgp_jax._base.blocks import map_blocks
from fvgp_jax._base.devices import Devices, shard_rows
from fvgp_jax._base.padding import pad_rows
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import STATIC, pytree, stack_trees
from fvgp_jax._base.threads import in_background, map_on_cores
from fvgp_jax._base.tuning import CACHED_ENTRIES, FIELDS_TOGETHER_UP_TO
from fvgp_jax.data.data import Data
from fvgp_jax.data.schema import Schema
from fvgp_jax.inference.gradients import gradients_in_data
from fvgp_jax.inference.posterior import state_of
from fvgp_jax.inference.prediction import moments_at
from fvgp_jax.mixture.components import Channels
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.noise import constant
from fvgp_jax.optimize.space import Space
from fvgp_jax.parameters.trees import Params
from fvgp_jax.solvers import solver_of

_PRIOR_PRECISION = 0.1  # a weak pull to the start, for the GPs of components that fade away
_POWER_UNIT = 0.3  # of the power, in a field's point, whose steps are all of like size
_OWN_BOX = np.array([[0, -30], [4, 30]])  # of those two entries: a power up to 1.2, any shift
_MOST_VARIANCE = 9  # of a standardised field; more comes from stations that barely see a component
_NO_NUGGET = -7.0  # in the `Space`: a thousandth of the start
_HEAVY_TAILS = 3  # times their noise, by which (co)variances scatter more at a kurtosis of 9
_MOST_LEFT_OUT = 100  # a variance that stands for "unknown", and stays finite


class Observed(NamedTuple):
    """What the M-step says of one field, all (N,)."""

    values: Array
    noise: Array
    log_spread: Array


class Smoothed(NamedTuple):
    """A field at the stations, and what the other stations alone predict at each; all (N,)."""

    value: Array
    variance: Array
    left_out_value: Array
    left_out_variance: Array
    nugget_ratio: Array  # the nugget, over all else by which a station may differ from the others


class Field(NamedTuple):
    """A trained field: the GP's parameters and data, and the map from g to the field."""

    params: Params
    centre: Array
    scale: Array
    power: Array
    y: Array  # what g was conditioned on, (N,), and its known noise
    noise_variance: Array

    def power_and_shift(self, log_spread: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """The last two entries of the points, (K, C, 2), of fields that `Smoother.smooth` made."""
        relative = np.exp(self.power[..., None] * log_spread)
        shares = valid / (self.noise_variance * (self.scale[..., None] * relative) ** 2 + 1)
        shift = -np.average(self.y * relative, axis=-1, weights=shares)
        return np.stack([self.power / _POWER_UNIT, shift], axis=-1)


class Regression(NamedTuple):
    """Every field's GP at one point: the `Space`'s, followed by the power and a shift."""

    gps: Field
    smoothed: Smoothed
    slope: Array  # of the log marginal likelihood in the point, (K, C, Q)
    cost: Array  # what Laplace's approximation takes off the log likelihood, (K, C)


class _Solved(NamedTuple):
    """What the solver says of one field. With r the residual, `weights` is C⁻¹r."""

    params: Params
    log_density: Array
    slope: Array  # in the point of the `Space`
    weights: Array
    d_noise: Array
    precision: Array  # diag C⁻¹
    nugget: Array  # the model's own noise


@pytree
class Smoother:
    """The GP model that all fields share, the space of its parameters, and the stations' x.

    The `layout` may leave out some of the padding at the end of the fields.
    """

    model: Model = field(metadata=STATIC)
    devices: Devices = field(metadata=STATIC)
    eager: bool = field(metadata=STATIC)  # by LAPACK, with no compilation for each size
    space: Space
    layout: Data

    def origin(self, components: int, channels: int) -> Array:
        """The point at which every field starts, (K, C, Q)."""
        shape = components, channels, len(self.space.lower) + 2
        return self.clipped(np.zeros(shape, self.layout.x.dtype))

    def without_nugget(self, condition: Array) -> Smoother:
        """If the condition holds, the usual noise is held as near to 0 as its bounds allow."""
        if self.model.noise is not constant:
            return self
        space = on_host(self.space)
        xp, numbers = namespace(space, condition), np.arange(len(space.lower))
        held = condition & (numbers == space.unflatten(numbers)["noise_variance"])
        least = xp.clip(_NO_NUGGET, space.lower, space.upper)
        lower, upper = (xp.where(held, least, end) for end in (space.lower, space.upper))
        return replace(self, space=replace(space, lower=lower, upper=upper))

    def clipped(self, points: Array) -> Array:
        """The nearest points, (K, C, Q), within the bounds."""
        ends = on_host((self.space.lower, self.space.upper))
        xp, box = namespace(ends, points), zip(ends, _OWN_BOX.astype(points.dtype), strict=True)
        return xp.clip(points, *(xp.concatenate(end)[None, None] for end in box))

    def smooth(self, points: Array, observed: Observed) -> Regression:
        """Regress every field, (K, C, N), on x."""
        xp, (values, noise, spread) = namespace(points, observed), observed
        valid = pad_rows(self.layout.valid, values.shape[-1])[None, None]
        total = partial(xp.sum, axis=-1, keepdims=True, where=valid)

        # This centre and scale bring a field to the size that the `Space` was made for.
        shares = 1 / (noise + 1) / total(1 / (noise + 1))
        centre = total(shares * values)
        variance = total(shares * (values - centre) ** 2) + 1 / total(1 / noise)
        scale = xp.sqrt(xp.minimum(variance, _MOST_VARIANCE) + 1e-12)
        centre, power = centre + scale * points[..., -1:], _POWER_UNIT * points[..., -2:-1]
        local = scale * xp.exp(power * spread)
        y, known = (values - centre) / local, noise / local**2

        solved = self._solve(points[..., :-2], y, known)
        weights, precision = solved.weights, xp.maximum(solved.precision, 1e-30)
        of_shape = np.arange(y.shape[1])[None, :, None] > Channels.of(y[..., 0]).mean.shape[-1]
        by_chance = (
            xp.maximum(1 / precision - solved.nugget, known) + _HEAVY_TAILS * known * of_shape
        )
        smoothed = Smoothed(
            values - local * known * weights,
            noise * xp.clip(1 - known * precision, 0, 1),
            values - local * weights / precision,
            xp.clip(local**2 / precision - noise, 0, _MOST_LEFT_OUT),
            solved.nugget / by_chance,
        )
        d_power = _POWER_UNIT * total(spread * (y * weights - 2 * known * solved.d_noise - 1))
        slope = xp.concatenate([solved.slope, d_power, scale * total(weights / local)], axis=-1)
        # The density of the pseudo-observations about the smoothed field, over their marginal one.
        about = -total(xp.log(2 * math.pi * known) + known * weights**2)[..., 0] / 2
        cost = about - solved.log_density + _PRIOR_PRECISION * (points**2).sum(axis=-1) / 2
        gps = Field(solved.params, centre[..., 0], scale[..., 0], power[..., 0], y, known)
        return Regression(gps, smoothed, slope - _PRIOR_PRECISION * points, cost)

    def compiling(self) -> AbstractContextManager[None]:
        """Compile `smooth` on another core, while the block makes the start."""
        ones = np.ones((1, 1, len(self.layout.y)), self.layout.y.dtype)
        call = partial(self.smooth, self.origin(1, 1), Observed(ones, ones, ones))
        # On large data the call itself costs more time and memory than its compilation.
        return in_background(*[call] * (ones.size <= FIELDS_TOGETHER_UP_TO))

    def _solve(self, points: Array, y: Array, noise: Array) -> _Solved:
        (*shape, length), size = y.shape, len(self.layout.y)
        parts = points, y[..., :size], noise[..., :size]
        rows = tuple(a.reshape(math.prod(shape), a.shape[-1]) for a in parts)
        if self.eager:
            each = map if size > FIELDS_TOGETHER_UP_TO else map_on_cores
            work = partial(_solved, Tiled, on_host(self))
            done = stack_trees(list(each(work, list(zip(*rows, strict=True)))))
        else:
            # The fields go through vmap in blocks that fit the cache and serve every K.
            most = 3 * min(max(CACHED_ENTRIES // size**2, 1), 4)
            block = (1 if size > FIELDS_TOGETHER_UP_TO else most) * len(self.devices or [None])
            done = map_blocks(partial(_in_block, self), rows, block, traced=is_traced(self, rows))
        done = _Solved(*done[:3], *(pad_rows(a.T, length).T for a in done[3:]))
        return jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), done)


@jit(static_argnums=0)
def factorized(model: Model, gps: Field, x: Array, valid: Array) -> Any:
    """The solver's state for each of the fields, with their leading axes (K, C)."""

    def one(gp: Field) -> Any:
        data = Data.of_arrays(Schema(), x=x, y=gp.y, noise_variance=gp.noise_variance, valid=valid)
        return state_of(Prior(model, gp.params), data)

    return map_fields(one, gps, gps.centre.shape)


@jit(static_argnums=0)
def fields_at(
    model: Model, gps: Field, state: Any, typical: Array, x: Array
) -> tuple[Array, Array]:
    """The fields of new stations at x, (M, D), and their variances: both (M, K, C)."""

    def latent(field: tuple[Field, Any]) -> tuple[Array, Array]:
        gp, state = field
        return moments_at(Prior(model, gp.params), state, x, with_noise=True)

    g, variance = (a.transpose(2, 0, 1) for a in map_fields(latent, (gps, state), gps.centre.shape))
    centre, scale, power = gps.centre[None], gps.scale[None], gps.power[None]
    local = scale * jnp.exp(power * log_spread(centre + scale * g, typical))
    return centre + local * g, local**2 * variance


def map_fields(function: Any, fields: PyTree, shape: tuple[int, ...]) -> Any:
    """Apply a function to each field in turn, for leading axes of this shape, (K, C)."""
    flat = jax.tree.map(lambda a: a.reshape(shape[0] * shape[1], *a.shape[2:]), fields)
    return jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), jax.lax.map(function, flat))


def log_spread(fields: Array, typical: Array) -> Array:
    """For the mean channels, the log of their component's relative width; 0 for the others.

    `fields` is (..., K, C) and `typical`, (K, P), the average log variance over the stations.
    """
    channels = Channels.of(fields)
    zero = Channels.of(namespace(fields).zeros_like(fields))
    return zero._replace(mean=(channels.log_variance - typical[None]) / 2).joined()


@jit
def _in_block(smoother: Smoother, rows: tuple[Array, ...]) -> _Solved:
    def on_device(rows: tuple[Array, ...], smoother: Smoother) -> _Solved:
        return jax.vmap(partial(_solved, Prior, smoother))(rows)

    return shard_rows(on_device, smoother.devices, rows, smoother)


def _solved(kind: type[Prior], smoother: Smoother, row: tuple[Array, ...]) -> _Solved:
    (point, y, noise), space = row, smoother.space
    prior = kind(smoother.model, space.params(point))
    data = smoother.layout.unchecked(y=y, noise_variance=noise)
    value, d_params, d_y, d_noise = gradients_in_data(prior, data)
    if solver_of(prior.model).exact:  # then the slope in the noise is ((C⁻¹r)² - diag C⁻¹) / 2
        precision = d_y**2 - 2 * d_noise
    else:
        precision = state_of(prior, data).factor.inverse_diagonal(prior)
    slope = d_params * space.slope(point)
    return _Solved(prior.params, value, slope, -d_y, d_noise, precision, prior.noise(data.x))
