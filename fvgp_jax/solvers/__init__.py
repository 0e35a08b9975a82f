"""Solvers: the log-likelihood and conditioning, behind one small interface."""

from fvgp_jax.solvers.exact import Exact
from fvgp_jax.solvers.likelihood import Solver, log_likelihood, solver_of

__all__ = ["Exact", "Solver", "log_likelihood", "solver_of"]
