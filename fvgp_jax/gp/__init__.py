"""The `GP` and `fvGP` classes: fvGP's interface, on the functional core."""

from fvgp_jax.gp.multitask import fvGP
from fvgp_jax.gp.single_task import GP

__all__ = ["GP", "fvGP"]
