"""The damped harmonic oscillator that white noise drives."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax.kernels.base import formula
from fvgp_jax.kernels.markov import Change, Markov, Part, damped, number, wave
from fvgp_jax.kernels.seasonal import period_default
from fvgp_jax.kernels.stationary import variance_default
from fvgp_jax.parameters.columns import Unit, per_column
from fvgp_jax.parameters.hints import Defaults, Hints
from fvgp_jax.parameters.ranges import Hyperprior, Parameter
from fvgp_jax.parameters.trees import Params

__all__ = ["oscillator"]

# From the exponential kernel, in effect, to a sine that keeps its phase through a million points.
_QUALITY_RANGE = 1e-3, 1e7
# A broad peak finds the period from afar, and the prior lets the data say how sharp it is.
_START_QUALITY, _QUALITY_SCALE, _QUALITY_TAIL = 3.0, 3.0, 2.0
_PERIOD_STEP = 0.1  # of the period: about the width of the first peak

# Near critical damping the closed forms lose their slope in the quality. Up to this |z|, power
# series of so many terms are exact to rounding.
_SERIES_UP_TO, _SERIES_TERMS = 0.01, 5


def _free_motion(u: Array, damping: Array) -> tuple[Array, Array]:
    """exp(-γ u) cos(η u) - 1 and exp(-γ u) sin(η u) / η, for γ = damping and η² = 1 - γ²."""
    square = (1 - damping) * (1 + damping)
    z, eta = square * u**2, jnp.sqrt(jnp.where(square == 0, 1, abs(square)))
    is_near, swings = abs(z) < _SERIES_UP_TO, square > 0

    # Overdamped, the hyperbolic functions would overflow, so their growth goes into the decay.
    rate = jnp.where(is_near | swings, damping, 1 / (damping + eta))
    faster = jnp.expm1(-2 * eta * u) / 2
    cosine, sine = wave(eta * u)
    cosine, sine = jnp.where(swings, cosine, faster), jnp.where(swings, sine, -faster) / eta

    z, even, odd = jnp.where(is_near, z, 0), 0 * z, 0 * z
    for k in range(2 * _SERIES_TERMS, 0, -2):
        even, odd = -z * (even + 1 / math.factorial(k)), -z * (odd + 1 / math.factorial(k + 1))
    return damped(rate * u, jnp.where(is_near, even, cosine), jnp.where(is_near, u + u * odd, sine))


def _change(params: Params, lag: Array) -> Change:
    """The state is the position and the velocity."""
    damping = 0.5 / number(params["quality"])
    cosine, sine = _free_motion(lag * (2 * np.pi / number(params["period"])), damping)
    return [(cosine, np.eye(2)), (sine, damping * np.diag([1, -1]) + np.array([[0, 1], [-1, 0]]))]


def _defaults(hints: Hints) -> Defaults:
    period = period_default(hints)
    start = _START_QUALITY * hints.xp.ones_like(period.start)
    prior = Hyperprior(start, _QUALITY_SCALE, _QUALITY_TAIL)
    return {
        "variance": variance_default(hints),
        "period": replace(period, step=_PERIOD_STEP * period.start),
        "quality": Parameter.positive(start, *_QUALITY_RANGE, prior),
    }


def _features(key: Array, params: Params, x: Array, count: int) -> Array:
    """In the spectrum 1 / ((1 - ω²)² + ω² / Q²), the detuning Q |ω - 1 / ω| is half Cauchy. Of the
    two frequencies that have it, ω has the chance 1 / (1 + ω²).
    """
    tilt, side, sign, phase = jax.random.uniform(key, (4, count, x.shape[1]), x.dtype)
    detuning = jnp.tan(np.pi / 2 * tilt) / per_column(params["quality"], x, "quality")
    high = (detuning + jnp.hypot(detuning, 2)) / 2
    omega = jnp.where(side * (1 + high**2) < 1, high, 1 / high) * jnp.where(sign < 0.5, -1, 1)
    turns = x / per_column(params["period"], x, "period") @ omega.T + phase.T[:1]
    return jnp.sqrt(2 * params["variance"]) * jnp.cos(2 * np.pi * turns)


@formula(
    _defaults, _features, Part(Markov(2, _change)), period=Unit.LENGTH, quality=Unit.PER_COLUMN
)
def oscillator(x1: Array, x2: Array, params: Params) -> Array:
    """variance exp(-γ u) (cos(η u) + γ sin(η u) / η), (N1, N2): a cycle that loses its phase.

    Here u = 2π |x1 - x2| / period, γ = 1 / (2 quality) and η² = 1 - γ². `period` is that without
    damping, in the units of x. The phase lasts for about quality / π cycles. A `quality` of 1/2
    gives `matern32`, and below that nothing oscillates. Both are numbers or (D,): with several
    columns, the kernel is the product over them.
    """
    period, quality = (per_column(params[name], x1, name)[0] for name in ("period", "quality"))

    def factor(d: int) -> Array:
        apart, damping = x1[:, d, None] - x2[None, :, d], 0.5 / quality[d]
        lag = jnp.where(apart < 0, -apart, apart)
        cosine, sine = _free_motion(lag * (2 * np.pi / period[d]), damping)
        return 1 + cosine + damping * sine

    return params["variance"] * math.prod(map(factor, range(len(period))))
