"""Training with the Vecchia solver: start on a subset, and refresh the neighbours."""

from typing import NamedTuple

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, on_host
from fvgp_jax.data.data import Data, at_capacity
from fvgp_jax.optimize.lbfgs import LBFGS
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.search import Limits, Optimizer, run
from fvgp_jax.solvers import Vecchia
from fvgp_jax.solvers.likelihood import for_solver

_SUBSET = 6000  # conditionals
_REFRESHES, _STEPS = 3, 100  # the most searches, and steps in each


class WarmStart(NamedTuple):
    """A loss with neighbours that suit its optimum; an optimiser and a point close to that."""

    loss: Loss
    optimizer: Optimizer
    point: Array
    steps: int  # that it took


def warm_start(
    loss: Loss, data: Data, optimizer: Optimizer | None = None, max_steps: int = 1000
) -> WarmStart:
    """Search on a subset with L-BFGS, or with `optimizer`, for up to half of `max_steps`.

    Only for the Vecchia solver, on data that the user has not prepared. Else nothing changes.
    """
    model, space, rule = loss.objective.model, loss.space, optimizer or LBFGS()
    solver, point, steps = model.solver, np.zeros(space.lower.shape, space.lower.dtype), 0
    if not isinstance(solver, Vecchia) or data.neighbors is not None:
        return WarmStart(loss, rule, point, steps)
    data = for_solver(model, data)
    metric = solver.metric(model, space.params(point), data)
    for _ in range(_REFRESHES):
        if (allowed := min(_STEPS, max_steps // 2 - steps)) < 1:
            break
        whole = loss.objective.data
        sets, stride = np.asarray(whole.neighbors), max(len(data.y) // _SUBSET, 1)
        kept = np.arange(len(sets)) // solver.chunk(whole) % stride == 0  # whole chunks are skipped
        subset = loss.with_data(whole.unchecked(neighbors=jax.device_put(sets * kept[:, None])))
        search = run(optimizer or LBFGS(), subset, Limits.of(space, 1e-3, allowed), point)
        point, steps = on_host(search.point), steps + int(search.steps)
        rule = optimizer or LBFGS.continuing(search, stride)
        metric, before = solver.metric(model, space.params(point), data), metric
        if np.array_equal(metric, before):
            break
        refreshed = at_capacity(solver.prepare(model, space.params(point), data))
        loss = loss.with_data(jax.device_put(refreshed))
    return WarmStart(loss, rule, point, steps)
