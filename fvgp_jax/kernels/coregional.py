"""A kernel for several correlated outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax.data.inputs import require_count
from fvgp_jax.kernels.base import Columns, Convert, Kernel, Wrapper
from fvgp_jax.kernels.composed import with_unit_variance
from fvgp_jax.kernels.random_features import random_features
from fvgp_jax.kernels.stationary import matern32, variance_default
from fvgp_jax.parameters.columns import Unit, of_output
from fvgp_jax.parameters.hints import Defaults, Hints, defaults_of, joined
from fvgp_jax.parameters.ranges import Hyperprior, Parameter
from fvgp_jax.parameters.trees import Params

__all__ = ["Coregional"]

_VAGUE = 10  # the scale of the prior on `mixing`, as a multiple of its start


@dataclass(frozen=True)
class Coregional(Wrapper):
    """B[t1, t2] kernel(x1, x2), (N1, N2), where t is the output number in the last column of x.

    B = mixing mixingᵀ + diag(own_variance), with `mixing` (outputs, rank) and `own_variance`
    (outputs,) beside the inner kernel's parameters. `fit` fixes the inner variance at 1. A `Sum`
    of these is the linear model of coregionalisation.
    """

    outputs: int
    kernel: Kernel = matern32
    rank: int = 1

    def __post_init__(self) -> None:
        require_count(self.outputs, "outputs")
        require_count(self.rank, "rank")

    def __call__(self, x1: Array, x2: Array, params: Params) -> Array:
        shared = of_output(params["mixing"], x1) @ of_output(params["mixing"], x2).T
        own = of_output(params["own_variance"], x1)[:, None] * (x1[:, -1:] == x2[:, -1:].T)
        return (shared + own) * self.kernel(x1[:, :-1], x2[:, :-1], params)

    def units(self, params: Params) -> Mapping[str, Unit]:
        return {"own_variance": Unit.PER_OUTPUT}

    def random_features(self, key: Array, params: Params, x: Array, count: int) -> Array:
        key, output_key = jax.random.split(key)
        root = jnp.hstack([params["mixing"], jnp.diag(jnp.sqrt(params["own_variance"]))])  # of B
        loads = of_output(root, x) @ jax.random.normal(output_key, (root.shape[1], count), x.dtype)
        return loads * random_features(self.kernel, key, params, x[:, :-1], count)

    def map_parts(self, convert: Convert, params: Params, columns: Columns) -> Self:
        return super().map_parts(convert, params, columns[:-1])

    def defaults(self, hints: Hints) -> Defaults:
        own = hints.per_output(self.outputs, variance_default)
        outputs = hints.x[None, :, -1] == np.arange(self.outputs)[:, None]
        unitless = hints.y / (outputs * hints.xp.asarray(own.start)[:, None] ** 0.5).sum(axis=0)
        inner = defaults_of(
            self.kernel, replace(hints, x=hints.x[:, :-1], y=unitless, outputs=outputs)
        )
        # Equal columns of `mixing` get equal gradients, so each starts as another cosine.
        pattern = np.cos(np.outer(np.arange(self.outputs) + 0.5, np.arange(self.rank)))
        size = (hints.xp.asarray(own.start)[:, None] / (2 * self.rank)) ** 0.5
        coupling = {
            "mixing": Parameter.location(
                size * pattern, size + 0 * pattern, Hyperprior(0.0, _VAGUE * size)
            ),
            "own_variance": replace(own, start=own.start / 2, step=own.step / 2),
        }
        return joined(with_unit_variance(inner), coupling)
