"""All fields of a mixture on one basis of inducing points, whatever the number of stations.

Each field is a GP with a Matérn-5/2 and a linear kernel in learned coordinates. Beside those of
the K components, one more set moves and scales them all, so a common change is learned only once.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax.kernels import profiles
from fvgp_jax.mixture.components import Channels
from fvgp_jax.mixture.coordinates import Coordinates, Encoded, Warp, divergence
from fvgp_jax.solvers.triangular import cholesky, inverse

_JITTER = 1e-3  # float32 needs it, and it lets inducing points coincide
_LINEAR = 0.5  # the linear kernel's standard deviation at one length scale
_MOVE_UNIT, _MOVE_SPREAD = 0.2, 0.6  # of an inducing point's move: Adam's unit, and the prior's
_FIRST_OWN_SPREAD = -1.5  # the log of a component's own fields' size, and the middle of its prior
_WEAK_SPREAD, _POWER_SPREAD = 2.0, 0.3


class Basis(NamedTuple):
    """The learned coordinates; and the inducing points' moves from their stations, (B, U)."""

    warp: Warp
    moves: Array

    def penalty(self) -> Array:
        return self.warp.penalty() + jnp.sum((self.moves * _MOVE_UNIT / _MOVE_SPREAD) ** 2) / 2

    def features(
        self, coordinates: Coordinates, anchors: Encoded, x: Encoded, draw: Array | float
    ) -> Array:
        """(N, B + U). Under the prior, their weights are independent and standard normal."""
        u = coordinates.warped(self.warp, x, draw)
        xp = namespace(u)
        inducing = coordinates.warped(self.warp, anchors) + _MOVE_UNIT * self.moves

        def kernel(points: Array) -> Array:
            squares = (points**2).sum(axis=1)[:, None] + (inducing**2).sum(axis=1)[None]
            return profiles.matern52(xp.maximum(squares - 2 * points @ inducing.T, 0))

        upper = cholesky(kernel(inducing) + _JITTER * xp.eye(len(inducing), dtype=u.dtype))
        return xp.hstack([kernel(u) @ inverse(upper), _LINEAR * u])


class Offset(NamedTuple):
    """What a GP of the location says: its mean, and the log of its relative variance. Both (N,)."""

    mean: Array
    log_variance: Array


class Weights(NamedTuple):
    """The posterior of the fields. Along the axis of K + 1, the common ones come first.

    Attributes:
        mean, log_std: Of each feature's weight, (B + U, K + 1, C).
        log_size: The prior standard deviation of each field, (K + 1, C).
        base: What each field varies about, (K + 1, C).
        trust: How far an `Offset` counts: the factors on its two parts.
    """

    mean: Array
    log_std: Array
    log_size: Array
    base: Array
    trust: Array

    @staticmethod
    def first(features: int, shape: Array, spread: float, varying: float) -> Weights:
        """For components (K, C) of a standardised residual, which has this spread; the location is
        expected to vary by so many times that.
        """
        zeros = Channels.of(np.zeros(shape.shape[1]))
        base = zeros._replace(log_variance=zeros.mean + 2 * np.log(spread)).joined()
        sizes = zeros.log_weight - 5, zeros.mean + np.log(varying * spread), zeros.mean - 0.3
        common = Channels(*sizes, zeros.coupling + _FIRST_OWN_SPREAD).joined()
        log_size = np.vstack([common, 0 * shape + _FIRST_OWN_SPREAD])
        mean = np.zeros((features, *log_size.shape))
        return Weights(mean, mean - 1.5, log_size, np.vstack([base, shape]), np.ones(2))

    def penalty(self) -> Array:
        """The weights' divergence from their prior, less the log prior of the rest."""
        weak = jnp.sum((self.log_size[1:] - _FIRST_OWN_SPREAD) ** 2) + jnp.sum(self.base[1:] ** 2)
        power = (self.trust[1] - 1) / _POWER_SPREAD
        return divergence(self.mean, self.log_std) + (weak / _WEAK_SPREAD**2 + power**2) / 2

    def moments(self, features: Array, points: int) -> tuple[Array, Array]:
        """The means and variances of the fields, (N, K + 1, C), with so many inducing points."""
        xp = namespace(self, features)
        squares, size = features**2, xp.exp(self.log_size)[None]
        # Far from the points the prior returns. Among them, the square spares the fields a penalty
        # that would keep them smoother than many rows say they are.
        unexplained = xp.maximum(1 - squares[:, :points].sum(axis=1), 0)[:, None, None]
        variance = xp.tensordot(squares, xp.exp(2 * self.log_std), 1) + unexplained**2
        return self.base[None] + size * xp.tensordot(features, self.mean, 1), size**2 * variance

    def components(self, fields: Array, offset: Offset) -> tuple[Array, Array]:
        """From the fields, (N, K + 1, C), to those of a mixture, (N, K, C); and the common scale,
        (N, 1, P), in which the components' own means count.
        """
        common, own = Channels.of(fields[:, :1]), Channels.of(fields[:, 1:])
        moved, widened = (
            part[:, None, None] * t for part, t in zip(offset, self.trust, strict=True)
        )
        scale = namespace(fields).exp((common.log_variance + widened) / 2)
        mixture = Channels(
            own.log_weight,
            common.mean + moved + scale * own.mean,
            common.log_variance + widened + own.log_variance,
            common.coupling + own.coupling,
        )
        return mixture.joined(), scale
