"""Linear algebra of one Gaussian vector with a ready covariance matrix.

Matrices are held by rows of their upper triangle. That is the memory layout of the lower
triangle that LAPACK wants, so nothing large is ever transposed.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax.tracing import Array

# The noise is never below this share of the prior variance: less is lost in the rounding errors
# of the factorisation. A floor, not an addition, so that ordinary results are exact.
JITTER = {np.dtype(np.float64): 1e-11, np.dtype(np.float32): 1e-4}


class System(NamedTuple):
    """residual ~ N(0, K + diag(noise)) over the valid rows.

    `strips` are K[s:t, s:] for consecutive ranges s:t; a whole K is one strip. The rest are (N,).
    """

    strips: tuple[Array, ...]
    noise: Array
    residual: Array
    valid: Array


class Factor(NamedTuple):
    """A factorised `System`, with C = K + diag(noise). Masked rows are rows of the identity."""

    upper: Array  # U, (N, N), with UᵀU = C
    weights: Array  # C⁻¹ residual, (N,)
    valid: Array  # (N,)
    jitter: Array  # the most that the floor added to any point's noise
    log_likelihood: Array  # -inf if C is not positive definite


def strip_edges(size: int) -> list[int]:
    """Where to cut K. Strips skip its lower triangle, but each adds to the time to compile."""
    count = 1 if size < 400 else 2 if size < 800 else 4
    return [size * i // count // 8 * 8 for i in range(count)] + [size]


def _spans(system: System) -> list[tuple[int, int]]:
    size = len(system.residual)
    return [(size - s.shape[1], size - s.shape[1] + s.shape[0]) for s in system.strips]


def floored_noise(prior_variance: Array, noise: Array) -> Array:
    """The noise with its floor; NaN if either variance is negative, so that the factor fails."""
    floored = jnp.maximum(noise, JITTER[noise.dtype] * prior_variance)
    return floored * jnp.where((noise >= 0) & (prior_variance >= 0), 1, jnp.nan)


def _prior_variance(system: System) -> Array:
    return jnp.concatenate([jnp.diagonal(strip) for strip in system.strips])


def _on_diagonal(strip: Array, values: Array) -> Array:
    return jnp.where(jnp.eye(*strip.shape, dtype=bool), values[:, None], 0)


@jax.custom_jvp
def _cholesky(matrix: Array) -> Array:
    """U with UᵀU = matrix, reading only its upper triangle."""
    return jax.lax.linalg.cholesky(matrix.T, symmetrize_input=False).T


@_cholesky.defjvp
def _cholesky_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # JAX's own rule reads the whole tangent, so mirror the triangle that is meaningful.
    matrix, tangent = (jnp.triu(a) + jnp.triu(a, 1).T for a in (*primals, *tangents))
    return jax.jvp(lambda a: jax.lax.linalg.cholesky(a).T, (matrix,), (tangent,))


def whiten(upper: Array, rows: Array) -> Array:
    """rows U⁻¹, for rows (M, N) or (N,): the squared norm of a result row is r C⁻¹ rᵀ."""
    return jax.scipy.linalg.solve_triangular(upper.T, rows.T, lower=True).T


def unwhiten(upper: Array, rows: Array) -> Array:
    """rows U⁻ᵀ, for rows (M, N) or (N,). After `whiten`, this completes a product with C⁻¹."""
    return jax.scipy.linalg.solve_triangular(upper.T, rows.T, lower=True, trans=1).T


def factorize(system: System) -> Factor:
    """The Cholesky factor, the weights of the posterior mean, and the log density."""
    valid = system.valid
    noise = floored_noise(_prior_variance(system), system.noise)
    diagonal = jnp.where(valid, noise, 1)
    rows = []
    for (s, t), strip in zip(_spans(system), system.strips, strict=True):
        strip = jnp.where(valid[s:t, None] & valid[None, s:], strip, 0)
        rows.append(jnp.pad(strip + _on_diagonal(strip, diagonal[s:t]), ((0, 0), (s, 0))))
    upper = _cholesky(jnp.concatenate(rows))
    white = whiten(upper, jnp.where(valid, system.residual, 0))
    terms = white**2 / 2 + jnp.log(jnp.diagonal(upper)) + math.log(2 * math.pi) / 2
    value = -jnp.sum(terms, where=valid)
    jitter = jnp.max(jnp.where(valid, noise - system.noise, 0))
    value = jnp.where(jnp.isfinite(value), value, -jnp.inf)
    return Factor(upper, unwhiten(upper, white), valid, jitter, value)


def inverse_strips(upper: Array, spans: list[tuple[int, int]]) -> list[Array]:
    """C⁻¹[s:t, s:] for each span, from the last one back (Takahashi's recursion).

    Nearly all of its work is matrix products, which XLA does faster than LAPACK's solves.
    """
    strips: list[Array] = []
    trailing = None  # C⁻¹[t:, t:]
    for s, t in reversed(spans):
        root = whiten(upper[s:t, s:t], jnp.eye(t - s, dtype=upper.dtype))
        corner = root @ root.T
        if trailing is None:
            strip = trailing = corner
        else:
            coupling = root @ upper[s:t, t:]
            side = -coupling @ trailing
            strip = jnp.concatenate([corner - side @ coupling.T, side], axis=1)
            trailing = jnp.concatenate([strip, jnp.concatenate([side.T, trailing], axis=1)])
        strips.insert(0, strip)
    return strips


def log_density_and_gradient(system: System) -> tuple[Array, tuple[tuple[Array, ...], Array, Array]]:
    """The log density, and its gradient in the strips, the noise and the residual.

    In closed form, d log p = ½ tr((w wᵀ - C⁻¹) dC) - wᵀ d residual, with w = C⁻¹ residual.
    """
    factor, spans = factorize(system), _spans(system)
    weights, inverse = factor.weights, inverse_strips(factor.upper, spans)
    precision = jnp.concatenate([jnp.diagonal(strip) for strip in inverse])
    d_diagonal = jnp.where(system.valid, weights**2 - precision, 0) / 2
    _, through_floor = jax.vjp(floored_noise, _prior_variance(system), system.noise)
    d_variance, d_noise = (jnp.where(system.valid, d, 0) for d in through_floor(d_diagonal))
    d_strips = []
    for (s, t), strip in zip(spans, inverse, strict=True):
        # Entries right of the diagonal block stand for their mirror images too.
        share = jnp.where(jnp.arange(strip.shape[1]) < t - s, 0.5, 1).astype(strip.dtype)
        d_strip = share[None] * (weights[s:t, None] * weights[None, s:] - strip)
        diagonal = (d_diagonal + d_variance)[s:t, None]
        d_strips.append(jnp.where(jnp.eye(*strip.shape, dtype=bool), diagonal, d_strip))
    return factor.log_likelihood, (tuple(d_strips), d_noise, -weights)


def moments(factor: Factor, cross: Array, prior_variance: Array) -> tuple[Array, Array]:
    """The posterior mean less the prior mean, and the variance, each (M,), given K(new, x).

    The variance stays above its own rounding error, so its square root has a finite gradient.
    """
    cross = jnp.where(factor.valid[None], cross, 0)
    variance = prior_variance - jnp.sum(whiten(factor.upper, cross) ** 2, axis=1)
    limits = jnp.finfo(variance.dtype)
    return cross @ factor.weights, jnp.maximum(variance, limits.eps * prior_variance + limits.tiny)


def covariance(factor: Factor, cross: Array, prior_covariance: Array) -> Array:
    """The posterior covariance, (M, M), given K(new, x), (M, N), and K(new, new)."""
    white = whiten(factor.upper, jnp.where(factor.valid[None], cross, 0))
    matrix = prior_covariance - white @ white.T
    variance = moments(factor, cross, jnp.diagonal(prior_covariance))[1]
    return jnp.where(jnp.eye(len(matrix), dtype=bool), variance[None], (matrix + matrix.T) / 2)
