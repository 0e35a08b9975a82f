"""The log marginal likelihood."""

from collections import deque
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from fvgp_jax._base.arrays import Array, is_traced, on_host
from fvgp_jax._base.placement import placed_like
from fvgp_jax.data.data import Data
from fvgp_jax.inference.failures import require_factorized
from fvgp_jax.inference.problem import (
    check_problem,
    for_solver,
    posed,
    prepared,
    read_params,
    system_of,
)
from fvgp_jax.inference.variational import lower_bound
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior, compiled_unless_eager
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.parameters.trees import Params
from fvgp_jax.solvers.exact import solver_of
from fvgp_jax.solvers.prepared import Prepared, plan_of

# The latest models that `log_likelihood` has checked: a check takes as long as twenty small calls.
_checked: deque[Model] = deque(maxlen=16)


def log_likelihood(model: Model, params: Params, data: Data) -> jax.Array:
    """log p(y | x, params), a scalar.

    For a model with a `likelihood`, or with `Inducing`, it is a variational lower bound.
    Differentiable, to any order and in either mode, in `params`, in the data, and in values that
    the model's functions close over. If the covariance matrix cannot be factorised, the result
    is -inf with a zero gradient under a transform, and an exception outside one.
    """
    model = check_problem(model, data)
    params = read_params(model, params, data)
    if model not in tuple(_checked) and not is_traced(params, data):
        model.snapshot(params, data.x)  # refuses a function that tiles and padding would change
        _checked.append(model)
    arguments = posed(model, params, prepared(model, params, data))
    value = on_host(log_likelihood_of(*for_solver(model, arguments)))
    require_factorized(value > -np.inf, model, params, data)
    return placed_like(value, (data, params))


def log_likelihood_of(prior: Prior, data: Data) -> Array:
    """`log_likelihood` without conversion, padding or checks."""
    if prior.model.likelihood is None:
        return _log_density(prior, data)
    return lower_bound(_log_density, prior, data)


@compiled_unless_eager
def _log_density(prior: Prior, data: Data) -> Array:
    solver = solver_of(prior.model)
    return solver.log_density(prior, plan_of(data), data.plain().filled(), system_of)


@compiled_unless_eager
def gradient_of(prior: Prior, data: Data) -> tuple[Array, Array]:
    """For Gaussian noise: `log_likelihood_of`, and its gradient in the flattened params, (P,)."""
    if not isinstance(prior, Tiled):
        value, gradient = jax.value_and_grad(log_likelihood_of)(prior, data)
        return value, ravel_pytree(gradient)[0]
    return _eager_gradients(prior, data)[:2]


@compiled_unless_eager
def gradients_in_data(prior: Prior, data: Data) -> tuple[Array, Array, Array, Array]:
    """`gradient_of`, and the gradients in y and in the known noise, both (N,)."""
    if isinstance(prior, Tiled):
        return _eager_gradients(prior, data)[:4]

    def of_all(prior: Prior, y: Array, noise: Array) -> Array:
        return log_likelihood_of(prior, data.unchecked(y=y, noise_variance=noise))

    value, (d_prior, *others) = jax.value_and_grad(of_all, (0, 1, 2))(
        prior, data.y, data.noise_variance
    )
    return value, ravel_pytree(d_prior)[0], others[0], others[1]


@compiled_unless_eager
def gradients_with(prior: Prior, data: Data, inputs: Array) -> tuple[Array, Array, Array]:
    """`gradient_of` for the solver's `plan_with` these inputs, (M, D), and the gradient in them."""

    def planned(inputs: Array) -> Data:
        return Prepared.of(data, solver_of(prior.model).plan_with(inputs, len(data.y)))

    if isinstance(prior, Tiled):
        value, d_params, _, _, d_inputs = _eager_gradients(prior, planned(inputs))
        return value, d_params, d_inputs
    of_both = jax.value_and_grad(lambda both: log_likelihood_of(both[0], planned(both[1])))
    value, (d_prior, d_inputs) = of_both((prior, inputs))
    return value, ravel_pytree(d_prior)[0], d_inputs


def _eager_gradients(prior: Tiled, data: Data) -> Any:
    plan, data = plan_of(data), data.plain().filled()
    solver, system = solver_of(prior.model), (plan, *system_of(prior, data))
    value, d_params, d_sites, d_residual, *more = solver.log_density_and_gradient(prior, *system)
    if value == -np.inf:
        size = sum(map(np.size, jax.tree.leaves(prior.params)))
        return value, np.zeros(size, value.dtype), d_residual, d_sites.noise, *more
    weights = {"mean": -d_residual, "noise": d_sites.noise}
    if prior.model.features is not None:
        weights["features"] = d_sites.points
    return value, d_params + prior.pull_rows(data.x, **weights), d_residual, d_sites.noise, *more
