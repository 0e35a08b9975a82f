"""The `GGMP` class and its companions: fvGP's interface, on the functional core."""

from fvgp_jax.ggmp.containers import NormalLikelihood, constant_mean, hyperparameters
from fvgp_jax.ggmp.process import GGMP

__all__ = ["GGMP", "NormalLikelihood", "constant_mean", "hyperparameters"]
