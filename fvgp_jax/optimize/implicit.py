"""Derivatives of an optimum by the implicit function theorem, at a cost that no step count sets."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array, PyTree, is_traced
from fvgp_jax._base.closures import gathering_batches, hoist
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import pytree
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.search import Limits, Outcome


@pytree
class _Detached(Loss):
    """A loss that closes over nothing. Its objective is the loss itself, of the point."""

    def __call__(self, point: Array) -> Array:
        return self.objective(point)


def solve(method: Callable[..., Outcome], loss: Loss, limits: Limits, *args: Any) -> Outcome:
    """`method(loss, limits, *args)`; under a transform, compiled whole.

    The outcome's point and loss are differentiable. `method` must be hashable, and
    equal for equal settings.
    """
    if loss.is_traced() or is_traced(args):
        return _solve_traced(method, loss, limits, *args)
    return method(loss, limits, *args)


@jit(static_argnames="method")
def _solve_traced(
    method: Callable[..., Outcome], loss: Loss, limits: Limits, *args: Any
) -> Outcome:
    closed, values = hoist(loss, loss.space.lower)
    constants, space, box, args = jax.lax.stop_gradient((values, loss.space, limits, args))
    detached = _Detached(jax.tree_util.Partial(closed, constants), space)
    outcome = gathering_batches(partial(method, detached, box, *args))
    inputs = values, limits.lower, limits.upper
    point, value = _attached(closed, inputs, outcome.point, outcome.loss)
    return outcome._replace(point=point, loss=value)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attached(
    closed: Callable[..., Array], inputs: PyTree, optimum: Array, value: Array
) -> tuple[Array, Array]:
    """The optimum and its loss, as functions of the box and of what the loss closes over.

    Unlike `lax.custom_root`, it traces and evaluates nothing unless it is differentiated.
    """
    return optimum, value


@_attached.defjvp
def _attached_jvp(closed: Callable[..., Array], primals: PyTree, tangents: PyTree) -> PyTree:
    (inputs, *_), (optimum, value) = primals, _attached(closed, *primals)

    def optimality(inputs: PyTree, point: Array) -> tuple[Array, Array, Array]:
        """What is 0 at the optimum, then the loss and its gradient."""
        values, lower, upper = inputs
        loss, gradient = jax.value_and_grad(closed, 1)(values, point)
        at_lower, at_upper = optimum <= lower, optimum >= upper
        bound = jnp.where(at_lower, lower, jnp.where(at_upper, upper, 0))
        return jnp.where(at_lower | at_upper, point - bound, gradient), loss, gradient

    (*_, gradient), (d_residual, d_loss, _) = jax.jvp(
        lambda inputs: optimality(inputs, optimum), (inputs,), (tangents[0],)
    )
    linear = jax.linearize(lambda point: optimality(inputs, point)[0], optimum)[1]
    jacobian = jax.lax.map(linear, jnp.eye(len(optimum), dtype=optimum.dtype)).T
    # The pseudo-inverse leaves a parameter alone that the objective does not determine.
    d_optimum = -jnp.linalg.pinv(jacobian) @ d_residual
    return (optimum, value), (d_optimum, d_loss + (gradient * d_optimum).sum())
