"""`Chain`: a Gaussian in which each point depends on a few of those before it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array


class Chain(NamedTuple):
    """f = shift + B f + √variance z, at M points, for S sets of data.

    Attributes:
        shift, variance: (M, S) and (M,).
        sequence: In order, the numbers of each point's predecessors, and then its own: (M, k + 1).
        links: For each point, its row of B at those predecessors: (M, k).
        offsets: For each point, how many rows earlier an equal one stands, whose value it takes.
    """

    shift: Array
    variance: Array
    sequence: Array
    links: Array
    offsets: Array

    def _propagated(self, values: Array) -> Array:
        """(I - B)⁻¹ values, for values (M, S)."""

        def step(values: jax.Array, row: Any) -> tuple[jax.Array, None]:
            numbers, link = row
            return values.at[numbers[-1]].add(link @ values[numbers[:-1]]), None

        rows = self.sequence, jnp.pad(self.links, ((1, 0), (0, 0)))[self.sequence[:, -1]]
        values = jax.lax.scan(step, jnp.pad(values, ((1, 0), (0, 0))), rows)[0]
        return values[jnp.arange(len(self.offsets)) + 1 - self.offsets]

    def draws(self, white: Array | float) -> Array:
        """From standard normal values, (M, S); with 0, the means."""
        return self._propagated(self.shift + jnp.sqrt(self.variance)[:, None] * white)

    def covariance(self) -> Array:
        matrix = self._propagated(self._propagated(jnp.diag(self.variance)).T)
        return (matrix + matrix.T) / 2
