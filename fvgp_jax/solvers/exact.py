"""Exact inference by one Cholesky factorisation: N³ time, N² memory."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, NamedTuple

from fvgp_jax._base.arrays import Array, on_host
from fvgp_jax._base.limits import MAX_POINTS, gradient_memory
from fvgp_jax.data.data import Data
from fvgp_jax.model.model import Model
from fvgp_jax.parameters.trees import Params
from fvgp_jax.solvers import closed_form, dense

_ADVICE = (
    "Use Model(solver=Vecchia(neighbors=20)), or if you have the memory, "
    "Model(solver=Exact(max_points={size}))."
)


class Factorized(NamedTuple):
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
        max_points: Larger data is refused, and so are larger covariance matrices. A gradient
            needs about 40 N² bytes, 9 GB at the default. Raising it raises the limit on the memory
            of the other calls with it.
    """

    max_points: int = MAX_POINTS
    devices: ClassVar[None] = None

    @property
    def max_memory(self) -> float:
        return gradient_memory(max(self.max_points, MAX_POINTS))

    def memory(self, size: int) -> tuple[float, float]:
        return gradient_memory(size), 8.0 * size**2

    def check(self, data: Data, advice: str = _ADVICE) -> None:
        """Refuse data that is too large, before any work is done."""
        size = len(data.y)
        if size > self.max_points:
            raise ValueError(
                f"The data has {size:,} points, and the exact solver stops at {self.max_points:,}: "
                f"it would need {1e-9 * gradient_memory(size):,.1f} GB. {advice.format(size=size)}"
            )

    def check_joint(self, size: int, advice: str) -> None:
        """Refuse a covariance matrix of so many points."""
        if size > (most := max(self.max_points, MAX_POINTS)):
            raise ValueError(
                f"This needs the covariance matrix of {size:,} points ({8e-9 * size**2:,.1f} GB), "
                f"and the limit is {most:,} points. {advice} If you have several times that "
                f"memory, use solver=Exact(max_points={size})."
            )

    def prepare(self, model: Model, params: Params, data: Data) -> Data:
        return data

    def width(self, size: int) -> int:
        return size

    def log_likelihood(self, model: Model, params: Params, data: Data) -> Array:
        return closed_form.log_density(lambda: system(model, params, data)[1])

    def condition(self, model: Model, params: Params, data: Data) -> Factorized:
        features, whole = system(model, params, data, strips=False)
        return Factorized(features, dense.factorize(whole))

    def moments(
        self, model: Model, params: Params, state: Factorized, x: Array
    ) -> tuple[Array, Array]:
        new = model.features_at(params, x)
        cross = model.covariance(params, new, state.features)
        shift, variance = dense.moments(state.factor, cross, model.variance(params, new))
        return model.mean_at(params, x) + shift, variance

    def covariance(self, model: Model, params: Params, state: Factorized, x: Array) -> Array:
        new = model.features_at(params, x)
        cross = model.covariance(params, new, state.features)
        prior = model.covariance(params, new, new), model.variance(params, new)
        return dense.covariance(state.factor, cross, *prior)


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
