"""For a solver with a plan: start on a part of the likelihood, and plan again as params move."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_eager, on_host
from fvgp_jax._base.placement import placed_like
from fvgp_jax.data.data import Data
from fvgp_jax.inference.problem import for_solver, prepared
from fvgp_jax.model.prior import Prior
from fvgp_jax.optimize.lbfgs import LBFGS
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.multistart import OTHER_OPTIMUM, BestOf
from fvgp_jax.optimize.search import Limits, Optimizer, run
from fvgp_jax.solvers.exact import solver_of
from fvgp_jax.solvers.prepared import Learned, Prepared, plan_of
from fvgp_jax.solvers.protocol import Plan
from fvgp_jax.training.objective import Fit, Steps, loss_in
from fvgp_jax.training.retries import Retries

_REFRESHES, _STEPS = 3, 100  # the most searches, and steps in each
_ROUGHLY = 1e-3  # their tolerance: the optimum of a part is only near that of the whole


class WarmStart(NamedTuple):
    """A loss with a plan that suits its optimum; an optimiser and a point close to that."""

    loss: Loss
    optimizer: Optimizer
    point: Array
    steps: int  # that it took
    planned_at: list[Array] | None = None  # the leaves of the params, if it made the plan
    learned: Learned | None = None  # the plan's own inputs, if it moved them

    def finished(self, found: Fit) -> Fit:
        """The fit of a search that began here, with this one's steps and plan."""
        if not self.steps:
            return found
        steps, planned_at, learned = placed_like(
            (on_host(found.steps) + np.int32(self.steps), self.planned_at, self.learned), found
        )
        return found._replace(steps=steps, planned_at=planned_at, learned=learned)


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
    space, rule = loss.space, optimizer or LBFGS()
    warm = WarmStart(loss, rule, np.zeros(space.lower.shape, space.lower.dtype), 0)
    if plan_of(loss.objective.data) is None or plan_of(data) is not None or not is_eager():
        return warm
    model, solver = loss.objective.model, solver_of(loss.objective.model)
    data, retries = for_solver(model, data), retries if retries and retries.most else None

    def key_at(point: Array) -> Array:
        return solver.plan_key(Prior(model, space.params(point)), data.x, data.valid)

    def replanned(warm: WarmStart) -> WarmStart:
        params = space.params(warm.point)
        plan = plan_of(prepared(model, params, data).padded(len(loss.objective.data.y)))
        return warm._replace(loss=with_plan(loss, plan), planned_at=jax.tree.leaves(params))

    key, resumed = key_at(warm.point), rule  # a new plan keeps the curvature
    warm = warm._replace(planned_at=jax.tree.leaves(space.unflatten(space.start)))
    for _ in range(_REFRESHES + (retries is not None)):
        thinned = solver.thinned(plan_of(warm.loss.objective.data), data.x)
        if thinned is None or warm.steps >= max_steps // 2:
            break
        part, factor = with_plan(loss, thinned[0]), thinned[1]
        limits = Limits.of(space, _ROUGHLY, min(_STEPS, max_steps // 2 - warm.steps))
        search = run(resumed, part, limits, warm.point)
        resumed, informed = (optimizer or LBFGS.continuing(search, n) for n in (1, factor))
        steps = warm.steps + int(search.steps)
        warm = warm._replace(optimizer=informed, point=np.asarray(search.point), steps=steps)
        before, key = key, key_at(warm.point)
        if has_moved := not solver.alike(key, before):
            warm = replanned(warm)
        if retries is not None:  # once, and the residuals are those of all the data
            limits = Limits.of(space, _ROUGHLY, max(max_steps // 2 - warm.steps, 1))
            again = BestOf(rule).after(
                search.outcome, part, limits, replace(retries, loss=warm.loss)
            )
            warm, retries = warm._replace(steps=warm.steps + int(again.steps)), None
            if again.loss < search.loss - OTHER_OPTIMUM:
                warm, has_moved = warm._replace(optimizer=rule, point=np.asarray(again.point)), True
                resumed = rule
        if not has_moved:
            break
    return warm


def coarse_start(warm: WarmStart, data: Data, max_steps: int) -> WarmStart:
    """With a likelihood and L-BFGS, first search with the `coarser` solver, if there is one.

    Each evaluation takes several factorisations, and noisy sites hide what a low rank leaves out.
    """
    loss, model = warm.loss, warm.loss.objective.model
    solver = solver_of(model).coarser(len(data.y))
    if not (solver and model.likelihood and isinstance(warm.optimizer, LBFGS) and is_eager()):
        return warm
    coarse = loss_in(
        loss.space, replace(model, solver=solver), data, loss.objective.prior, Steps.FEW
    )
    found = warm_start(coarse.for_search(), data, None, max_steps)
    return warm._replace(optimizer=found.optimizer, point=found.point, steps=found.steps)


def with_plan(loss: Loss, plan: Plan) -> Loss:
    """The same loss with another plan for its data."""
    return loss.with_data(Prepared.of(loss.objective.data, jax.device_put(plan)))
