"""Knowing a user's functions again, by their values: these depend on no solver."""

from functools import partial
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.precision import jit
from fvgp_jax.data.data import Data
from fvgp_jax.inference import Posterior
from fvgp_jax.inference.sites import Observed, expectations
from fvgp_jax.mixture import MixtureFit
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior
from fvgp_jax.parameters.trees import Params

_GROUPS = 64  # numbers that are kept of each reading
_ANCHORS = 8  # points whose covariances with all the others are read


def posterior_readings(post: Posterior) -> list[np.ndarray]:
    """The mean, the noise, the kernel and any likelihood, at all the points of the data."""
    post = post.current()
    readings = _readings(post.snapshot, post.params, post.data.x, post.data.valid)
    if post.model.likelihood is None:
        return readings
    return [*readings, _log_probs(post.snapshot, post.params, post.data.plain().unlabelled())]


@jit(static_argnums=0)
def _log_probs(model: Model, params: Params, data: Data) -> Array:
    if data.y.ndim > 1:
        return jax.vmap(partial(_log_probs, model))(params, data)
    prior, rows = Prior(model, params), Observed.of(data)
    return expectations(prior, rows, prior.mean(data.filled().x), 1 + 0 * rows.y)[0]


def mixture_readings(fitted: MixtureFit) -> list[np.ndarray]:
    """The same, for the first field."""
    fitted = fitted.current()
    if fitted.shared is not None:  # it has no function of the user's
        return []
    first = jax.tree.map(
        lambda a: a[(slice(None),) * (fitted.x.ndim - 2) + (0, 0)], fitted.gps.params
    )
    return _readings(fitted.snapshot, first, fitted.x, fitted.valid)


@jit(static_argnums=0)
def _readings(model: Model, params: Params, x: Array, valid: Array) -> list[Array]:
    def read(params: Params, x: Array, valid: Array) -> list[Array]:
        x = jax.numpy.where(valid[:, None], x, x[valid.argmax()][None])
        features = model.features_at(params, x)
        anchors = features[:: -(-len(x) // _ANCHORS)]
        # An anchor's covariance with itself would hide those that have decayed.
        others = (anchors[:, None] != features[None]).any(axis=2)
        cross = (others * model.covariance(params, anchors, features)).sum(axis=0)
        return [
            model.mean_at(params, x),
            model.noise_at(params, x),
            model.variance(params, features),
            cross,
        ]

    for _ in range(x.ndim - 2):
        read = jax.vmap(read)
    return read(params, x, valid)


def digest(readings: list[np.ndarray]) -> list[np.ndarray]:
    """Each reading as a few sums, in which every entry has a weight of its own."""
    sums = []
    for values in (np.asarray(reading).ravel() for reading in readings):
        place = np.arange(len(values))
        weighted = np.where(np.isfinite(values), values, 0) * (2 + np.cos(place))
        sums.append(np.bincount(place % _GROUPS, weighted).astype(values.dtype))
    return sums


def require_same_readings(saved: list[np.ndarray], readings: list[np.ndarray]) -> None:
    """Refuse readings that differ from the saved digest by more than another machine's rounding."""
    for before, now, reading in zip(saved, digest(readings), readings, strict=True):
        values = np.asarray(reading)[np.isfinite(reading)]
        # A function may compute in float32. A large offset must not hide how the values vary.
        rounding = 1e-4 if np.array_equal(values, values.astype(np.float32)) else 1e-11
        variation = np.ptp(values) * -(-values.size // _GROUPS) if values.size else 0
        if not np.all(np.abs(now - before) <= rounding * np.abs(before).max() + 1e-4 * variation):
            raise ValueError("they have other values at the data.")


def require_same_likelihood(saved: Any, value: Any) -> None:
    """The check that a file of version 1 holds: the likelihood, if the solver was the exact one."""
    if isinstance(value, Posterior | MixtureFit):
        likelihood = value.state.log_likelihood
    else:
        likelihood = value.log_likelihood(value.hyperparameters)
    if not np.allclose(saved, likelihood, rtol=1e-3, atol=1e-2):
        raise ValueError("they give another likelihood.")
