"""The marginal likelihood for Gaussian noise and its gradients, compiled or eager."""

from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from fvgp_jax._base.arrays import Array
from fvgp_jax.data.data import Data
from fvgp_jax.inference.problem import (
    system_of,
)
from fvgp_jax.model.prior import Prior, compiled_unless_eager
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.solvers.exact import solver_of
from fvgp_jax.solvers.prepared import Prepared, plan_of


@compiled_unless_eager
def log_density(prior: Prior, data: Data) -> Array:
    """The log marginal likelihood, without conversion, padding or checks."""
    solver = solver_of(prior.model)
    return solver.log_density(prior, plan_of(data), data.plain().filled(), system_of)


@compiled_unless_eager
def gradient_of(prior: Prior, data: Data) -> tuple[Array, Array]:
    """`log_density`, and its gradient in the flattened params, (P,)."""
    if not isinstance(prior, Tiled):
        value, gradient = jax.value_and_grad(log_density)(prior, data)
        return value, ravel_pytree(gradient)[0]
    return _eager_gradients(prior, data)[:2]


@compiled_unless_eager
def gradients_in_data(prior: Prior, data: Data) -> tuple[Array, Array, Array, Array]:
    """`gradient_of`, and the gradients in y and in the known noise, both (N,)."""
    if isinstance(prior, Tiled):
        return _eager_gradients(prior, data)[:4]

    def of_all(prior: Prior, y: Array, noise: Array) -> Array:
        return log_density(prior, data.unchecked(y=y, noise_variance=noise))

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
    of_both = jax.value_and_grad(lambda both: log_density(both[0], planned(both[1])))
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
