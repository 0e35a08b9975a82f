"""The evidence lower bound for given sites, and how the likelihood would change those."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from fvgp_jax._base.arrays import Array, namespace, on_host
from fvgp_jax._base.precision import jit
from fvgp_jax.data.data import Data
from fvgp_jax.inference.gradients import gradients_in_data
from fvgp_jax.inference.problem import system_of
from fvgp_jax.inference.sites import (
    Approximation,
    Observed,
    constants,
    expectations,
    first_sites,
    gaussian,
)
from fvgp_jax.model.prior import Prior
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.solvers.exact import solver_of
from fvgp_jax.solvers.gaussian import JITTER
from fvgp_jax.solvers.prepared import plan_of
from fvgp_jax.solvers.smoothing import Smoothed, from_gradient

# A site's precision is at least this share of its squared slope, and the share's square over the
# prior variance. A flatter site's made-up value would be so far off that its digits are lost.
_FLATTEST = {np.dtype(np.float64): 1e-5, np.dtype(np.float32): 3e-3}
_SHARPEST = 1e-3  # of the floor of the noise; a solver cannot tell a sharper site from none
_ROUNDING = 10  # units in the last place, by which each row's terms may be off


class Point(NamedTuple):
    """An approximation, and the way uphill from it.

    Attributes:
        wanted: The natural gradient, as changes of the sites' precisions and slopes, (2, N).
        rounding: The rounding error of the bound.
    """

    found: Approximation
    wanted: Array
    rounding: Array

    @property
    def sites(self) -> Array:
        """Their precisions and slopes, (2, N)."""
        return namespace(self).stack([self.found.precision, self.found.slope])

    @property
    def units(self) -> Array:
        """In these, (2, N), half the square of a change of the sites is about what it gains."""
        variance = self.found.variance
        return namespace(variance).stack([variance / 2**0.5, variance**0.5])

    @property
    def gains(self) -> Array:
        """About what is left to gain by the precisions, and by the slopes: (2,)."""
        return ((self.units * self.wanted) ** 2).sum(axis=1) / 2


class Factored(NamedTuple):
    """A point, and what can be had from its factor without a new one.

    Attributes:
        with_mean: The point with the same precisions for another mean and its slopes, both (N,).
        solve: That of `Smoothed`.
    """

    point: Point
    with_mean: Callable[[Array, Array], Point]
    solve: Callable[[Array], Array] | None


class Bound(NamedTuple):
    """The bound of one prior and its data. `mean` and `variance`, (N,), are the prior's."""

    prior: Prior
    observed: Observed
    constants: Array
    mean: Array
    variance: Array
    smoothed: Callable[[Array, Array], Smoothed]

    @classmethod
    def of(cls, prior: Prior, data: Data) -> Self:
        mean, variance, smoothed = (_in_place if isinstance(prior, Tiled) else _compiled)(
            prior, data
        )
        observed, variance = Observed.of(data), variance + np.finfo(variance.dtype).tiny ** 0.5
        return cls(prior, observed, constants(prior, observed, mean), mean, variance, smoothed)

    def starting(self, start: Approximation) -> Array:
        """Its sites, or first ones where it has none, with slopes at the prior's mean: (2, N)."""
        own, centre = first_sites(self.prior, self.observed, self.mean, self.variance)
        xp, known = namespace(start, own), start.variance > 0
        precision = xp.where(known, start.precision, own)
        centre, slope = xp.where(known, start.mean, centre), xp.where(known, start.slope, 0)
        return xp.stack([precision, slope + precision * (centre - self.mean)])

    def asked(self, now: Approximation) -> tuple[Array, Array, Array]:
        """The `expectations`, for variances above 0."""
        value, precision, slope = expectations(self.prior, self.observed, now.mean, now.variance)
        return value, self.floored(precision, slope), slope

    def floored(self, precision: Array, slope: Array) -> Array:
        """A site's precision is never negative, nor quite 0."""
        share = _FLATTEST[slope.dtype]
        return namespace(slope).maximum(precision, share * (slope**2 + share / self.variance))

    def at(self, sites: Array, mean: Array, solved: Array) -> Factored:
        """For sites, (2, N), whose slopes are taken at a mean that is the prior's plus K `solved`.

        Only the change from there is solved for, so rounding errors shrink with the steps.
        """
        xp, (precision, slope) = namespace(sites, mean), sites
        noise, eps = 1 / precision, np.finfo(mean.dtype).eps
        log_det, more, diagonal, solve = self.smoothed(noise, noise * (slope - solved))
        counts = (diagonal != 0) | (more != 0)  # either may be lost to rounding
        resolved = (noise > _SHARPEST * JITTER[mean.dtype] * self.variance).all()
        own = 1 - noise * diagonal  # the share of a row's precision that is its site's
        variance = xp.clip(noise * own, eps**2 * self.variance, self.variance)
        constant = (
            xp.sum(2 * self.constants + own - xp.log(precision), where=counts) - log_det
        ) / 2
        cancelled = noise * xp.abs(slope * (slope - solved))

        def with_mean(mean: Array, solved: Array) -> Point:
            value, *asked = self.asked(Approximation(precision, solved, mean, variance, constant))
            bound = constant + xp.sum(value - solved * (mean - self.mean) / 2, where=counts)
            wanted = xp.where(counts[None], xp.stack([asked[0] - precision, asked[1] - solved]), 0)
            # The factor is that of a K with errors of its own last place.
            sizes = _ROUNDING + xp.abs(value) + cancelled + self.variance * (diagonal + solved**2)
            rounding = _ROUNDING * eps * xp.sum(sizes, where=counts)
            sound = xp.isfinite(bound + wanted.sum()) & (rounding < xp.abs(bound) + len(mean))
            bound = xp.where(sound & resolved, bound, -np.inf)
            found = Approximation(precision, solved, mean, xp.where(counts, variance, 0), bound)
            return Point(found, wanted, rounding)

        mean = xp.where(counts, mean + noise * (slope - solved - more), mean)
        return Factored(with_mean(mean, solved + more), with_mean, solve)


def _in_place(prior: Any, data: Data) -> tuple[Array, Array, Any]:
    """The prior's mean and variance, noise included; and the solver's own `smoothed`."""
    plan, data = plan_of(data), data.plain().filled()
    sites = system_of(prior, data)[0]
    variance, smoothed = solver_of(prior.model).smoother(prior, plan, sites)
    return prior.mean(data.x), variance + sites.finite_noise, smoothed


def _compiled(prior: Prior, data: Data) -> tuple[Array, Array, Any]:
    """The same for any solver, through the gradient that a fit must compile anyway."""
    prior, rows = gaussian(prior), data.unchecked(trials=None, exposure=None)
    (mean, variance), known = on_host((_moments(prior, rows), rows.noise_variance))

    def smoothed(noise: Array, residual: Array) -> Smoothed:
        noisy = rows.unchecked(y=mean + residual, noise_variance=known + noise)
        value, _, *slopes = on_host(gradients_in_data(prior, noisy))
        return from_gradient(residual, value, *slopes)

    return mean, variance, smoothed


@jit
def _moments(prior: Prior, data: Data) -> tuple[Array, Array]:
    data = data.plain().filled()
    sites = system_of(prior, data)[0]
    return prior.mean(data.x), prior.variance(sites.points) + sites.finite_noise
