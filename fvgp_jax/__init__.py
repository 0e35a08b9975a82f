"""Gaussian processes, and Gaussian mixtures of them, as pure JAX functions."""

from fvgp_jax import kernels, means, noise
from fvgp_jax.data import Data, stack
from fvgp_jax.mixture import (
    Mixture,
    MixtureFit,
    Stations,
    VectorMixture,
    fit_mixture,
    predict_mixture,
    sample_mixtures,
)
from fvgp_jax.model import Model
from fvgp_jax.parameters import Bounds, Hints, Parameter, with_defaults
from fvgp_jax.posterior import Posterior, Prediction, condition, covariance, predict
from fvgp_jax.solvers import Exact, log_likelihood
from fvgp_jax.training import ConvergenceWarning, Fit, Status, default_bounds, fit, init_params

__all__ = [
    "Bounds",
    "ConvergenceWarning",
    "Data",
    "Exact",
    "Fit",
    "Hints",
    "Mixture",
    "MixtureFit",
    "Model",
    "Parameter",
    "Posterior",
    "Prediction",
    "Stations",
    "Status",
    "VectorMixture",
    "condition",
    "covariance",
    "default_bounds",
    "fit",
    "fit_mixture",
    "init_params",
    "kernels",
    "log_likelihood",
    "means",
    "noise",
    "predict",
    "predict_mixture",
    "sample_mixtures",
    "stack",
    "with_defaults",
]
