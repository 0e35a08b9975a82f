"""Scaled Euclidean distances, with derivatives that cost no more memory in many dimensions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax._base.precision import full_precision
from fvgp_jax._base.tuning import UNROLLED_COLUMNS
from fvgp_jax.data.levels import Categories, without_codes
from fvgp_jax.parameters.columns import per_column


def squared_distance(
    x1: Array, x2: Array, lengthscale: ArrayLike = 1.0, categories: Categories = ()
) -> Array:
    """Σ_d ((x1_d - x2_d) / lengthscale_d)²: (N1, D) and (N2, D) to (N1, N2).

    `lengthscale` is a number or (D,). NumPy inputs give a NumPy result. In the columns with the
    numbers `categories`, unequal entries differ by 1.
    """
    xp = namespace(x1, x2, lengthscale)
    dtype = xp.result_type(x1, x2, 1.0)
    x1, x2 = xp.asarray(x1, dtype), xp.asarray(x2, dtype)
    if x1.ndim != 2 or x1.shape[1:] != x2.shape[1:]:
        raise ValueError(f"x1 and x2 must be (N1, D) and (N2, D), not {x1.shape} and {x2.shape}.")
    lengths = per_column(lengthscale, x1, "lengthscale")
    numbers = without_codes(x1, categories), without_codes(x2, categories)
    total = (_differentiable if xp is jnp else _sum_of_squares)(*numbers, lengths)
    return sum((mismatch(x1, x2, d) * lengths[0, d] ** -2 for d in categories), total)


def mismatch(x1: Array, x2: Array, column: int) -> Array:
    """Whether the points differ in one column, (N1, N2)."""
    return x1[:, column, None] != x2[None, :, column]


def coincide(square: Array) -> Array:
    """Whether squared scaled distances are 0 but for rounding, which a cusp would magnify.

    Compiled code may round equal points a few eps apart, if it computes them, as on the sphere.
    """
    return square < jnp.finfo(square.dtype).eps ** 1.5


def distance(x1: Array, x2: Array, lengthscale: ArrayLike = 1.0) -> Array:
    """The square root of `squared_distance`, (N1, N2), with derivative 0 where points coincide."""
    square = squared_distance(x1, x2, lengthscale)
    if namespace(square) is not jnp:
        return square**0.5
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def _scaled(x: Array, x2: Array, lengthscale: Array) -> Array:
    """Inputs as (D, N), in length scales from one of them, so that an offset costs no digits."""
    return (x - x2[:1].sum(axis=0, keepdims=True)).T / lengthscale.T


def _sum_of_squares(x1: Array, x2: Array, lengthscale: Array) -> Array:
    # Subtract, then square: |a|² + |b|² - 2ab would blur close points, even equal ones.
    def add_column(total: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
        return total + (column[0][:, None] - column[1][None, :]) ** 2, None

    xp = namespace(x1, x2, lengthscale)
    columns = _scaled(x1, x2, lengthscale), _scaled(x2, x2, lengthscale)
    total = xp.zeros((len(x1), len(x2)), x1.dtype)
    if xp is jnp:
        return jax.lax.scan(add_column, total, columns, unroll=UNROLLED_COLUMNS)[0]
    for column in zip(*columns, strict=True):
        total, _ = add_column(total, column)
    return total


@full_precision
def _tangent(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """Differentiate as thin matrix products; autodiff would keep one (N1, N2) array per column.

    Each column's (a - b)² = a² - 2 a b + b² is linear in the powers (b², b, 1), as is its tangent.
    """
    x1, x2, lengthscale = primals
    d1, d2, d_lengthscale = tangents
    a, b = (_scaled(x, x2, lengthscale).T for x in (x1, x2))

    def powers(z: Array) -> Array:
        return jnp.concatenate([z**2, z, jnp.ones_like(z[:, :1])], axis=1)

    def coefficients(z: Array, dx: Array) -> Array:  # of the other input's `powers`, if z moves
        rate = 2 * dx / lengthscale
        return jnp.concatenate([0 * z, -rate, (rate * z).sum(axis=1, keepdims=True)], axis=1)

    terms: list[Array] = []
    if not isinstance(d_lengthscale, SymbolicZero):
        rate = -2 * d_lengthscale / lengthscale
        rescaled = [jnp.broadcast_to(rate, a.shape), -2 * a * rate, a**2 @ rate.T]
        terms.append(jnp.concatenate(rescaled, axis=1) @ powers(b).T)
    if not isinstance(d1, SymbolicZero):
        terms.append(coefficients(a, d1) @ powers(b).T)
    if not isinstance(d2, SymbolicZero):
        terms.append(powers(a) @ coefficients(b, d2).T)
    return _differentiable(x1, x2, lengthscale), sum(terms[1:], terms[0])


_differentiable = jax.custom_jvp(_sum_of_squares)
_differentiable.defjvp(_tangent, symbolic_zeros=True)
