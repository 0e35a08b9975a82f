"""Kernels that depend on where the points are, not only on how far apart."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array
from fvgp_jax.data.inputs import require_count
from fvgp_jax.kernels import formulas
from fvgp_jax.kernels.base import BaseKernel, Kernel, Wrapper
from fvgp_jax.kernels.distance import squared_distance
from fvgp_jax.kernels.random_features import random_features
from fvgp_jax.kernels.stationary import (
    lengthscale_default,
    matern32,
    variance_default,
)
from fvgp_jax.parameters.columns import Unit, per_column
from fvgp_jax.parameters.hints import Defaults, Hints, defaults_of, joined
from fvgp_jax.parameters.ranges import Hyperprior, Parameter
from fvgp_jax.parameters.trees import Params

__all__ = ["NonStationary", "Polynomial", "linear"]

_WIDTH_RANGE = 30  # a factor each way, beyond which a bump covers one point or all of them
_WEIGHT_STEP = 0.5  # changes the amplitude under a bump by half


@dataclass(frozen=True)
class Polynomial(BaseKernel):
    """variance (1 + z1 · z2)^degree with z = (x - centre) / lengthscale, (N1, N2).

    `lengthscale` and `centre` are numbers or (D,), in the units of x. `centre` may be left
    out, and is then 0; `fit` fixes it at the centre of the data.
    """

    degree: int = 2

    def __post_init__(self) -> None:
        require_count(self.degree, "degree")

    def __call__(self, x1: Array, x2: Array, params: Params) -> Array:
        z1, z2 = self.scaled(x1, params), self.scaled(x2, params)
        return params["variance"] * formulas.polynomial(z1.T, z2.T, self.degree)

    @staticmethod
    def scaled(x: Array, params: Params) -> Array:
        """z: (N, D) to (N, D)."""
        centre = per_column(params.get("centre", 0.0), x, "centre")
        return (x - centre) / per_column(params["lengthscale"], x, "lengthscale")

    def defaults(self, hints: Hints) -> Defaults:
        return {
            "variance": variance_default(hints),
            "lengthscale": lengthscale_default(hints),
            "centre": Parameter.frozen(hints.mean(hints.x)),
        }

    @property
    def name(self) -> str:
        return "linear" if self.degree == 1 else "polynomial"

    def units(self, params: Params) -> Mapping[str, Unit]:
        return {"lengthscale": Unit.LENGTH, "centre": Unit.POSITION}

    def random_features(self, key: Array, params: Params, x: Array, count: int) -> Array:
        # For random signs s, E[(a · s) (b · s)] = a · b; one independent factor per degree.
        key, _ = jax.random.split(key)
        z = jnp.hstack([jnp.ones_like(x[:, :1]), self.scaled(x, params)])
        signs = jax.random.rademacher(key, (self.degree, z.shape[1], count), x.dtype)
        return jnp.sqrt(params["variance"]) * math.prod(z @ each for each in signs)


linear = Polynomial(degree=1)
"""variance (1 + z1 · z2), (N1, N2): `Polynomial` of degree 1."""


@dataclass(frozen=True)
class NonStationary(Wrapper):
    """g(x1) g(x2) kernel(x1, x2), (N1, N2): a kernel whose amplitude varies over the inputs.

    g(x) = 1 + Σ_i weights_i exp(-|(x - centres_i) / width|²), with `weights` (bumps,),
    `centres` (bumps, D) and `width` a number or (D,), beside the inner kernel's parameters.
    `fit` spreads the centres over the data and fixes them. Far from all of them g is 1.
    """

    kernel: Kernel = matern32
    bumps: int = 5

    def __post_init__(self) -> None:
        require_count(self.bumps, "bumps")

    def __call__(self, x1: Array, x2: Array, params: Params) -> Array:
        g1, g2 = self.amplitude(x1, params), self.amplitude(x2, params)
        return g1[:, None] * g2[None] * self.kernel(x1, x2, params)

    @staticmethod
    def amplitude(x: Array, params: Params) -> Array:
        """g: (N, D) to (N,)."""
        return 1 + formulas.bumps(x, params["centres"], params["weights"], params["width"])

    def units(self, params: Params) -> Mapping[str, Unit]:
        return {"centres": Unit.POSITION, "width": Unit.LENGTH}

    def random_features(self, key: Array, params: Params, x: Array, count: int) -> Array:
        key, _ = jax.random.split(key)
        inner = random_features(self.kernel, key, params, x, count)
        return self.amplitude(x, params)[:, None] * inner

    def defaults(self, hints: Hints) -> Defaults:
        xp, spread = hints.xp, hints.spread(hints.x)
        x, taken = xp.asarray(hints.x), hints.mean(hints.x)[None]
        for _ in range(self.bumps - 1):  # each centre is the point farthest from those so far
            farthest = xp.argmax(squared_distance(x, taken, spread).min(axis=1))
            taken = xp.concatenate([taken, x[farthest][None]])
        width = lengthscale_default(hints).start
        amplitude = {
            "weights": Parameter.location(
                xp.zeros(self.bumps, x.dtype), _WEIGHT_STEP, Hyperprior(0.0, 2.0)
            ),
            "centres": Parameter.frozen(taken),
            "width": Parameter.positive(
                width,
                width / _WIDTH_RANGE,
                width * _WIDTH_RANGE,
                Hyperprior(width, 1.0, pooled=True),
            ),
        }
        return joined(defaults_of(self.kernel, hints), amplitude)
