"""The statistics of one Gaussian vector, for NumPy or JAX arrays, however it was factorised."""

import math

import numpy as np

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax.solvers.protocol import Sites

# The noise is never below this share of the prior variance: less is lost in the rounding errors
# of the factorisation. The floor is a smooth maximum: it leaves ordinary results exact, and has no
# kink for the fit of noise-free data to stall on.
JITTER = {np.dtype(np.float64): 1e-11, np.dtype(np.float32): 1e-4}


def _floor(prior_variance: Array, noise: Array) -> tuple[Array, Array]:
    """The floor f, and its share f / (noise + f)."""
    floor = JITTER[noise.dtype] * prior_variance
    return floor, floor / namespace(floor, noise).where(floor > 0, noise + floor, 1)


def floored_noise(prior_variance: Array, noise: Array) -> Array:
    """noise + f² / (noise + f); NaN if either variance is negative, so that the factor fails."""
    (floor, share), xp = _floor(prior_variance, noise), namespace(prior_variance, noise)
    return xp.where((noise >= 0) & (prior_variance >= 0), noise + floor * share, math.nan)


def pull_diagonal(prior_variance: Array, noise: Array, slope: Array) -> tuple[Array, Array]:
    """From a slope in the diagonal of C, those in the diagonal of K and in the noise."""
    share = _floor(prior_variance, noise)[1]
    return slope * (1 + JITTER[noise.dtype] * share * (2 - share)), slope * (1 - share**2)


def jitter(prior_variance: Array, sites: Sites) -> Array:
    """The most that the floor adds at any site."""
    noise = sites.finite_noise
    return (floored_noise(prior_variance, noise) - noise).max(-1, where=sites.valid, initial=0)


def white_log_density(white: Array, pivots: Array, valid: Array) -> Array:
    """From the whitened residual and the diagonal of the Cholesky factor, all (N,); else -inf."""
    xp = namespace(white, pivots)
    value = -xp.sum(white**2 / 2 + xp.log(pivots) + math.log(2 * math.pi) / 2, where=valid)
    return xp.where(xp.isfinite(value), value, -math.inf)


def remaining_variance(prior_variance: Array, explained: Array) -> Array:
    """Their difference, kept above its own rounding error so that its root has a finite slope."""
    limits = np.finfo(explained.dtype)
    least = limits.eps * prior_variance + limits.tiny
    return namespace(explained).maximum(prior_variance - explained, least)
