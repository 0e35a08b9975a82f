"""From values in the user's units to the points and bins that a plain mixture is fitted to."""

from typing import Any, NamedTuple

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace
from fvgp_jax.mixture.cells import Cells
from fvgp_jax.mixture.scales import Scale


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
    points: Cells, bins: Cells, scale: Scale, treatment: Treatment, step: Array, *limits: Any
) -> tuple[Cells, Cells]:
    """The latent points and bins. If traced, each point has an entry among both."""
    xp, (lower, upper) = namespace(points, bins, scale, treatment), limits
    y = points.values
    weights = points.weights * ~treatment.is_stray(y, scale)
    if y.shape[1] > 1:
        return _tidy(points, y, weights), bins
    z = scale.to_latent(y)
    at_limit = (y <= lower) | (y >= upper)
    binned = at_limit | (step[0] > treatment.coarse * scale.slope(z))
    # A count stands for [y, y + step), and another rounded value for half a step on either side.
    low = xp.where(scale.step > 0, y, y - step[0] / 2)
    high = low + step[0]
    ends = list(scale.latent_bin(low, high, lower, upper))
    # A value on a limit is just that mass, so the value next to it takes the gap between them.
    rounded = scale.step == 0
    ends[0] = xp.where(
        rounded & (y > lower) & (low < lower + step[0]), scale.to_latent(lower), ends[0]
    )
    ends[1] = xp.where(
        rounded & (y < upper) & (high > upper - step[0]), scale.to_latent(upper), ends[1]
    )
    ends[0] = xp.where(rounded & (y >= upper), z, ends[0])
    ends[1] = xp.where(rounded & (y <= lower), z, ends[1])
    parts = [_tidy(points, xp.concatenate(ends, axis=1), weights * binned[:, 0])]
    if len(bins.station):
        ends = list(scale.latent_bin(bins.values[:, :1], bins.values[:, 1:], lower, upper))
        parts.append(_tidy(bins, xp.concatenate(ends, axis=1), bins.weights))
    parts = Cells.of_one_width(parts)
    bins = jax.tree.map(lambda *arrays: xp.concatenate(arrays), *parts)
    return _tidy(points, z, weights * ~binned[:, 0]), bins


def _tidy(cells: Cells, values: Array, weights: Array) -> Cells:
    """New entries for these rows. One that says nothing gets no weight, and harmless values."""
    xp = namespace(values, weights)
    weights = weights * xp.isfinite(values).any(axis=1)
    harmless = np.arange(values.shape[1], dtype=values.dtype)[None, :, None]
    cells = Cells(cells.station, xp.where(weights[:, None] > 0, values, harmless), weights)
    return cells if is_traced(cells) else Cells.of(*cells.entries())
