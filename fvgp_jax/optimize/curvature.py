"""The Hessian of a loss, by differences of its exact gradient: nothing new is compiled."""

import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace
from fvgp_jax._base.control import map_rows
from fvgp_jax.optimize.search import Differentiable, Limits

# Of central differences. Well above the cube root of the rounding unit, since a factorisation
# loses digits of the gradient.
_STEP = {"float64": 1e-4, "float32": 1e-2}


def hessian(loss: Differentiable, limits: Limits, point: Array) -> Array:
    """(P, P), in the searched coordinates. The rows and columns of frozen entries are 0."""
    size = len(point)
    steps = _STEP[point.dtype.name] * np.eye(size, dtype=point.dtype)
    ends = namespace(limits, point).stack([limits.clip(point + row) for row in (*steps, *-steps)])
    gradients = map_rows(
        lambda end: loss.with_gradient(end)[1], ends, traced=is_traced(loss, point)
    )
    xp, width = namespace(gradients), (ends[:size] - ends[size:]).diagonal()
    free = width > 0
    matrix = (gradients[:size] - gradients[size:]) / xp.where(free, width, 1)[:, None]
    matrix = (matrix + matrix.T) / 2
    return xp.where(free[:, None] & free[None] & xp.isfinite(matrix), matrix, 0)
