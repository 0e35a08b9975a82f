"""Exact inference by one Cholesky factorisation: N³ time, N² memory."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from fvgp_jax.data import Data
from fvgp_jax.model import Model
from fvgp_jax.padding import capacity
from fvgp_jax.parameters import Params
from fvgp_jax.solvers import closed_form, dense
from fvgp_jax.tracing import Array, on_host


class Conditioned(NamedTuple):
    """What predictions need of the data."""

    features: Array
    factor: dense.Factor

    @property
    def log_likelihood(self) -> Array:
        return self.factor.log_likelihood

    @property
    def jitter(self) -> Array:
        return self.factor.jitter

    @property
    def usable(self) -> Array:
        return on_host(self.log_likelihood) > -math.inf


@dataclass(frozen=True)
class Exact:
    """The default solver.

    Attributes:
        max_points: Larger data is refused. A gradient needs about 40 N² bytes, 9 GB at the
            default.
    """

    max_points: int = 15_000

    def check(self, data: Data) -> None:
        """Refuse data that is too large, before any work is done."""
        size = len(data.y)
        if size > self.max_points:
            raise ValueError(
                f"data has {size:,} points, and the exact solver stops at {self.max_points:,}: it "
                f"would need {40e-9 * capacity(size) ** 2:,.1f} GB. Use "
                "Model(solver=Vecchia(neighbors=20)), or if you have the memory, "
                f"Model(solver=Exact(max_points={size}))."
            )

    def prepare(self, model: Model, params: Params, data: Data) -> Data:
        return data

    def width(self, size: int) -> int:
        return size

    def log_likelihood(self, model: Model, params: Params, data: Data) -> Array:
        return closed_form.log_density(lambda: system(model, params, data)[1])

    def condition(self, model: Model, params: Params, data: Data) -> Conditioned:
        features, whole = system(model, params, data, strips=False)
        return Conditioned(features, dense.factorize(whole))

    def moments(
        self, model: Model, params: Params, state: Conditioned, x: Array
    ) -> tuple[Array, Array]:
        new = model.features_at(params, x)
        cross = model.covariance(params, new, state.features)
        shift, variance = dense.moments(state.factor, cross, model.variance(params, new))
        return model.mean_at(params, x) + shift, variance

    def covariance(self, model: Model, params: Params, state: Conditioned, x: Array) -> Array:
        new = model.features_at(params, x)
        cross = model.covariance(params, new, state.features)
        return dense.covariance(state.factor, cross, model.covariance(params, new, new))


def system(
    model: Model, params: Params, data: Data, *, strips: bool = True
) -> tuple[Array, dense.System]:
    """The features of the data, (N, F), and the Gaussian that the model says its values follow."""
    data = data.filled()
    features = model.features_at(params, data.x)
    edges = dense.strip_edges(len(features)) if strips else [0, len(features)]
    return features, dense.System(
        tuple(model.covariance(params, features[s:], features[s:t]) for s, t in pairwise(edges)),
        data.noise_variance + model.noise_at(params, data.x),
        data.y - model.mean_at(params, data.x),
        data.valid,
    )
