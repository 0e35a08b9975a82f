"""For a solver with a plan: start on a part of the likelihood, and plan again as params move."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_eager
from fvgp_jax.data.data import Data
from fvgp_jax.inference.problem import for_solver, prepared
from fvgp_jax.model.prior import Prior
from fvgp_jax.optimize.lbfgs import LBFGS
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.multistart import OTHER_OPTIMUM, BestOf
from fvgp_jax.optimize.search import Limits, Optimizer, run
from fvgp_jax.solvers.exact import solver_of
from fvgp_jax.solvers.prepared import Prepared, plan_of
from fvgp_jax.training.retries import Retries

_REFRESHES, _STEPS = 3, 100  # the most searches, and steps in each
_ROUGHLY = 1e-3  # their tolerance: the optimum of a part is only near that of the whole


class WarmStart(NamedTuple):
    """A loss with a plan that suits its optimum; an optimiser and a point close to that."""

    loss: Loss
    optimizer: Optimizer
    point: Array
    steps: int  # that it took


def warm_start(
    loss: Loss,
    data: Data,
    optimizer: Optimizer | None = None,
    max_steps: int = 1000,
    retries: Retries | None = None,
) -> WarmStart:
    """Search on a subset with L-BFGS, or with `optimizer`, for up to half of `max_steps`; and from
    where `retries` suggests.

    Without a plan, with one that the user has prepared, or under a transform, nothing changes.
    """
    model, space, rule = loss.objective.model, loss.space, optimizer or LBFGS()
    solver, point, steps = solver_of(model), np.zeros(space.lower.shape, space.lower.dtype), 0
    if plan_of(loss.objective.data) is None or plan_of(data) is not None or not is_eager():
        return WarmStart(loss, rule, point, steps)
    data = for_solver(model, data)
    key = solver.plan_key(Prior(model, space.params(point)), data.x, data.valid)
    for _ in range(_REFRESHES + (retries is not None)):
        whole = loss.objective.data
        allowed, thinned = min(_STEPS, max_steps // 2 - steps), solver.thinned(whole.plan, data.x)
        if allowed < 1 or thinned is None:
            break
        plan, stride = thinned
        part = loss.with_data(Prepared.of(whole, jax.device_put(plan)))
        search = run(optimizer or LBFGS(), part, Limits.of(space, _ROUGHLY, allowed), point)
        point, steps = np.asarray(search.point), steps + int(search.steps)
        rule, prior = (
            optimizer or LBFGS.continuing(search, stride),
            Prior(model, space.params(point)),
        )
        key, before = solver.plan_key(prior, data.x, data.valid), key
        if not np.array_equal(key, before):
            plan = plan_of(prepared(model, prior.params, data).padded(len(whole.y)))
            loss = loss.with_data(Prepared.of(whole, jax.device_put(plan)))
        elif retries is None:
            break
        if retries is not None:  # once, and the residuals are those of all the data
            limits = Limits.of(space, _ROUGHLY, max(max_steps // 2 - steps, 1))
            again = BestOf(optimizer or LBFGS())(
                part, limits, point[None], replace(retries, loss=loss)
            )
            steps, retries = steps + int(again.steps), None
            if again.loss < search.loss - OTHER_OPTIMUM:
                point, rule = np.asarray(again.point), optimizer or LBFGS()
            elif np.array_equal(key, before):
                break
    return WarmStart(loss, rule, point, steps)
