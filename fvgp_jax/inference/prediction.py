"""`condition` a model on data, then `predict`."""

from collections.abc import Callable
from dataclasses import field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_traced, namespace, on_host
from fvgp_jax._base.blocks import map_points
from fvgp_jax._base.padding import capacity, pad_rows
from fvgp_jax._base.placement import placed_like, to_device_of
from fvgp_jax._base.pytrees import STATIC
from fvgp_jax.data import inputs
from fvgp_jax.data.data import Data, at_capacity, require_single
from fvgp_jax.inference.conditioned import Conditioned, conditioned_pytree
from fvgp_jax.model.model import Model
from fvgp_jax.parameters.trees import Params
from fvgp_jax.solvers.likelihood import (
    check_problem,
    log_likelihood,
    read_params,
    require_factorized,
    require_sound,
    solver_of,
)

T = TypeVar("T")

_PADDED_UP_TO = 4000  # points; a larger matrix costs more to cut to size than to compile for


@conditioned_pytree
class Posterior(Conditioned):
    """A model conditioned on data. A pytree: it passes into and out of jit and vmap.

    It keeps to what the model's functions computed when it was made. After an assignment to an
    entry of `params`, or as a copy or a pickle, it is conditioned anew when it is next used.

    Attributes:
        model, params, data: What `condition` was given.
    """

    model: Model = field(metadata=STATIC)
    params: Params
    data: Data

    def conditioned_anew(self) -> "Posterior":
        if isinstance(self.data, Data) and self.data.x.ndim > 2:
            again = jax.vmap(lambda *member: Posterior(self.model, *member).conditioned_anew())
            return again(self.params, self.data)
        return condition(self.model, self.params, self.data)

    @property
    def log_likelihood(self) -> Array:
        """The log marginal likelihood; -inf if the factorisation failed under a transform."""
        post = self.current()
        if hasattr(post.state, "log_likelihood"):
            return post.state.log_likelihood
        return log_likelihood(post.snapshot, post.params, post.data)

    @property
    def jitter(self) -> Array:
        """The most variance that was added to a point's noise to keep the matrix factorisable."""
        return self.state.jitter


class Solved(NamedTuple):
    """What every answer of a posterior is computed from."""

    model: Model
    params: Params
    state: Any
    data: Data

    def queries(self, x_new: Any) -> tuple[Array, tuple[int, ...]]:
        """Prediction points as (M, D), checked against the data; and the shape of an answer."""
        return inputs.as_queries(x_new, self.data.x, self.data.schema)

    def answer(self, values: T, x: Array, shape: tuple[int, ...]) -> T:
        """Values at x, (M, ...), in the shape of an answer; an error if concrete and not finite."""
        require_finite_at(values, self.model, self.params, x)
        return values if len(shape) == 1 else jax.tree.map(lambda a: a.reshape(shape), values)


def solved(post: Posterior) -> Solved:
    """The present parts of one posterior whose precision is available; else a refusal."""
    if not isinstance(post, Posterior):
        raise TypeError(
            f"post must come from condition(model, params, data), not be a {type(post).__name__}."
        )
    require_single(post.data)
    post, snapshot, state = post.parts()
    return Solved(snapshot, post.params, state, post.data)


def require_finite_at(values: PyTree, model: Model, params: Params, x: Array) -> None:
    """If concrete values at x, each (M,), are not all finite, find the cause and raise it."""
    finite = is_traced(values) or np.isfinite(sum(map(np.asarray, jax.tree.leaves(values))))
    if not np.all(finite):
        row = np.argmin(finite)
        try:
            require_sound(model, params, np.asarray(x)[row : row + 1])
        except ValueError as error:
            raise ValueError(f"Cannot predict at {np.asarray(x)[row]}. {error}") from None
        raise ValueError(
            f"The prediction at {np.asarray(x)[row]} is not finite. If this posterior was made "
            "under a transform, call condition outside it to see why."
        )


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
    checked = check_problem(model, data)
    params = read_params(model, params, data)
    snapshot = checked.snapshot(params, data.x)
    state = _condition(snapshot, params, at_capacity(data, params))
    require_factorized(state.usable, checked, params, data)
    return Posterior(model, to_device_of(params, data), data).holding(snapshot, state)


@partial(jax.jit, static_argnames="model")
def _condition(model: Model, params: Params, data: Data) -> Any:
    return solver_of(model).condition(model, params, data)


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
    model, params, state, data = now = solved(post)
    x, shape = now.queries(x_new)
    if with_noise and model.noise is None and noise_variance is None:
        raise ValueError(
            "with_noise adds the model's noise, but this model has noise=None. Give the new "
            "measurements' own with noise_variance=."
        )
    block = partial(_predict, model, params, state, with_noise=bool(with_noise))
    prediction = map_points(block, x, solver_of(model).width(len(data.y)), (params, state))
    if noise_variance is not None:
        known = known_noise(noise_variance, x_new, x, shape, data)
        prediction = prediction._replace(variance=prediction.variance + known)
    return now.answer(prediction, x, shape)


def known_noise(
    noise_variance: Any, x_new: Any, x: Array, shape: tuple[int, ...], data: Data
) -> Array:
    """The argument `noise_variance`, checked, as one number for each row of x, (M,)."""
    inputs.require_same_order(x_new=x_new, noise_variance=noise_variance)
    known = noise_variance
    if len(shape) > 1:
        known = inputs.as_per_output(known, "noise_variance", data.schema.outputs)
        if known.shape in (shape, shape[1:]):
            known = namespace(known).broadcast_to(known, shape).ravel()
    known = inputs.as_per_point(known, "noise_variance", x, x.dtype, scalar=True)
    inputs.require_non_negative(known, "noise_variance")
    return known


@partial(jax.jit, static_argnames=("model", "with_noise"))
def _predict(model: Model, params: Params, state: Any, x: Array, with_noise: bool) -> Prediction:
    mean, variance = solver_of(model).moments(model, params, state, x)
    return Prediction(mean, variance + model.noise_at(params, x) if with_noise else variance)


def covariance(post: Posterior, x_new: Any) -> Array:
    """The posterior covariance of the function at `x_new`: (M, D) to (M, M), without noise.

    For T outputs at points without an output number, it is (M, T, M, T).
    """
    now = solved(post)
    x, shape = now.queries(x_new)
    advice = "predict gives the variances at any number of points."
    matrix = jointly(partial(_covariance, *now[:3]), now, x, advice, axes=2)
    return matrix if len(shape) == 1 else matrix.reshape(*shape, *shape)


def jointly(
    function: Callable[[Array], Array], now: Solved, x: Array, advice: str, axes: int
) -> Array:
    """A compiled function of all the points x, (M, D), at once, whose last `axes` are M long."""
    solver_of(now.model).check_joint(len(x), advice)
    padded = not is_traced(x, now.params, now.state) and 0 < len(x) <= _PADDED_UP_TO
    result = function(pad_rows(x, capacity(len(x)), repeat=True) if padded else x)
    if padded:
        result = placed_like(on_host(result)[..., *[slice(len(x))] * axes], now.state)
    if not is_traced(result):
        values = np.asarray(result)
        require_finite_at(values.diagonal() if axes == 2 else values[0], now.model, now.params, x)
    return result


@partial(jax.jit, static_argnames="model")
def _covariance(model: Model, params: Params, state: Any, x: Array) -> Array:
    return solver_of(model).covariance(model, params, state, x)
