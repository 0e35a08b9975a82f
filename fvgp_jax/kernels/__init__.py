"""Kernels: functions `kernel(x1, x2, params) -> (N1, N2)` of inputs (N1, D) and (N2, D)."""

from fvgp_jax.kernels import formulas, profiles
from fvgp_jax.kernels.composed import Kernel, OnColumns, Product, Sum
from fvgp_jax.kernels.conformance import check_kernel
from fvgp_jax.kernels.coregional import Coregional
from fvgp_jax.kernels.distance import distance, squared_distance
from fvgp_jax.kernels.nonstationary import NonStationary, Polynomial, linear
from fvgp_jax.kernels.seasonal import periodic, quasi_periodic
from fvgp_jax.kernels.stationary import (
    compact,
    exponential,
    matern32,
    matern52,
    rational_quadratic,
    squared_exponential,
)

__all__ = [
    "Coregional",
    "Kernel",
    "NonStationary",
    "OnColumns",
    "Polynomial",
    "Product",
    "Sum",
    "check_kernel",
    "compact",
    "distance",
    "exponential",
    "formulas",
    "linear",
    "matern32",
    "matern52",
    "periodic",
    "profiles",
    "quasi_periodic",
    "rational_quadratic",
    "squared_distance",
    "squared_exponential",
]
