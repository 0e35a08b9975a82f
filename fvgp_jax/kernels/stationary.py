"""Kernels of the scaled distance r = |(x1 - x2) / lengthscale|.

Each maps inputs (N1, D) and (N2, D) to (N1, N2). `variance` is the prior variance at a point,
in the squared units of y. `lengthscale` is a number or (D,), in the units of x. In the columns with
the numbers `categories`, which a model takes from its data, unequal levels differ by 1.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax.data.levels import Categories, without_codes
from fvgp_jax.kernels import profiles
from fvgp_jax.kernels.base import Features, formula
from fvgp_jax.kernels.correlogram import FinerScales
from fvgp_jax.kernels.distance import squared_distance
from fvgp_jax.kernels.markov import MATERN12, MATERN32, MATERN52, Part
from fvgp_jax.kernels.random_features import fourier_features, level_projections
from fvgp_jax.parameters.columns import Unit, per_column
from fvgp_jax.parameters.hints import Defaults, Hints
from fvgp_jax.parameters.ranges import Hyperprior, Parameter
from fvgp_jax.parameters.trees import Params

__all__ = [
    "compact",
    "exponential",
    "matern",
    "matern32",
    "matern52",
    "rational_quadratic",
    "squared_exponential",
]

# Default ranges, as multiples of the data's own scale: wide enough to switch a term or a column
# off, yet finite, so that the search cannot overflow.
_VARIANCE_RANGE, _LENGTH_RANGE = (1e-8, 1e6), (1e-9, 1e5)
_START_LENGTH = 0.7  # times √D spreads, which puts two typical points at r = 2
_REPEAT_FACTOR = 0.2  # each repeat of a term in a sum starts this much shorter, or they stay equal
_SHORTEST_START = 1e-3  # of the first term's, which keeps many repeats inside the range
_SUPPORT = 4  # length scales, at which a Matérn kernel has all but vanished too

# The priors' centres, as multiples of the starts, scales and tails. They lean to a smooth function
# of which the data show only a part, as held-out rows of small real tables do.
_VARIANCE_CENTRE, _VARIANCE_SCALE, _VARIANCE_TAIL = 70.0, 4.0, 2.0
_LENGTH_CENTRE, _LENGTH_SCALE, _LENGTH_TAIL = 30.0, 2.0, 6.0


def variance_default(hints: Hints) -> Parameter:
    """A signal variance on the scale of what the mean leaves unexplained."""
    variance = hints.spread(hints.y) ** 2
    start = hints.xp.maximum(hints.mean(hints.y**2), variance)
    low, high = _VARIANCE_RANGE
    prior = Hyperprior(_VARIANCE_CENTRE * start, _VARIANCE_SCALE, _VARIANCE_TAIL)
    return Parameter.positive(start, low * variance, high * start, prior)


def lengthscale_default(hints: Hints) -> Parameter:
    """Length scales at which typical points are well correlated, in any number of dimensions."""
    spread, (low, high) = hints.spread(hints.x), _LENGTH_RANGE
    shorter = max(_REPEAT_FACTOR**hints.rank, _SHORTEST_START)
    start = _START_LENGTH * math.sqrt(len(spread)) * shorter * spread
    prior = Hyperprior(_LENGTH_CENTRE * start, _LENGTH_SCALE, _LENGTH_TAIL, pooled=True)
    return Parameter.positive(start, low * spread, high * spread, prior)


def stationary_defaults(hints: Hints, reach: float = 1.0) -> Defaults:
    """`variance` and `lengthscale`, scaled to the data. The second is `reach` times a Matérn's."""
    usual, seek = lengthscale_default(hints), FinerScales(hints.x, hints.y, hints.series, reach)
    lengths = replace(usual, start=reach * usual.start, step=reach * usual.step, seek=seek)
    return {"variance": variance_default(hints), "lengthscale": lengths}


def _gaussian_features(
    key: Array,
    params: Params,
    x: Array,
    count: int,
    categories: Categories = (),
    scales: Callable[[Array], Array | float] = lambda key: 1,
) -> Array:
    lengths, offsets = per_column(params["lengthscale"], x, "lengthscale"), None
    if categories:
        key, level_key = jax.random.split(key)
        offsets = level_projections(level_key, x, lengths[0], categories, count)
    z = without_codes(x, categories) / lengths
    return fourier_features(key, params["variance"], z, count, scales, offsets)


def _gamma_mixture(
    shape: Array | float,
    power: float,
    key: Array,
    params: Params,
    x: Array,
    count: int,
    categories: Categories = (),
) -> Array:
    """Features of squared exponentials with inverse lengths g^power, g ~ Gamma of mean 1."""

    def scales(key: Array) -> Array:
        draws = jax.random.gamma(key, shape, (1, count), x.dtype)
        return (draws.clip(np.finfo(x.dtype).tiny) / shape) ** power  # a small shape underflows

    return _gaussian_features(key, params, x, count, categories, scales)


def _matern_features(smoothness: float) -> Features:
    """The spectrum is Student's t with 2 smoothness degrees of freedom."""
    return partial(_gamma_mixture, smoothness, -0.5)


@formula(stationary_defaults, _gaussian_features, lengthscale=Unit.LENGTH)
def squared_exponential(x1: Array, x2: Array, params: Params, categories: Categories = ()) -> Array:
    """variance exp(-r² / 2), (N1, N2). Infinitely smooth; also known as RBF."""
    squared = squared_distance(x1, x2, params["lengthscale"], categories)
    return params["variance"] * profiles.gaussian(squared)


@formula(stationary_defaults, _matern_features(0.5), Part(MATERN12), lengthscale=Unit.LENGTH)
def exponential(x1: Array, x2: Array, params: Params, categories: Categories = ()) -> Array:
    """variance exp(-r), (N1, N2). Continuous but nowhere smooth; Matérn-1/2."""
    squared = squared_distance(x1, x2, params["lengthscale"], categories)
    return params["variance"] * profiles.exponential(squared)


@formula(stationary_defaults, _matern_features(1.5), Part(MATERN32), lengthscale=Unit.LENGTH)
def matern32(x1: Array, x2: Array, params: Params, categories: Categories = ()) -> Array:
    """variance (1 + √3 r) exp(-√3 r), (N1, N2). Once differentiable."""
    squared = squared_distance(x1, x2, params["lengthscale"], categories)
    return params["variance"] * profiles.matern32(squared)


@formula(stationary_defaults, _matern_features(2.5), Part(MATERN52), lengthscale=Unit.LENGTH)
def matern52(x1: Array, x2: Array, params: Params, categories: Categories = ()) -> Array:
    """variance (1 + √5 r + 5 r² / 3) exp(-√5 r), (N1, N2). Twice differentiable."""
    squared = squared_distance(x1, x2, params["lengthscale"], categories)
    return params["variance"] * profiles.matern52(squared)


def _smoothness_defaults(hints: Hints) -> Defaults:
    # Below this range a process is all but white noise, and above it a squared exponential.
    smoothness = Parameter.positive(1.5, 0.05, 50.0, Hyperprior(1.5, 1.0))
    return stationary_defaults(hints) | {"smoothness": smoothness}


def _smoothness_features(
    key: Array, params: Params, x: Array, count: int, categories: Categories = ()
) -> Array:
    return _matern_features(params["smoothness"])(key, params, x, count, categories)


@formula(_smoothness_defaults, _smoothness_features, lengthscale=Unit.LENGTH)
def matern(x1: Array, x2: Array, params: Params, categories: Categories = ()) -> Array:
    """variance 2 (z / 2)^ν K_ν(z) / Γ(ν) with z = √(2 ν) r and ν = `smoothness`, (N1, N2).

    Its draws are differentiable fewer than ν times. ν is above 0 and up to 100; 1/2, 3/2 and 5/2
    give `exponential`, `matern32` and `matern52`, which are faster.
    """
    squared = squared_distance(x1, x2, params["lengthscale"], categories)
    return params["variance"] * profiles.matern(squared, params["smoothness"])


def _rational_defaults(hints: Hints) -> Defaults:
    alpha = Parameter.positive(1.0, 1e-3, 1e4, Hyperprior(2.0, 2.0))
    return stationary_defaults(hints) | {"alpha": alpha}


def _rational_features(
    key: Array, params: Params, x: Array, count: int, categories: Categories = ()
) -> Array:
    return _gamma_mixture(params["alpha"], 0.5, key, params, x, count, categories)


@formula(_rational_defaults, _rational_features, lengthscale=Unit.LENGTH)
def rational_quadratic(x1: Array, x2: Array, params: Params, categories: Categories = ()) -> Array:
    """variance (1 + r² / (2 alpha))^-alpha, (N1, N2). A blend of many length scales.

    Large `alpha` approaches the squared exponential.
    """
    squared = squared_distance(x1, x2, params["lengthscale"], categories)
    return params["variance"] * profiles.rational_quadratic(squared, params["alpha"])


@formula(partial(stationary_defaults, reach=_SUPPORT), lengthscale=Unit.LENGTH)
def compact(x1: Array, x2: Array, params: Params, categories: Categories = ()) -> Array:
    """variance Π_d ψ(|x1_d - x2_d| / lengthscale_d), (N1, N2), with ψ = `profiles.compact`.

    Exactly 0 between points that are `lengthscale` apart in any column. It is a product over
    columns because ψ of the Euclidean distance is no covariance beyond two dimensions.
    """
    radius = per_column(params["lengthscale"], x1, "lengthscale")[0]

    def factor(d: int) -> Array:
        columns, coded = (x1[:, d : d + 1], x2[:, d : d + 1]), (0,) if d in categories else ()
        return profiles.compact(squared_distance(*columns, radius[d], coded))

    return params["variance"] * math.prod(map(factor, range(len(radius))))
