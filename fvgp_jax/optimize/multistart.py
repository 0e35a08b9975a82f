"""Local searches from several starts."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fvgp_jax._base.arrays import Array, is_traced
from fvgp_jax._base.control import map_rows
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.pytrees import take
from fvgp_jax.optimize.batched import minimize_batchable
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.search import Limits, Optimizer, Outcome, Status, minimize
from fvgp_jax.optimize.space import Space


def best_index(outcomes: Outcome, tolerance: Array) -> Array:
    """Of searches that end at the same optimum, prefer one that knows it."""
    return (outcomes.loss + 100 * tolerance * (outcomes.status != Status.CONVERGED)).argmin()


def spread_starts(space: Space, count: int) -> Array:
    """The start, and `count - 1` points that fill a box of ±3 around it evenly: (count, P)."""
    size = len(space.lower)
    require_memory(4 * count * size, f"Searching from {count:,} starts", "Use fewer.")
    ratio = 2.0
    for _ in range(30):  # the generalised golden ratio, whose powers give a low-discrepancy lattice
        ratio = (1 + ratio) ** (1 / (size + 1))
    lattice = (0.5 + np.arange(count)[:, None] * ratio ** -np.arange(1.0, size + 1)) % 1
    return (6 * (lattice - 0.5)).astype(space.lower.dtype)


@dataclass(frozen=True)
class BestOf:
    """Search from each of several starts, (S, P), and keep the best."""

    optimizer: Optimizer

    def __call__(self, loss: Loss, limits: Limits, starts: Array) -> Outcome:
        traced = is_traced(loss)
        search = partial(minimize_batchable if traced else minimize, self.optimizer, loss, limits)
        outcomes = map_rows(search, starts, traced=traced)
        best = take(outcomes, best_index(outcomes, limits.tolerance))
        return best._replace(steps=outcomes.steps.sum(dtype=np.int32))
