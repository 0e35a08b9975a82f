"""`Smoother`: many Gaussians with one K, whose noise and values an approximate inference varies."""

import math
from collections.abc import Callable
from typing import NamedTuple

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


def from_gradient(residual: Array, value: Array, d_residual: Array, d_noise: Array) -> Smoothed:
    """A log density and its gradients in the residual and the noise hold all three."""
    diagonal = d_residual**2 - 2 * d_noise
    constant = math.log(2 * math.pi) * (diagonal != 0).sum(dtype=value.dtype)
    return Smoothed(residual @ d_residual - 2 * value - constant, -d_residual, diagonal)
