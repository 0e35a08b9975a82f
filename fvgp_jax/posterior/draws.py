"""Randomness and the posterior: draws of the function, and predictions over draws of params."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax.data import Data
from fvgp_jax.inputs import require_count
from fvgp_jax.model import Model
from fvgp_jax.parameters import Params
from fvgp_jax.posterior.prediction import Posterior, Prediction, condition, covariance, predict
from fvgp_jax.solvers import dense
from fvgp_jax.threads import sharing_cores
from fvgp_jax.tracing import Array, is_traced, on_host, placed_like, repeat, take


def sample(key: Array, post: Posterior, x_new: Any, count: int) -> Array:
    """Joint draws of the function at `x_new`, (M, D), without noise: (count, M).

    It costs M³. Points may repeat, and may be those of the data.
    """
    x = post.new_inputs(x_new)
    moments = predict(post, x).mean, covariance(post, x)
    return _draw(key, post.model, post.params, x, *moments, require_count(count, "count"))


@partial(jax.jit, static_argnames=("model", "count"))
def _draw(
    key: Array, model: Model, params: Params, x: Array, mean: Array, matrix: Array, count: int
) -> Array:
    # The matrix is a difference of terms as large as the prior, which sets its rounding error.
    prior = model.variance(params, model.features_at(params, x))
    jitter = dense.floored_noise(prior, 0 * prior) + jnp.finfo(x.dtype).tiny
    upper = dense.cholesky(matrix + jnp.diag(jitter))
    return mean[None] + jax.random.normal(key, (count, len(x)), x.dtype) @ upper


def predict_averaged(
    model: Model, samples: Any, data: Data, x_new: Any, *, with_noise: bool = False
) -> Prediction:
    """The mean and variance at `x_new`, each (M,), averaged over draws of the parameters.

    The variance includes how much the means differ between draws. `samples` comes from
    `sample_params`, or is a params pytree with leading axes (chains, draws).
    """
    draws = on_host(getattr(samples, "params", samples))
    draws = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), draws)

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
    return result if is_traced(result) else placed_like(result, data)
