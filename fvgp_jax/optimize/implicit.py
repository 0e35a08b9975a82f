"""Derivatives of an optimum by the implicit function theorem, at a cost that no step count sets."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array, is_traced
from fvgp_jax._base.closures import hoist
from fvgp_jax._base.pytrees import pytree
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.search import Limits, Outcome


@pytree
class _Detached(Loss):
    """Its objective is the loss itself, as a function of the point."""

    def __call__(self, point: Array) -> Array:
        return self.objective(point)


def detached(loss: Loss) -> Loss:
    """The same loss, with no derivative flowing to anything that it holds or closes over."""
    closed, values = hoist(loss, loss.space.lower)
    values, space = jax.lax.stop_gradient((values, loss.space))
    return _Detached(jax.tree_util.Partial(closed, values), space)


def attached(loss: Loss, limits: Limits, optimum: Array) -> Array:
    """`optimum`, (P,), as a differentiable function of what the loss and the box depend on."""
    at_lower, at_upper = optimum <= limits.lower, optimum >= limits.upper
    bound = jnp.where(at_lower, limits.lower, jnp.where(at_upper, limits.upper, 0))

    def optimality(point: Array) -> Array:
        return jnp.where(at_lower | at_upper, point - bound, loss.with_gradient(point)[1])

    def solve_linear(linear: Callable[[Array], Array], target: Array) -> Array:
        jacobian = jax.lax.map(linear, jnp.eye(len(optimum), dtype=optimum.dtype)).T
        # The pseudo-inverse leaves a parameter alone that the objective does not determine.
        return jnp.linalg.pinv(jacobian) @ target

    return jax.lax.custom_root(optimality, optimum, lambda _, point: point, solve_linear)


def solve(method: Callable[..., Outcome], loss: Loss, limits: Limits, *args: Any) -> Outcome:
    """`method(loss, limits, *args)`; under a transform, compiled whole and differentiable.

    `method` must be hashable, and equal for equal settings.
    """
    if loss.is_traced() or is_traced(args):
        return _solve_traced(method, loss, limits, *args)
    return method(loss, limits, *args)


@partial(jax.jit, static_argnames="method")
def _solve_traced(
    method: Callable[..., Outcome], loss: Loss, limits: Limits, *args: Any
) -> Outcome:
    outcome = method(detached(loss), *jax.lax.stop_gradient((limits, *args)))
    return outcome._replace(point=attached(loss, limits, outcome.point))
