"""Cholesky factors U, upper triangular with UᵀU = C: by LAPACK for NumPy arrays, else by XLA."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import blas

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.limits import MAX_POINTS
from fvgp_jax._base.threads import threads_for
from fvgp_jax.solvers import lapack

_RIDGE = 100  # rounding units, which a sum of many products may be off by


@jax.custom_jvp
def _as_symmetric(upper: Array) -> jax.Array:
    """XLA's factorisation reads one triangle, but its derivative reads both."""
    return jnp.asarray(upper)


_as_symmetric.defjvps(lambda change, *_: jnp.triu(change) + jnp.triu(change, 1).T)


def cholesky(matrix: Array, less: Array | None = None) -> Array:
    """U for a symmetric matrix, (N, N), minus less lessᵀ; NaN if that is not positive definite.

    Only the upper triangle counts, for derivatives too.
    """
    if isinstance(matrix, np.ndarray):
        upper = np.ascontiguousarray(np.triu(matrix))
        with threads_for(len(upper) ** 3 / 6):
            if less is not None:
                lapack.add_gram(upper, np.asarray(less), -1.0)
            lapack.factorize(upper)
        return upper
    matrix, half = matrix if less is None else matrix - less @ less.T, len(matrix) // 2
    if len(matrix) <= MAX_POINTS:  # XLA calls the same OpenBLAS, which crashes not far beyond
        return jax.lax.linalg.cholesky(_as_symmetric(matrix).T, symmetrize_input=False).T
    first = cholesky(matrix[:half, :half])
    below = whiten(first, matrix[:half, half:].T)
    return jnp.block([[first, below.T], [0 * below, cholesky(matrix[half:, half:], below)]])


def whiten(upper: Array, rows: Array, *, transposed: bool = False) -> Array:
    """rows U⁻¹, for rows (N,) or (M, N): a result's squared norm is r C⁻¹ rᵀ."""
    if not isinstance(upper, np.ndarray):
        solve = partial(jax.scipy.linalg.solve_triangular, lower=True, trans=int(transposed))
        return solve(upper.T, rows.T).T
    if rows.ndim == 2:
        with threads_for(rows.size * len(upper) / 2):
            lapack.solve(upper, solved := np.array(rows, order="C"), transposed=transposed)
        return solved
    trsv = blas.dtrsv if upper.dtype == np.float64 else blas.strsv
    return trsv(upper.T, rows, lower=1, trans=transposed)


def unwhiten(upper: Array, rows: Array) -> Array:
    """rows U⁻ᵀ. After `whiten`, this completes a product with C⁻¹."""
    return whiten(upper, rows, transposed=True)


def inverse(upper: Array) -> Array:
    """U⁻¹, (N, N)."""
    if not isinstance(upper, np.ndarray):
        return whiten(upper, jnp.eye(len(upper), dtype=upper.dtype))
    inverted = upper.copy()
    with threads_for(len(upper) ** 3 / 6):
        lapack.invert(inverted)
    return inverted


def inverse_root(precision: Array) -> Array:
    """R with R Rᵀ = precision⁻¹, for a small matrix, (Q, Q), that may be singular to rounding."""
    identity = np.eye(len(precision), dtype=precision.dtype)
    upper = cholesky(precision * (1 + _RIDGE * np.finfo(precision.dtype).eps * identity))
    return whiten(upper, identity + 0 * upper)  # under vmap, both sides need the same sharding


def with_diagonal(matrix: Array, diagonal: Array) -> Array:
    """The matrix, (M, N ≤ M), with another diagonal, (N,). A NumPy one is overwritten."""
    if isinstance(matrix, np.ndarray):
        np.fill_diagonal(matrix, diagonal)
        return matrix
    on_diagonal = jnp.eye(len(matrix), len(diagonal), dtype=bool)
    return jnp.where(on_diagonal, diagonal[None], matrix)  # XLA fuses this with its neighbours
