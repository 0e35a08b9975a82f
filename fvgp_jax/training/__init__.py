"""Training: choosing parameters. The optimisers see an objective and a box, not a GP."""

from fvgp_jax.optimize.sampling import Samples
from fvgp_jax.optimize.search import Status
from fvgp_jax.training.defaults import default_bounds, init_params
from fvgp_jax.training.local import fit
from fvgp_jax.training.many import fit_many
from fvgp_jax.training.mcmc import sample_params
from fvgp_jax.training.objective import ConvergenceWarning, Fit
from fvgp_jax.training.optima import Optimum, find_optima, fit_global
from fvgp_jax.training.report import Summary, summary

__all__ = [
    "ConvergenceWarning",
    "Fit",
    "Optimum",
    "Samples",
    "Status",
    "Summary",
    "default_bounds",
    "find_optima",
    "fit",
    "fit_global",
    "fit_many",
    "init_params",
    "sample_params",
    "summary",
]
