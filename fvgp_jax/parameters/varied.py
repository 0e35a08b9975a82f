"""The parameters that are few enough to have a joint uncertainty: all but a network's weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, namespace
from fvgp_jax.parameters.ranges import is_parameter
from fvgp_jax.parameters.trees import Params

_MOST_OWN = 100  # numbers without a default; more are taken for weights


@dataclass(frozen=True)
class Varied:
    """For each leaf of the params, how many entries it has that count: all, or none. Q in total."""

    sizes: tuple[int, ...]

    @staticmethod
    def of(parameters: PyTree) -> Varied:
        """If the user's own leaves hold a matrix or many numbers, only their scalars count."""
        leaves = jax.tree.leaves(parameters, is_parameter)
        own = [np.shape(leaf.start) for leaf in leaves if leaf.is_own]
        is_network = any(len(shape) > 1 for shape in own) or sum(map(math.prod, own)) > _MOST_OWN
        known = (is_network and leaf.is_own and np.ndim(leaf.start) > 0 for leaf in leaves)
        return Varied(
            tuple(0 if k else np.size(p.start) for k, p in zip(known, leaves, strict=True))
        )

    @staticmethod
    def of_spread(changes: Sequence[Array]) -> Varied:
        """Those that a result of `split` is for."""
        return Varied(tuple(part.shape[-1] for part in changes))

    def chosen(self, leaves: Sequence[Array]) -> Array:
        """The entries that count of one array for each leaf: (Q,)."""
        xp = namespace(leaves)
        parts = [xp.ravel(leaf)[:size] for leaf, size in zip(leaves, self.sizes, strict=True)]
        return xp.concatenate(parts or [np.zeros(0)])

    def split(self, values: Array) -> list[Array]:
        """The inverse of `chosen` on the last axis, (..., Q). Each leaf stays flat."""
        ends = np.cumsum(self.sizes, dtype=int)
        return [values[..., end - size : end] for size, end in zip(self.sizes, ends, strict=True)]

    def indices(self, params: Params) -> np.ndarray:
        """Where the entries stand in the flattened params: (Q,)."""
        sizes = [np.size(leaf) for leaf in jax.tree.leaves(params)]
        counts = np.array([size > 0 for size in self.sizes], bool)
        return np.flatnonzero(np.repeat(counts, sizes))

    def units(self, params: Params) -> Array:
        """The sizes of the entries, (Q,), or 1 for a zero. Slopes per unit cannot overflow."""
        values = self.chosen(jax.tree.leaves(params))
        return namespace(values).where(values == 0, 1, abs(values))

    def moved(self, params: Params, change: Array) -> Params:
        """The params with `change`, (Q,), added. A derivative in it does not touch the others."""
        leaves, structure = jax.tree.flatten(params)
        return jax.tree.unflatten(
            structure,
            [
                leaf + part.reshape(leaf.shape).astype(leaf.dtype) if part.size else leaf
                for leaf, part in zip(leaves, self.split(change), strict=True)
            ],
        )
