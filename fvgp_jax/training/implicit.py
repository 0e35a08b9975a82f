"""Derivatives of an optimum by the implicit function theorem, at a cost that no step count sets."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fvgp_jax.tracing import Array, hoist, is_traced, pytree
from fvgp_jax.training.search import Limits, Loss, value_and_gradient


@pytree
class _Detached:
    function: Any

    def __call__(self, point: Array) -> Array:
        return self.function(point)

    def with_gradient(self, point: Array) -> tuple[Array, Array]:
        return value_and_gradient(self.function, point)


def depends_on_tracers(loss: Loss) -> bool:
    """Whether the loss holds traced values, or its functions close over some."""
    return is_traced(loss) or is_traced(hoist(lambda: loss.with_gradient(loss.space.lower))[1])


def detached(loss: Loss) -> Any:
    """The same loss, with no derivative flowing to anything that it holds or closes over."""
    closed, values = hoist(loss, loss.space.lower)
    return _Detached(jax.tree_util.Partial(closed, jax.lax.stop_gradient(values)))


def attached(loss: Loss, limits: Limits, optimum: Array) -> Array:
    """`optimum`, (P,), as a differentiable function of what the loss and the box depend on."""
    at_lower, at_upper = optimum <= limits.lower, optimum >= limits.upper
    wall = jnp.where(at_lower, limits.lower, jnp.where(at_upper, limits.upper, 0))

    def condition(point: Array) -> Array:
        return jnp.where(at_lower | at_upper, point - wall, loss.with_gradient(point)[1])

    def solve(linear: Callable[[Array], Array], target: Array) -> Array:
        jacobian = jax.lax.map(linear, jnp.eye(len(optimum), dtype=optimum.dtype)).T
        # The pseudo-inverse leaves a parameter alone that the objective does not determine.
        return jnp.linalg.pinv(jacobian) @ target

    return jax.lax.custom_root(condition, optimum, lambda _, point: point, solve)
