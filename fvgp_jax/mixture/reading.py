"""Reading a scale from the values: whether they are counts, their limits, and their strays."""

from typing import Any, NamedTuple

import numpy as np

from fvgp_jax.data import inputs
from fvgp_jax.data.levels import Categories
from fvgp_jax.mixture import measurement, warps
from fvgp_jax.mixture.latent import Treatment
from fvgp_jax.mixture.measurement import Observations, Tally, ends_abruptly_at
from fvgp_jax.mixture.scales import Scale

KINDS = ("real", "positive", "share", "count")
_CROWDED = 0.1  # the quantile of the gaps between values that is their step under a warp
_FEWEST_LOWEST = 5  # values of 1 in a rating without zeros, for it to start there


class Reading(NamedTuple):
    """The fields of `Stations` that say what kind of values they hold."""

    resolution: Any
    lower: Any
    upper: Any
    scale: Scale | None
    treatment: Treatment | None


def read_values(
    table: Observations,
    x: np.ndarray,
    categories: Categories,
    *,
    scale: str | None = None,
    lower: Any = None,
    upper: Any = None,
    resolution: Any = None,
) -> Reading:
    """What is given, checked, and the rest as the values suggest. x, (N, D), has the stations."""
    if scale is not None and not (isinstance(scale, str) and scale in KINDS):
        raise ValueError(f"scale must be one of {KINDS}, or left out, not {scale!r}.")
    step = measurement.rounding_step(table.low, table.high, resolution)
    given = _limit(lower), _limit(upper)
    points, bins = table.where(table.exact), table.where(~table.exact)
    tallies = [
        Tally.of(column, points.weights, points.rows, strays=scale is None)
        for column in points.low.T
    ]
    least, most = np.transpose([measurement.without_far_strays(tally) for tally in tallies])
    if len(tallies) > 1:
        if given[0] not in (None, -np.inf) or given[1] not in (None, np.inf):
            raise ValueError("lower and upper apply to single values, not to vectors.")
        if scale not in (None, "real"):
            raise ValueError(f"scale={scale!r} applies to single values, not to vectors.")
        return _unwarped(step, -np.inf, np.inf, least, most)

    _require_within(table, *given)
    least, most = (  # what the user has allowed for is no stray
        far if end is None or np.isinf(end) else end
        for far, end in zip((least[0], most[0]), given, strict=True)
    )
    exact = tallies[0].between(least, most)
    count = _count_step(exact, bins, scale, None if resolution is None else step[0])
    exact = exact.where(Scale.of(step=count).is_possible(exact.values))
    lower, upper = _limits(exact, bins, count, *given)
    exact = exact.between(lower, upper)
    floor, top = _range(exact, bins, scale, count, (lower, upper), given)
    lower, upper = max(lower, floor), min(upper, top)
    if scale is not None:
        _require_within(table, lower, upper)
    least, most = max(least, lower), min(most, upper)
    if np.isinf(floor) and not count:
        return _unwarped(step, lower, upper, np.array([least]), np.array([most]))

    # A warp stretches the crowded end, which the typical gap would blur.
    step = measurement.rounding_step(table.low, table.high, resolution, _CROWDED)
    treatment = Treatment(np.array([least]), np.array([most]), np.array(np.inf), step)
    strays = treatment.is_stray(table.low[..., None], Scale.of(step=count))[:, 0]
    table, step = table.where(~(strays & table.exact)), np.array([count]) if count else step
    pairs = warps.neighbouring_values(table, x, categories, lower)
    warp = warps.fitted_scale(table, pairs, floor, top, step[0], counts=count > 0)
    coarse, latent_step = warps.latent_rounding(table, pairs, warp, step[0], lower, upper)
    treatment = treatment._replace(coarse=np.array(coarse), resolution=np.array([latent_step]))
    return Reading(step, lower, upper, warp, treatment)


def _unwarped(step: np.ndarray, lower: float, upper: float, *kept: np.ndarray) -> Reading:
    treatment = Treatment(kept[0], kept[1], np.array(np.inf), step)
    return Reading(step, lower, upper, None, treatment if np.isfinite(kept).any() else None)


def _limit(end: Any) -> float | None:
    if end is None:
        return None
    number = np.asarray(inputs.as_floats(end, "A limit"))
    if number.size != 1:
        raise ValueError(f"A limit must be one number, not of shape {number.shape}.")
    return number.item()


def _require_within(table: Observations, lower: float | None, upper: float | None) -> None:
    lower, upper = -np.inf if lower is None else lower, np.inf if upper is None else upper
    if not lower < upper:
        raise ValueError(f"lower must be below upper, not {lower} and {upper}.")
    if table.high.min() < lower or table.low.max() > upper:
        raise ValueError(
            f"The values run from {table.high.min()} to {table.low.max()}, beyond the limits "
            f"lower={lower} and upper={upper}. Widen the limits, or clip the values."
        )


def _count_step(exact: Tally, bins: Observations, kind: str | None, given: float | None) -> float:
    """The gap between possible values; 0 if they are continuous."""
    if kind == "count":
        counts = Scale.of(step=1 if given is None else given)
        if not counts.step or not counts.is_possible(exact.values).all():
            raise ValueError(
                f"scale='count' needs values that are multiples of a step, here {counts.step:g}. "
                "Round the values, or give their step as resolution=."
            )
        if (counts.ceil(bins.low) == counts.ceil(bins.high)).any():
            raise ValueError("scale='count' needs a possible value in each bin that is not empty.")
        return float(counts.step)
    if kind is not None or np.isfinite(bins.high).any():
        return 0
    step = measurement.count_step(exact)
    return step if given in (None, step) else 0


def _limits(
    exact: Tally, bins: Observations, step: float, lower: Any, upper: Any
) -> tuple[float, float]:
    """The given limits, or those that the values make plain; infinite for none."""
    edge = measurement.least_level if step else measurement.pile
    if upper is None:
        upper = -edge(exact.mirrored())
        upper = np.inf if (bins.high > upper).any() else upper
    if lower is None:
        lower = edge(exact)
        lower = -np.inf if (bins.low < lower).any() else lower
        if step and np.isinf(lower) and ends_abruptly_at(exact, 0):
            rating = 1 < upper < np.inf and exact.between(1, 1).total >= _FEWEST_LOWEST
            lower = 1 if rating and ends_abruptly_at(exact, 1) else 0
    counts = Scale.of(step=step)
    lower, upper = (  # on possible values, and bit for bit as given if they are
        float(end if counts.is_possible(end) else inward(end))
        for end, inward in ((np.float64(lower), counts.ceil), (np.float64(upper), counts.floor))
    )
    if not lower < upper:
        raise ValueError(f"lower must be below upper, not {lower} and {upper}.")
    return lower, upper


def _range(
    exact: Tally, bins: Observations, kind: str | None, step: float, limits: Any, given: Any
) -> tuple[float, float]:
    """The ends that a warp approaches: 0 for positive values, and 1 too for shares."""
    (lower, upper), none = limits, (-np.inf, np.inf)
    if kind in ("positive", "share"):
        if given[0] == -np.inf or (kind == "share" and given[1] == np.inf):
            raise ValueError(f"scale={kind!r} needs finite limits. Leave out one or the other.")
        floor = 0 if given[0] is None else given[0]
        if kind == "positive":
            return min(floor, 0), np.inf
        percent = exact.values.max(initial=bins.middle.max(initial=0)) > 1
        return floor, (100 if percent else 1) if given[1] is None else given[1]
    negative = -np.inf < lower < 0 or (bins.low < 0).any() or not ends_abruptly_at(exact, 0)
    if kind == "real" or given[0] == -np.inf or negative or (step and np.isfinite(upper)):
        return none
    values = exact.including(bins).between(0, np.inf)
    if values.total < measurement.FEWEST_VALUES or len(values.values) < 2:
        return none
    whole = 0 if step else warps.whole_of_shares(values)
    if whole and (given[1] or 0) <= whole and not (bins.high > whole).any():
        return 0, whole
    return (0, np.inf) if warps.calls_for_log(values, bins) else none
