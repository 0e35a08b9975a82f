"""Any optax optimiser as a bounded search."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fvgp_jax._base.arrays import Array, PyTree, on_host
from fvgp_jax._base.control import select
from fvgp_jax._base.precision import jit
from fvgp_jax._base.threads import imported
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.search import Limits, Search
from fvgp_jax.optimize.space import Space, split

# Times the tolerance. With no curvature to predict a gain from, a small gradient ends the search.
_MAX_GRADIENT = 1e2


@dataclass(frozen=True)
class Optax:
    """Projected steps of an `optax.GradientTransformation`, in the searched coordinates.

    It sees them in the structure of the params, so that masks and partitions can name entries.
    """

    transformation: Any
    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(transformation: Any, space: Space) -> Optax:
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
        return Search.at(point, self._init(point))

    def step(self, loss: Loss, limits: Limits, search: Search) -> Search:
        value, gradient = loss.with_gradient(on_host(search.trial))
        # A loss that is passed into compiled code would compile it again for each size of data.
        searched = loss if _searches_lines(self, search.trial.dtype) else None
        return self._advance(search, value, gradient, limits, loss.space, searched)

    @jit(static_argnums=0)
    def _init(self, point: Array) -> PyTree:
        return self.transformation.init(self._tree(point))

    def _update(
        self,
        state: PyTree,
        point: Array,
        value: Array,
        gradient: Array,
        loss: Callable[[Array], Array],
    ) -> tuple[Array, PyTree]:
        """optax's `update`, on flat vectors."""
        transformation = imported("optax").with_extra_args_support(self.transformation)
        update, state = transformation.update(
            self._tree(gradient),
            state,
            self._tree(point),
            value=value,
            grad=self._tree(gradient),
            value_fn=lambda tree: loss(ravel_pytree(tree)[0]),
        )
        return ravel_pytree(update)[0], state

    @jit(static_argnums=0)
    def _advance(
        self, old: Search, value: Array, gradient: Array, limits: Limits, space: Space, loss: Any
    ) -> Search:
        new, _ = old.having_seen(value, gradient)
        # Weight decay pulls to 0. For an unbounded entry, such as a weight, that must be its own 0.
        zero = jnp.where(jnp.isinf(space.low) & jnp.isinf(space.high), -space.start / space.unit, 0)
        gradient = jnp.where(limits.lower < limits.upper, gradient, 0)
        update, state = self._update(
            old.state, old.trial - zero, value, gradient, lambda u: loss(limits.clip(u + zero))
        )
        onward = (limits.clip(old.trial + update), state)
        retreat = ((old.trial + new.point) / 2, old.state)
        trial, state = select(jnp.isfinite(value) & jnp.isfinite(update).all(), onward, retreat)
        converged = limits.steepness(new.point, new.gradient) < _MAX_GRADIENT * limits.tolerance
        return new._replace(trial=trial, state=state).with_status(limits, converged, stalled=False)


@lru_cache
def _searches_lines(optimizer: Optax, dtype: np.dtype) -> bool:
    """Whether its update evaluates the loss, which only tracing it can tell."""
    calls = []

    def loss(point: Array) -> Array:
        calls.append(True)
        return jnp.sum(point)

    point = jax.ShapeDtypeStruct((sum(map(math.prod, optimizer.shapes)),), dtype)
    jax.eval_shape(lambda u: optimizer._update(optimizer._init(u), u, u.sum(), u, loss), point)
    return bool(calls)
