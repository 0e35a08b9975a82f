"""Likelihoods of whole numbers: successes with a logit link, and events with a log link."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid
from jax.scipy.special import gammaln

from fvgp_jax._base.arrays import Array
from fvgp_jax.likelihoods import quadrature
from fvgp_jax.likelihoods.base import Peak
from fvgp_jax.likelihoods.family import Family
from fvgp_jax.parameters.hints import Defaults, Hints
from fvgp_jax.parameters.ranges import Hyperprior, Parameter
from fvgp_jax.parameters.trees import Params

# Few events, or single trials, hide how far f varies. It is taken to vary by at least this much.
_LEAST_SPREAD_OF_LOGIT, _LEAST_SPREAD_OF_LOG = 2.0, 1.0
_NO_EXPOSURE = 1e-30  # stands for 0, whose logarithm would make slopes NaN


def _spread_out(hints: Hints, values: Array, centre: Array, least: float) -> Array:
    """The values, (N,), around another centre; stretched if they spread less than so far."""
    xp, apart = hints.xp, values - hints.mean(values)
    # Equal values would make the centre the scale, and that depends on the unit of an exposure.
    alternating = (np.arange(len(values)) % 2 - 0.5).astype(values.dtype)
    varies = xp.abs(apart).max(where=hints.valid, initial=0) > 1e-4
    apart = xp.where(varies, apart, alternating - hints.mean(alternating))
    spread = xp.sqrt(hints.mean(apart**2))
    return centre + apart * xp.maximum(least / xp.where(spread > 0, spread, least), 1)


class _Counts(Family):
    discrete, log_concave = True, True

    def impossible(self, y: Array, size: Array) -> dict[str, Array]:
        return {"is a count: 0, 1, 2 and so on": (y < 0) | (y % 1 != 0)}


class _Binomial(_Counts):
    """y successes in `trials` tries, each with the chance 1 / (1 + exp(-f))."""

    name = "binomial"
    size: str | None = "trials"

    def log_shape(self, y: Array, f: Array, size: Array, params: Params) -> Array:
        return _log_odds_terms(y, size - y, f)

    def log_constant(self, y: Array, size: Array, params: Params) -> Array | float:
        return _log_gamma_ratio(size + 1, y + 1, size - y + 1)

    def latent(self, hints: Hints, size: Array, params: Params) -> Array:
        xp, count = hints.xp, hints.valid.sum(dtype=size.dtype)
        chance = (hints.mean(hints.y) + 0.5 / count) / (hints.mean(size) + 1 / count)
        values = xp.log((hints.y + chance) / (size - hints.y + 1 - chance))
        return _spread_out(hints, values, xp.log(chance / (1 - chance)), _LEAST_SPREAD_OF_LOGIT)

    def peak(self, y: Array, size: Array, params: Params) -> Peak:
        return _log_odds_peak(y + 0.5, size - y + 0.5)

    def impossible(self, y: Array, size: Array) -> dict[str, Array]:
        return super().impossible(y, size) | {"is at most its trials": y > size}

    def moments(self, mean: Array, std: Array, size: Array, params: Params) -> tuple[Array, Array]:
        def mean_of(successes: int, failures: int) -> Array:
            bend = Peak(0 * mean, 1 + 0 * mean)
            terms = partial(_log_odds_terms, successes, failures)
            return jnp.exp(quadrature.log_mean(terms, mean, std, *bend))

        success, failure, within = mean_of(1, 0), mean_of(0, 1), mean_of(1, 1)
        success, failure = success / (success + failure), failure / (success + failure)
        between = jnp.maximum(success * failure - within, 0)
        return size * success, size * (success * failure + (size - 1) * between)

    def log_threshold(self, y: Array, f: Array, size: Array, params: Params) -> Array:
        return jnp.log(size - y) + log_sigmoid(f)

    def rate(self, f: Array) -> Array:
        return jax.nn.sigmoid(f)

    def largest(self, size: Array) -> Array:
        return size

    def draw(self, key: Any, f: Array, size: Array, params: Params) -> Array:
        return jax.random.binomial(key, size, self.rate(f), dtype=f.dtype)


def _log_odds_terms(successes: Any, failures: Any, f: Array) -> Array:
    return successes * log_sigmoid(f) + failures * log_sigmoid(-f)


def _log_gamma_ratio(above: Array, *below: Array) -> Array:
    logs = gammaln(jnp.stack([above, *(part + 0 * above for part in below)]))  # compiled once
    return logs[0] - logs[1:].sum(axis=0)


def _log_odds_peak(successes: Array, failures: Array) -> Peak:
    return Peak(jnp.log(successes / failures), jnp.sqrt(1 / successes + 1 / failures))


class _Bernoulli(_Binomial):
    """y is 1 with the chance 1 / (1 + exp(-f)), and else 0."""

    name, size = "bernoulli", None

    def log_shape(self, y: Array, f: Array, size: Array, params: Params) -> Array:
        return log_sigmoid((2 * y - 1) * f)

    def log_constant(self, y: Array, size: Array, params: Params) -> Array | float:
        return 0.0

    def impossible(self, y: Array, size: Array) -> dict[str, Array]:
        rule = "is 0 or 1, or a boolean such as labels == 'yes' (GPClassifier takes any labels)"
        return {rule: (y != 0) & (y != 1)}


class _Poisson(_Counts):
    """y events, where `exposure` exp(f) are expected."""

    name, size, sharp = "poisson", "exposure", False

    def log_shape(self, y: Array, f: Array, size: Array, params: Params) -> Array:
        return self.expected(y, f, 0 * f, size, params)

    def log_constant(self, y: Array, size: Array, params: Params) -> Array:
        base = jnp.maximum(y, 1)
        return y * jnp.log(base) - base - gammaln(y + 1)

    def expected(
        self, y: Array, mean: Array, variance: Array, size: Array, params: Params
    ) -> Array:
        """Measured from log y, so that the large terms of a large count cancel beforehand."""
        base = jnp.maximum(y, 1)
        excess = mean + _log(size) - jnp.log(base)
        return y * excess - base * jnp.expm1(excess + variance / 2)

    def latent(self, hints: Hints, size: Array, params: Params) -> Array:
        xp, count = hints.xp, hints.valid.sum(dtype=size.dtype)
        rate = (hints.mean(hints.y) + 0.5 / count) / (hints.mean(size) + _NO_EXPOSURE)
        typical = xp.exp(hints.mean(xp.log((hints.y + 0.5) / (size + 0.5 / rate))))
        # Half an event more at the typical rate keeps a short exposure from standing out.
        values = xp.log((hints.y + 0.5) / (size + 0.5 / typical))
        return _spread_out(hints, values, xp.log(typical), _LEAST_SPREAD_OF_LOG)

    def peak(self, y: Array, size: Array, params: Params) -> Peak:
        return Peak(jnp.log(y + 0.5) - _log(size), (y + 0.5) ** -0.5)

    def impossible(self, y: Array, size: Array) -> dict[str, Array]:
        return super().impossible(y, size) | {"is 0 without exposure": (y > 0) & (size == 0)}

    def moments(self, mean: Array, std: Array, size: Array, params: Params) -> tuple[Array, Array]:
        count = size * jnp.exp(mean + std**2 / 2)
        return count, count + count**2 * jnp.expm1(std**2)

    def log_threshold(self, y: Array, f: Array, size: Array, params: Params) -> Array:
        return f + _log(size)

    def rate(self, f: Array) -> Array:
        return jnp.exp(f)

    def draw(self, key: Any, f: Array, size: Array, params: Params) -> Array:
        """As the binomial's limit: JAX's own Poisson draws are single precision."""
        rate, tries = size * self.rate(f), np.finfo(f.dtype).eps ** -0.6
        tries = jnp.ceil(tries * jnp.maximum(rate, 1))
        return jax.random.binomial(key, tries, rate / tries, dtype=f.dtype)


def _log(exposure: Array) -> Array:
    return jnp.log(jnp.maximum(exposure, _NO_EXPOSURE))


class _NegativeBinomial(_Poisson):
    """y events of the mean μ = `exposure` exp(f) and the variance μ + `dispersion` μ²."""

    name, reads = "negative_binomial", ("dispersion",)
    expected = Family.expected

    def log_shape(self, y: Array, f: Array, size: Array, params: Params) -> Array:
        shape = 1 / params["dispersion"]
        return _log_odds_terms(y, shape, f + _log(size) - jnp.log(shape))

    def log_constant(self, y: Array, size: Array, params: Params) -> Array:
        shape = 1 / params["dispersion"]
        return _log_gamma_ratio(y + shape, shape, y + 1)

    def defaults(self, hints: Hints) -> Defaults:
        start = np.asarray(0.1, hints.y.dtype)
        return {"dispersion": Parameter.positive(start, 1e-6, 1e3, Hyperprior(0.2, 2.0, 1.0))}

    def peak(self, y: Array, size: Array, params: Params) -> Peak:
        centre, width = super().peak(y, size, params)
        return Peak(centre, jnp.sqrt(width**2 + params["dispersion"]))

    def moments(self, mean: Array, std: Array, size: Array, params: Params) -> tuple[Array, Array]:
        count, spread = super().moments(mean, std, size, params)
        return count, spread + params["dispersion"] * count**2 * jnp.exp(std**2)

    def log_threshold(self, y: Array, f: Array, size: Array, params: Params) -> Array:
        shape = 1 / params["dispersion"]
        chance = log_sigmoid(f + _log(size) - jnp.log(shape))
        return jnp.log(y + shape) + chance

    def draw(self, key: Any, f: Array, size: Array, params: Params) -> Array:
        (key, rate_key), shape = jax.random.split(key), 1 / params["dispersion"]
        factor = jax.random.gamma(rate_key, shape, f.shape, f.dtype) / shape
        return super().draw(key, f, size * factor, params)


bernoulli, binomial = _Bernoulli(), _Binomial()
poisson, negative_binomial = _Poisson(), _NegativeBinomial()
