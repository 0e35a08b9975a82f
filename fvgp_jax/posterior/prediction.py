"""`condition` a model on data, then `predict`."""

from dataclasses import field
from functools import partial
from typing import Any, NamedTuple

import jax

from fvgp_jax import inputs
from fvgp_jax.blocks import map_points
from fvgp_jax.data import Data, at_capacity
from fvgp_jax.model import Model
from fvgp_jax.padding import capacity, pad_rows
from fvgp_jax.parameters import Params, as_params
from fvgp_jax.solvers.likelihood import check_problem, log_likelihood, require_factorized, solver_of
from fvgp_jax.tracing import (
    STATIC,
    Array,
    following,
    is_traced,
    namespace,
    on_host,
    placed_like,
    pytree,
)


@pytree
class Posterior:
    """A model conditioned on data. A pytree: it passes into and out of jit and vmap.

    Attributes:
        model, params, data: What `condition` was given.
        state: The solver's factorisation.
    """

    model: Model = field(metadata=STATIC)
    params: Params
    data: Data
    state: Any

    @property
    def log_likelihood(self) -> Array:
        """The log marginal likelihood; -inf if the factorisation failed under a transform."""
        if hasattr(self.state, "log_likelihood"):
            return self.state.log_likelihood
        return log_likelihood(self.model, self.params, self.data)

    @property
    def jitter(self) -> Array:
        """The most variance that was added to a point's noise to keep the matrix factorisable."""
        return self.state.jitter


def require_posterior(post: Posterior) -> None:
    """Refuse anything but one posterior whose precision is available."""
    if not isinstance(post, Posterior):
        raise TypeError(
            f"post must come from condition(model, params, data), not be a {type(post).__name__}."
        )
    check_problem(post.model, post.data)


def new_inputs(post: Posterior, x_new: Any) -> Array:
    """Prediction points as (M, D), checked against the data."""
    require_posterior(post)
    return inputs.as_new_inputs(x_new, post.data.x, post.data.columns)


class Prediction(NamedTuple):
    """A mean and a variance for each point, both (M,)."""

    mean: Array
    variance: Array

    @property
    def std(self) -> Array:
        """The standard deviation, (M,)."""
        return namespace(self.variance).sqrt(self.variance)


def condition(model: Model, params: Params, data: Data) -> Posterior:
    """The posterior of `model` at fixed `params`, given `data`."""
    check_problem(model, data)
    params = as_params(params, data.x.dtype)
    state = _condition(model, params, at_capacity(data, params))
    require_factorized(state.usable, model, params, data)
    return Posterior(model, following(params, data), data, state)


@partial(jax.jit, static_argnames="model")
def _condition(model: Model, params: Params, data: Data) -> Any:
    return solver_of(model).condition(model, params, data)


def predict(
    post: Posterior, x_new: Any, *, with_noise: bool = False, noise_variance: Any = None
) -> Prediction:
    """The posterior mean and variance at `x_new`, (M, D), each (M,). Memory is linear in M.

    Args:
        post: From `condition`.
        x_new: (M, D); (M,) if D is 1; (D,) for one point.
        with_noise: Add the model's noise, to predict a new measurement and not the function.
        noise_variance: Known noise of the new measurements to add, (M,) or one number.
    """
    x = new_inputs(post, x_new)
    if with_noise and post.model.noise is None and noise_variance is None:
        raise ValueError(
            "with_noise adds the model's noise, but this model has noise=None. Give the new "
            "measurements' own with noise_variance=."
        )
    block = partial(_predict, post.model, post.params, post.state, with_noise=bool(with_noise))
    prediction = map_points(
        block, x, solver_of(post.model).width(len(post.data.y)), (post.params, post.state)
    )
    if noise_variance is None:
        return prediction
    known = inputs.as_per_point(noise_variance, "noise_variance", x, x.dtype, scalar=True)
    inputs.require_non_negative(known, "noise_variance")
    return prediction._replace(variance=prediction.variance + known)


@partial(jax.jit, static_argnames=("model", "with_noise"))
def _predict(model: Model, params: Params, state: Any, x: Array, with_noise: bool) -> Prediction:
    mean, variance = solver_of(model).moments(model, params, state, x)
    return Prediction(mean, variance + model.noise_at(params, x) if with_noise else variance)


def covariance(post: Posterior, x_new: Any) -> Array:
    """The posterior covariance of the function at `x_new`: (M, D) to (M, M), without noise."""
    x = new_inputs(post, x_new)
    if is_traced(x, post) or len(x) == 0:
        return _covariance(post.model, post.params, post.state, x)
    padded = pad_rows(x, capacity(len(x)), repeat=True)
    matrix = on_host(_covariance(post.model, post.params, post.state, padded))
    return placed_like(matrix[: len(x), : len(x)], post.state)


@partial(jax.jit, static_argnames="model")
def _covariance(model: Model, params: Params, state: Any, x: Array) -> Array:
    return solver_of(model).covariance(model, params, state, x)
