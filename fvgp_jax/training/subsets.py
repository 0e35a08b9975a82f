"""Training with the Vecchia solver: start on a subset, and refresh the neighbours."""

import jax
import numpy as np

from fvgp_jax.data import Data, at_capacity
from fvgp_jax.solvers import Vecchia
from fvgp_jax.tracing import Array
from fvgp_jax.training.lbfgs import LBFGS
from fvgp_jax.training.search import Limits, Loss, run

_SUBSET = 6000  # conditionals
_REFRESHES = 3


def settled(loss: Loss, data: Data) -> tuple[Loss, LBFGS, Array]:
    """The loss with neighbours that suit its optimum; and an optimiser and a start close to that.

    Only for the Vecchia solver, on data that the user has not prepared. Else nothing changes.
    """
    model, space = loss.objective.model, loss.space
    solver, point = model.solver, np.zeros(space.lower.shape, space.lower.dtype)
    optimizer = LBFGS()
    if not isinstance(solver, Vecchia) or data.neighbors is not None:
        return loss, optimizer, point
    metric = solver.metric(model, space.params(point), data)
    for _ in range(_REFRESHES):
        whole = loss.objective.data
        sets, stride = np.asarray(whole.neighbors), max(len(data.y) // _SUBSET, 1)
        kept = np.arange(len(sets)) // solver.chunk(whole) % stride == 0  # whole chunks are skipped
        subset = loss.with_data(whole.unchecked(neighbors=jax.device_put(sets * kept[:, None])))
        search = run(LBFGS(), subset, Limits.of(space, 1e-3, 100), point)
        point, optimizer = search.point, LBFGS.continuing(search, stride)
        metric, before = solver.metric(model, space.params(point), data), metric
        if np.array_equal(metric, before):
            break
        refreshed = at_capacity(solver.prepare(model, space.params(point), data))
        loss = loss.with_data(jax.device_put(refreshed))
    return loss, optimizer, point
