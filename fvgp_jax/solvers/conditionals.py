"""A batch of small Gaussians, of which only the last entry given the others counts.

It has the interface of `dense`, for a `System` that is one strip with a leading batch axis.
"""

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array
from fvgp_jax.solvers import dense


def log_density(system: dense.System) -> Array:
    """Σ log p(last | the others); -inf if a matrix is not positive definite."""
    return jax.vmap(_conditional)(system)[0].sum()


def log_density_and_gradient(
    system: dense.System,
) -> tuple[Array, tuple[tuple[Array], Array, Array]]:
    """The same, and its gradient in the matrices, the noise and the residuals."""
    values, gradients = jax.vmap(_conditional)(system)
    return values.sum(), gradients


def _conditional(system: dense.System) -> tuple[Array, tuple[tuple[Array], Array, Array]]:
    """With the innovation z = u · residual and the others' weights a, the gradient in the matrix
    is ((z² - 1) u uᵀ + z (u aᵀ + a uᵀ)) / 2: it needs no inverse.
    """
    (matrix,), counts = system.strips, system.valid[-1]
    ((upper, _, white),), _ = dense.eliminate(system)
    last = jnp.arange(len(white)) == len(white) - 1
    u, a = dense.unwhiten(
        upper, jnp.stack([last * counts, jnp.where(last, 0, white)]).astype(white.dtype)
    )
    z = white[-1]
    value = dense.white_log_density(white[-1:], upper[-1:, -1], counts[None])
    other = ((z**2 - 1) * u + 2 * z * a) / 2  # not symmetric, which a symmetric kernel cannot tell
    _, through_floor = jax.vjp(dense.floored_noise, jnp.diagonal(matrix), system.noise)
    d_variance, d_noise = through_floor(u * other)
    d_matrix = u[:, None] * other[None] + dense.diagonal_matrix(d_variance)
    return value, ((d_matrix,), d_noise, -z * u)
