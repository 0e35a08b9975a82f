"""Randomness and the posterior: draws of the function, and predictions over draws of params."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, on_host
from fvgp_jax._base.control import repeat
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.padding import capacity
from fvgp_jax._base.placement import placed_like
from fvgp_jax._base.pytrees import take
from fvgp_jax._base.threads import sharing_cores
from fvgp_jax.data.data import Data
from fvgp_jax.data.inputs import as_key, require_count
from fvgp_jax.inference.prediction import (
    Posterior,
    Prediction,
    condition,
    jointly,
    predict,
    solved,
)
from fvgp_jax.model.model import Model
from fvgp_jax.parameters.trees import Params, as_params
from fvgp_jax.solvers import dense, solver_of
from fvgp_jax.solvers.likelihood import check_problem


def sample(key: Array, post: Posterior, x_new: Any, count: int) -> Array:
    """Joint draws of the function at `x_new`, (M, D), without noise: (count, M).

    It costs M³. Points may repeat, and may be those of the data. For T outputs at points without
    an output number, the draws are (count, M, T).
    """
    now, key, count = solved(post), as_key(key), require_count(count, "count")
    x, shape = now.queries(x_new)
    call = f"Making {count:,} draws at {len(x):,} points"
    require_memory(3 * count * capacity(len(x)), call, "Make fewer at a time, with new keys.")
    advice = "sample_function draws at any number of points, and predict gives their variances."
    # A point's draws depend on the points before it only, so padding changes none.
    draws = jointly(partial(_draw, *now[:3], key, count), now, x, advice, axes=1)
    return draws if len(shape) == 1 else draws.reshape(count, *shape)


@partial(jax.jit, static_argnames=("model", "count"))
def _draw(model: Model, params: Params, state: Any, key: Array, count: int, x: Array) -> Array:
    matrix = solver_of(model).covariance(model, params, state, x)
    # The matrix is a difference of terms as large as the prior, which sets its rounding error.
    prior = model.variance(params, model.features_at(params, x))
    jitter = dense.floored_noise(prior, 0 * prior) + jnp.finfo(x.dtype).tiny
    upper = dense.cholesky(matrix + dense.diagonal_matrix(jitter))
    mean, _ = solver_of(model).moments(model, params, state, x)
    white = jax.random.normal(key, (len(x) * count,), x.dtype)  # a flat shape compiles faster
    return mean[None] + white.reshape(len(x), count).T @ upper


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

    def at(i: Array) -> Prediction:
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
