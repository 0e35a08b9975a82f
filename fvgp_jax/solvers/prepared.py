"""`Prepared`: data and a solver's plan for it, as one pytree."""

from typing import Any

import jax

from fvgp_jax.data.data import Data
from fvgp_jax.solvers.protocol import Plan


@jax.tree_util.register_pytree_with_keys_class
class Prepared(Data):
    """What `prepare` returns. It is accepted wherever a `Data` is."""

    _leaves = (*Data._leaves, "plan")
    plan: Any

    @staticmethod
    def of(data: Data, plan: Plan | None) -> Data:
        """The data with this plan in place of any other."""
        if plan is None:
            return data.plain()
        return Prepared.tree_unflatten(data.schema, (*data.plain().tree_flatten()[0], plan))

    def plain(self) -> Data:
        return Data.tree_unflatten(self.schema, self.tree_flatten()[0][:-1])

    def padded(self, size: int) -> Data:
        return Prepared.of(self.plain().padded(size), self.plan.padded(size))


def plan_of(data: Data) -> Any:
    """The plan that data was prepared with, or None."""
    return data.plan if isinstance(data, Prepared) else None
