"""`fit`: the nearest optimum of the likelihood, from one start or several."""

from functools import partial
from typing import Any

import jax
import numpy as np

from fvgp_jax.data import Data
from fvgp_jax.inputs import require_count
from fvgp_jax.model import Model
from fvgp_jax.parameters import Params, starts_of
from fvgp_jax.tracing import Array, map_rows, on_host, stack_trees, take
from fvgp_jax.training import implicit
from fvgp_jax.training.defaults import resolve
from fvgp_jax.training.first_order import Optax
from fvgp_jax.training.lbfgs import LBFGS
from fvgp_jax.training.objective import Fit, LogPrior, result, training_loss
from fvgp_jax.training.overrides import merged
from fvgp_jax.training.search import Limits, Loss, Optimizer, minimize
from fvgp_jax.training.space import Space

Outcome = tuple[Array, Array, Array, Array]  # point, loss, status, steps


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
    space = on_host(loss.space)
    if isinstance(starts, list | tuple) and starts:
        own = [resolve(model, data, merged(params, start), bounds, fixed) for start in starts]
        points = stack_trees([space.point(starts_of(parameters)) for parameters in own])
    else:
        points = spread_starts(space, require_count(starts, "starts"))
    rule = LBFGS() if optimizer is None else Optax(optimizer)
    return result(loss, *best_of(rule, loss, limits_of(space, tolerance, max_steps), points))


def limits_of(space: Space, tolerance: float, max_steps: int) -> Limits:
    """Checked stopping rules, with the box of a space."""
    if not tolerance > 0:
        raise ValueError(f"tolerance must be above zero, not {tolerance!r}.")
    steps = np.int32(min(require_count(max_steps, "max_steps"), 2**31 - 1))
    return Limits(space.lower, space.upper, np.asarray(tolerance, space.lower.dtype), steps)


def spread_starts(space: Space, count: int) -> Array:
    """The start, and `count - 1` points that fill a box of ±3 around it evenly: (count, P)."""
    size = len(space.lower)
    ratio = 2.0
    for _ in range(30):  # the generalised golden ratio, whose powers give a low-discrepancy lattice
        ratio = (1 + ratio) ** (1 / (size + 1))
    lattice = (0.5 + np.arange(count)[:, None] * ratio ** -np.arange(1.0, size + 1)) % 1
    return (6 * (lattice - 0.5)).astype(space.lower.dtype)


def best_of(optimizer: Optimizer, loss: Loss, limits: Limits, starts: Array) -> Outcome:
    """Search from each of `starts`, (S, P), and keep the best."""
    if implicit.depends_on_tracers(loss):
        return _differentiable_best_of(optimizer, loss, limits, starts)
    return _best_of(optimizer, loss, limits, starts, traced=False)


def _best_of(
    optimizer: Optimizer, loss: Loss, limits: Limits, starts: Array, traced: bool
) -> Outcome:
    def search_from(start: Array) -> Outcome:
        search = minimize(optimizer, loss, limits, limits.clip(start))
        return search.point, search.loss, search.status, search.steps

    outcomes = map_rows(search_from, starts, traced=traced)
    point, value, status, _ = take(outcomes, outcomes[1].argmin())
    return point, value, status, outcomes[3].sum(dtype=np.int32)


@partial(jax.jit, static_argnames="optimizer")
def _differentiable_best_of(
    optimizer: Optimizer, loss: Loss, limits: Limits, starts: Array
) -> Outcome:
    still = jax.lax.stop_gradient((limits, starts))
    point, *rest = _best_of(optimizer, implicit.detached(loss), *still, traced=True)
    return implicit.attached(loss, limits, point), *rest
