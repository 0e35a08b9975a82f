"""The last search of a fit, on the plan that its solver settles on near the optimum."""

from dataclasses import replace

import jax
import numpy as np

from fvgp_jax._base.arrays import on_host
from fvgp_jax.data.data import Data
from fvgp_jax.inference.problem import settled
from fvgp_jax.optimize.multistart import BestOf
from fvgp_jax.optimize.search import Limits, Outcome
from fvgp_jax.solvers.prepared import Learned, plan_of
from fvgp_jax.training.retries import Retries
from fvgp_jax.training.warm_start import WarmStart, with_plan

_ROUNDS, _NEAR = 4, 0.5  # the most searches; a plan holds this far off, in the searched coordinates


def settle(
    warm: WarmStart,
    problem: Retries,
    ended: Outcome | None,
    data: Data,
    tolerance: float,
    max_steps: int = 1000,
) -> tuple[WarmStart, Outcome]:
    """Go on from where a search of the problem has `ended`, or else from the warm start.

    The result holds the loss of the last search, and the steps before it. Such a plan may hide
    other optima, so all starts and retries come first.
    """
    plain = warm = warm._replace(loss=problem.loss)
    model, space, size = (
        plain.loss.objective.model,
        plain.loss.space,
        len(plain.loss.objective.data.y),
    )
    left = max_steps - warm.steps
    for _ in range(_ROUNDS if warm.steps else 0):
        point = warm.point if ended is None else np.asarray(ended.point)
        rows = settled(model, params := space.params(point), data) if left > 0 else None
        if ended is not None and (left <= 0 or (rows is None and warm.loss is plain.loss)):
            break
        warm = plain._replace(steps=warm.steps + (0 if ended is None else int(ended.steps)))
        if rows is not None:
            loss = with_plan(plain.loss, plan_of(rows).padded(size))
            learned = Learned(None, Learned.checksum_of(data))
            warm = warm._replace(loss=loss, planned_at=jax.tree.leaves(params), learned=learned)
        limits, alone = Limits.of(space, tolerance, max(left, 1)), replace(problem, most=0)
        ended = on_host(BestOf(warm.optimizer)(warm.loss, limits, point[None], alone))
        left -= int(ended.steps)
        if np.abs(ended.point - point)[space.log].max(initial=0) < _NEAR:
            break
    assert ended is not None
    return warm, ended
