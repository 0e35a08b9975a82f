"""`Prepared`: data and a solver's plan for it, as one pytree."""

from typing import Any, NamedTuple

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, on_host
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


class Learned(NamedTuple):
    """A solver's own inputs, (M, D), as a fit left them, or None if it ended on the `settled` plan;
    and the checksum of the data's inputs.
    """

    inputs: Array | None
    checksum: Array

    @staticmethod
    def checksum_of(data: Data) -> Array:
        """Of the observed inputs, in any order of the rows."""
        x, valid = on_host((data.x, data.valid))
        return np.ascontiguousarray(x[valid]).view(np.uint32).sum(axis=0, dtype=np.uint32)


def plan_of(data: Data) -> Any:
    """The plan that data was prepared with, or None."""
    return data.plan if isinstance(data, Prepared) else None
