"""What training maximises, and the result that it returns."""

import enum
import warnings
from dataclasses import field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_eager, is_traced, on_host
from fvgp_jax._base.control import select
from fvgp_jax._base.limits import points_for, require_memory
from fvgp_jax._base.placement import on_cpu, placed_like, replicated
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax._base.threads import cores, in_background, map_on_cores
from fvgp_jax._base.tuning import (
    COMPILED_UP_TO,
    LONG_SEARCH_COMPILED_UP_TO,
    MOST_SHARES,
    UNPADDED_FROM,
)
from fvgp_jax.data.data import Data
from fvgp_jax.data.readings import as_readings
from fvgp_jax.inference.failures import require_factorized
from fvgp_jax.inference.gradients import gradient_of
from fvgp_jax.inference.likelihood import log_likelihood_of
from fvgp_jax.inference.posterior import state_of
from fvgp_jax.inference.problem import (
    check_problem,
    for_compiled,
    for_solver,
    posed,
    prepared,
    runs_eagerly,
)
from fvgp_jax.inference.sites import gaussian
from fvgp_jax.inference.variational import unrefined
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior, lowered
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.optimize.loss import EagerLoss, Loss, value_and_gradient
from fvgp_jax.optimize.search import Outcome, Status
from fvgp_jax.optimize.space import Space
from fvgp_jax.parameters.ranges import Bounds
from fvgp_jax.parameters.trees import Params
from fvgp_jax.solvers.exact import solver_of
from fvgp_jax.solvers.prepared import Learned, Prepared, plan_of
from fvgp_jax.training.bound_loss import BoundLoss
from fvgp_jax.training.defaults import resolve
from fvgp_jax.training.priors import LogPrior, ParameterPrior, Priors

MEASURED_FROM = 2000  # points; with fewer, even 250 arrays of N × N fit the limit


class Steps(enum.Enum):
    """How a method calls the loss, which decides whether compiling for its size pays."""

    FEW = enum.auto()
    THOUSANDS = enum.auto()
    COMPILED = enum.auto()  # inside a compiled loop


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
        log_posterior: What was maximised: `log_likelihood` plus the log prior, up to a constant.
        prior_spread: What `condition` needs to know of the priors and the bounds.
        column_checksums: Of the data's column names, so that `condition` notices another order.
        planned_at: The leaves of the params for which a solver last chose its neighbours or points,
            if it did. `condition` makes the same choice.
        learned: The inducing points if it moved them, or a mark if it merged near rows. On the same
            inputs, `condition` does likewise.
    """

    params: Params
    log_likelihood: Array
    converged: Array
    status: Array
    steps: Array
    bounds: Bounds
    log_posterior: Array
    prior_spread: list[Array]
    column_checksums: Array
    planned_at: list[Array] | None = None
    learned: Learned | None = None


@pytree
class Objective:
    """log p(y | params) + log p(params)."""

    model: Model = field(metadata=STATIC)
    prior: ParameterPrior | None
    data: Data

    def __call__(self, params: Params) -> Array:
        value = log_likelihood_of(Prior(self.model, params), self.data)
        return value + self.log_prior(params).astype(value.dtype)

    def log_prior(self, params: Params) -> Array:
        return np.zeros(()) if self.prior is None else self.prior(params)

    def value(self, params: Params) -> Array:
        """The objective, for a model and data that `runs_eagerly` allows."""
        value = log_likelihood_of(Tiled(self.model, params), self.data)
        return value + self.log_prior(params).astype(value.dtype)

    def with_gradient(self, params: Params) -> tuple[Array, Array]:
        """`value`, and its gradient in the flattened params, (P,)."""
        return self.plus_prior(params, *gradient_of(Tiled(self.model, params), self.data))

    def plus_prior(self, params: Params, value: Array, gradient: Array) -> tuple[Array, Array]:
        """The objective and its gradient, from those of the likelihood."""
        if self.prior is None:
            return value, gradient
        more, slope = self.prior.with_gradient(params)
        return value + more.astype(value.dtype), gradient + slope


@pytree
class SharedLoss(Loss):
    """A loss whose eager gradient the cores share, since XLA runs a loop of small steps on one."""

    @cached_property
    def shares(self) -> list[Loss]:
        data, most = self.objective.data, min(cores(), MOST_SHARES)
        plans = solver_of(self.objective.model).shared_out(plan_of(data), most)
        return [self.with_data(Prepared.of(data, placed_like(plan, data))) for plan in plans]

    def with_gradient(self, point: Array) -> tuple[Array, Array]:
        if not is_eager():
            return super().with_gradient(point)
        parts = map_on_cores(lambda share: on_host(value_and_gradient(share, point)), self.shares)
        value, gradient = (np.mean(part, axis=0) for part in zip(*parts, strict=True))
        return np.asarray(value), gradient * np.isfinite(value)


def regression_at(loss: Loss, point: Array) -> tuple[Prior, Data]:
    """The Gaussian problem at a point: the loss's own, or the regression on its sites."""
    prior, data = prior_at(loss, point), loss.objective.data
    if prior.model.likelihood is None:
        return prior, data
    solve = loss.approximation if isinstance(loss, BoundLoss) and is_eager() else unrefined
    return gaussian(prior), solve(prior, data).regression(data)


def prior_at(loss: Loss, point: Array) -> Prior:
    """The prior at a point of the loss's space, in the form that its algebra takes in this call."""
    in_place = isinstance(loss, EagerLoss) or (isinstance(loss, BoundLoss) and loss.in_place)
    kind = Tiled if in_place and is_eager() else Prior
    return kind(loss.objective.model, loss.space.params(point))


def training_loss(
    model: Model,
    data: Data,
    params: Params,
    bounds: Any,
    fixed: Any,
    log_prior: LogPrior | None,
    steps: Steps = Steps.FEW,
    *,
    priors: Priors = False,
) -> Loss:
    """Check the arguments that all training functions share, and pose their problem."""
    parameters = resolve(model, data, params, bounds, fixed, priors)
    return loss_of(parameters, model, data, priors, log_prior, steps)


def loss_of(
    parameters: PyTree,
    model: Model,
    data: Data,
    priors: Priors,
    log_prior: LogPrior | None,
    steps: Steps = Steps.FEW,
    *,
    density: bool = False,
) -> Loss:
    """`training_loss` for a tree of `Parameter`s from `resolve`.

    With `density`, the loss is minus the log density of the searched coordinates, for a sampler.
    """
    checked = check_problem(model, data, compiled=steps is Steps.COMPILED)
    space = Space.of(parameters, data.x.dtype)
    model = checked.snapshot(space.unflatten(space.start), data.x)
    prior = ParameterPrior.of(parameters, space, priors, log_prior, density)
    return loss_in(space, model, data, prior, steps)


def loss_in(
    space: Space, model: Model, data: Data, prior: ParameterPrior | None, steps: Steps
) -> Loss:
    """The loss of a checked problem."""
    compiled = steps is Steps.COMPILED
    above = COMPILED_UP_TO if steps is Steps.FEW else LONG_SEARCH_COMPILED_UP_TO
    data = for_solver(model, prepared(model, space.unflatten(space.start), as_readings(data)))
    if not compiled and runs_eagerly(model, len(data.y), data, above=above):
        return in_place(Objective(model, prior, on_host(data.unlabelled())), space)
    as_it_is = compiled and len(data.y) >= UNPADDED_FROM
    rows = replicated(data.unlabelled()) if as_it_is else for_compiled(model, data)
    solver, objective = solver_of(model), Objective(model, prior, placed_like(rows, data))
    if model.likelihood is not None:
        return BoundLoss(objective, space, in_place=False)
    if compiled or not (len(data.y) > MEASURED_FROM and is_eager() and on_cpu(data)):
        return _with_room(Loss(objective, space), solver.max_memory)
    # The retries and conditioning will factorise, which compiles while the gradient is traced.
    start = Prior(model, space.params(0 * space.lower))
    with in_background(lowered(state_of, start, objective.data).compile):
        return _with_room(SharedLoss(objective, space), solver.max_memory)


def in_place(objective: Objective, space: Space) -> Loss:
    """The loss whose algebra is NumPy's in an eager call."""
    if objective.model.likelihood is None:
        return EagerLoss(objective, space)
    return BoundLoss(objective, space, in_place=True)


def _with_room(loss: Loss, limit: float) -> Loss:
    """Refuse a gradient that needs more bytes than the limit, as a kernel of many terms may.

    XLA knows that once it has compiled the gradient, which training is about to need anyway.
    """
    size = len(loss.objective.data.y)
    if size <= MEASURED_FROM or loss.is_traced():
        return loss
    part = loss.shares[0] if isinstance(loss, SharedLoss) else loss
    plan: Any = value_and_gradient.lower(part, loss.space.lower).compile().memory_analysis()
    advice = (
        "Use a kernel of fewer terms, Model(solver=Vecchia(neighbors=20)), or if you have the "
        f"memory, solver=Exact(max_points={points_for(plan.temp_size_in_bytes)})."
    )
    require_memory(plan.temp_size_in_bytes / 8, "The gradient of this model", advice, limit)
    return loss


def explain_failure(loss: Loss) -> None:
    """Find and raise the reason why a search failed at its start."""
    objective, space = loss.objective, loss.space
    origin = np.zeros_like(space.lower)
    params = space.params(origin)
    if isinstance(objective, Objective):
        likelihood = log_likelihood_of(*posed(objective.model, params, objective.data))
        require_factorized(likelihood > -np.inf, objective.model, params, objective.data)
    raise ValueError(
        f"Cannot train: {Status.FAILED.message}, {params}. Check log_prior, and test a kernel "
        "of your own with kernels.check_kernel."
    )


def result(loss: Loss, outcome: Outcome, data: Data) -> Fit:
    """The `Fit` where a search ended, on the data's device. If eager, failure raises or warns."""
    objective, space, (point, value, status, steps) = loss.objective, loss.space, on_host(outcome)
    traced = is_traced(point, value)
    if not traced and (why := Status(int(status))) != Status.CONVERGED:
        if why == Status.FAILED:
            explain_failure(loss)
        warnings.warn(f"Training did not converge: {why.message}.", ConvergenceWarning, 3)
    params, box = space.params(point), Bounds(*map(space.unflatten, (space.low, space.high)))
    likelihood = select(value < np.inf, -value - objective.log_prior(params), -value)
    found = Fit(
        params,
        likelihood.astype(value.dtype),
        status == Status.CONVERGED,
        status,
        steps,
        box,
        -value,
        objective.prior.spread(space, point),
        data.schema.checksums(data.x.shape[1]),
    )
    return found if traced else placed_like(found, data)
