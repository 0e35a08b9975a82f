"""The matrix of values and slopes for the commonest kernels, in closed form and in NumPy.

For a few thousand readings, compiling nested derivatives takes longer than a whole fit. Here each
pair of points is also evaluated once, and not for each of its (D + 1)² entries.

With g₀ the kernel as a function of s = r², gₙ₊₁ = -2 dgₙ/ds and p = (x1 - x2) / lengthscale²,
a pair's block is [[g₀, g₁ pᵀ], [-g₁ p, g₁ diag(lengthscale⁻²) - g₂ p pᵀ]].
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.tuning import RADIAL_SPARE, RADIAL_UP_TO
from fvgp_jax.data.readings import split
from fvgp_jax.kernels import profiles
from fvgp_jax.kernels.distance import coincide
from fvgp_jax.kernels.stationary import matern32, matern52, squared_exponential
from fvgp_jax.model.model import Model
from fvgp_jax.model.slopes import SlopeModel
from fvgp_jax.parameters.columns import per_column
from fvgp_jax.parameters.trees import Params


def _matern(twice: int, s: Array) -> list[Array]:
    """g₀ to g₃ for the smoothness twice / 2. Each is the Matérn function of one order less."""
    z = np.sqrt(twice * s)
    inverse = 1 / np.where(coincide(s), np.inf, z)  # what it multiplies vanishes faster
    factors = [3 + 3 * z + z**2, 1 + z, 1, inverse, (1 + z) * inverse**3]
    own, decay = (factors, np.exp(-z) / 3) if twice == 5 else (factors[1:], np.exp(-z))
    return [twice**n * own[n] * decay for n in range(4)]


_DERIVATIVES: dict[Any, Callable[[Array], list[Array]]] = {
    squared_exponential: lambda s: [profiles.gaussian(s)] * 4,
    matern32: partial(_matern, 3),
    matern52: partial(_matern, 5),
}


class Radial(NamedTuple):
    """R readings at U distinct points.

    Attributes:
        places: Of the readings in the grid (D + 1, U) of the values and then each slope, (R,).
        lengths: The length scales, (D,).
        apart, p: x1 - x2, and that over lengthscale², both (D, U, U).
        g: g₀ to g₃ for a variance of 1, each (U, U).
    """

    params: Params
    places: np.ndarray
    lengths: Array
    apart: Array
    p: Array
    g: list[Array]

    @staticmethod
    def of(model: Model, params: Params, readings: Array) -> Radial | None:
        """None unless these are readings, of which this is the faster way to the matrix."""
        if not isinstance(model, SlopeModel) or model.features is not None:
            return None
        has_params = isinstance(params, dict) and {"variance", "lengthscale"} <= params.keys()
        if readings.shape[1] == model.width or not (has_params and model.kernel in _DERIVATIVES):
            return None
        x, directions, is_value = split(readings)
        as_bytes = np.ascontiguousarray(x).view(f"V{x[0].nbytes}").ravel()  # faster than axis=0
        _, firsts, numbers = np.unique(as_bytes, return_index=True, return_inverse=True)
        points = x[firsts]
        if len(points) * (model.width + 1) > min(RADIAL_SPARE * len(x), RADIAL_UP_TO):
            return None
        places = np.where(is_value, 0, 1 + directions.argmax(axis=1)) * len(points) + numbers
        lengths = per_column(params["lengthscale"], x, "lengthscale")[0]
        apart = points.T[:, :, None] - points.T[:, None]
        p = apart / lengths[:, None, None] ** 2
        g = _DERIVATIVES[model.kernel]((apart * p).sum(axis=0))
        return Radial(params, places, lengths, apart, p, g)

    def matrix(self) -> np.ndarray:
        """The covariance of the readings, (R, R)."""
        (width, count, _), p = self.p.shape, self.p
        g0, g1, g2 = (self.params["variance"] * g for g in self.g[:3])
        grid = np.empty((width + 1, count, width + 1, count), p.dtype)
        grid[0, :, 0], grid[1:, :, 0] = g0, -g1 * p
        np.multiply(np.vstack([g1[None], -g2 * p])[:, :, None], p.swapaxes(0, 1), grid[:, :, 1:])
        for d, length in enumerate(self.lengths, 1):
            grid[d, :, d] += g1 / length**2
        return grid.reshape(2 * [(width + 1) * count])[self.places].take(self.places, axis=1)

    def pull(self, weights: np.ndarray) -> np.ndarray:
        """The gradient of Σ weights · `matrix` in the flattened params, (P,)."""
        (width, count, _), p, (g0, g1, g2, g3) = self.p.shape, self.p, self.g
        size = (width + 1) * count
        # Repeated points share a place, so their weights add up.
        grid = np.bincount(
            (size * self.places[:, None] + self.places).ravel(), weights.ravel(), size**2
        )
        grid = grid.reshape(width + 1, count, width + 1, count)
        grid = (grid + grid.transpose(2, 3, 0, 1)) / 2
        along = np.einsum("aibj,bij->aij", grid[:, :, 1:], p)
        # The sum is that of g₀ zeroth + g₁ first - g₂ second; these two have a part per column.
        zeroth, own = grid[0, :, 0], np.einsum("aiaj->aij", grid[1:, :, 1:])
        first = 2 * grid[0, :, 1:].swapaxes(0, 1) * p + own / self.lengths[:, None, None] ** 2
        second = along[1:] * p

        def total(g0: Array, g1: Array, g2: Array) -> Array:
            return g0 * zeroth + g1 * first.sum(axis=0) - g2 * second.sum(axis=0)

        in_logs = total(g1, g2, g3) * self.apart * p - 2 * g1 * first + 4 * g2 * second
        d_lengths = self.params["variance"] * in_logs.sum(axis=(1, 2)) / self.lengths
        gradient = jax.tree.map(np.zeros_like, self.params)
        gradient["variance"] += total(g0, g1, g2).sum()
        gradient["lengthscale"] += (
            d_lengths if gradient["lengthscale"].size > 1 else d_lengths.sum()
        )
        return np.hstack(list(map(np.ravel, jax.tree.leaves(gradient))))
