"""The defaults of a model for data with slopes."""

from dataclasses import replace

from fvgp_jax._base.arrays import namespace
from fvgp_jax.data.data import Data
from fvgp_jax.data.readings import observed_slopes
from fvgp_jax.kernels.smoothness import matern_params
from fvgp_jax.model.model import Model
from fvgp_jax.model.slopes import SLOPE_NOISE
from fvgp_jax.noise import noise_default
from fvgp_jax.parameters.hints import Defaults, Hints, joined
from fvgp_jax.parameters.ranges import Parameter

_LEAST_SMOOTHNESS = 1.1  # of `matern`, whose slopes have an infinite variance at 1


def with_all_values(data: Data) -> Data:
    """For hints: each missing value as the row's slopes extrapolate it from the data's centre."""
    if data.slopes is None:
        return data
    xp = namespace(data)
    missing, known = xp.isnan(data.y), xp.nan_to_num(data.y)
    centre = Hints(data.x, known, data.valid).mean(data.x)
    level = known.sum() / xp.maximum(xp.sum(data.valid & ~missing, dtype=known.dtype), 1)
    rise = xp.where(observed_slopes(data), data.slopes, 0) * (data.x - centre[None])
    return data.unchecked(y=xp.where(missing, level + rise.sum(axis=1), known))


def with_slope_defaults(defaults: Defaults, model: Model, data: Data) -> Defaults:
    """The pieces' defaults, with a noise for the slopes, and a kernel that stays smooth enough."""
    if data.slopes is None:
        return defaults
    for own in matern_params(model.kernel, defaults):
        own["smoothness"] = replace(own["smoothness"], low=_LEAST_SMOOTHNESS)
    return defaults if model.noise is None else joined(defaults, {SLOPE_NOISE: _slope_noise(data)})


def _slope_noise(data: Data) -> Parameter:
    """As for the values, on the scale of each column's slopes. Without slopes it is frozen."""
    hints, observed, xp = Hints(data.x, data.y, data.valid), observed_slopes(data), namespace(data)
    spread, count = hints.spread(data.y), observed.sum(axis=0, dtype=data.y.dtype)
    squares = (xp.where(observed, data.slopes, 0) ** 2).sum(axis=0) / xp.maximum(count, 1)
    ratio = xp.where(squares > 0, squares / spread**2, hints.spread(data.x) ** -2)
    usual = noise_default(hints)
    assert usual.prior is not None
    start = ratio * usual.start
    low, high = (xp.where(count > 0, ratio * end, start) for end in (usual.low, usual.high))
    prior = replace(usual.prior, centre=ratio * usual.prior.centre, pooled=True)
    return Parameter.positive(start, low, high, prior)
