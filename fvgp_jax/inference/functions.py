"""`sample_function`: a draw of the posterior as a function, by Matheron's rule.

A draw of the prior is corrected by the posterior mean of what it gets wrong at the data.
"""

from dataclasses import field, replace
from typing import Any

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.blocks import map_points
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.padding import pad_rows
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax.data import inputs
from fvgp_jax.data.readings import as_readings, row_count, value_readings
from fvgp_jax.data.schema import Schema
from fvgp_jax.inference.failures import require_finite_at
from fvgp_jax.inference.posterior import Posterior, State, solved
from fvgp_jax.kernels.categories import coded_by_row
from fvgp_jax.kernels.random_features import random_features
from fvgp_jax.model.prior import Prior
from fvgp_jax.model.slopes import read_with
from fvgp_jax.parameters.varied import Varied
from fvgp_jax.solvers.cholesky import Cholesky
from fvgp_jax.solvers.exact import solver_of
from fvgp_jax.solvers.gaussian import floored_noise
from fvgp_jax.solvers.protocol import Sites
from fvgp_jax.solvers.triangular import unwhiten


@pytree
class _FitError:
    """What a draw of the fitted parameters' error, (2 Q,), adds beside a change of the weights."""

    varied: Varied = field(metadata=STATIC)
    x: Array
    weights: Array
    draw: Array

    def at(self, prior: Prior, new: Array) -> Array:
        slopes = prior.cross_and_slopes(self.varied, new, self.x, self.weights, 0 * new[:, 0])[2]
        return slopes @ self.draw


@pytree
class _Path:
    """The mean, plus a prior draw, plus a kernel expansion over the factor's centres."""

    prior: Prior
    key: Array
    anchors: Array | None  # as points, or None for random features
    prior_weights: Array
    points: Array
    weights: Array
    error: _FitError | None = None

    def prior_draw(self, points: Array) -> Array:
        if self.anchors is not None:
            return self.prior.covariance(points, self.anchors) @ self.prior_weights
        return read_with(self.prior.model, self.prior.params, self._of_features, points)

    def _of_features(self, points: Array) -> Array:
        count, kernel = len(self.prior_weights), self.prior.model.kernel
        points = coded_by_row(points, self.points, self.prior.model.categories)
        basis = random_features(kernel, self.key, self.prior.params, points, count)
        return basis @ self.prior_weights / count**0.5

    @jit
    def at(self, x: Array) -> Array:
        points = self.prior.points(x)
        update = self.prior.covariance(points, self.points) @ self.weights
        update += self.error.at(self.prior, x) if self.error else 0
        return self.prior.mean(x) + self.prior_draw(points) + update


@pytree
class FunctionDraw:
    """One draw of the function: call it on points (M, D) for values (M,). A pytree."""

    path: _Path
    x: Array
    schema: Schema = field(metadata=STATIC)

    def __call__(self, x_new: Any) -> Array:
        inputs.require_precision(self.x.dtype)
        path, (x, shape) = self.path, inputs.as_queries(x_new, self.x, self.schema)
        values = map_points(path.at, x, len(path.weights) + len(path.prior_weights), path)
        require_finite_at(values, path.prior, x)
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
    prior, state, data = now = solved(post, compiled=True)
    solver = solver_of(prior.model)
    if not (solver.exact or state.factor.has_centres):
        raise NotImplementedError(
            f"sample_function needs an exact or a low-rank solver, not {solver}."
        )
    x = pad_rows(as_readings(data.plain(), state.size).filled().x, state.size, repeat=True)
    size = min(row_count(data), len(centres := state.factor.centres(x)))
    if anchors is not None and frequencies is not None:
        raise ValueError("Pass frequencies or anchors, not both.")
    count = inputs.require_count(1024 if frequencies is None else frequencies, "frequencies")
    if anchors is None:
        call, numbers = (
            f"A draw with {count:,} frequencies",
            2 * count * max(size, 256),
        )
        require_memory(numbers, call, "Use fewer.", solver.max_memory)
    else:
        anchors = now.queries(anchors)[0]
        anchors = anchors if data.slopes is None else value_readings(anchors)
        solver.check_joint(size + len(anchors), "They are the data and the anchors: use fewer.")
    path = _draw_path(inputs.as_key(key), prior, state, centres, anchors, count)
    return FunctionDraw(path, data.x, data.schema)


@jit(static_argnames="count")
def _draw_path(
    key: Array, prior: Prior, state: State, centres: Array, anchors: Array | None, count: int
) -> _Path:
    factor, points = state.factor, prior.points(centres)
    sites, weights = factor.sites, factor.centre_weights(prior, state.weights)
    key, weight_key, noise_key = jax.random.split(key, 3)
    prior_weights: Array
    if anchors is None:
        prior_weights = jax.random.normal(weight_key, (count,), weights.dtype)
    else:
        anchors = jnp.concatenate([points, prior.points(anchors)])
        white = jax.random.normal(weight_key, (len(anchors),), weights.dtype)
        prior_weights = unwhiten(Cholesky.of(prior, Sites(anchors, 0 * white)).upper, white)
    scale = state.allowance.inflation**0.5 if state.allowance else 1
    path = _Path(prior, key, anchors, scale * prior_weights, points, weights)
    std = scale * jnp.sqrt(floored_noise(prior.variance(sites.points), sites.finite_noise))
    errors = std * jax.random.normal(noise_key, std.shape, std.dtype)
    path = replace(
        path, weights=weights - factor.correction(prior, path.prior_draw(points), errors)
    )
    if (allowance := state.allowance) is None:
        return path
    white = jax.random.normal(jax.random.fold_in(noise_key, 1), allowance.root.shape[1:], std.dtype)
    error = _FitError(allowance.varied, centres, weights, allowance.root @ white)
    moved = factor.solved_slopes(allowance.kept) @ error.draw
    return replace(path, weights=path.weights - moved, error=error)
