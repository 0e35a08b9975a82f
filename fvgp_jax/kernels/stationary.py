"""Kernels of the scaled distance r = |(x1 - x2) / lengthscale|.

Each maps inputs (N1, D) and (N2, D) to (N1, N2). `variance` is the prior variance at a point,
in the squared units of y. `lengthscale` is a number or (D,), in the units of x.
"""

import math

from fvgp_jax._base.arrays import Array
from fvgp_jax.kernels import profiles
from fvgp_jax.kernels.distance import squared_distance
from fvgp_jax.parameters.columns import per_column
from fvgp_jax.parameters.hints import Defaults, Hints, with_defaults
from fvgp_jax.parameters.ranges import Parameter
from fvgp_jax.parameters.trees import Params


def variance_default(hints: Hints) -> Parameter:
    """A signal variance on the scale of what the mean leaves unexplained."""
    variance = hints.spread(hints.y) ** 2
    start = hints.xp.maximum(hints.mean(hints.y**2), variance)
    return Parameter.positive(start, 1e-8 * variance, 1e6 * start)


def lengthscale_default(hints: Hints) -> Parameter:
    """Length scales at which typical points are well correlated, in any number of dimensions."""
    spread = hints.spread(hints.x)
    start = 0.7 * math.sqrt(len(spread)) * max(0.2**hints.rank, 1e-3) * spread
    return Parameter.positive(start, 1e-5 * spread, 1e5 * spread)


def stationary_defaults(hints: Hints) -> Defaults:
    """`variance` and `lengthscale`, scaled to the data."""
    return {"variance": variance_default(hints), "lengthscale": lengthscale_default(hints)}


@with_defaults(stationary_defaults)
def squared_exponential(x1: Array, x2: Array, params: Params) -> Array:
    """variance exp(-r² / 2), (N1, N2). Infinitely smooth; also known as RBF."""
    return params["variance"] * profiles.gaussian(squared_distance(x1, x2, params["lengthscale"]))


@with_defaults(stationary_defaults)
def exponential(x1: Array, x2: Array, params: Params) -> Array:
    """variance exp(-r), (N1, N2). Continuous but nowhere smooth; Matérn-1/2."""
    squared = squared_distance(x1, x2, params["lengthscale"])
    return params["variance"] * profiles.exponential(squared)


@with_defaults(stationary_defaults)
def matern32(x1: Array, x2: Array, params: Params) -> Array:
    """variance (1 + √3 r) exp(-√3 r), (N1, N2). Once differentiable."""
    return params["variance"] * profiles.matern32(squared_distance(x1, x2, params["lengthscale"]))


@with_defaults(stationary_defaults)
def matern52(x1: Array, x2: Array, params: Params) -> Array:
    """variance (1 + √5 r + 5 r² / 3) exp(-√5 r), (N1, N2). Twice differentiable."""
    return params["variance"] * profiles.matern52(squared_distance(x1, x2, params["lengthscale"]))


@with_defaults(lambda h: stationary_defaults(h) | {"alpha": Parameter.positive(1.0, 1e-3, 1e4)})
def rational_quadratic(x1: Array, x2: Array, params: Params) -> Array:
    """variance (1 + r² / (2 alpha))^-alpha, (N1, N2). A blend of many length scales.

    Large `alpha` approaches the squared exponential.
    """
    squared = squared_distance(x1, x2, params["lengthscale"])
    return params["variance"] * profiles.rational_quadratic(squared, params["alpha"])


def _compact_defaults(hints: Hints) -> Defaults:
    scale = lengthscale_default(hints)
    radius = Parameter.positive(4 * scale.start, scale.low, scale.high)
    return {"variance": variance_default(hints), "lengthscale": radius}


@with_defaults(_compact_defaults)
def compact(x1: Array, x2: Array, params: Params) -> Array:
    """variance Π_d ψ(|x1_d - x2_d| / lengthscale_d), (N1, N2), with ψ = `profiles.compact`.

    Exactly 0 between points that are `lengthscale` apart in any column. It is a product over
    columns because ψ of the Euclidean distance is no covariance beyond two dimensions.
    """
    radius = per_column(params["lengthscale"], x1, "lengthscale")[0]
    columns = (slice(d, d + 1) for d in range(len(radius)))
    factors = (profiles.compact(squared_distance(x1[:, d], x2[:, d], radius[d])) for d in columns)
    return params["variance"] * math.prod(factors)
