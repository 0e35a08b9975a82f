"""`fit`: the nearest optimum of the likelihood, from one start or several."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, on_host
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
from fvgp_jax.training.objective import Fit, result, training_loss
from fvgp_jax.training.priors import LogPrior, Priors
from fvgp_jax.training.warm_start import warm_start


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
        max_steps: The most evaluations of the likelihood per start.
        tolerance: Stop when no step would gain more than this much log-likelihood.
    """
    listed = starts if isinstance(starts, list | tuple) and starts else [None]
    count = 1 if listed is starts else require_count(starts, "starts")
    params = read_params(check_problem(model, data), params, data)
    first, *others = (merged(params, read_params(model, s, data, "starts")) for s in listed)
    loss = training_loss(model, data, first, bounds, fixed, log_prior, priors=priors)
    Limits.of(loss.space, tolerance, max_steps)  # refuse bad ones before any work is done
    own = None if optimizer is None else Optax.of(optimizer, loss.space)
    warm = warm_start(loss, data, own, max_steps)

    def search(space: Space, rule: Optimizer, points: Array) -> Outcome:
        limits = Limits.of(space, tolerance, max_steps - warm.steps)
        return implicit.solve(BestOf(rule), replace(warm.loss, space=space), limits, points)

    def from_its_start(space: Space) -> Outcome:
        rule = LBFGS() if optimizer is None else Optax.of(optimizer, space)
        return search(space, rule, spread_starts(space, 1))

    space = loss.space
    if others:  # each has the space that it would have as `params`: its bounds, and its shapes
        spaces = [Space.of(resolve(model, data, p, bounds, fixed), data.x.dtype) for p in others]
        traced = loss.is_traced() or is_traced(spaces)
        space, outcome = _best_space(from_its_start, [space, *spaces], tolerance, traced=traced)
    else:
        points = warm.point[None] if count == 1 else spread_starts(space, count)
        outcome = search(space, warm.optimizer, points)
    outcome = outcome._replace(steps=outcome.steps + np.int32(warm.steps))
    return result(replace(warm.loss, space=space), outcome, data)


def _best_space(
    search: Callable[[Space], Outcome], spaces: list[Space], tolerance: float, *, traced: bool
) -> tuple[Space, Outcome]:
    if not traced:
        ended = [on_host(search(space)) for space in spaces]
        summed = stack_trees([outcome._replace(point=np.zeros(0)) for outcome in ended])
        i = best_index(summed, tolerance)
        return spaces[i], ended[i]._replace(steps=summed.steps.sum(dtype=np.int32))
    if len({jax.tree.structure(space) for space in spaces}) > 1:
        raise ValueError(
            "Under jit or vmap, and in fit_many, all starts must give a parameter the same shape. "
            "Pass one length scale in all of them, or one per column in all."
        )
    stacked = jax.tree.map(jax.numpy.asarray, stack_trees(spaces))
    outcomes = map_rows(search, stacked, traced=True)
    space, best = take((stacked, outcomes), best_index(outcomes, tolerance))
    return space, best._replace(steps=outcomes.steps.sum(dtype=np.int32))
