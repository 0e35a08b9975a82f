"""Any optax optimiser as a bounded search."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fvgp_jax.threads import imported
from fvgp_jax.tracing import Array, select
from fvgp_jax.training.search import Limits, Loss, Search


@dataclass(frozen=True)
class Optax:
    """Projected steps of an `optax.GradientTransformation`, in the searched coordinates."""

    transformation: Any

    def __post_init__(self) -> None:
        if not hasattr(self.transformation, "update"):
            raise TypeError(
                f"optimizer must come from optax, as optax.adam(0.05) does, not be "
                f"{self.transformation!r}. Leave it out for L-BFGS."
            )

    def start(self, point: Array) -> Search:
        return Search.at(point, self.transformation.init(point))

    @partial(jax.jit, static_argnums=0)
    def step(self, loss: Loss, limits: Limits, search: Search) -> Search:
        optax = imported("optax")
        value, gradient = loss.with_gradient(search.trial)
        new, _ = search.having_seen(value, gradient)
        downhill = jnp.where(limits.lower < limits.upper, gradient, 0)
        update, memory = optax.with_extra_args_support(self.transformation).update(
            downhill,
            search.memory,
            search.trial,
            value=value,
            grad=downhill,
            value_fn=lambda point: loss(limits.clip(point)),
        )
        onward = (limits.clip(search.trial + update), memory)
        retreat = ((search.trial + new.point) / 2, search.memory)
        trial, memory = select(jnp.isfinite(value) & jnp.isfinite(update).all(), onward, retreat)
        converged = limits.steepness(new.point, new.gradient) < 1e2 * limits.tolerance
        return new._replace(trial=trial, memory=memory).judged(limits, converged)
