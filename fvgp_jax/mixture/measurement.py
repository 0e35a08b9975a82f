"""What a table of values says about how they were measured: counts, rounding and hard limits.

An observation lies between `low` and `high`, (T, P), which are equal unless it is a bin.
"""

from typing import Any

import numpy as np

from fvgp_jax.data import inputs

# Values pile up on their extreme if it is this many times as common as any of the next three, plus
# this many Poisson standard deviations; and if it holds this share of all values.
_PILE_FACTOR, _PILE_SIGMAS, _PILE_SHARE = 3, 5, 1e-3
_FEWEST = 5  # distinct values, and ties at the extreme, from which a pile can be told


def as_counts(station: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weights scaled so that a station's total is at least its effective size, (Σw)² / Σw²."""
    total, squares = np.bincount(station, weights), np.bincount(station, weights**2)
    return weights * np.maximum(1, total / squares)[station]


def rounding_step(low: np.ndarray, high: np.ndarray, given: Any) -> np.ndarray:
    """The resolution of each coordinate, (P,): the typical gap between distinct values."""
    if given is not None:
        step = np.asarray(inputs.as_floats(given, "resolution"))
        inputs.require_non_negative(step, "resolution")
        if step.shape not in ((), low.shape[1:]):
            raise ValueError(f"resolution has shape {step.shape}. Pass one per coordinate, or one.")
        return np.broadcast_to(step, low.shape[1:])
    widths = (high - low)[np.isfinite(high - low) & (high > low)]
    if widths.size:
        return widths.min(keepdims=True)
    gaps = [np.diff(np.unique(column[np.isfinite(column)])) for column in low.T]
    return np.array([np.median(gap) if gap.size else 0 for gap in gaps])


def hard_limits(
    low: np.ndarray, high: np.ndarray, weights: np.ndarray, lower: Any, upper: Any
) -> tuple[float, float]:
    """The given limits, checked, or those that the values make plain; infinite for none."""
    if low.shape[1] > 1:
        if lower not in (None, -np.inf) or upper not in (None, np.inf):
            raise ValueError("lower and upper apply to single values, not to vectors.")
        return -np.inf, np.inf
    exact = low[:, 0] == high[:, 0]
    distinct, which = np.unique(low[exact, 0], return_inverse=True)
    piles, ties = np.bincount(which, weights[exact]), np.bincount(which)
    if lower is None:
        lower = distinct[0] if _piles_up(piles, ties) else -np.inf
    if upper is None:
        upper = distinct[-1] if _piles_up(piles[::-1], ties[::-1]) else np.inf
    if not lower < upper:
        raise ValueError(f"lower must be below upper, not {lower} and {upper}.")
    if high.min() < lower or low.max() > upper:
        raise ValueError(
            f"The values run from {high.min()} to {low.max()}, beyond the limits lower={lower} "
            f"and upper={upper}. Widen the limits, or clip the values."
        )
    return float(lower), float(upper)


def _piles_up(piles: np.ndarray, ties: np.ndarray) -> bool:
    """Whether the first distinct value is far more common than chance makes its neighbours."""
    if len(piles) < _FEWEST or ties[0] < _FEWEST:
        return False
    neighbour = piles[1:4].max()
    by_chance = _PILE_FACTOR * neighbour + _PILE_SIGMAS * neighbour**0.5
    return piles[0] > max(by_chance, _PILE_SHARE * piles.sum())
