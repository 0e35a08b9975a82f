"""`BoundLoss`: the loss of a model with a likelihood, which remembers its sites between calls."""

from collections.abc import Callable
from dataclasses import field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fvgp_jax._base.arrays import Array, is_eager, on_host
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax.data.data import Data
from fvgp_jax.inference.gradients import gradients_in_data
from fvgp_jax.inference.natural_gradient import best_sites
from fvgp_jax.inference.sites import Approximation, expected_gradient, gaussian
from fvgp_jax.inference.variational import PRECISE, ROUGH
from fvgp_jax.model.prior import Prior
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.optimize.loss import Loss

_SHARE_LEFT = 1e-3  # of what a step of the search has changed; with more, it takes more steps
_TO_RANK = 1.0  # the same without a gradient, where a global search only ranks its points


@pytree
class BoundLoss(Loss):
    """An eager call begins at the best sites so far. Under a transform it is a plain `Loss`.

    Attributes:
        in_place: Whether its algebra is NumPy's.
        rough: Whether it refines them only as far as its difference from that best calls for.
    """

    in_place: bool = field(metadata=STATIC)
    rough: bool = field(default=False, metadata=STATIC)

    def for_search(self) -> BoundLoss:
        return replace(self, rough=True)

    @cached_property
    def _best(self) -> list[tuple[float, Approximation]]:
        return [(-np.inf, Approximation.nothing(self.objective.data))]

    def _prior(self, point: Array) -> Prior:
        return (Tiled if self.in_place else Prior)(self.objective.model, self.space.params(point))

    def approximation(self, prior: Prior, data: Data, share: float = 0) -> Approximation:
        """For the loss's rows, which may come with another plan. See `best_sites` for the share."""
        share = max(share, _SHARE_LEFT * self.rough)
        tolerance = (ROUGH if share else PRECISE)[data.y.dtype]
        found = best_sites(prior, data, self._best[0][1], tolerance, share)
        value = float(found.bound + self.objective.log_prior(prior.params))
        if value > self._best[0][0]:
            self._best[0] = value, found
        return found

    def gradients(self, of: Callable[..., Any], prior: Prior, data: Data, *more: Array) -> Any:
        """The bound and its gradients, from a function of `inference.gradients`."""
        found = self.approximation(prior, data)
        _, gradient, *others = on_host(of(gaussian(prior), found.regression(data), *more))
        gradient = gradient + expected_gradient(prior, data, found)
        return found.bound, np.where(found.bound > -np.inf, gradient, 0), *others

    def with_gradient(self, point: Array) -> tuple[Array, Array]:
        if not is_eager():
            return super().with_gradient(point)
        prior = self._prior(point := np.asarray(point))
        with np.errstate(all="ignore"):
            found = self.gradients(gradients_in_data, prior, self.objective.data)[:2]
            value, gradient = self.objective.plus_prior(prior.params, *found)
        return np.asarray(-value), (-gradient * self.space.slope(point)).astype(point.dtype)

    def at(self, points: Array) -> Array:
        if not is_eager():
            return super().at(points)
        data, log_prior = self.objective.data, self.objective.log_prior
        priors = map(self._prior, np.asarray(points))
        values = [self.approximation(p, data, _TO_RANK).bound + log_prior(p.params) for p in priors]
        return -np.array(values, points.dtype)
