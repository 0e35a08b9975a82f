"""Solvers: the log-likelihood and conditioning, behind one small interface."""

from fvgp_jax.solvers.exact import Exact
from fvgp_jax.solvers.likelihood import Solver, log_likelihood, prepare, solver_of
from fvgp_jax.solvers.vecchia import Vecchia

__all__ = ["Exact", "Solver", "Vecchia", "log_likelihood", "prepare", "solver_of"]
