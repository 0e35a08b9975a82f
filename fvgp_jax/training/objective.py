"""What training maximises, and the result that it returns."""

import warnings
from collections.abc import Callable
from dataclasses import field
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, on_host
from fvgp_jax._base.limits import points_for, require_memory
from fvgp_jax._base.placement import placed_like
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax._base.snapshots import snapshot
from fvgp_jax.data.data import Data, at_capacity
from fvgp_jax.model.model import Model
from fvgp_jax.optimize.loss import Loss, value_and_gradient
from fvgp_jax.optimize.search import Outcome, Status
from fvgp_jax.optimize.space import Space
from fvgp_jax.parameters.ranges import Bounds
from fvgp_jax.parameters.trees import Params
from fvgp_jax.solvers.likelihood import (
    check_problem,
    compiled_log_likelihood,
    for_solver,
    prepared,
    require_factorized,
    solver_of,
)
from fvgp_jax.training.defaults import resolve

LogPrior: TypeAlias = Callable[[Params], Array]

MEASURED_FROM = 2000  # points; with fewer, even 250 arrays of N × N fit the limit


class ConvergenceWarning(UserWarning):
    """Training stopped before it reached an optimum."""


class Fit(NamedTuple):
    """The result of training. A pytree; under vmap every field has the batch axis.

    Attributes:
        params: The best parameters seen.
        log_likelihood: The log marginal likelihood there, without any prior.
        converged: Whether that is a local optimum, to the tolerance.
        status: Why training stopped, as the number of a `Status`.
        steps: How often the likelihood was evaluated.
        bounds: A `Bounds` whose ends are each a pytree like `params`: the box that was searched.
    """

    params: Params
    log_likelihood: Array
    converged: Array
    status: Array
    steps: Array
    bounds: Bounds


@pytree
class Objective:
    """log p(y | params) + log_prior(params)."""

    model: Model = field(metadata=STATIC)
    log_prior: LogPrior | None = field(metadata=STATIC)
    data: Data

    def prior(self, params: Params) -> Array:
        value = 0.0 if self.log_prior is None else self.log_prior(params)
        if np.shape(value) != ():
            raise ValueError(f"log_prior returned shape {np.shape(value)}. Sum it to a scalar.")
        return value

    def __call__(self, params: Params) -> Array:
        value = compiled_log_likelihood(self.model, params, self.data)
        if self.log_prior is None:
            return value
        return value + jnp.asarray(self.prior(params), value.dtype)


def training_loss(
    model: Model, data: Data, params: Params, bounds: Any, fixed: Any, log_prior: LogPrior | None
) -> Loss:
    """Check the arguments that all training functions share, and pose their problem."""
    parameters = resolve(model, data, params, bounds, fixed)
    space = Space.of(parameters, data.x.dtype)
    start = space.unflatten(space.start)
    model = check_problem(model, data).snapshot(start, data.x)
    data = for_solver(model, prepared(model, start, data))
    data = placed_like(at_capacity(data, space), data)
    loss = Loss(Objective(model, snapshot(log_prior, start), data), space)
    require_room(loss, solver_of(model).max_memory)
    return loss


def require_room(loss: Loss, limit: float) -> None:
    """Refuse a gradient that needs more bytes than the limit, as a kernel of many terms may.

    XLA knows that once it has compiled the gradient, which training is about to need anyway.
    """
    size = len(loss.objective.data.y)
    if size <= MEASURED_FROM or loss.is_traced():
        return
    plan: Any = value_and_gradient.lower(loss, loss.space.lower).compile().memory_analysis()
    advice = (
        "Use a kernel of fewer terms, Model(solver=Vecchia(neighbors=20)), or if you have the "
        f"memory, solver=Exact(max_points={points_for(plan.temp_size_in_bytes)})."
    )
    require_memory(plan.temp_size_in_bytes / 8, "The gradient of this model", advice, limit)


def explain_failure(loss: Loss) -> None:
    """Find and raise the reason why a search failed at its start."""
    objective, space = loss.objective, loss.space
    origin = np.zeros_like(space.lower)
    params = space.params(origin)
    if isinstance(objective, Objective):
        likelihood = compiled_log_likelihood(objective.model, params, objective.data)
        require_factorized(likelihood > -np.inf, objective.model, params, objective.data)
    raise ValueError(
        f"Cannot train: {Status.FAILED.message}, {params}. Check log_prior, and test a kernel "
        "of your own with kernels.check_kernel."
    )


def result(loss: Loss, outcome: Outcome, data: Data) -> Fit:
    """The `Fit` where a search ended, on the data's device. If eager, failure raises or warns."""
    objective, (point, value, status, steps) = loss.objective, outcome
    space = loss.space
    box = Bounds(space.unflatten(space.low), space.unflatten(space.high))
    if is_traced(point, value):
        params = space.params(point)
        likelihood = jnp.where(value < np.inf, -value - objective.prior(params), -np.inf)
        likelihood = likelihood.astype(value.dtype)
        return Fit(params, likelihood, status == Status.CONVERGED, status, steps, box)
    point, value, status = on_host((point, value, status))
    params, why = space.params(point), Status(int(status))
    if why == Status.FAILED:
        explain_failure(loss)
    if why != Status.CONVERGED:
        warnings.warn(f"Training did not converge: {why.message}.", ConvergenceWarning, 3)
    likelihood = (-value - np.asarray(objective.prior(params))).astype(value.dtype)
    return placed_like(
        Fit(params, likelihood, status == Status.CONVERGED, status, steps, box), data
    )
