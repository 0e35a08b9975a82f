"""What a posterior says of the function: at new points, of one term, and at left-out data."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from fvgp_jax import means
from fvgp_jax._base.arrays import Array, namespace, on_host
from fvgp_jax._base.pytrees import take
from fvgp_jax.data import inputs
from fvgp_jax.data.data import Data
from fvgp_jax.data.readings import as_readings
from fvgp_jax.inference.posterior import Posterior, Solved, State, planned, solved
from fvgp_jax.inference.problem import system_of
from fvgp_jax.inference.values import Values
from fvgp_jax.kernels.base import as_kernel
from fvgp_jax.likelihoods.base import as_likelihood, require_sizes
from fvgp_jax.likelihoods.family import identity
from fvgp_jax.model.prior import Prior, compiled_unless_eager


class Prediction(NamedTuple):
    """A mean and a variance for each point, both (M,)."""

    mean: jax.Array
    variance: jax.Array

    @property
    def std(self) -> jax.Array:
        """The standard deviation, (M,)."""
        return namespace(self.variance).sqrt(self.variance)

    def log_prob(self, y: Any) -> Array:
        """The log of the normal density at y, (M,), as for `Values`."""
        return Values(identity, {}, *self, np.ones(self.mean.shape, self.mean.dtype)).log_prob(y)


def predict(
    post: Posterior, x_new: Any, *, with_noise: bool = False, noise_variance: Any = None
) -> Prediction:
    """The posterior mean and variance at `x_new`, (M, D), each (M,). Memory is linear in M.

    Args:
        post: From `condition`.
        x_new: (M, D); (M,) if D is 1; (D,) for one point. If the data has T outputs, points
            without an output number are predicted for all of them, as (M, T).
        with_noise: Add the model's noise, to predict a new measurement and not the function.
        noise_variance: Known noise of the new measurements to add, (M,) or one number.
    """
    now = solved(post)
    x, shape = now.queries(x_new)
    if now.prior.model.likelihood and (with_noise or noise_variance is not None):
        raise ValueError(
            "This model has a likelihood, so a new measurement is not the function plus noise. "
            "predict_values gives its distribution."
        )
    if with_noise and now.prior.model.noise is None and noise_variance is None:
        raise ValueError(
            "with_noise adds the model's noise, but this model has noise=None. Give the new "
            "measurements' own with noise_variance=."
        )
    mean, variance = _moments(now.for_predictions(len(x)), x, None, bool(with_noise))
    if noise_variance is not None:
        variance = variance + known_noise(noise_variance, x_new, x, shape, now.data)
    return Prediction(*now.placed((mean.reshape(shape), variance.reshape(shape)), x))


def predict_values(
    post: Posterior,
    x_new: Any,
    *,
    trials: Any = None,
    exposure: Any = None,
    noise_variance: Any = None,
) -> Values:
    """The distribution of a new observation at each point of `x_new`, which is as for `predict`.

    Args:
        trials, exposure, noise_variance: Those of the new observations, as in `Data`: (M,) or one
            number. If the data has trials or an exposure, they must be given.
    """
    now = solved(post)
    (x, shape), model = now.queries(x_new), now.prior.model
    sizes = {"trials": trials, "exposure": exposure}
    sizes = {name: size for name, size in sizes.items() if size is not None}
    require_sizes(model.likelihood, sizes, "predict_values")
    if now.data.exposure is not None and not sizes:
        raise ValueError("The data has an exposure. Pass that of the new counts, as exposure=.")
    if model.likelihood is None and model.noise is None and noise_variance is None:
        raise ValueError(
            "This model has noise=None. Give the new measurements' own with noise_variance=."
        )
    mean, variance = on_host(_moments(now.for_predictions(len(x)), x, None, True))
    if noise_variance is not None:
        variance = variance + known_noise(noise_variance, x_new, x, shape, now.data)
    name, size = next(iter(sizes.items()), ("exposure", 1))
    size = known_noise(size, x_new, x, shape, now.data, name)
    inputs.require_whole_trials(size, name)
    return _values(now, *(part.reshape(shape) for part in (mean, variance, size)))


def _values(now: Solved, *rows: Array) -> Values:
    likelihood = as_likelihood(now.prior.model.likelihood or identity)
    return Values(likelihood, *now.placed((likelihood.own(now.prior.params), *rows)))


def known_noise(
    known: Any,
    x_new: Any,
    x: Array,
    shape: tuple[int, ...],
    data: Data,
    name: str = "noise_variance",
) -> Array:
    """An argument such as `noise_variance`, checked, as one number for each row of x, (M,)."""
    inputs.require_same_order(x_new=x_new, **{name: known})
    if len(shape) > 1:
        known = inputs.as_per_output(known, name, data.schema.outputs)
        if known.shape in (shape, shape[1:]):
            known = namespace(known).broadcast_to(known, shape).ravel()
    known = inputs.as_per_point(known, name, x, x.dtype, scalar=True)
    inputs.require_non_negative(known, name)
    return known


def _moments(now: Solved, x: Array, term: Prior | None, with_noise: bool) -> tuple[Array, Array]:
    part = now.state.factor.as_term(now.prior, term)
    return now.pointwise(moments_at, x, with_noise=with_noise, term=part)


@partial(compiled_unless_eager, static="with_noise")
def moments_at(
    prior: Prior, state: State, x: Array, with_noise: bool = False, term: Any = None
) -> tuple[Array, Array]:
    """`predict` for one block of checked points, or `predict_term` for a factor's `as_term`."""
    shift, variance = state.moments(prior, x, term)
    mean = (term or prior).mean(x) + shift
    return mean, variance + state.noise(prior, x) if with_noise else variance


@compiled_unless_eager
def mean_at(prior: Prior, state: State, x: Array) -> Array:
    """The first of `moments_at` alone, which needs no solve."""
    return prior.mean(x) + state.factor.shift(prior, state.weights, prior.points(x))


def covariance(post: Posterior, x_new: Any) -> jax.Array:
    """The posterior covariance of the function at `x_new`: (M, D) to (M, M), without noise.

    For T outputs at points without an output number, it is (M, T, M, T).
    """
    now = solved(post)
    x, shape = now.queries(x_new)
    advice = "predict gives the variances at any number of points."
    return now.placed(now.jointly(covariance_at, x, advice, axes=2).reshape(*shape, *shape), x)


@compiled_unless_eager
def covariance_at(prior: Prior, state: State, x: Array) -> Array:
    """`covariance` for checked points."""
    matrix, allowance = state.factor.covariance(prior, prior.points(x)), state.allowance
    if allowance is None:
        return matrix
    loadings = allowance.moments(prior, state.factor, state.weights, x)[2]
    return allowance.inflation * matrix + loadings @ loadings.T


def predict_term(post: Posterior, x_new: Any, name: str) -> Prediction:
    """The part of the prediction that one term of a `Sum` kernel explains: (M,) and (M,).

    `name` is the term's, with dots for nested sums. The prior mean is in no term.
    """
    now = solved(post)
    x, shape = now.queries(x_new)
    prior, kernel = now.prior, as_kernel(now.prior.model.kernel).summand(name)
    term = type(prior)(replace(prior.model, kernel=kernel, mean=means.zero), prior.params)
    mean, variance = _moments(now, x, term, False)
    return Prediction(*now.placed((mean.reshape(shape), variance.reshape(shape)), x))


def leave_one_out(post: Posterior) -> Prediction | Values:
    """The prediction of each observation from all the others, noise included: (N,) and (N,).

    In closed form, with the posterior's parameters taken as known. Masked rows are NaN. With a
    likelihood it is the `Values` without the row's own site, whose `log_prob` scores the model.
    Slopes are observations of their own, so a value is predicted with those at its point too.
    """
    solved(post)
    prior, state, data = now = solved(planned(post))
    rows = on_host(as_readings(data, state.size).unlabelled())
    left_out = _left_out(prior, state, rows.padded(state.size))
    mean, variance = take(left_out, slice(len(data.y)))
    if state.approximation is None:
        return Prediction(*now.placed((mean, variance)))
    return _values(now, mean, variance, on_host(data).filled().size)


@compiled_unless_eager
def _left_out(prior: Prior, state: State, data: Data) -> tuple[Array, Array]:
    data, factor, found = state.regression(data).filled(), state.factor, state.approximation
    xp = namespace(data)
    variance = 1 / xp.where(data.valid, factor.inverse_diagonal(prior), math.nan)
    mean = data.y - variance * factor.solve(prior, system_of(prior, data)[1])
    if found is None:
        return mean, variance
    return mean, xp.maximum(variance - 1 / found.precision, found.variance)
