"""Exact inference by one Cholesky factorisation: N³ time, N² memory."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.linalg import blas

from fvgp_jax._base.arrays import Array, PyTree
from fvgp_jax._base.limits import MAX_POINTS, MAX_POINTS_IN_PLACE, gradient_memory
from fvgp_jax._base.threads import threads_for
from fvgp_jax._base.tuning import COARSE_FROM, COARSE_POINTS
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.solvers import closed_form, lapack
from fvgp_jax.solvers.cholesky import Cholesky, factorized_in_place, with_noise
from fvgp_jax.solvers.gaussian import pull_diagonal, white_log_density
from fvgp_jax.solvers.inducing import Inducing
from fvgp_jax.solvers.protocol import Sites, Solver, SystemOf
from fvgp_jax.solvers.smoothing import Smoothed, Smoother
from fvgp_jax.solvers.strips import System
from fvgp_jax.solvers.triangular import whiten


@dataclass(frozen=True)
class Exact(Solver):
    """The default solver.

    Attributes:
        max_points: Larger data is refused, and so are larger covariance matrices. By default that
            is 30,000 points in an eager call on a CPU, which needs 8 N² bytes, and 15,000 in
            compiled code, where a gradient needs 40 N². Raising it raises the limit on the memory
            of the other calls with it.
    """

    max_points: int | None = None
    exact: ClassVar[bool] = True
    eager: ClassVar[bool] = True
    takes_slopes: ClassVar[bool] = True

    @property
    def max_memory(self) -> float:
        return gradient_memory(max(self.max_points or 0, MAX_POINTS))

    def memory(self, size: int) -> tuple[float, float]:
        return gradient_memory(size), 8.0 * size**2

    def check(self, size: int, plan: Any, *, eager: bool) -> None:
        most = self.max_points
        most = (MAX_POINTS_IN_PLACE if eager else MAX_POINTS) if most is None else most
        if size > most:
            raise ValueError(
                f"The data has {size:,} points, and the exact solver stops at {most:,} in this "
                f"call: it would need {1e-9 * self.memory(size)[eager]:,.1f} GB. Pass "
                "solver=Vecchia(neighbors=20), or if you have the memory, "
                f"solver=Exact(max_points={size})."
            )

    def coarser(self, size: int) -> Solver | None:
        return Inducing(COARSE_POINTS, steps=0) if size >= COARSE_FROM else None

    def factor(self, prior: Prior, plan: Any, sites: Sites) -> Cholesky:
        return Cholesky.of(prior, sites)

    def log_density(self, prior: Prior, plan: Any, rows: PyTree, system_of: SystemOf) -> Array:
        if not isinstance(prior, Tiled):
            return closed_form.log_density(lambda: System.of(prior, *system_of(prior, rows)))
        sites, residual = system_of(prior, rows)
        upper = factorized_in_place(prior, sites)[0]
        white = whiten(upper, np.where(sites.valid, residual, 0))
        return white_log_density(white, upper.diagonal(), sites.valid)

    def smoother(self, prior: Tiled, plan: Any, sites: Sites) -> Smoother:
        covariance = prior.upper_triangle(sites.points)
        matrix, variance = np.empty_like(covariance), covariance.diagonal()

        def solve(vector: Array) -> Array:
            """The matrix holds U⁻¹."""
            trmv = blas.get_blas_funcs("trmv", [matrix])
            return trmv(matrix.T, trmv(matrix.T, vector * sites.valid, lower=1), lower=1, trans=1)

        def smoothed(noise: Array, residual: Array) -> Smoothed:
            np.copyto(matrix, covariance)
            noisy = Sites(sites.points, sites.noise + noise)
            with threads_for(len(matrix) ** 3 / 6):
                lapack.factorize(np.asarray(with_noise(matrix, noisy)))
                log_det = 2 * np.log(matrix.diagonal()).sum()
                lapack.invert(matrix)
            diagonal = np.einsum("ij,ij->i", matrix, matrix) * sites.valid
            return Smoothed(log_det, solve(residual), diagonal, solve)

        return Smoother(variance, smoothed)

    def log_density_and_gradient(
        self, prior: Tiled, plan: Any, sites: Sites, residual: Array
    ) -> tuple[Array, np.ndarray, Sites, Array]:
        """d log p = -½ tr((C⁻¹ - w wᵀ) dC) - wᵀ d residual, with w = C⁻¹ residual.

        One array holds K, U, U⁻¹ and C⁻¹ - w wᵀ in turn. An entry stands for its mirror image too.
        """
        matrix, variance = factorized_in_place(prior, sites)
        weights, value = Cholesky(sites, matrix, variance).absorb(residual)
        if value == -np.inf:
            return value, np.zeros(()), sites, residual
        with threads_for(len(matrix) ** 3 / 6):
            lapack.invert(matrix)
            lapack.square(matrix)
            lapack.add_gram(matrix, np.asarray(weights), -1.0)
        slope = matrix.diagonal() * sites.valid / 2
        d_variance, d_noise = pull_diagonal(variance, sites.finite_noise, slope)
        np.fill_diagonal(matrix, d_variance)
        d_params, d_points = prior.pull_upper_triangle(sites.points, matrix)
        return value, -d_params, Sites(-d_points, -d_noise), -weights


_DEFAULT = Exact()


def solver_of(model: Model) -> Solver:
    """The model's solver, or the exact one."""
    return model.solver or _DEFAULT
