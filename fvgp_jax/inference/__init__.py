"""The posterior: conditioning on data, and what follows from it."""

from fvgp_jax.inference.draws import predict_averaged, sample
from fvgp_jax.inference.exact_only import append, leave_one_out, predict_term
from fvgp_jax.inference.functions import FunctionDraw, sample_function
from fvgp_jax.inference.information import entropy, information_gain, kl_divergence, overlap
from fvgp_jax.inference.prediction import Posterior, Prediction, condition, covariance, predict

__all__ = [
    "FunctionDraw",
    "Posterior",
    "Prediction",
    "append",
    "condition",
    "covariance",
    "entropy",
    "information_gain",
    "kl_divergence",
    "leave_one_out",
    "overlap",
    "predict",
    "predict_averaged",
    "predict_term",
    "sample",
    "sample_function",
]
