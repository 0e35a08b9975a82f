"""A batch of small Gaussians, of which only the last entry given the others counts.

It has the interface of `strips`, for a `System` that is one strip with a leading batch axis.
"""

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array
from fvgp_jax.solvers.gaussian import pull_diagonal, white_log_density
from fvgp_jax.solvers.strips import Panel, System, eliminate
from fvgp_jax.solvers.triangular import unwhiten, with_diagonal


def log_density(system: System) -> Array:
    """Σ log p(last | the others); -inf if a matrix is not positive definite."""
    return jax.vmap(_conditional)(system)[0].sum()


def log_density_and_gradient(system: System) -> tuple[Array, tuple[tuple[Array], Array, Array]]:
    """The same, and its gradient in the matrices, the noise and the residuals."""
    values, gradients = jax.vmap(_conditional)(system)
    return values.sum(), gradients


def innovation(system: System) -> tuple[Array, Array, Array]:
    """For one Gaussian: u, the weights a of all but its last entry, and z = u · residual, which is
    that entry's whitened value.
    """
    return _innovation(eliminate(system)[0][0], system.valid[-1])


def last_innovation(upper: Array) -> Array:
    """u alone, from the Cholesky factor."""
    return unwhiten(upper, jnp.zeros_like(upper[0]).at[-1].set(1))


def _innovation(panel: Panel, counts: Array) -> tuple[Array, Array, Array]:
    upper, _, white = panel
    last = jnp.arange(len(white)) == len(white) - 1
    u, a = unwhiten(
        upper, jnp.stack([last * counts, jnp.where(last, 0, white)]).astype(white.dtype)
    )
    return u, a, white[-1]


def _conditional(system: System) -> tuple[Array, tuple[tuple[Array], Array, Array]]:
    """The gradient in the matrix is ((z² - 1) u uᵀ + z (u aᵀ + a uᵀ)) / 2: it needs no inverse."""
    (matrix,), counts = system.strips, system.valid[-1]
    (panel,), _ = eliminate(system)
    (upper, _, white), (u, a, z) = panel, _innovation(panel, counts)
    value = white_log_density(white[-1:], upper[-1:, -1], counts[None])
    other = ((z**2 - 1) * u + 2 * z * a) / 2  # not symmetric, which a symmetric kernel cannot tell
    d_variance, d_noise = pull_diagonal(jnp.diagonal(matrix), system.noise, u * other)
    return value, ((with_diagonal(u[:, None] * other[None], d_variance),), d_noise, -z * u)
