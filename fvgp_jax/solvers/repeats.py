"""Rows that measure the same point, merged into one site without any loss.

With noise dᵢ, the rows of a site tell of the function only through their mean with the weights
1 / dᵢ. Their deviations from that mean are independent of it and of all other sites. Rows may
also be merged that are only near, if the function's change among them is small beside the noise.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array
from fvgp_jax.model.prior import Prior
from fvgp_jax.solvers.gaussian import floored_noise
from fvgp_jax.solvers.protocol import Sites


def change(prior: Prior, points: Array, others: Array) -> Array:
    """The variance of the function's difference between each point and another row's: (N,)."""
    variance = prior.variance(points)
    between = jax.vmap(prior.covariance)(points[:, None], points[others, None])[:, 0, 0]
    return abs(variance + variance[others] - 2 * between)


class Repeats(NamedTuple):
    """A merged site stands in one of its rows. All are (N,).

    Attributes:
        site: For each row, that of its site.
        source: For each site, its own row; or if that is masked, an observed one.
        share: A row's weight in the mean of its site; 0 if it is masked.
        noise, unfloored: A row's noise, and the `change` from its site's point. If the row is
            masked, 1 and 0.
    """

    site: Array
    source: Array
    share: Array
    noise: Array
    unfloored: Array

    @staticmethod
    def of(prior: Prior, sites: Sites, offsets: Array) -> Repeats:
        """From how many rows earlier each row's site stands."""
        (points, _), valid, rows = sites, sites.valid, jnp.arange(len(offsets), dtype=offsets.dtype)
        site = rows - offsets
        source = jnp.where(valid, rows, rows.at[site].max(jnp.where(valid, rows, 0)))
        is_off = valid & (points != points[source[site]]).any(axis=1)
        own = sites.finite_noise + jax.lax.cond(
            is_off.any(),
            lambda: jnp.where(is_off, change(prior, points, source[site]), 0),
            lambda: jnp.zeros_like(sites.noise),
        )
        noise = jnp.where(valid, floored_noise(prior.variance(points), own), 1)
        unit = jax.lax.stop_gradient(noise)[source[site]]  # so that no slope overflows
        weight = valid / (noise / unit)
        total = jnp.zeros_like(weight).at[site].add(weight)[site]
        share = jnp.where(weight < total, weight / jnp.where(total > 0, total, 1), valid)
        return Repeats(site, source, share, noise, own)

    def pooled(self, values: Array) -> Array:
        """Each site's weighted mean of values, (N, ...)."""
        share = self.share.reshape(-1, *[1] * (values.ndim - 1))
        return jnp.zeros_like(values).at[self.site].add(jnp.where(share > 0, values, 0) * share)

    def merged(self, sites: Sites) -> Sites:
        """The sites, with the noise of their means. The other rows are masked."""
        noise = self.pooled(self.share * self.unfloored)
        observed = sites.valid[self.source] & (self.site == jnp.arange(len(noise)))
        return Sites(sites.points[self.source], jnp.where(observed, noise, jnp.inf))

    def spread(self, values: Array) -> Array:
        """The transpose of `pooled`, for values (N,)."""
        return self.share * values[self.site]

    def deviations(self, values: Array) -> Array:
        """Of each row from its site's mean."""
        return jnp.where(self.share > 0, values - self.pooled(values)[self.site], 0)

    @property
    def freedom(self) -> Array:
        """Each row's part in the degrees of freedom of the deviations."""
        return jnp.where(self.share > 0, 1 - self.share, 0)

    def log_det(self) -> Array:
        """Each row's part in log det C less that of the merged sites."""
        share = jnp.where(self.share > 0, self.share, 1)
        return self.freedom * jnp.log(self.noise) - share * jnp.log(share)

    def log_density(self, residual: Array) -> Array:
        """Each row's part in the log density of the deviations."""
        white = self.deviations(residual) * jax.lax.rsqrt(self.noise)
        return -(white**2 + self.log_det() + self.freedom * math.log(2 * math.pi)) / 2
