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


def log_density(build: Callable[[], System], algebra: Any = strips) -> Array:
    """The log density of the system that `build()` returns, differentiable in all it closes over.

    Any derivative costs one gradient, and reverse mode keeps that gradient but no matrix. Where
    the factorisation fails, the value is -inf and the gradient 0. `algebra` is `strips`, or a
    module with its `log_density` and `log_density_and_gradient`.
    """
    closed, values = hoist(build)
    return _log_density(algebra, closed, values)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _log_density(algebra: Any, build: Callable[..., System], values: list[Array]) -> Array:
    return algebra.log_density(build(values))


@partial(_log_density.defjvp, symbolic_zeros=True)
@full_precision
def _tangent(
    algebra: Any, build: Callable[..., System], primals: Any, tangents: Any
) -> tuple[Array, Array]:
    (values,), (tangents,) = primals, tangents
    moving = {i: values[i] for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

    def rebuild(moved: dict[int, Array]) -> tuple[Any, Array]:
        system = build([moved.get(i, value) for i, value in enumerate(values)])
        return (system.strips, system.noise, system.residual), system.valid

    parts, pull_back, valid = jax.vjp(rebuild, moving, has_aux=True)
    value, d_parts = algebra.log_density_and_gradient(System._make((*parts, valid)))
    (gradient,) = pull_back(d_parts)
    tangent = jnp.zeros_like(value)
    for i, slope in gradient.items():
        tangent += jnp.sum(jnp.where(value > -jnp.inf, slope, 0) * tangents[i]).astype(value.dtype)
    return value, tangent
