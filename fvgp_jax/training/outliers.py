"""A second start for `student_t`, whose search may have taken a real peak or step for outliers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from scipy.spatial import KDTree

from fvgp_jax import noise
from fvgp_jax._base.arrays import Array, on_host
from fvgp_jax.data.data import Data
from fvgp_jax.likelihoods import student_t
from fvgp_jax.model.model import Model
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.training.bound_loss import BoundLoss
from fvgp_jax.training.objective import Fit, prior_at

_FAR = 5.0  # scales from the fit, beyond which a value counts as set aside
_AROUND = 4  # nearest rows; if all but one are set aside on the same side, that is no accident


def start_with_features(
    fit: Callable[..., Fit], model: Model, data: Data, bounds: Any, loss: Loss, point: Array
) -> Array | None:
    """In an eager call, if the fit at this point sets neighbouring rows aside: the point of a
    Gaussian fit that keeps those, and leaves out the lone ones. Else None.
    """
    if not (model.likelihood is student_t and isinstance(loss, BoundLoss)):
        return None
    prior, space, data = prior_at(loss, point), loss.space, on_host(data.plain())
    rows, found = np.flatnonzero(data.valid), loss.approximation(prior, loss.objective.data)
    errors = data.y[rows] - found.mean[rows]
    side, x = np.sign(errors) * (np.abs(errors) > _FAR * prior.params["scale"]), data.x[rows]
    if np.count_nonzero(side) < _AROUND or len(rows) <= _AROUND:
        return None
    x, aside = (x - x.mean(axis=0)) / np.where(x.std(axis=0) > 0, x.std(axis=0), 1), side != 0
    nearest = KDTree(x).query(x[aside], _AROUND + 1)[1]
    alike = (side[nearest] == side[aside, None]).sum(axis=1) - 1
    if alike.max() < _AROUND - 1:
        return None

    start, lone = space.unflatten(space.start), rows[aside][alike < _AROUND / 2]
    gaussian = replace(model, likelihood=None, noise=model.noise or noise.constant)
    kept = data.unchecked(valid=data.valid & ~np.isin(np.arange(len(data.y)), lone))
    bounds = _shared(bounds) if isinstance(bounds, dict) else bounds
    params = on_host(fit(gaussian, kept, params=_shared(start), bounds=bounds).params)
    leaves = jax.tree.leaves({name: params.get(name, own) for name, own in start.items()})
    values = np.concatenate([np.ravel(leaf) for leaf in leaves])
    return space.coordinates(np.clip(values, space.low, space.high)).astype(point.dtype)


def _shared(tree: dict[str, Any]) -> dict[str, Any]:
    """The entries that a Gaussian model has too."""
    return {name: part for name, part in tree.items() if name not in student_t.reads}
