"""The closed-form derivative of a Gaussian log density, in whatever its matrix was built from."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.closures import hoist
from fvgp_jax._base.precision import full_precision
from fvgp_jax.solvers import strips
from fvgp_jax.solvers.strips import System

type Moving = dict[int, Array]  # the arrays that a derivative is taken in


def log_density(build: Callable[[], System], algebra: Any = strips) -> Array:
    """The log density of the system that `build()` returns, differentiable in all it closes over.

    Any derivative costs one gradient, and reverse mode keeps that gradient but no matrix. Where
    the factorisation fails, the value is -inf and the gradient 0. `algebra` is `strips`, or a
    module with its `log_density` and `log_density_and_gradient`.
    """

    def with_gradient(build: Callable[..., System], moving: Moving) -> tuple[Array, Moving]:
        def rebuild(moved: Moving) -> tuple[Any, Array]:
            system = build(moved)
            return (system.strips, system.noise, system.residual), system.valid

        parts, pull_back, valid = jax.vjp(rebuild, moving, has_aux=True)
        value, d_parts = algebra.log_density_and_gradient(System._make((*parts, valid)))
        return value, pull_back(d_parts)[0]

    return differentiable(lambda build: algebra.log_density(build()), with_gradient, build)


def differentiable(
    value: Callable[..., Array],
    with_gradient: Callable[..., tuple[Array, Moving]],
    build: Callable[..., Any],
    *example: Array,
) -> Array:
    """`value(build)`, differentiable in all that `build(*example)` closes over.

    `with_gradient(rebuild, moving)` gives it again with its gradient in `moving`, for
    `rebuild(moving, *example)`. Neither function may close over arrays itself.
    """
    closed, values = hoist(build, *example)

    def of_moving(values: list[Array], moving: Moving) -> tuple[Array, Moving]:
        return with_gradient(lambda moved, *args: closed(with_moved(values, moved), *args), moving)

    return by_gradient(lambda values: value(partial(closed, values)), of_moving, values)


def with_moved(values: list[Array], moved: Moving) -> list[Array]:
    """The arrays, of which some are replaced."""
    return [moved.get(i, value) for i, value in enumerate(values)]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def by_gradient(of: Callable[..., Array], with_gradient: Any, values: list[Array]) -> Array:
    """The scalar `of(values)`, whose derivatives come from `with_gradient(values, moving)`."""
    return of(values)


@partial(by_gradient.defjvp, symbolic_zeros=True)
@full_precision
def _tangent(of: Any, with_gradient: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (values,), (tangents,) = primals, tangents
    moving = {i: values[i] for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
    value, gradient = with_gradient(values, moving)
    tangent = jnp.zeros_like(value)
    for i, slope in gradient.items():
        tangent += jnp.sum(jnp.where(value > -jnp.inf, slope, 0) * tangents[i]).astype(value.dtype)
    return value, tangent
