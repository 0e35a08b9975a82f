"""The posterior: conditioning on data, and what follows from it."""

from fvgp_jax.posterior.prediction import Posterior, Prediction, condition, covariance, predict

__all__ = ["Posterior", "Prediction", "condition", "covariance", "predict"]
