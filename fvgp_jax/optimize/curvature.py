"""The Hessian of a loss, by differences of its exact gradient: nothing new is compiled."""

import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace
from fvgp_jax._base.control import map_rows
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.search import Limits


def hessian(loss: Loss, limits: Limits, point: Array) -> Array:
    """(P, P), in the searched coordinates. The rows and columns of frozen entries are 0."""
    xp, dtype = namespace(limits, point), point.dtype
    step = (1e-4 if dtype == np.float64 else 1e-2) * np.eye(len(point), dtype=dtype)
    ends = xp.stack([limits.clip(point + sign * row) for sign in (1, -1) for row in step])
    slopes = map_rows(lambda end: loss.with_gradient(end)[1], ends, traced=is_traced(loss, point))
    (above, below), width = (
        slopes.reshape(2, *step.shape),
        (ends[: len(step)] - ends[len(step) :]).diagonal(),
    )
    xp, free = namespace(slopes), width > 0
    matrix = (above - below) / xp.where(free, width, 1)[:, None]
    return xp.where(
        free[:, None] & free[None] & xp.isfinite(matrix + matrix.T), (matrix + matrix.T) / 2, 0
    )
