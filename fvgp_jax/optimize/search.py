"""A local search as a state that advances by one evaluation at a time.

With no inner loop for the line search, members of a batch never wait for each other's steps.
"""

import enum
from typing import NamedTuple, Protocol

import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_traced, namespace, on_host
from fvgp_jax._base.control import select, while_loop
from fvgp_jax._base.progress import progress
from fvgp_jax._base.threads import sharing_cores
from fvgp_jax.data.inputs import require_count
from fvgp_jax.optimize.space import Space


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

    @property
    def array(self) -> np.ndarray:
        """As a search holds it."""
        return np.array(self.value, np.int32)


class Limits(NamedTuple):
    """The box to search, (P,) each, and when to stop."""

    lower: Array
    upper: Array
    tolerance: Array
    max_steps: Array
    scale: Array | float = 1.0  # of a step that matters in each entry, if it is not 1
    to_beat: Array | float = np.inf  # a search that stays above this loss need not end precisely

    @staticmethod
    def of(space: Space, tolerance: float = 1e-5, max_steps: int = 1000) -> Limits:
        """Checked stopping rules, with the box of a space."""
        if not tolerance > 0:
            raise ValueError(f"tolerance must be above zero, not {tolerance!r}.")
        steps = np.array(min(require_count(max_steps, "max_steps"), 2**31 - 1), np.int32)
        lower, upper = on_host((space.lower, space.upper))
        return Limits(lower, upper, np.asarray(tolerance, lower.dtype), steps)

    def clip(self, point: Array) -> Array:
        xp = namespace(self.lower, self.upper, point)
        return xp.minimum(xp.maximum(point, self.lower), self.upper)

    def steepness(self, point: Array, gradient: Array) -> Array:
        """The largest entry of the gradient, as far as the box leaves room to follow it."""
        step = self.clip(point - gradient) - point
        return namespace(step).abs(step).max(initial=0)


class Search(NamedTuple):
    """The best point so far with its loss and gradient, and the point to evaluate next."""

    point: Array
    loss: Array
    gradient: Array
    trial: Array
    steps: Array
    status: Array
    state: PyTree  # the optimiser's own

    @staticmethod
    def at(point: Array, state: PyTree) -> Search:
        loss, gradient = np.full((), np.inf, point.dtype), np.zeros(point.shape, point.dtype)
        steps = np.zeros((), np.int32)
        return Search(point, loss, gradient, point, steps, Status.RUNNING.array, state)

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.point, self.loss, self.status, self.steps)

    def having_seen(self, loss: Array, gradient: Array) -> tuple[Search, Array]:
        """The search after evaluating the trial point, and whether that point is the new best."""
        xp = namespace(loss)
        better = (loss < self.loss) & xp.isfinite(loss) & xp.isfinite(gradient).all()
        best = select(better, (self.trial, loss, gradient), (self.point, self.loss, self.gradient))
        return Search(*best, self.trial, self.steps + 1, self.status, self.state), better

    def with_status(self, limits: Limits, converged: Array, stalled: Array | bool) -> Search:
        """The search with its status set. Of several reasons to stop, the last here counts."""
        status: Array = self.status
        for reason, applies in (
            (Status.MAX_STEPS, self.steps >= limits.max_steps),
            (Status.STALLED, stalled),
            (Status.CONVERGED, converged),
            (Status.FAILED, self.loss == np.inf),
        ):
            status = select(applies, reason.array, status)
        return self._replace(status=status)


class Outcome(NamedTuple):
    """Where a search ended."""

    point: Array
    loss: Array
    status: Array
    steps: Array


class Differentiable(Protocol):
    """All that L-BFGS needs of a loss."""

    def with_gradient(self, point: Array) -> tuple[Array, Array]: ...


class Optimizer[L: Differentiable](Protocol):
    """A hashable rule for choosing trial points."""

    def start(self, point: Array) -> Search: ...

    def step(self, loss: L, limits: Limits, search: Search) -> Search: ...


def run[L: Differentiable](
    optimizer: Optimizer[L], loss: L, limits: Limits, start: Array
) -> Search:
    """Step from `start`, (P,), until the search stops."""
    traced = is_traced(loss, limits, start)
    with sharing_cores(), progress(None, "training", shown=not traced) as bar:

        def step(search: Search) -> Search:
            bar.update()
            return optimizer.step(loss, limits, search)

        return while_loop(running, step, optimizer.start(limits.clip(start)), traced=traced)


def minimize[L: Differentiable](
    optimizer: Optimizer[L], loss: L, limits: Limits, start: Array
) -> Outcome:
    """Where `run` ends."""
    return run(optimizer, loss, limits, start).outcome


def running(search: Search) -> Array:
    return on_host(search.status) == Status.RUNNING.value
