"""One walker of HGDL: a local search that is kept away from the optima already known."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fvgp_jax._base.arrays import Array, on_host
from fvgp_jax.optimize.curvature import hessian
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.search import Limits, Outcome, Status
from fvgp_jax.optimize.space import Space

type LocalSearch = Callable[[Any, Limits, Array], Outcome]

_MIN_CURVATURE = 1e-4  # so that a region ends, 100 units away, even along a flat direction
_PLATEAU_RADIUS = 10  # a region that is longer than this is a plateau, such as "all noise"
_SAME_LEVEL = 1e3  # times the tolerance: searches stop on a plateau at slightly different losses
_MAX_BUMP = 1 - 1e-12  # keeps the deflated loss finite at the centre of a region


class Found(NamedTuple):
    """Where a walker ended. Its region is (z - centre)ᵀ metric (z - centre) < 1."""

    outcome: Outcome
    centre: Array
    metric: np.ndarray
    radius: float  # the longest half-axis of the region
    gradient: Array  # in natural units, like the eigenvalues
    eigenvalues: np.ndarray


@dataclass(frozen=True)
class Walk:
    """`walk(start, known)` is the optimum that a walker reaches, which may be a known one."""

    loss: Loss
    limits: Limits
    local: LocalSearch
    radius: float | None  # in natural units; None for regions shaped by the curvature

    def __call__(
        self, start: Array, known: list[Found], stop: threading.Event | None = None
    ) -> Found:
        outcome = on_host(self.local(_Deflated(self, known, stop), self.limits, start))
        space, point = self.loss.space, outcome.point
        value, gradient = on_host(self.loss.with_gradient(point))
        if value < outcome.loss < np.inf:  # it stopped on another optimum's bump
            outcome = outcome._replace(status=Status.STALLED.array)
        curvature = hessian(self.loss, self.limits, point)
        if self.radius is None:
            frozen = np.diag(self.limits.lower == self.limits.upper)
            spectrum, axes = np.linalg.eigh(curvature + frozen)
            spectrum = np.maximum(spectrum, _MIN_CURVATURE)
            metric, radius = (axes * spectrum) @ axes.T, spectrum[0] ** -0.5
        else:
            metric, radius = np.eye(len(point)) / self.radius**2, self.radius
        slope = space.slope(point)
        natural = (curvature - np.diag(gradient * space.log * space.unit)) / np.outer(slope, slope)
        inner = (self.limits.lower < point) & (point < self.limits.upper)
        eigenvalues = np.linalg.eigvalsh(natural[inner][:, inner])
        return Found(
            outcome, self.coordinates(point)[0], metric, radius, gradient / slope, eigenvalues
        )

    def coordinates(self, point: Array) -> tuple[Array, Array | float]:
        """The coordinates z in which regions are measured, and their slope in the point."""
        if self.radius is None:
            return point, 1.0
        space = self.loss.space
        return space.flat(point), space.slope(point)

    def distinct(self, ended: list[Found]) -> list[Found]:
        """The true optima, best first and each once; if none converged, the best point reached."""
        ended = sorted(ended, key=lambda found: float(found.outcome.loss))
        kept: list[Found] = []
        for found in ended:
            is_new = not any(self._same(found, better) for better in kept)
            # The best point is kept even if it is no optimum: the caller must not end up worse.
            if is_new and (found.outcome.status == Status.CONVERGED or not kept):
                kept.append(found)
        return kept

    def _same(self, found: Found, better: Found) -> bool:
        apart = found.centre - better.centre
        inside = min(apart @ better.metric @ apart, apart @ found.metric @ apart) < 1
        # A plateau may curve out of any ellipsoid, so its points are matched by their loss.
        level = found.outcome.loss - better.outcome.loss < _SAME_LEVEL * self.limits.tolerance
        flat = self.radius is None and found.radius > _PLATEAU_RADIUS
        return bool(inside or (level and flat))


@dataclass(frozen=True)
class _Deflated:
    """The loss minus Σ log(1 - b), with a bump b = exp(1 - 1 / (1 - d²)) on each known optimum.

    d is the distance in radii of its region, so the loss is unchanged outside all regions.
    """

    walk: Walk
    known: list[Found]
    stop: threading.Event | None

    @property
    def space(self) -> Space:
        return self.walk.loss.space

    @cached_property
    def _regions(self) -> tuple[np.ndarray, np.ndarray]:
        size = len(self.walk.limits.lower)
        centres, metrics = [f.centre for f in self.known], [f.metric for f in self.known]
        return np.reshape(centres, (-1, size)), np.reshape(metrics, (-1, size, size))

    def with_gradient(self, point: Array) -> tuple[Array, Array]:
        if self.stop is not None and self.stop.is_set():
            raise CancelledError
        loss, gradient = on_host(self.walk.loss.with_gradient(point))
        z, slope = self.walk.coordinates(point)
        centres, metrics = self._regions
        half_slopes = (metrics @ (z - centres)[..., None])[..., 0]  # of d², in z
        depths = 1 - (half_slopes * (z - centres)).sum(axis=1)  # 1 - d²
        if (inside := depths > 0).any():
            half_slopes, depths = half_slopes[inside], depths[inside]
            bumps = np.minimum(np.exp(1 - 1 / depths), _MAX_BUMP)
            loss = (loss - np.log1p(-bumps).sum()).astype(point.dtype)
            repulsion = (2 * bumps / (1 - bumps) / depths**2) @ half_slopes * slope
            gradient = (gradient - repulsion).astype(point.dtype)
        return loss, gradient
