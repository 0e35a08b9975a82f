"""A kernel for several correlated outputs."""

from dataclasses import dataclass, replace

import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax.data.inputs import require_count
from fvgp_jax.kernels.composed import Columns, Convert, Kernel
from fvgp_jax.kernels.stationary import matern32, variance_default
from fvgp_jax.parameters.columns import of_output
from fvgp_jax.parameters.hints import Defaults, Hints, defaults_of, joined
from fvgp_jax.parameters.ranges import Parameter
from fvgp_jax.parameters.trees import Params


@dataclass(frozen=True)
class Coregional:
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

    def map_parts(self, convert: Convert, params: Params, columns: Columns) -> "Coregional":
        return replace(self, kernel=convert(self.kernel, params, columns[:-1]))

    def defaults(self, hints: Hints) -> Defaults:
        inner = defaults_of(self.kernel, replace(hints, x=hints.x[:, :-1], y=1 + 0 * hints.y))
        if "variance" in inner:
            inner["variance"] = Parameter.frozen(np.ones(()))
        own = hints.per_output(self.outputs, variance_default)
        # Columns that started alike would stay alike.
        pattern = np.cos(np.outer(np.arange(self.outputs) + 0.5, np.arange(self.rank)))
        size = (own.start[:, None] / (2 * self.rank)) ** 0.5
        coupling = {
            "mixing": Parameter.location(size * pattern, size + 0 * pattern),
            "own_variance": Parameter.positive(own.start / 2, own.low, own.high),
        }
        return joined(inner, coupling)
