"""`fit`: local searches from one start or several, and from where their residuals point."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_eager, is_traced, on_host
from fvgp_jax._base.control import map_rows
from fvgp_jax._base.pytrees import stack_trees, take
from fvgp_jax.data.data import Data
from fvgp_jax.data.inputs import require_count
from fvgp_jax.inference.problem import check_problem, read_params
from fvgp_jax.model.model import Model
from fvgp_jax.optimize import implicit
from fvgp_jax.optimize.first_order import Optax
from fvgp_jax.optimize.lbfgs import LBFGS
from fvgp_jax.optimize.multistart import BestOf, best_index, spread_starts
from fvgp_jax.optimize.search import Limits, Optimizer, Outcome
from fvgp_jax.optimize.space import Space
from fvgp_jax.parameters.trees import Params, merged
from fvgp_jax.training.defaults import resolve
from fvgp_jax.training.moving import with_inputs_learned
from fvgp_jax.training.objective import Fit, loss_of, result
from fvgp_jax.training.outliers import start_with_features
from fvgp_jax.training.priors import LogPrior, ParameterPrior, Priors
from fvgp_jax.training.retries import RETRIES, Retries
from fvgp_jax.training.settling import settle
from fvgp_jax.training.warm_start import coarse_start, warm_start


def fit(
    model: Model,
    data: Data,
    *,
    params: Params = None,
    bounds: Any = None,
    fixed: Any = None,
    priors: Priors = True,
    log_prior: LogPrior | None = None,
    optimizer: Any = None,
    starts: int | list[Params] = 1,
    retries: int = RETRIES,
    max_steps: int = 1000,
    tolerance: float = 1e-5,
) -> Fit:
    """Maximise the log marginal likelihood plus the log prior of the parameters.

    Works under jit and vmap, where it is one compiled loop, and under grad, by the implicit
    function theorem.

    Args:
        model, data: The problem. Built-in pieces take start values and bounds from the data.
        params: Start values for the entries named. Your own functions need them. One number
            for `lengthscale` asks for a single length scale that all columns share.
        bounds: `Bounds(low, high)` for the entries named. Here and in `params` and `fixed`, a name
            such as `"trend.variance"` reaches into a term.
        fixed: Entries to freeze: names (`["mean", "trend.variance"]`), which keep their start
            values, or a dict of values (`{"mean": 0.0}`).
        priors: True for the pieces' weak default priors, False for none, or a dict of numpyro
            distributions, which replace the defaults of the entries named.
        log_prior: A scalar function of params, in natural units. It replaces the defaults of the
            entries that it reads.
        optimizer: An optax optimiser to use in place of bounded L-BFGS. It sees a pytree like
            `params`.
        starts: A number of starts, of which all but the first are spread evenly around it,
            or a list of overrides of `params`, one per start. The best result is returned.
        retries: The most further searches, from where the residuals or a collapsed scale suggest.
            With 0, the result is the optimum nearest to a start.
        max_steps: The most evaluations of the likelihood per start, with its retries.
        tolerance: Stop when no step would gain more than this much log-likelihood.
    """
    listed = starts if isinstance(starts, list | tuple) and starts else [None]
    count = 1 if listed is starts else require_count(starts, "starts")
    params = read_params(check_problem(model, data), params, data)
    first, *others = (merged(params, read_params(model, s, data, "starts")) for s in listed)
    parameters = resolve(model, data, first, bounds, fixed, priors)
    loss = loss_of(parameters, model, data, priors, log_prior).for_search()
    Limits.of(loss.space, tolerance, max_steps)  # refuse bad ones before any work is done
    own = None if optimizer is None else Optax.of(optimizer, loss.space)
    again = Retries.of(parameters, loss, retries)
    warm = with_inputs_learned(warm_start(loss, data, own, max_steps, again), max_steps)
    warm = coarse_start(warm, data, max_steps)
    loss, rows = warm.loss, warm.loss.objective.data

    def search(problem: Retries, rule: Optimizer, points: Array) -> Outcome:
        limits = Limits.of(problem.loss.space, tolerance, max_steps - warm.steps)
        return implicit.solve(BestOf(rule), problem.loss, limits, points, problem)

    def listed_start(params: Params) -> Retries:
        """It has the space and the priors that it would have as `params`, and no data yet."""
        tree = resolve(model, data, params, bounds, fixed, priors)
        space = Space.of(tree, data.x.dtype)
        prior = ParameterPrior.of(tree, space, priors, log_prior)
        objective = replace(loss.objective, prior=prior, data=None)
        return Retries.of(tree, replace(loss, objective=objective, space=space), retries)

    def rule_in(space: Space) -> Optimizer:
        return LBFGS() if optimizer is None else Optax.of(optimizer, space)

    def from_its_start(problem: Retries) -> Outcome:
        space, problem = problem.loss.space, replace(problem, loss=problem.loss.with_data(rows))
        return search(problem, rule_in(space), spread_starts(space, 1))

    problem, ended = replace(again, loss=loss), None
    if others:
        problems = list(map(listed_start, [first, *others]))
        traced = loss.is_traced() or is_traced(problems)
        problem, ended = _best_problem(from_its_start, problems, tolerance, traced=traced)
        problem = replace(problem, loss=problem.loss.with_data(rows))
        warm = warm._replace(loss=problem.loss, optimizer=rule_in(problem.loss.space))
    elif count > 1 or not warm.steps:  # else a warm start has been made
        ended = search(problem, warm.optimizer, spread_starts(loss.space, count))
    elif warm.planned_at is None:  # by a coarser solver, which has left the retries to this one
        ended = on_host(search(problem, warm.optimizer, warm.point[None]))
    limits = Limits.of(warm.loss.space, tolerance, max(max_steps - warm.steps, 1))
    warm, outcome = settle(warm, ended, data, partial(problem.search_alone, warm.optimizer), limits)
    if retries and is_eager() and (left := limits.max_steps - outcome.steps) > 0:
        start = start_with_features(fit, model, data, bounds, warm.loss, outcome.point)
        if start is not None:
            afresh = warm.loss.with_data(warm.loss.objective.data)  # without the sites so far
            limits = limits._replace(max_steps=np.asarray(left))
            other = on_host(problem.search_alone(rule_in(afresh.space), afresh, limits, start))
            better = other if other.loss < outcome.loss else outcome
            outcome = better._replace(steps=outcome.steps + other.steps)
    return warm.finished(result(warm.loss, outcome, data))


def _best_problem(
    search: Callable[[Retries], Outcome], problems: list[Retries], tolerance: float, *, traced: bool
) -> tuple[Retries, Outcome]:
    if not traced:
        ended = [on_host(search(problem)) for problem in problems]
        summed = stack_trees([outcome._replace(point=np.zeros(0)) for outcome in ended])
        i = best_index(summed, tolerance)
        return problems[i], ended[i]._replace(steps=summed.steps.sum(dtype=np.int32))
    if len({jax.tree.structure(problem) for problem in problems}) > 1:
        raise ValueError(
            "Under jit or vmap, and in fit_many, all starts must give a parameter the same shape. "
            "Pass one length scale in all of them, or one per column in all."
        )
    stacked = jax.tree.map(jax.numpy.asarray, stack_trees(problems))
    outcomes = map_rows(search, stacked, traced=True)
    problem, best = take((stacked, outcomes), best_index(outcomes, tolerance))
    return problem, best._replace(steps=outcomes.steps.sum(dtype=np.int32))
