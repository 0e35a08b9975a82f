"""Solvers: each factorises K + diag(d) in its own way, behind one small interface."""

from fvgp_jax.solvers.exact import Exact, solver_of
from fvgp_jax.solvers.inducing import Inducing
from fvgp_jax.solvers.state_space import StateSpace
from fvgp_jax.solvers.vecchia import Vecchia

__all__ = ["Exact", "Inducing", "StateSpace", "Vecchia", "solver_of"]
