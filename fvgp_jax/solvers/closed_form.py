"""The closed-form derivative of a Gaussian log density, in whatever its matrix was built from."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.closures import hoist
from fvgp_jax._base.precision import full_precision
from fvgp_jax.solvers import strips
from fvgp_jax.solvers.strips import System

Moving: TypeAlias = dict[int, Array]  # the arrays that a derivative is taken in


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
    return _scalar(value, with_gradient, *hoist(build, *example))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _scalar(of: Any, with_gradient: Any, build: Any, values: list[Array]) -> Array:
    return of(partial(build, values))


@partial(_scalar.defjvp, symbolic_zeros=True)
@full_precision
def _tangent(
    of: Any, with_gradient: Any, build: Any, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    (values,), (tangents,) = primals, tangents
    moving = {i: values[i] for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

    def rebuild(moved: Moving, *args: Array) -> Any:
        return build([moved.get(i, value) for i, value in enumerate(values)], *args)

    value, gradient = with_gradient(rebuild, moving)
    tangent = jnp.zeros_like(value)
    for i, slope in gradient.items():
        tangent += jnp.sum(jnp.where(value > -jnp.inf, slope, 0) * tangents[i]).astype(value.dtype)
    return value, tangent
