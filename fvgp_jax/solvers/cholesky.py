"""`Cholesky`: the exact factor of C, for NumPy arrays and for compiled code alike."""

import math
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import blas

from fvgp_jax._base.arrays import Array, aligned_zeros, is_traced, namespace
from fvgp_jax._base.blocks import map_blocks, map_unpadded
from fvgp_jax._base.padding import pad_rows
from fvgp_jax._base.pytrees import pytree
from fvgp_jax._base.threads import threads_for
from fvgp_jax._base.tuning import (
    PREDICTION_BLOCK,
    PRODUCTS_FROM,
    SLOW_SOLVES_UP_TO,
)
from fvgp_jax.model.prior import Prior
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.parameters.varied import Varied
from fvgp_jax.solvers import lapack, triangular
from fvgp_jax.solvers.gaussian import floored_noise, remaining_variance, white_log_density
from fvgp_jax.solvers.protocol import Factor, Sensitivity, Sites
from fvgp_jax.solvers.strips import strip_edges
from fvgp_jax.solvers.triangular import cholesky, unwhiten, whiten, with_diagonal

# Beyond this condition number of U, a product with U⁻¹ would lose digits of small variances.
_WELL_CONDITIONED = 1e3


@pytree
class Cholesky(Factor):
    """U, (N, N), with UᵀU = C. Masked rows are rows of the identity."""

    sites: Sites
    upper: Array
    variance: Array
    inverse: Array | None = None  # U⁻¹, if it is kept

    @staticmethod
    def of(prior: Prior, sites: Sites) -> Cholesky:
        if isinstance(prior, Tiled):
            return Cholesky(sites, *factorized_in_place(prior, sites))
        matrix = prior.block(sites.points, sites.points)
        return Cholesky(sites, cholesky(with_noise(matrix, sites)), matrix.diagonal())

    @property
    def usable(self) -> Array:  # type: ignore[override]
        return namespace(self.upper).isfinite(self.upper.diagonal()).all()

    @cached_property
    def _is_masked(self) -> bool:
        return is_traced(self.sites) or not self.sites.valid.all()

    def _whiten(self, cross: Array) -> Array:
        """K(new, x) U⁻¹ over the valid rows of x, (M, N). A NumPy `cross` is overwritten."""
        if self._is_masked:
            cross = namespace(cross).where(self.sites.valid[None], cross, 0)
        if not isinstance(self.upper, np.ndarray):
            if self.inverse is not None:
                return cross @ self.inverse
            in_steps = len(self.upper) >= PRODUCTS_FROM
            return (_in_steps if in_steps else whiten)(self.upper, cross)
        if len(cross) == 1:
            return whiten(self.upper, cross[0])[None]
        cross = np.require(np.asarray(cross), requirements=["F", "W"])
        with threads_for(cross.size * len(self.upper) / 2):
            if self.inverse is None:
                lapack.solve(self.upper, cross)
            else:
                lapack.multiply(np.asarray(self.inverse), cross)
        return cross

    def solve(self, prior: Prior, vector: Array) -> Array:
        return self.absorb(vector)[0]

    def solved_residual(self, prior: Prior, weights: Array) -> Array:
        return weights

    def log_det(self, prior: Prior) -> Array:
        return 2 * namespace(self.upper).log(self.upper.diagonal()).sum()

    def inverse_diagonal(self, prior: Prior) -> Array:
        return _squared_norms(triangular.inverse(self.upper)) * self.sites.valid

    def absorb(self, residual: Array) -> tuple[Array, Array]:
        valid = self.sites.valid
        white = whiten(self.upper, namespace(residual).where(valid, residual, 0))
        return unwhiten(self.upper, white), white_log_density(white, self.upper.diagonal(), valid)

    def moments(
        self, prior: Prior, weights: Array, new: Array, term: Prior | None = None
    ) -> tuple[Array, Array]:
        cross, variance = (term or prior).cross(new, self.sites.points)
        shift = _product(cross, weights)
        return shift, remaining_variance(variance, _squared_norms(self._whiten(cross)))

    def sensitivity(self, prior: Prior, varied: Varied, x: Array, weights: Array) -> Sensitivity:
        def of_rows(rows: Array) -> Array:
            return prior.cross_and_slopes(varied, x[rows], x, weights, weights[rows])[2]

        count, block = sum(varied.sizes), min(len(x), PREDICTION_BLOCK)
        if prior.eager:
            slopes = map_unpadded(of_rows, np.arange(len(x)), block)
        else:
            slopes = map_blocks(of_rows, np.arange(len(x)), block, traced=True)
        slopes = slopes * self.sites.valid[:, None]
        white = whiten(self.upper, slopes.T)
        mean, covariance, (score, stretch) = (
            white[:count],
            white[count:],
            (weights @ slopes).reshape(2, count),
        )
        informations = mean @ mean.T, covariance @ covariance.T / 2
        return Sensitivity(
            slopes[:, :count], *informations, score, stretch, unwhiten(self.upper, white).T
        )

    def moments_and_slopes(
        self,
        prior: Prior,
        varied: Varied,
        x: Array,
        weights: Array,
        kept: Any,
        new: Array,
        term: Prior | None = None,
    ) -> tuple[Array, Array, Array]:
        nothing = np.zeros(len(new), new.dtype)
        cross, variance, slopes = (term or prior).cross_and_slopes(varied, new, x, weights, nothing)
        shift, slopes = _product(cross, weights), slopes - _product(cross, kept)
        return shift, remaining_variance(variance, _squared_norms(self._whiten(cross))), slopes

    def shift(self, prior: Prior, weights: Array, new: Array) -> Array:
        return _product(prior.covariance(new, self.sites.points), weights)

    def covariance(self, prior: Prior, new: Array) -> Array:
        cross, variance = prior.cross(new, self.sites.points)
        white = self._whiten(cross)
        diagonal = remaining_variance(variance, _squared_norms(white))
        if isinstance(prior, Tiled):
            matrix = prior.upper_triangle(new)
            with threads_for(white.size * len(white) / 2):
                lapack.add_gram(matrix, np.asarray(white), -1.0)
            return with_diagonal(matrix + matrix.T, diagonal)
        # The prior's matrix is read once and entry by entry, so XLA needs no array to hold it.
        explained = white @ white.T
        return with_diagonal(prior.covariance(new, new) - (explained + explained.T) / 2, diagonal)

    def colour(self, white: Array) -> Array:
        return white @ self.upper

    def padded(self, size: int) -> Cholesky:
        (points, noise), count = self.sites, len(self.upper)
        if size <= count and not isinstance(self.upper, np.ndarray):
            return self

        def enlarged(upper: Array) -> Array:
            if is_traced(upper):
                return _put(jnp.eye(size, dtype=upper.dtype), upper, 0, 0)
            identity = with_diagonal(aligned_zeros((size, size), upper.dtype), np.ones(size))
            return _put(identity, upper, 0, 0)

        masked = np.where(np.arange(size) < count, 0, np.inf).astype(noise.dtype)
        sites = Sites(pad_rows(points, size, repeat=True), pad_rows(noise, size) + masked)
        upper, inverse = jax.tree.map(enlarged, (self.upper, self.inverse))
        return Cholesky(sites, upper, pad_rows(self.variance, size).copy(), inverse)

    def extend(self, prior: Prior, sites: Sites, start: Array, count: int) -> Cholesky:
        """In O(N² M). A NumPy factor, which `padded` has just copied, is overwritten."""
        more = Sites(*(_take(part, start, count) for part in sites))
        cross, variance = prior.cross(more.points, sites.points)
        xp, own = namespace(cross), _take(cross.T, start, count)
        own = with_noise(with_diagonal(xp.array(own), variance), more)
        white = self._whiten(xp.where(more.valid[:, None], cross, 0))
        upper = _put(self.upper, white.T, 0, start)
        upper = _put(upper, cholesky(own, less=white), start, start)
        return Cholesky(sites, upper, _put(self.variance[None], variance[None], 0, start)[0])

    def for_predictions(self, count: float) -> Cholesky:
        size = len(self.upper)
        pays = size <= min(count, SLOW_SOLVES_UP_TO)
        if self.inverse is not None or not (pays or count == math.inf):
            return self
        inverse, valid = triangular.inverse(self.upper), np.asarray(self.sites.valid)
        norms = (np.asarray(_squared_norms(part))[valid].max() for part in (inverse, self.upper))
        return replace(self, inverse=inverse) if math.prod(norms) < _WELL_CONDITIONED**2 else self


def with_noise(matrix: Array, sites: Sites) -> Array:
    """C from K, (N, N), or its upper triangle from that of K. A NumPy one is overwritten."""
    xp, valid, variance = namespace(matrix), sites.valid, matrix.diagonal()
    diagonal = xp.where(valid, variance + floored_noise(variance, sites.finite_noise), 1)
    if not isinstance(matrix, np.ndarray):
        matrix = jnp.where(valid[:, None] & valid[None], matrix, 0)
    elif not valid.all():
        matrix[~valid] = matrix[:, ~valid] = 0
    return with_diagonal(matrix, diagonal)


def factorized_in_place(prior: Tiled, sites: Sites) -> tuple[np.ndarray, np.ndarray]:
    """U in the one N × N array that the kernel was written to; and the prior variance, (N,)."""
    matrix = prior.upper_triangle(sites.points)
    variance = matrix.diagonal().copy()
    with_noise(matrix, sites)
    with threads_for(len(matrix) ** 3 / 6):
        lapack.factorize(matrix)
    return matrix, variance


def _squared_norms(rows: Array) -> Array:
    if isinstance(rows, np.ndarray):
        return np.einsum("ij,ij->i", rows, rows)  # which needs no second matrix
    return jnp.sum(rows**2, axis=1)


def _product(rows: Array, vector: Array) -> Array:
    """Without NumPy's own BLAS, whose threads would spin on the cores that SciPy's needs next."""
    many = isinstance(rows, np.ndarray) and len(rows) > 1
    if many and vector.ndim == 2:
        return blas.get_blas_funcs("gemm", [rows])(1.0, rows, vector.T, trans_b=True)
    return np.einsum("ij,j->i", rows, vector) if many else rows @ vector


def _in_steps(upper: Array, rows: Array) -> Array:
    """`whiten` for rows (M, N), with most of the work in matrix products."""
    parts = []
    for s, t in pairwise(strip_edges(len(upper))):
        parts.append(whiten(upper[s:t, s:t], rows[:, : t - s]))
        rows = rows[:, t - s :] - parts[-1] @ upper[s:t, t:]
    return jnp.concatenate(parts, axis=1)


def _take(rows: Array, start: Any, count: int) -> Array:
    if isinstance(rows, np.ndarray):
        return rows[start : start + count]
    return jax.lax.dynamic_slice_in_dim(rows, start, count)


def _put(matrix: Array, block: Array, row: Any, column: Any) -> Array:
    if isinstance(matrix, np.ndarray):
        matrix[row : row + block.shape[0], column : column + block.shape[1]] = block
        return matrix
    return jax.lax.dynamic_update_slice(matrix, block, jnp.array([row, column]))
