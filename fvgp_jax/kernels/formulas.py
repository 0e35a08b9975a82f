"""Classic kernel formulas on a ready distance, as building blocks for your own kernels.

They work elementwise, on JAX or NumPy arrays. The `_robust` forms take `phi`, an inverse
scale that may pass through zero, in place of a length.
"""

import math

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax.kernels import profiles
from fvgp_jax.kernels.distance import squared_distance


def squared_exponential(distance: Array, length: Array | float) -> Array:
    """exp(-distance² / (2 length²)), in the shape of `distance`."""
    return profiles.gaussian((distance / length) ** 2)


def squared_exponential_robust(distance: Array, phi: Array | float) -> Array:
    """exp(-distance² phi²), in the shape of `distance`."""
    return profiles.gaussian(2 * (distance * phi) ** 2)


def exponential(distance: Array, length: Array | float) -> Array:
    """exp(-distance / length), in the shape of `distance`."""
    return profiles.exponential((distance / length) ** 2)


def exponential_robust(distance: Array, phi: Array | float) -> Array:
    """exp(-distance phi²), in the shape of `distance`."""
    return exponential(distance * phi**2, 1.0)


def matern32(distance: Array, length: Array | float) -> Array:
    """(1 + √3 r) exp(-√3 r) with r = distance / length, in the shape of `distance`."""
    return profiles.matern32((distance / length) ** 2)


def matern32_robust(distance: Array, phi: Array | float) -> Array:
    """`matern32` with length 1 / phi², in the shape of `distance`."""
    return matern32(distance * phi**2, 1.0)


def matern52(distance: Array, length: Array | float) -> Array:
    """(1 + √5 r + 5 r² / 3) exp(-√5 r) with r = distance / length, in the shape of `distance`."""
    return profiles.matern52((distance / length) ** 2)


def matern52_robust(distance: Array, phi: Array | float) -> Array:
    """`matern52` with length 1 / phi², in the shape of `distance`."""
    return matern52(distance * phi**2, 1.0)


def sparse(distance: Array, radius: Array | float) -> Array:
    """√2 / (3 √π) at distance 0, and exactly 0 from `radius` on; in the shape of `distance`.

    A covariance for Euclidean distances in one or two dimensions only.
    """
    return math.sqrt(2 / math.pi) / 3 * profiles.compact((distance / radius) ** 2)


def periodic(distance: Array, length: Array | float, p: Array | float) -> Array:
    """exp(-2 sin²(π distance / p) / length²), in the shape of `distance`.

    A covariance for distances in one dimension only.
    """
    return squared_exponential(2 * namespace(distance, p).sin(math.pi * distance / p), length)


def linear(
    x1: Array, x2: Array, hp1: Array | float, hp2: Array | float, hp3: Array | float
) -> Array:
    """hp1 + hp2 (x1 - hp3) (x2 - hp3), for numbers or arrays that broadcast."""
    return hp1 + hp2 * (x1 - hp3) * (x2 - hp3)


def dot_product(x1: Array, x2: Array, hp: Array | float, matrix: Array) -> Array:
    """hp + x1ᵀ matrix x2: vectors (D,) give a number, columns (D, N1) and (D, N2) give (N1, N2)."""
    return hp + x1.T @ matrix @ x2


def polynomial(x1: Array, x2: Array, p: Array | float) -> Array:
    """(1 + x1ᵀ x2)^p: vectors (D,) give a number, columns (D, N1) and (D, N2) give (N1, N2)."""
    return (1.0 + x1.T @ x2) ** p


def bumps(x: Array, centres: Array, weights: Array, width: Array | float) -> Array:
    """g(x) = Σ_i weights_i exp(-|(x - centres_i) / width|²): (N, D), (B, D) and (B,) to (N,)."""
    return profiles.gaussian(2 * squared_distance(x, centres, width)) @ weights


def non_stationary(x1: Array, x2: Array, x0: Array, w: Array, l: Array | float) -> Array:  # noqa: E741
    """g(x1) g(x2)ᵀ with g(x) = Σ_i w_i exp(-|x - x0_i|² / l): (N1, D) and (N2, D) to (N1, N2).

    `x0` is (B, D) for weights (B,), or the same numbers as a vector.
    """
    x1, x2, w = x1.reshape(len(x1), -1), x2.reshape(len(x2), -1), namespace(w).ravel(w)
    x0 = x0.reshape(-1, x1.shape[1]) if x0.ndim < 2 else x0
    return bumps(x1, x0, w, l**0.5)[:, None] * bumps(x2, x0, w, l**0.5)[None]
