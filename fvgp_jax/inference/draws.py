"""Randomness and the posterior: draws of the function, and predictions over draws of params."""

from functools import partial
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, on_host
from fvgp_jax._base.control import repeat
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.padding import capacity
from fvgp_jax._base.placement import placed_like
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import take
from fvgp_jax._base.threads import sharing_cores
from fvgp_jax.data.data import Data
from fvgp_jax.data.inputs import as_key, require_count
from fvgp_jax.inference.posterior import Posterior, State, condition, solved
from fvgp_jax.inference.prediction import Prediction, covariance_at, mean_at, predict
from fvgp_jax.inference.problem import check_problem
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior, compiled_unless_eager
from fvgp_jax.parameters.trees import as_params
from fvgp_jax.solvers.gaussian import floored_noise
from fvgp_jax.solvers.triangular import cholesky, with_diagonal


def sample(key: Array, post: Posterior, x_new: Any, count: int) -> jax.Array:
    """Joint draws of the function at `x_new`, (M, D), without noise: (count, M).

    It costs M³, or under `Vecchia` M. Points may repeat, and may be those of the data. For T
    outputs at points without an output number, the draws are (count, M, T).
    """
    now, key, count = solved(post), as_key(key), require_count(count, "count")
    x, shape = now.queries(x_new)
    call = f"Making {count:,} draws at {len(x):,} points"
    require_memory(3 * count * capacity(len(x)), call, "Make fewer at a time, with new keys.")
    advice = "sample_function draws at any number of points, and predict gives their variances."
    # Padding repeats the last point, which changes no draw at the others.
    white = on_host(_normal(key, capacity(len(x)), count, x.dtype))
    if now.state.factor.simulates:
        draws = now.jointly(partial(_simulated, key=key, white=white), x, None, axes=1)
    else:
        draws = now.jointly(partial(_draw, white=white), x, advice, axes=1)
    return now.placed(draws.reshape(count, *shape), x)


@jit(static_argnums=(1, 2, 3))
def _normal(key: Array, points: int, count: int, dtype: Any) -> Array:
    white = jax.random.normal(key, (points * count,), dtype)  # a flat shape compiles faster
    return white.reshape(points, count)


@compiled_unless_eager
def _draw(prior: Prior, state: State, x: Array, white: Array) -> Array:
    matrix = covariance_at(prior, state, x)
    # The matrix is a difference of terms as large as the prior, which sets its rounding error.
    variance = prior.variance(prior.points(x))
    floor = floored_noise(variance, 0 * variance) + np.finfo(x.dtype).tiny
    upper = cholesky(with_diagonal(matrix, matrix.diagonal() + floor))
    return mean_at(prior, state, x)[None] + white[: len(x)].T @ upper


@compiled_unless_eager
def _simulated(prior: Prior, state: State, x: Array, key: Array, white: Array) -> Array:
    factor, weights, allowance, white = (
        state.factor,
        state.weights,
        state.allowance,
        white[: len(x)],
    )
    draws = prior.mean(x)[:, None]
    if allowance is not None:
        loadings = allowance.moments(prior, factor, weights, x)[2]
        errors = _normal(jax.random.fold_in(key, 1), loadings.shape[1], white.shape[1], x.dtype)
        draws, white = draws + loadings @ errors, allowance.inflation**0.5 * white
    return (
        draws + factor.simulate(prior, weights, prior.points(x), white, jax.random.fold_in(key, 2))
    ).T


def predict_averaged(
    model: Model, samples: Any, data: Data, x_new: Any, *, with_noise: bool = False
) -> Prediction:
    """The mean and variance at `x_new`, each (M,), averaged over draws of the parameters.

    The variance includes how much the means differ between draws. `samples` comes from
    `sample_params`, or is a params pytree with leading axes (chains, draws).
    """
    draws = on_host(getattr(samples, "params", samples))
    draws = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), draws)

    model = check_problem(model, data).snapshot(as_params(take(draws, 0), data.x.dtype), data.x)

    def at(i: Array | int) -> Prediction:
        post = condition(model, take(draws, i), data)
        return on_host(predict(post, x_new, with_noise=with_noise))

    def include(i: Array, so_far: Prediction) -> Prediction:  # Welford's update
        new, share = at(i), 1 / (i + np.ones((), data.x.dtype))
        apart = new.mean - so_far.mean
        variance = (1 - share) * (so_far.variance + share * apart**2) + share * new.variance
        return Prediction(so_far.mean + share * apart, variance)

    with sharing_cores():
        first, later = at(0), range(1, len(jax.tree.leaves(draws)[0]))
        result = repeat(later, include, first, traced=is_traced(first))
    return placed_like(result, data)
