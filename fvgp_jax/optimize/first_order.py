"""Any optax optimiser as a bounded search."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from fvgp_jax._base.arrays import Array, PyTree
from fvgp_jax._base.control import select
from fvgp_jax._base.threads import imported
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.search import Limits, Search
from fvgp_jax.optimize.space import Space, split


@dataclass(frozen=True)
class Optax:
    """Projected steps of an `optax.GradientTransformation`, in the searched coordinates.

    It sees them in the structure of the params, so that masks and partitions can name entries.
    """

    transformation: Any
    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(transformation: Any, space: Space) -> "Optax":
        """For the points of that space."""
        return Optax(transformation, space.structure, tuple(shape for shape, _ in space.leaves))

    def _tree(self, point: Array) -> PyTree:
        return self.structure.unflatten(split(point, self.shapes))

    def __post_init__(self) -> None:
        if not hasattr(self.transformation, "update"):
            raise TypeError(
                f"optimizer must come from optax, as optax.adam(0.05) does, not be "
                f"{self.transformation!r}. Leave it out for L-BFGS."
            )

    def start(self, point: Array) -> Search:
        return Search.at(point, self.transformation.init(self._tree(jnp.asarray(point))))

    @partial(jax.jit, static_argnums=0)
    def step(self, loss: Loss, limits: Limits, search: Search) -> Search:
        optax = imported("optax")
        value, gradient = loss.with_gradient(search.trial)
        new, _ = search.having_seen(value, gradient)
        downhill = self._tree(jnp.where(limits.lower < limits.upper, gradient, 0))
        # Weight decay pulls to 0. For an unbounded entry, such as a weight, that must be its own 0.
        space = loss.space
        zero = jnp.where(jnp.isinf(space.low) & jnp.isinf(space.high), -space.start / space.unit, 0)
        update, memory = optax.with_extra_args_support(self.transformation).update(
            downhill,
            search.memory,
            self._tree(search.trial - zero),
            value=value,
            grad=downhill,
            value_fn=lambda tree: loss(limits.clip(ravel_pytree(tree)[0] + zero)),
        )
        update = ravel_pytree(update)[0]
        onward = (limits.clip(search.trial + update), memory)
        retreat = ((search.trial + new.point) / 2, search.memory)
        trial, memory = select(jnp.isfinite(value) & jnp.isfinite(update).all(), onward, retreat)
        converged = limits.steepness(new.point, new.gradient) < 1e2 * limits.tolerance
        return new._replace(trial=trial, memory=memory).judged(limits, converged)
