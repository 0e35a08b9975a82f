"""The likelihood, conditioning, and all that a posterior answers: once, for every solver."""

from fvgp_jax.inference.draws import predict_averaged, sample
from fvgp_jax.inference.functions import FunctionDraw, sample_function
from fvgp_jax.inference.information import entropy, information_gain, kl_divergence, overlap
from fvgp_jax.inference.likelihood import log_likelihood
from fvgp_jax.inference.posterior import Posterior, append, condition
from fvgp_jax.inference.prediction import (
    Prediction,
    covariance,
    leave_one_out,
    predict,
    predict_term,
    predict_values,
)
from fvgp_jax.inference.problem import prepare
from fvgp_jax.inference.slopes import predict_slopes
from fvgp_jax.inference.values import Values

__all__ = [
    "FunctionDraw",
    "Posterior",
    "Prediction",
    "Values",
    "append",
    "condition",
    "covariance",
    "entropy",
    "information_gain",
    "kl_divergence",
    "leave_one_out",
    "log_likelihood",
    "overlap",
    "predict",
    "predict_averaged",
    "predict_slopes",
    "predict_term",
    "predict_values",
    "prepare",
    "sample",
    "sample_function",
]
