"""From values in the user's units to the points and bins that a plain mixture is fitted to."""

from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace
from fvgp_jax.mixture.cells import Cells
from fvgp_jax.mixture.scales import Scale

# A coarsely rounded value is spread over this many bins. A spike could fill one bin, or two from
# the edge between them, but not three: so no component collapses on a tie.
_SLICES = 3


class Treatment(NamedTuple):
    """Which points are set aside, and which become bins."""

    least: Array  # (P,); points outside this range are strays
    most: Array
    coarse: Array  # a point whose rounding step is wider on the latent scale becomes a bin
    resolution: Array  # (P,), on the latent scale

    def is_stray(self, values: Array, scale: Scale) -> Any:
        """For points, (R, P, W), booleans, (R, W)."""
        outside = (values < self.least[None, :, None]) | (values > self.most[None, :, None])
        return (outside | ~scale.is_possible(values)).any(axis=1)


def latent_cells(
    points: Cells, bins: Cells, given: Scale | None, treatment: Treatment, step: Array, *limits: Any
) -> tuple[Cells, Cells]:
    """The latent points and bins. If traced, each point has entries among both."""
    scale = given or Scale.of(dtype=step.dtype)
    xp, (lower, upper), y = namespace(points, bins, scale, treatment), limits, points.values
    weights = points.weights * ~treatment.is_stray(y, scale)
    if y.shape[1] > 1:
        return _tidy(points, y, weights), bins

    def binned(cells: Cells, low: Array, high: Array, weights: Array) -> Cells:
        return _tidy(cells, xp.concatenate(scale.latent_bin(low, high, *limits), axis=1), weights)

    z = scale.to_latent(y)
    at_limit, coarse = (y <= lower) | (y >= upper), step[0] > treatment.coarse * scale.slope(z)
    whole = at_limit | (coarse & (scale.step > 0))
    parts = [binned(points, *scale.recorded_as(y, 0, *limits), weights * whole[:, 0])]
    if len(bins.station):
        parts.append(binned(bins, bins.values[:, :1], bins.values[:, 1:], bins.weights))
    if given is not None:
        # A value on a limit is only the mass there, so the next one takes the gap between them.
        low = xp.where(y - lower < 1.5 * step[0], lower, y - step[0] / 2)
        high = xp.where(upper - y < 1.5 * step[0], upper, y + step[0] / 2)
        edges = [scale.to_latent(low + (high - low) * (i / _SLICES)) for i in range(_SLICES + 1)]
        share = weights * (coarse & ~whole)[:, 0] / _SLICES
        parts += [_tidy(points, xp.concatenate(ends, axis=1), share) for ends in pairwise(edges)]
    bins = jax.tree.map(lambda *arrays: xp.concatenate(arrays), *Cells.of_one_width(parts))
    bins = bins if is_traced(bins) else Cells.of(*bins.entries())
    return _tidy(points, z, weights * ~(at_limit | coarse)[:, 0]), bins


def _tidy(cells: Cells, values: Array, weights: Array) -> Cells:
    """New entries for these rows. One that says nothing gets no weight, and harmless values."""
    xp = namespace(values, weights)
    weights = weights * xp.isfinite(values).any(axis=1)
    harmless = np.arange(values.shape[1], dtype=values.dtype)[None, :, None]
    cells = Cells(cells.station, xp.where(weights[:, None] > 0, values, harmless), weights)
    return cells if is_traced(cells) else Cells.of(*cells.entries())
