"""The log marginal likelihood."""

from collections import deque

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, on_host
from fvgp_jax._base.placement import placed_like
from fvgp_jax.data.data import Data
from fvgp_jax.inference.failures import require_factorized
from fvgp_jax.inference.gradients import log_density
from fvgp_jax.inference.problem import (
    check_problem,
    for_solver,
    posed,
    prepared,
    read_params,
)
from fvgp_jax.inference.variational import lower_bound
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior
from fvgp_jax.parameters.trees import Params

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
        return log_density(prior, data)
    return lower_bound(prior, data)
