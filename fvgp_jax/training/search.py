"""A local search as a state that advances by one evaluation at a time.

With no inner loop for the line search, members of a batch never wait for each other's steps.
"""

import enum
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from fvgp_jax.tracing import Array, PyTree, pytree, while_loop
from fvgp_jax.training.space import Space


class Status(enum.IntEnum):
    """Why a search stopped."""

    RUNNING = 0
    CONVERGED = 1
    MAX_STEPS = 2
    STALLED = 3
    FAILED = 4

    @property
    def message(self) -> str:
        return (
            "still running",
            "no further step would gain more than the tolerance",
            "it used up max_steps",
            "no step improves the objective, although its gradient is not zero",
            "the objective or its gradient is not finite at the start",
        )[self]


class Limits(NamedTuple):
    """The box to search, (P,) each, and when to stop."""

    lower: Array
    upper: Array
    tolerance: Array
    max_steps: Array

    def clip(self, point: Array) -> Array:
        return jnp.clip(point, self.lower, self.upper)

    def steepness(self, point: Array, gradient: Array) -> Array:
        """The largest entry of the gradient, as far as the box leaves room to follow it."""
        return jnp.max(jnp.abs(self.clip(point - gradient) - point), initial=0)


class Search(NamedTuple):
    """The best point so far with its loss and gradient, and the point to evaluate next."""

    point: Array
    loss: Array
    gradient: Array
    trial: Array
    steps: Array
    status: Array
    memory: PyTree  # the optimiser's own

    @staticmethod
    def at(point: Array, memory: PyTree) -> "Search":
        zero = jnp.zeros((), jnp.int32)
        loss = jnp.full((), jnp.inf, point.dtype)
        return Search(point, loss, jnp.zeros_like(point), point, zero, zero, memory)

    def having_seen(self, loss: Array, gradient: Array) -> tuple["Search", Array]:
        """The search after evaluating the trial point, and whether that point is the new best."""
        better = (loss < self.loss) & jnp.isfinite(loss) & jnp.isfinite(gradient).all()
        return self._replace(
            point=jnp.where(better, self.trial, self.point),
            loss=jnp.where(better, loss, self.loss),
            gradient=jnp.where(better, gradient, self.gradient),
            steps=self.steps + 1,
        ), better

    def judged(self, limits: Limits, converged: Array, stalled: Array = False) -> "Search":
        """The search with its status set."""
        status = jnp.where(self.steps >= limits.max_steps, Status.MAX_STEPS, Status.RUNNING)
        status = jnp.where(converged, Status.CONVERGED, jnp.where(stalled, Status.STALLED, status))
        status = jnp.where(jnp.isfinite(self.loss), status, Status.FAILED)
        return self._replace(status=status.astype(jnp.int32))


@pytree
class Loss:
    """Minus an objective, as a function of a point in a `Space`.

    The objective is a pytree that maps params to a scalar, so new data compiles nothing.
    """

    objective: Any
    space: Space

    def __call__(self, point: Array) -> Array:
        return -self.objective(self.space.params(point))

    def with_gradient(self, point: Array) -> tuple[Array, Array]:
        return value_and_gradient(self, point)


@jax.jit
def value_and_gradient(function: Any, point: Array) -> tuple[Array, Array]:
    """Of a function that is a pytree."""
    return jax.value_and_grad(function)(point)


class Optimizer(Protocol):
    """A hashable rule for choosing trial points."""

    def start(self, point: Array) -> Search: ...

    def step(self, loss: Loss, limits: Limits, search: Search) -> Search: ...


def minimize(optimizer: Optimizer, loss: Loss, limits: Limits, start: Array) -> Search:
    """Step from `start`, (P,), until the search stops."""
    return while_loop(running, lambda s: optimizer.step(loss, limits, s), optimizer.start(start))


def running(search: Search) -> Array:
    status = search.status
    return (status if isinstance(status, jax.core.Tracer) else int(status)) == Status.RUNNING
