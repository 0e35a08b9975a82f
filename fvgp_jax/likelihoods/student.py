"""Student's t: a likelihood for values of which some are far off."""

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array
from fvgp_jax.likelihoods.base import Peak
from fvgp_jax.likelihoods.family import Family
from fvgp_jax.parameters.hints import Defaults, Hints
from fvgp_jax.parameters.ranges import Hyperprior, Parameter
from fvgp_jax.parameters.trees import Params

# As multiples of the values' spread: the scale's start, its range, and its prior's centre.
_START, _LOW, _HIGH, _CENTRE = 0.25, 1e-4, 30.0, 0.3
_DEGREES = 2.1, 1000.0  # from just where the variance is finite, to all but normal
_BULK = 0.15  # the share of values at each end that may be outliers without moving the defaults


class _StudentT(Family):
    """y = f + `scale` t, where t follows Student's distribution with `degrees_of_freedom`."""

    name, reads = "student_t", ("scale", "degrees_of_freedom")

    def log_shape(self, y: Array, f: Array, size: Array, params: Params) -> Array:
        degrees = params["degrees_of_freedom"]
        return -(degrees + 1) / 2 * jnp.log1p(((y - f) / params["scale"]) ** 2 / degrees)

    def log_constant(self, y: Array, size: Array, params: Params) -> Array:
        degrees = params["degrees_of_freedom"]
        above, below = jax.scipy.special.gammaln(jnp.stack([degrees + 1, degrees]) / 2)
        return above - below - jnp.log(params["scale"] * jnp.sqrt(jnp.pi * degrees))

    def defaults(self, hints: Hints) -> Defaults:
        spread = hints.spread(hints.y)
        prior = Hyperprior(_CENTRE * spread, 0.55, 1.6)  # that of a normal noise's root
        return {
            "scale": Parameter.positive(_START * spread, _LOW * spread, _HIGH * spread, prior),
            "degrees_of_freedom": Parameter.positive(4.0, *_DEGREES, Hyperprior(5.0, 1.0, 2.0)),
        }

    def latent(self, hints: Hints, size: Array, params: Params) -> Array:
        """The values, but none further from their bulk than that is wide."""
        xp, y = hints.xp, hints.y
        low, high = (
            xp.nanquantile(xp.where(hints.valid, y, xp.nan), q) for q in (_BULK, 1 - _BULK)
        )
        return xp.where(high > low, xp.clip(y, 2 * low - high, 2 * high - low), y)

    def peak(self, y: Array, size: Array, params: Params) -> Peak:
        return Peak(y, params["scale"] + 0 * y)

    def moments(self, mean: Array, std: Array, size: Array, params: Params) -> tuple[Array, Array]:
        degrees = params["degrees_of_freedom"]
        noise = params["scale"] ** 2 * jnp.where(degrees > 2, degrees / (degrees - 2), jnp.inf)
        return jnp.where(degrees > 1, mean, jnp.nan), std**2 + noise

    def log_threshold(self, y: Array, f: Array, size: Array, params: Params) -> Array:
        return 0 * f

    def draw(self, key: Array, f: Array, size: Array, params: Params) -> Array:
        errors = jax.random.t(key, params["degrees_of_freedom"], f.shape, f.dtype)
        return f + params["scale"] * errors


student_t = _StudentT()
