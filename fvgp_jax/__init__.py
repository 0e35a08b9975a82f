"""Gaussian processes, and Gaussian mixtures of them, as pure JAX functions."""

from fvgp_jax import kernels, means, noise
from fvgp_jax.data import Data, stack
from fvgp_jax.model import Model
from fvgp_jax.parameters import Bounds, Hints, Parameter, with_defaults
from fvgp_jax.posterior import Posterior, Prediction, condition, covariance, predict
from fvgp_jax.solvers import Exact, log_likelihood
from fvgp_jax.training import ConvergenceWarning, Fit, Status, default_bounds, fit, init_params
