"""Kernels that depend on where the points are, not only on how far apart."""

from dataclasses import dataclass, replace

from fvgp_jax._base.arrays import Array
from fvgp_jax.data.inputs import require_count
from fvgp_jax.kernels import formulas
from fvgp_jax.kernels.composed import Columns, Convert, Kernel
from fvgp_jax.kernels.distance import squared_distance
from fvgp_jax.kernels.stationary import lengthscale_default, matern32, stationary_defaults
from fvgp_jax.parameters.columns import per_column
from fvgp_jax.parameters.hints import Defaults, Hints, defaults_of, joined
from fvgp_jax.parameters.ranges import Parameter
from fvgp_jax.parameters.trees import Params


@dataclass(frozen=True)
class Polynomial:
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
        return stationary_defaults(hints) | {"centre": Parameter.frozen(hints.mean(hints.x))}


linear = Polynomial(degree=1)


@dataclass(frozen=True)
class NonStationary:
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

    def map_parts(self, convert: Convert, params: Params, columns: Columns) -> "NonStationary":
        return replace(self, kernel=convert(self.kernel, params, columns))

    def defaults(self, hints: Hints) -> Defaults:
        xp, spread = hints.xp, hints.spread(hints.x)
        x, taken = xp.asarray(hints.x), hints.mean(hints.x)[None]
        for _ in range(self.bumps - 1):  # each centre is the point farthest from those so far
            farthest = xp.argmax(squared_distance(x, taken, spread).min(axis=1))
            taken = xp.concatenate([taken, x[farthest][None]])
        width = lengthscale_default(hints).start
        amplitude = {
            "weights": Parameter.location(xp.zeros(self.bumps, x.dtype), 0.5),
            "centres": Parameter.frozen(taken),
            "width": Parameter.positive(width, width / 30, width * 30),
        }
        return joined(defaults_of(self.kernel, hints), amplitude)
