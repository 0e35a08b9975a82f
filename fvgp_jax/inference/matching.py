"""A last refinement of the sites, which matches moments as expectation propagation does.

Where a likelihood bends sharply, the bound's own posterior is too narrow. Matched moments are not,
but with sites that may not be negative they give no objective, so training keeps to the bound.
"""

import numpy as np

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax.inference.bound import Bound, Factored
from fvgp_jax.inference.sites import Approximation, tilted_moments

_SLACK = 0.5  # in the log of the mismatch, which a step that is on its way may raise by so much


class Matching(Bound):
    """What is raised in place of the bound is minus the log of the mismatch."""

    def asked(self, now: Approximation) -> tuple[Array, Array, Array]:
        """The site that gives f the moments that its likelihood and the other sites would."""
        xp = namespace(now)
        cavity = 1 / xp.maximum(1 / now.variance - now.precision, 1 / self.variance)
        without = now.mean - cavity * now.slope
        shift, variance = tilted_moments(self.prior, self.observed, without, cavity)
        precision = self.floored(1 / variance - 1 / cavity, shift / cavity)
        return 0 * shift, precision, shift / cavity + precision * (shift - cavity * now.slope)

    def at(self, sites: Array, mean: Array, solved: Array) -> Factored:
        point, with_mean, _ = super().at(sites, mean, solved)
        xp, mismatch = namespace(point), point.gains.sum() + np.finfo(mean.dtype).tiny
        merit = xp.where(point.found.bound > -np.inf, -xp.log(mismatch), -np.inf)
        found, slack = point.found._replace(bound=merit), xp.full((), _SLACK, merit.dtype)
        return Factored(point._replace(found=found, rounding=slack), with_mean, None)
