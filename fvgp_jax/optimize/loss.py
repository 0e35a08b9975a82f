"""What is minimised: an objective, as a function of a point in a `Space`."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_eager, is_traced
from fvgp_jax._base.blocks import map_blocks
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import pytree
from fvgp_jax._base.tuning import CACHED_ENTRIES
from fvgp_jax.optimize.space import Space


@pytree
class Loss:
    """Minus an objective, as a function of a point in a `Space`.

    The objective is a pytree that maps params to a scalar, so new data compiles nothing.
    """

    objective: Any
    space: Space

    def __call__(self, point: Array) -> Array:
        return -self.objective(self.space.params(point))

    def with_gradient(self, point: Array) -> tuple[Array, Array]:
        return value_and_gradient(self, point)

    def at(self, points: Array) -> Array:
        """The loss at many points, (S, P) to (S,), in blocks that bound the memory."""
        return _at(self, points)

    def with_data(self, data: Any) -> Loss:
        """The same loss for an objective that holds other `data`."""
        return replace(self, objective=replace(self.objective, data=data))

    def for_search(self) -> Loss:
        """The same loss, which may be only as precise as a descent needs, and then cheaper."""
        return self

    def rows(self) -> int:
        """The length of its longest array, which stands for the size of the data."""
        return max(leaf.shape[0] for leaf in jax.tree.leaves(self) if leaf.ndim)

    def is_traced(self) -> bool:
        """Whether the loss holds traced values, or its functions close over some."""
        if is_eager():
            return False
        if is_traced(self):
            return True
        # jit turns such values into further arguments. Training is about to need this trace.
        args = self, self.space.lower
        return len(value_and_gradient.trace(*args).jaxpr.in_avals) > len(jax.tree.leaves(args))


@jit
def _at(loss: Loss, points: Array) -> Array:
    block = min(CACHED_ENTRIES // loss.rows() ** 2, len(points))
    if block < 2:
        return jax.lax.map(loss, points)
    return map_blocks(jax.vmap(loss), points, block, traced=True)


@jit
def value_and_gradient(function: Any, point: Array) -> tuple[Array, Array]:
    """Of a function that is a pytree."""
    return jax.value_and_grad(function)(point)


@pytree
class EagerLoss(Loss):
    """A loss that an eager call does not compile whole, so that its size compiles nothing.

    Its objective also has `value(params)`, and `with_gradient(params)` in the flattened params.
    """

    def with_gradient(self, point: Array) -> tuple[Array, Array]:
        if not is_eager():
            return super().with_gradient(point)
        point = np.asarray(point)
        with np.errstate(all="ignore"):
            value, gradient = self.objective.with_gradient(self.space.params(point))
            return np.asarray(-value), (-gradient * self.space.slope(point)).astype(point.dtype)

    def at(self, points: Array) -> Array:
        with np.errstate(all="ignore"):
            return -np.array(
                [self.objective.value(self.space.params(u)) for u in np.asarray(points)]
            )
