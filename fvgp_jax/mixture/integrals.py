"""The mean, variance and CRPS of one mixture on a warped or discrete scale, by quadrature.

All are integrals of the CDF over the values. For counts that CDF is a staircase, and the integral
is the midpoint sum of the smooth CDF F(t) = P(latent ≤ to_latent(t)), with cells one step wide.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erfc

from fvgp_jax._base.arrays import Array
from fvgp_jax.mixture.scales import Scale

NODES = 8
# Between two knots the integrand is smooth. They lie at these standard deviations from each
# component's mean, farther up since a warp stretches that tail; and where a warp bends.
_KNOTS, _BENDS = (-7, -3, 0, 3, 6, 10), (-8, -3, 0, 3, 8)
_MOST_STEPS = 256  # a sum over more steps is taken as an integral, which it equals to 1e-5


def tail(weights: Array, means: Array, variances: Array, z: Array, side: Array | int) -> Array:
    """Of a Gaussian mixture, (K,), the mass above z of any shape; or with side -1, below it."""
    # With the components on the leading axis, this runs three times as fast on a CPU.
    weights, means, variances = (a.reshape(-1, *[1] * z.ndim) for a in (weights, means, variances))
    distance = jnp.broadcast_to(side, z.shape)[None] * (z[None] - means)
    return (weights * erfc(distance * jax.lax.rsqrt(2 * variances))).sum(axis=0) / 2


class Latent(NamedTuple):
    """A Gaussian mixture, (K,), and what turns its draws into values."""

    weights: Array
    means: Array
    variances: Array
    lower: Array
    upper: Array
    scale: Scale

    def tail(self, z: Array, side: Array | int = 1) -> Array:
        return tail(self.weights, self.means, self.variances, z, side)

    def edges(self, z: Array) -> tuple[Array, Array]:
        """Latent points moved to possible values: as latent points, and as those values."""
        scale = self.scale
        z = jnp.clip(z, scale.to_latent(self.lower), scale.to_latent(self.upper))
        y = scale.nearest(scale.from_latent(z))
        return jnp.where(scale.step > 0, scale.to_latent(y), z), y

    def knots(self) -> Array:
        """Sorted. Beyond the first and the last lies 1e-12 of the mass."""
        steps, bends = (np.array(k, self.means.dtype) for k in (_KNOTS, _BENDS))
        own = (self.means[:, None] + jnp.sqrt(self.variances)[:, None] * steps[None]).ravel()
        knots = jnp.concatenate([own, jnp.clip(bends, own.min(), own.max())])
        return jnp.sort(jax.lax.stop_gradient(knots))

    def rule(self, z: Array, y: Array) -> tuple[Array, Array]:
        """Latent nodes and their weights in the value's units, (E - 1, NODES), for E `edges`."""
        scale, rules = self.scale, jnp.asarray(gauss_rules(), z.dtype)
        steps = jnp.round(jnp.diff(y) / jnp.where(scale.step > 0, scale.step, jnp.inf))
        summed = ((steps > 0) & (steps <= _MOST_STEPS))[:, None]
        nodes, weights = rules[:, jnp.where(summed[:, 0], steps, 0).astype(int)]
        start = jnp.where(summed, y[:-1, None], z[:-1, None])
        length = jnp.where(summed, jnp.diff(y)[:, None], jnp.diff(z)[:, None])
        nodes, weights = start + length * nodes, length * weights
        return (
            jnp.where(summed, scale.to_latent(nodes), nodes),
            jnp.where(summed, weights, weights * scale.slope(nodes)),
        )


@functools.cache
def gauss_rules() -> np.ndarray:
    """Nodes and weights on [0, 1], (2, n, NODES), by Golub and Welsch's method.

    Rule 0 is Gauss-Legendre. Rule n sums a polynomial of degree 15 over n midpoints exactly.
    """
    k, n = np.arange(1, NODES)[None], np.r_[np.inf, 1 : _MOST_STEPS + 1][:, None]
    jacobi = np.zeros((len(n), NODES, NODES))
    jacobi[:, k[0], k[0] - 1] = np.sqrt(k**2 * np.maximum(1 - (k / n) ** 2, 0) / (4 * k**2 - 1))
    nodes, vectors = np.linalg.eigh(jacobi)
    return np.stack([(1 + nodes) / 2, vectors[:, 0] ** 2])


def moments(latent: Latent) -> tuple[Array, Array]:
    """The mean and the variance of each component, (K,)."""

    def one(mean: Array, variance: Array) -> tuple[Array, Array]:
        own = latent._replace(
            weights=jnp.ones_like(mean)[None], means=mean[None], variances=variance[None]
        )
        middle, centre = own.edges(jax.lax.stop_gradient(mean))
        z, weights = own.rule(*own.edges(own.knots()))
        # About a central value, so that nothing large cancels. It is one of the edges.
        side = jnp.where(z > middle, 1, -1)
        terms = side * weights * own.tail(z, side)
        first, second = terms.sum(), 2 * (terms * (own.scale.from_latent(z) - centre)).sum()
        return centre + first, jnp.maximum(second - first**2, 0)

    return jax.vmap(one)(latent.means, latent.variances)


def crps(latent: Latent, y: Array) -> Array:
    """∫ (1 - F)² over all values, plus ∫ (2 F - 1) over those below y."""
    scale, (z, values) = latent.scale, latent.edges(latent.knots())
    nodes, weights = latent.rule(z, values)
    above = latent.tail(nodes)
    inside = jnp.clip(y, values[0], values[-1])
    last = jnp.maximum(scale.floor(inside), values[0])
    whole = values[1:] <= last
    # The rest: from the last edge below y to the possible value below it, and on to y.
    begin, ends = whole.sum(), scale.to_latent(jnp.stack([last, last + scale.step / 2]))
    ends = jnp.where(jnp.isinf(ends), jnp.clip(ends, z[0], z[-1]), ends)
    part, widths = latent.rule(jnp.stack([z[begin], ends[0]]), jnp.stack([values[begin], last]))
    part, widths = jnp.append(part, ends[1]), jnp.append(widths, inside - last)
    below = jnp.where(whole[:, None], 1 - 2 * above, 0)
    rest = (widths * (1 - 2 * latent.tail(part))).sum()
    return (weights * (above**2 + below)).sum() + rest + jnp.abs(y - inside)
