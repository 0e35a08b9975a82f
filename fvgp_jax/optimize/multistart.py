"""Local searches from several starts."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace
from fvgp_jax._base.control import map_rows
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.pytrees import take
from fvgp_jax._base.threads import imported
from fvgp_jax.optimize.batched import minimize_batchable
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.search import Limits, Optimizer, Outcome, Status, minimize
from fvgp_jax.optimize.space import Space

NEAR_START = 3.0  # half the width of the box around the start: in log space, a factor of twenty
_SAME_LOSS = 100  # times the tolerance: searches that end this close have found the same optimum


def best_index(outcomes: Outcome, tolerance: Array | float) -> Array:
    """The search with the lowest loss. At the same optimum, prefer one that converged."""
    penalty = _SAME_LOSS * tolerance * (outcomes.status != Status.CONVERGED)
    return namespace(outcomes).argmin(outcomes.loss + penalty)


def spread_starts(space: Space, count: int) -> np.ndarray:
    """The start, and `count - 1` points of a Sobol sequence in a box around it: (count, P)."""
    size, dtype = len(space.lower), space.lower.dtype
    if count == 1:  # which spares the slow import
        return np.zeros((1, size), dtype)
    require_memory(4 * count * size, f"Searching from {count:,} starts", "Use fewer.")
    sobol = imported("scipy.stats.qmc").Sobol
    # The sequence begins with a corner, and then the centre. A large network reuses its columns.
    unit = sobol(min(size, sobol.MAXDIM), scramble=False).fast_forward(1).random(count)
    return (NEAR_START * (2 * unit[:, np.arange(size) % sobol.MAXDIM] - 1)).astype(dtype)


@dataclass(frozen=True)
class BestOf:
    """Search from each of several starts, (S, P), and keep the best."""

    optimizer: Optimizer

    def __call__(self, loss: Loss, limits: Limits, starts: Array) -> Outcome:
        traced = is_traced(loss)
        search = partial(minimize_batchable if traced else minimize, self.optimizer, loss, limits)
        outcomes = map_rows(search, starts, traced=traced)
        best = take(outcomes, best_index(outcomes, limits.tolerance))
        return best._replace(steps=namespace(outcomes).sum(outcomes.steps, dtype=np.int32))
