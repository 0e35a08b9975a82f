"""`sample_function`: a draw of the posterior as a function, by Matheron's rule.

A draw of the prior is corrected by the posterior mean of what it gets wrong at the data.
"""

from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.blocks import map_points
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax.data import inputs
from fvgp_jax.data.schema import Schema
from fvgp_jax.inference.exact_only import solved_exactly
from fvgp_jax.inference.prediction import Posterior, require_finite_at
from fvgp_jax.kernels.random_features import random_features
from fvgp_jax.model.model import Model
from fvgp_jax.parameters.trees import Params
from fvgp_jax.solvers import dense, solver_of


@pytree
class _Path:
    """The mean, plus a prior draw, plus a kernel expansion over the data."""

    model: Model = field(metadata=STATIC)
    params: Params
    key: Array
    anchors: Array  # as features, or None for random features
    prior_weights: Array
    features: Array
    weights: Array

    def prior(self, features: Array) -> Array:
        if self.anchors is not None:
            return self.model.covariance(self.params, features, self.anchors) @ self.prior_weights
        count = len(self.prior_weights)
        basis = random_features(self.model.kernel, self.key, self.params, features, count)
        return basis @ self.prior_weights / count**0.5

    @jax.jit
    def at(self, x: Array) -> Array:
        features = self.model.features_at(self.params, x)
        update = self.model.covariance(self.params, features, self.features) @ self.weights
        return self.model.mean_at(self.params, x) + self.prior(features) + update


@pytree
class FunctionDraw:
    """One draw of the function: call it on points (M, D) for values (M,). A pytree."""

    path: _Path
    x: Array
    schema: Schema = field(metadata=STATIC)

    def __call__(self, x_new: Any) -> Array:
        inputs.require_precision(self.x.dtype)
        path, (x, shape) = self.path, inputs.as_queries(x_new, self.x, self.schema)
        values = map_points(path.at, x, len(self.x) + len(path.prior_weights), path)
        require_finite_at(values, path.model, path.params, x)
        return values.reshape(shape)


def sample_function(
    key: Array, post: Posterior, *, frequencies: int | None = None, anchors: Any = None
) -> FunctionDraw:
    """A draw of the posterior as a differentiable function, whose cost is linear in the points.

    Over keys, draws have the posterior's mean and covariance. Use `jax.vmap` over keys for many.

    Args:
        frequencies: The number of random features of the prior; 1024 by default.
        anchors: For a kernel without random features, such as your own: points, (A, D), at
            which the draw is exact. Between them it is smoother than a true draw.
    """
    model, params, state, data = now = solved_exactly(post, "sample_function")
    if anchors is not None and frequencies is not None:
        raise ValueError("Pass frequencies or anchors, not both.")
    count = inputs.require_count(1024 if frequencies is None else frequencies, "frequencies")
    solver, size = solver_of(model), len(data.y)
    if anchors is None:
        call, numbers = (
            f"A draw with {count:,} frequencies",
            2 * count * max(len(state.features), 256),
        )
        require_memory(numbers, call, "Use fewer.", solver.max_memory)
    else:
        anchors = now.queries(anchors)[0]
        solver.check_joint(size + len(anchors), "They are the data and the anchors: use fewer.")
    padded = data.unlabelled().padded(len(state.features))
    path = _draw_path(inputs.as_key(key), model, params, padded, state, anchors, count)
    return FunctionDraw(path, data.x, data.schema)


@jax.jit(static_argnames=("model", "count"))
def _draw_path(
    key: Array, model: Model, params: Params, data: Any, state: Any, anchors: Array, count: int
) -> _Path:
    (features, factor), data = state, data.filled()
    key, weight_key, noise_key = jax.random.split(key, 3)
    if anchors is None:
        prior_weights = jax.random.normal(weight_key, (count,), features.dtype)
    else:
        anchors = jnp.concatenate([features, model.features_at(params, anchors)])
        white = jax.random.normal(weight_key, (len(anchors),), features.dtype)
        matrix = model.covariance(params, anchors, anchors)
        prior = dense.factorize(dense.System((matrix,), 0 * white, white, jnp.isfinite(white)))
        prior_weights = dense.unwhiten(prior.upper, white)
    path = _Path(model, params, key, anchors, prior_weights, features, factor.weights)
    noise = data.noise_variance + model.noise_at(params, data.x)
    std = jnp.sqrt(dense.floored_noise(model.variance(params, features), noise))
    seen = path.prior(features) + std * jax.random.normal(noise_key, std.shape, std.dtype)
    correction = dense.unwhiten(factor.upper, factor.whiten(seen[None])[0])
    return _Path(model, params, key, anchors, prior_weights, features, factor.weights - correction)
