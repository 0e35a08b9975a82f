"""Integrals over one normal f, for functions of a single number."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm

from fvgp_jax._base.arrays import Array

type Function = Callable[[Array], Array]

_HERMITE = np.polynomial.hermite_e.hermegauss(20)
_LEGENDRE = np.polynomial.legendre.leggauss(6)
_FADING = 3.0  # the width of the join; a narrower one is stiff, and takes twice the iterations

# The ends of panels: around a normal density in its standard deviations, and around a peak in
# asinh of its widths, which reaches far into a heavy tail.
_NORMAL_ENDS = np.array([-9, -5, -3, -1.5, 0, 1.5, 3, 5, 9])
_PEAK_ENDS = np.array([0.75, 1.5, 2.25, 3, 4, 6, 9, 14, 22])
_MODE_RANGE, _MODE_STEPS = 20.0, 40  # of a bisection in asinh of standard deviations


def _at_nodes(function: Function, mean: Array, variance: Array) -> tuple[Array, Array]:
    """The weights of nodes that are symmetric about the mean, and the function's values there."""
    nodes, weights = (part.astype(mean.dtype) for part in _HERMITE)
    return weights / weights.sum(), jax.vmap(function)(mean + jnp.sqrt(variance) * nodes)


def expected(function: Function, mean: Array, variance: Array) -> Array:
    """The function's mean, if it is smooth over a standard deviation."""
    return jnp.sum(jnp.multiply(*_at_nodes(function, mean, variance)))


def expected_without_gain(function: Function, mean: Array, variance: Array) -> Array:
    """`expected`, but where the function is convex, its value at the mean, which is lower.

    There a wider normal would gain, and so ask for a site of negative precision. The two pieces
    join smoothly where some pairs of nodes gain and others lose, so a concave function is exact.
    """
    (weights, values), at_mean = _at_nodes(function, mean, variance), function(mean)
    gains = (values + values[::-1]) / 2 - at_mean
    cost, squared = -weights @ gains, _FADING**2 * weights @ jnp.maximum(gains, 0) ** 2
    fades = (cost > 0) & (cost**2 < squared)
    share = jnp.where(fades, cost / jnp.sqrt(jnp.where(fades, squared, 1)), cost > 0)
    return at_mean - cost * share * (2 - share)


def _mode(log_function: Function, mean: Array, std: Array) -> tuple[Array, Array]:
    """Of the function times the normal density: a mode, and the standard deviation there."""

    def halve(i: Array, t: Array) -> Array:
        slope = jax.grad(log_function)(mean + std * jnp.sinh(t)) * std - jnp.sinh(t)
        uphill = jnp.sign(jnp.where(jnp.isnan(slope), -t, slope))  # an overflow is too far out
        return t + uphill * (_MODE_RANGE * 0.5**i).astype(t.dtype)

    mode = mean + std * jnp.sinh(jax.lax.fori_loop(1, _MODE_STEPS, halve, 0 * mean))
    curvature = -jax.grad(jax.grad(log_function))(mode)
    return mode, (jnp.fmax(curvature, 0) + std**-2) ** -0.5


def _terms(log_function: Function, ends: Array, centre: Array, width: Array) -> tuple[Array, Array]:
    """Nodes, and the logs of the terms that add up to a function's integral.

    The rule is Gauss and Legendre's in t = asinh((f - centre) / width). Its panels end at the given
    values of f, and at distances that grow from the centre.
    """
    ends, centre, width = jax.lax.stop_gradient((ends, centre, width))
    nodes, weights, own = (a.astype(ends.dtype) for a in (*_LEGENDRE, _PEAK_ENDS))
    t = jnp.sort(jnp.hstack([-own, 0, own, jnp.arcsinh((ends - centre) / width)]))
    half = jnp.diff(t)[:, None] / 2
    growth = jnp.exp(t[:-1, None] + half * (1 + nodes[None]))
    f = centre + width * (growth - 1 / growth).ravel() / 2
    spans = (half * weights[None] * width * (growth + 1 / growth)).ravel() / 2
    counts = jnp.isfinite(jax.lax.stop_gradient(jax.vmap(log_function)(f)))
    kept = jnp.where(counts, f, centre)  # where the slopes are finite too
    return kept, jnp.where(counts, jax.vmap(log_function)(kept) + jnp.log(spans), -jnp.inf)


def _tilted(log_function: Function, mean: Array, std: Array, *peak: Array) -> tuple[Array, Array]:
    """The `_terms` of a function times the normal density."""
    mode, spread = jax.lax.stop_gradient(_mode(log_function, mean, std))
    steps = _NORMAL_ENDS.astype(mean.dtype)
    ends = jnp.hstack([mean + std * steps, mode + spread * steps])
    return _terms(lambda f: log_function(f) + norm.logpdf(f, mean, std), ends, *peak)


def log_mean(log_function: Function, mean: Array, std: Array, *peak: Array) -> Array:
    """The log of a function's mean, however narrow its `Peak` is, and however far from the mean."""
    return logsumexp(_tilted(log_function, mean, std, *peak)[1])


def tilted_moments(
    log_function: Function, mean: Array, std: Array, *peak: Array
) -> tuple[Array, Array]:
    """Of the normal density times the function: how far its mean has moved, and its variance."""
    f, logs = _tilted(log_function, mean, std, *peak)
    weights = jax.nn.softmax(logs)
    shift = weights @ (f - mean)
    return shift, weights @ (f - mean - shift) ** 2


def log_chance_below(log_density: Function, mean: Array, std: Array, *peak: Array) -> Array:
    """That f is below a threshold of this density, which has one `Peak`."""

    def log_term(f: Array) -> Array:
        return log_density(f) + jnp.log(norm.cdf(f, mean, std))

    return logsumexp(_terms(log_term, mean + std * _NORMAL_ENDS.astype(mean.dtype), *peak)[1])
