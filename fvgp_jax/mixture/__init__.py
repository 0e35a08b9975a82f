"""Distribution-valued data: a Gaussian mixture whose parameters are Gaussian processes."""

from fvgp_jax.mixture.distribution import Mixture
from fvgp_jax.mixture.fitted import MixtureFit
from fvgp_jax.mixture.fitting import fit_mixture
from fvgp_jax.mixture.prediction import predict_mixture, sample_mixtures
from fvgp_jax.mixture.report import MixtureSummary, summary
from fvgp_jax.mixture.scores import Scores, cross_validate, histogram_kl, score_mixture, wasserstein
from fvgp_jax.mixture.stations import Stations
from fvgp_jax.mixture.vector import VectorMixture

__all__ = [
    "Mixture",
    "MixtureFit",
    "MixtureSummary",
    "Scores",
    "Stations",
    "VectorMixture",
    "cross_validate",
    "fit_mixture",
    "histogram_kl",
    "predict_mixture",
    "sample_mixtures",
    "score_mixture",
    "summary",
    "wasserstein",
]
