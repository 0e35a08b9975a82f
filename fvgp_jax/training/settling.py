"""The last search of a fit, on the plan that its solver settles on near the optimum."""

from collections.abc import Callable

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, on_host
from fvgp_jax.data.data import Data
from fvgp_jax.inference.problem import settled
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.search import Limits, Outcome
from fvgp_jax.solvers.prepared import Learned, plan_of
from fvgp_jax.training.warm_start import WarmStart, with_plan

_ROUNDS, _NEAR = 4, 0.5  # the most searches; a plan holds this far off, in the searched coordinates


def settle(
    warm: WarmStart,
    ended: Outcome | None,
    data: Data,
    search: Callable[[Loss, Limits, Array], Outcome],
    limits: Limits,
) -> tuple[WarmStart, Outcome]:
    """Go on from where a search of the warm start's loss has `ended`, or else from its point.

    Such a plan may hide other optima, so all starts and retries come first. The outcome has the
    value of the plain loss, so that fits compare alike whether or not they have settled.
    """
    plain, loss, space, left = warm, warm.loss, warm.loss.space, limits.max_steps
    for _ in range(_ROUNDS if warm.steps else 0):
        point = warm.point if ended is None else np.asarray(ended.point)
        params = space.params(point)
        rows = settled(loss.objective.model, params, data) if left > 0 else None
        if ended is not None and (left <= 0 or (rows is None and loss is plain.loss)):
            break
        steps, loss = warm.steps + (0 if ended is None else int(ended.steps)), plain.loss
        warm = plain._replace(steps=steps)
        if rows is not None:
            loss = with_plan(loss, plan_of(rows).padded(len(loss.objective.data.y)))
            learned = Learned(None, Learned.checksum_of(data))
            warm = warm._replace(planned_at=jax.tree.leaves(params), learned=learned)
        ended = on_host(search(loss, limits._replace(max_steps=left), point))
        left = np.asarray(left - ended.steps)
        if np.abs(ended.point - point)[space.log].max(initial=0) < _NEAR:
            break
    assert ended is not None
    if loss is not plain.loss:
        ended = ended._replace(loss=plain.loss.with_gradient(ended.point)[0])
    return warm, ended
