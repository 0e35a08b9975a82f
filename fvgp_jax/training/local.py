"""`fit`: the nearest optimum of the likelihood, from one start or several."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fvgp_jax.data import Data
from fvgp_jax.inputs import require_count
from fvgp_jax.model import Model
from fvgp_jax.parameters import Params, starts_of
from fvgp_jax.tracing import Array, is_traced, map_rows, stack_trees, take
from fvgp_jax.training import implicit
from fvgp_jax.training.batched import minimize_batchable
from fvgp_jax.training.defaults import resolve
from fvgp_jax.training.first_order import Optax
from fvgp_jax.training.objective import Fit, LogPrior, result, training_loss
from fvgp_jax.training.overrides import merged
from fvgp_jax.training.search import Limits, Loss, Optimizer, Outcome, Status, minimize
from fvgp_jax.training.space import Space
from fvgp_jax.training.subsets import settled


def fit(
    model: Model,
    data: Data,
    *,
    params: Params = None,
    bounds: Any = None,
    fixed: Any = None,
    log_prior: LogPrior | None = None,
    optimizer: Any = None,
    starts: int | list[Params] = 1,
    max_steps: int = 1000,
    tolerance: float = 1e-5,
) -> Fit:
    """Maximise the log marginal likelihood, plus `log_prior(params)` if given.

    Works under jit and vmap, where it is one compiled loop, and under grad, by the implicit
    function theorem.

    Args:
        model, data: The problem. Built-in pieces take start values and bounds from the data.
        params: Start values for the entries named. Your own functions need them. One number
            for `lengthscale` asks for a single length scale that all columns share.
        bounds: `Bounds(low, high)` for the entries named.
        fixed: Entries to freeze: names (`["mean", "trend.variance"]`), which keep their start
            values, or a dict of values (`{"mean": 0.0}`).
        log_prior: A scalar function of params, in natural units.
        optimizer: An optax optimiser to use in place of bounded L-BFGS.
        starts: A number of starts, of which all but the first are spread evenly around it,
            or a list of overrides of `params`, one per start. The best result is returned.
        max_steps: The most evaluations of the likelihood per start.
        tolerance: Stop when no step would gain more than this much log-likelihood.
    """
    loss = training_loss(model, data, params, bounds, fixed, log_prior)
    space = loss.space
    if isinstance(starts, list | tuple) and starts:
        own = [resolve(model, data, merged(params, start), bounds, fixed) for start in starts]
        points = stack_trees([space.point(starts_of(parameters)) for parameters in own])
    else:
        points = spread_starts(space, require_count(starts, "starts"))
    loss, lbfgs, nearer = settled(loss, data)
    if len(points) == 1 and not isinstance(starts, list | tuple):
        points = nearer[None]
    rule = lbfgs if optimizer is None else Optax(optimizer)
    limits = Limits.of(space, tolerance, max_steps)
    return result(loss, implicit.solve(BestOf(rule), loss, limits, points))


def spread_starts(space: Space, count: int) -> Array:
    """The start, and `count - 1` points that fill a box of ±3 around it evenly: (count, P)."""
    size = len(space.lower)
    ratio = 2.0
    for _ in range(30):  # the generalised golden ratio, whose powers give a low-discrepancy lattice
        ratio = (1 + ratio) ** (1 / (size + 1))
    lattice = (0.5 + np.arange(count)[:, None] * ratio ** -np.arange(1.0, size + 1)) % 1
    return (6 * (lattice - 0.5)).astype(space.lower.dtype)


@dataclass(frozen=True)
class BestOf:
    """Search from each of several starts, (S, P), and keep the best."""

    optimizer: Optimizer

    def __call__(self, loss: Loss, limits: Limits, starts: Array) -> Outcome:
        traced = is_traced(loss)
        search = partial(minimize_batchable if traced else minimize, self.optimizer, loss, limits)
        outcomes = map_rows(search, starts, traced=traced)
        # Of searches that end at the same optimum, prefer one that knows it.
        unsure = limits.tolerance * (outcomes.status != Status.CONVERGED)
        best = take(outcomes, (outcomes.loss + 100 * unsure).argmin())
        return best._replace(steps=outcomes.steps.sum(dtype=np.int32))
