"""Training: choosing parameters. The optimisers see an objective and a box, not a GP."""

from fvgp_jax.training.defaults import default_bounds, init_params
from fvgp_jax.training.local import fit
from fvgp_jax.training.objective import ConvergenceWarning, Fit
from fvgp_jax.training.search import Status

__all__ = ["ConvergenceWarning", "Fit", "Status", "default_bounds", "fit", "init_params"]
