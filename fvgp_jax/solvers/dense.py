"""Linear algebra of one Gaussian vector with a ready covariance matrix.

A large matrix is held as strips of its lower triangle and factorised strip by strip. That skips
the kernel's upper triangle, and leaves most of the work to matrix products, which XLA does fast.
Factors are stored upper triangular: that is the memory layout of LAPACK's lower triangle.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, on_host
from fvgp_jax._base.padding import pad_rows

# The noise is never below this share of the prior variance: less is lost in the rounding errors
# of the factorisation. The floor is a smooth maximum: it leaves ordinary results exact, and has no
# kink for the fit of noise-free data to stall on.
JITTER = {np.dtype(np.float64): 1e-11, np.dtype(np.float32): 1e-4}

# JAX 0.9 solves with a large factor in place. Later versions copy it, and solve more slowly.
_STEPS_FROM = 900 if jax.__version_info__ >= (0, 10) else math.inf


class System(NamedTuple):
    """residual ~ N(0, K + diag(noise)) over the valid rows.

    `strips` are K[s:, s:t] for consecutive ranges s:t; a whole K is one strip. The rest are (N,).
    """

    strips: tuple[Array, ...]
    noise: Array
    residual: Array
    valid: Array


class Factor(NamedTuple):
    """A factorised `System`, with C = K + diag(noise). Masked rows are rows of the identity."""

    upper: Array  # U, (N, N), with UᵀU = C
    white: Array  # U⁻ᵀ residual, (N,)
    weights: Array  # C⁻¹ residual, (N,)
    valid: Array  # (N,)
    jitter: Array  # the most that the floor added to any point's noise
    log_likelihood: Array  # -inf if C is not positive definite
    inverse: Array = None  # U⁻¹, if it is kept: a product with it is faster than a solve

    def whiten(self, cross: Array) -> Array:
        """K(new, x) U⁻¹ over the valid rows of x, (M, N)."""
        cross = jnp.where(self.valid[None], cross, 0)
        if self.inverse is not None:
            return cross @ self.inverse
        return (_whiten_in_steps if len(self.upper) >= _STEPS_FROM else whiten)(self.upper, cross)


def strip_edges(size: int) -> list[int]:
    """Where to cut K. More strips save arithmetic, but each adds to the time to compile."""
    count = 1 + sum(size >= threshold for threshold in (160, 900, 2500))
    width = size // count // 16 * 16 + 8  # rows of 2ᵏ numbers would collide in the cache
    return [width * i for i in range(count)] + [size]


def floored_noise(prior_variance: Array, noise: Array) -> Array:
    """The noise with its floor; NaN if either variance is negative, so that the factor fails."""
    floor = JITTER[noise.dtype] * prior_variance
    floored = noise + floor * (floor / jnp.where(floor > 0, noise + floor, 1))
    return floored * jnp.where((noise >= 0) & (prior_variance >= 0), 1, jnp.nan)


def _prior_variance(system: System) -> Array:
    return jnp.concatenate([jnp.diagonal(strip) for strip in system.strips])


def whiten(upper: Array, rows: Array) -> Array:
    """rows U⁻¹, for rows (M, N) or (N,): the squared norm of a result row is r C⁻¹ rᵀ."""
    return jax.scipy.linalg.solve_triangular(upper.T, rows.T, lower=True).T


def _whiten_in_steps(upper: Array, rows: Array) -> Array:
    """`whiten` for rows (M, N), with most of the work in matrix products."""
    parts = []
    for s, t in pairwise(strip_edges(len(upper))):
        parts.append(whiten(upper[s:t, s:t], rows[:, : t - s]))
        rows = rows[:, t - s :] - parts[-1] @ upper[s:t, t:]
    return jnp.concatenate(parts, axis=1)


def unwhiten(upper: Array, rows: Array) -> Array:
    """rows U⁻ᵀ, for rows (M, N) or (N,). After `whiten`, this completes a product with C⁻¹."""
    return jax.scipy.linalg.solve_triangular(upper.T, rows.T, lower=True, trans=1).T


def cholesky(matrix: Array) -> Array:
    """U with UᵀU = matrix, for a symmetric matrix; NaN if it is not positive definite."""
    return jax.lax.linalg.cholesky(matrix.T, symmetrize_input=False).T


class Panel(NamedTuple):
    """Columns s:t of the Cholesky factor L, and the same rows of L⁻¹ residual."""

    upper: Array  # L[s:t, s:t]ᵀ
    below: Array  # L[t:, s:t]
    white: Array


def eliminate(system: System) -> tuple[list[Panel], Array]:
    """The panels of the factor, and the log density."""
    valid = system.valid
    diagonal = jnp.where(valid, floored_noise(_prior_variance(system), system.noise), 1)
    residual = jnp.where(valid, system.residual, 0)
    panels: list[Panel] = []
    for strip in system.strips:
        height, width = strip.shape
        rows = valid[-height:]
        strip = jnp.where(rows[:, None] & rows[None, :width], strip, 0)
        for below in (panel.below[-height:] for panel in panels):
            strip -= below @ below[:width].T
        upper = cholesky(strip[:width] + diagonal_matrix(diagonal[-height:][:width]))
        below = whiten(upper, strip[width:]) if height > width else strip[width:]
        panels.append(Panel(upper, below, whiten(upper, residual[:width])))
        residual = residual[width:] - below @ panels[-1].white
    pivots = jnp.concatenate([jnp.diagonal(panel.upper) for panel in panels])
    return panels, white_log_density(
        jnp.concatenate([panel.white for panel in panels]), pivots, valid
    )


def white_log_density(white: Array, pivots: Array, valid: Array) -> Array:
    """From the whitened residual and the diagonal of the Cholesky factor, all (N,)."""
    value = -jnp.sum(white**2 / 2 + jnp.log(pivots) + math.log(2 * math.pi) / 2, where=valid)
    return jnp.where(jnp.isfinite(value), value, -jnp.inf)


def diagonal_matrix(values: Array) -> Array:
    """`jnp.diag`, in a form that XLA fuses with its neighbours."""
    return jnp.where(jnp.eye(len(values), dtype=bool), values[None], 0)


def log_density(system: System) -> Array:
    """The log density; -inf if the matrix is not positive definite."""
    return eliminate(system)[1]


def factorize(system: System) -> Factor:
    """The factor of a system that is one strip."""
    (panel,), value = eliminate(system)
    added = floored_noise(_prior_variance(system), system.noise) - system.noise
    jitter = jnp.max(added, where=system.valid, initial=0)
    weights = unwhiten(panel.upper, panel.white)
    return Factor(panel.upper, panel.white, weights, system.valid, jitter, value)


def _invert(panels: list[Panel]) -> tuple[list[Array], Array]:
    """The strips of C⁻¹, from the last one back by Takahashi's recursion, and C⁻¹ residual."""
    strips: list[Array] = []
    trailing, weights = None, panels[0].white[:0]  # C⁻¹[t:, t:] and the weights from t on
    for upper, below, white in reversed(panels):
        weights = jnp.concatenate([unwhiten(upper, white - weights @ below), weights])
        root = whiten(upper, jnp.eye(len(upper), dtype=upper.dtype))
        strip = root @ root.T
        if trailing is None:
            trailing = strip
        else:
            coupling = below @ root.T
            side = -trailing @ coupling
            strip = jnp.concatenate([strip - coupling.T @ side, side])
            trailing = jnp.concatenate([strip, jnp.concatenate([side.T, trailing])], axis=1)
        strips.insert(0, strip)
    return strips, weights


def log_density_and_gradient(
    system: System,
) -> tuple[Array, tuple[tuple[Array, ...], Array, Array]]:
    """The log density, and its gradient in the strips, the noise and the residual.

    In closed form, d log p = ½ tr((w wᵀ - C⁻¹) dC) - wᵀ d residual, with w = C⁻¹ residual.
    """
    panels, value = eliminate(system)
    inverse, weights = _invert(panels)
    precision = jnp.concatenate([jnp.diagonal(strip) for strip in inverse])
    d_diagonal = jnp.where(system.valid, weights**2 - precision, 0) / 2
    _, through_floor = jax.vjp(floored_noise, _prior_variance(system), system.noise)
    d_variance, d_noise = through_floor(d_diagonal)
    d_strips = []
    for strip in inverse:
        height, width = strip.shape
        rows = weights[-height:]
        # Entries below the diagonal block stand for their mirror images too.
        share = jnp.where(jnp.arange(height) < width, 0.5, 1).astype(strip.dtype)
        d_strip = share[:, None] * (rows[:, None] * rows[None, :width] - strip)
        diagonal = (d_diagonal + d_variance)[-height:, None]
        d_strips.append(jnp.where(jnp.eye(height, width, dtype=bool), diagonal, d_strip))
    return value, (tuple(d_strips), d_noise, -weights)


def moments(factor: Factor, cross: Array, prior_variance: Array) -> tuple[Array, Array]:
    """The posterior mean less the prior mean, and the variance, each (M,), given K(new, x).

    The variance stays above its own rounding error, so its square root has a finite gradient.
    """
    variance = prior_variance - jnp.sum(factor.whiten(cross) ** 2, axis=1)
    limits = jnp.finfo(variance.dtype)
    return cross @ factor.weights, jnp.maximum(variance, limits.eps * prior_variance + limits.tiny)


def covariance(factor: Factor, cross: Array, prior: Array, prior_variance: Array) -> Array:
    """The posterior covariance, (M, M), given K(new, x), (M, N), K(new, new) and its diagonal.

    The prior is read once and entry by entry, so XLA needs no array to hold it.
    """
    white = factor.whiten(cross)
    explained, variance = white @ white.T, moments(factor, cross, prior_variance)[1]
    matrix = prior - (explained + explained.T) / 2
    return jnp.where(jnp.eye(len(matrix), dtype=bool), variance[None], matrix)


def enlarged(factor: Factor, size: int) -> Factor:
    """The same factor with masked rows up to `size`."""
    if size <= len(factor.valid):
        return factor
    ones = np.diag(np.arange(size) >= len(factor.valid))
    upper = pad_rows(pad_rows(on_host(factor.upper).T, size).T, size) + ones
    white, weights, valid = (pad_rows(vector, size) for vector in factor[1:4])
    return Factor(upper, white, weights, valid, factor.jitter, factor.log_likelihood)


def extend(factor: Factor, cross: Array, more: System, at: Array) -> Factor:
    """The factor after masked rows from `at` on become the M rows of `more`, in O(N² M).

    `cross` is K(more, x), (M, N), and `more` is one strip.
    """
    white = factor.whiten(jnp.where(more.valid[:, None], cross, 0))
    (prior,) = more.strips
    # The floor follows the prior variance, as in a whole factorisation, and not what is left of it.
    noise = floored_noise(jnp.diagonal(prior), more.noise)
    left = prior - white @ white.T + diagonal_matrix(noise)
    upper = cholesky(
        jnp.where(
            more.valid[:, None] & more.valid[None], left, jnp.eye(len(left), dtype=left.dtype)
        )
    )
    own = whiten(upper, jnp.where(more.valid, more.residual - white @ factor.white, 0))

    def put(whole: Array, part: Array, axis: int = 0) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(whole, part, at, axis)

    whole, whitened = put(factor.upper, put(white.T, upper), axis=1), put(factor.white, own)
    valid = put(factor.valid, more.valid)
    jitter = jnp.max(noise - more.noise, where=more.valid, initial=factor.jitter)
    value = white_log_density(whitened, jnp.diagonal(whole), valid)
    return Factor(whole, whitened, unwhiten(whole, whitened), valid, jitter, value)


def with_inverse(factor: Factor) -> Factor:
    """The same factor, keeping U⁻¹."""
    identity = jnp.eye(len(factor.upper), dtype=factor.upper.dtype)
    return factor._replace(inverse=whiten(factor.upper, identity))
