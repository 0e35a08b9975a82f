"""`Smoother`: many Gaussians with one K, whose noise and values an approximate inference varies."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from fvgp_jax._base.arrays import Array


class Smoothed(NamedTuple):
    """log det C, C⁻¹ residual and the diagonal of C⁻¹. Both are 0 in rows that do not count.

    In a lower bound, the first includes the trace, and the last is its derivative in the noise.
    Where that is cheap, `solve` multiplies other vectors by C⁻¹, until the smoother's next call.
    """

    log_det: Array
    solved: Array
    inverse_diagonal: Array
    solve: Callable[[Array], Array] | None = None


class Smoother(NamedTuple):
    """The diagonal of K, (N,), and a function of more noise and a residual, both (N,)."""

    variance: Array
    smoothed: Callable[[Array, Array], Smoothed]


def by_gradient(
    log_density: Callable[[Array, Array], Array], noise: Array, residual: Array
) -> Smoothed:
    """The gradient of a log density in its noise and its residual holds all three."""
    value, (d_noise, d_residual) = jax.value_and_grad(log_density, (0, 1))(noise, residual)
    diagonal = d_residual**2 - 2 * d_noise
    constant = math.log(2 * math.pi) * (diagonal != 0).sum(dtype=value.dtype)
    return Smoothed(residual @ d_residual - 2 * value - constant, -d_residual, diagonal)
