"""The shapes of the stationary kernels, as functions of the squared scaled distance s = r².

Each is 1 at s = 0 and works elementwise on JAX or NumPy arrays. The derivative of each Matérn
profile in s is a multiple of the next rougher one. Using that, and never differentiating
through √s, keeps first and second derivatives right where two points coincide.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array, is_traced, namespace
from fvgp_jax.kernels import bessel
from fvgp_jax.kernels.distance import coincide

Profile = Callable[[Array], Array]


def _with_slope(slope: Profile) -> Callable[[Profile], Profile]:
    def decorate(profile: Profile) -> Profile:
        differentiable = jax.custom_jvp(profile)
        differentiable.defjvps(lambda ds, _, s: slope(s) * ds)
        return functools.wraps(profile)(
            lambda s: differentiable(s) if isinstance(s, jax.Array) else profile(s)
        )

    return decorate


def gaussian(s: Array) -> Array:
    """exp(-r² / 2)."""
    return namespace(s).exp(-s / 2)


def _exponential_slope(s: Array) -> Array:
    r = jnp.sqrt(jnp.where(coincide(s), 1, s))  # the cusp at 0 gets slope 0
    return jnp.where(coincide(s), 0, -exponential(s) / (2 * r))


@_with_slope(_exponential_slope)
def exponential(s: Array) -> Array:
    """exp(-r)."""
    xp = namespace(s)
    return xp.exp(-xp.sqrt(s))


@_with_slope(lambda s: -exponential(s) / 2)
def _once_differentiable(s: Array) -> Array:
    return (1 + namespace(s).sqrt(s)) * exponential(s)


@_with_slope(lambda s: -_once_differentiable(s) / 6)
def _twice_differentiable(s: Array) -> Array:
    return (1 + namespace(s).sqrt(s) + s / 3) * exponential(s)


def matern32(s: Array) -> Array:
    """(1 + √3 r) exp(-√3 r)."""
    return _once_differentiable(3 * s)


def matern52(s: Array) -> Array:
    """(1 + √5 r + 5 r² / 3) exp(-√5 r)."""
    return _twice_differentiable(5 * s)


def matern(s: Array, smoothness: Array | float) -> Array:
    """2 (z / 2)^ν K_ν(z) / Γ(ν) with z = √(2 ν) r, for one `smoothness` ν above 0 and up to 100.

    For any other ν it is NaN under a transform, and an error outside one.
    """
    xp = namespace(s, smoothness)
    s = xp.asarray(s, xp.result_type(s, 1.0))
    order = namespace(smoothness).asarray(smoothness, s.dtype)
    allowed = (order > 0) & (order <= bessel.MAX_ORDER)
    if order.size != 1 or not (is_traced(allowed) or allowed):
        raise ValueError(
            f"smoothness must be one number above 0 and up to {bessel.MAX_ORDER:g}, not "
            f"{smoothness}. For more, use squared_exponential."
        )
    order = xp.where(allowed, order, xp.nan).reshape(())
    return bessel.correlation(order, order / 2 * s)


def rational_quadratic(s: Array, alpha: Array) -> Array:
    """(1 + r² / (2 alpha))^-alpha."""
    xp = namespace(s, alpha)
    return xp.exp(-alpha * xp.log1p(s / (2 * alpha)))


def compact(s: Array) -> Array:
    """(1 + 2 r²) q + 3 r² log(r / (1 + q)) with q = √(1 - r²), and 0 from r = 1 on."""
    xp = namespace(s)
    ends = (s == 0) | (s >= 1)
    inner = xp.where(ends, 0.5, s)
    q = xp.sqrt(1 - inner)
    value = (1 + 2 * inner) * q + 3 * inner * (xp.log(inner) / 2 - xp.log1p(q))
    return xp.where(ends, s == 0, value)
