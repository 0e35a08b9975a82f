"""`Shared`: a mixture for many stations, and its fields at new inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, namespace, on_host
from fvgp_jax._base.blocks import map_points
from fvgp_jax._base.precision import jit
from fvgp_jax.mixture.basis import Basis, Offset, Weights
from fvgp_jax.mixture.components import Channels
from fvgp_jax.mixture.coordinates import Coordinates, Encoded
from fvgp_jax.mixture.location import Location

_MOST_WIDENING = 1.0  # of a log variance, for being uncertain


class Fields(NamedTuple):
    """At some inputs, (M, K, C) each: the fields; the variance of each component's own error; and
    the standard deviation of one that all have in common.
    """

    value: Array
    variance: Array
    common: Array


class Shared(NamedTuple):
    """A trained mixture. `location` is None if the fields need no more detail."""

    coordinates: Coordinates
    anchors: Encoded
    basis: Basis
    weights: Weights
    location: Location | None = None

    def _in_blocks[T](self, function: Callable[..., T], x: Array) -> T:
        own = self._replace(location=None)
        return on_host(map_points(partial(function, own), x, len(self.basis.moves), own))

    def warped(self, x: Array) -> Array:
        """Inputs, (M, D), in the learned coordinates, (M, U)."""
        return self._in_blocks(_warped, x)

    def moments(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """On the host, without the location's GP: the mean and standard deviation, (M,) each."""

        def of_block(shared: Shared, rows: Array) -> Any:
            fields = np.asarray(_fields(shared, np.pad(rows, ((0, 0), (0, 3)))).value)
            log_weights, means, log_variances = np.moveaxis(fields, 2, 0)
            weights = np.exp(log_weights - np.logaddexp.reduce(log_weights, axis=1, keepdims=True))
            mean = (weights * means).sum(axis=1)
            spread = np.exp(log_variances) + (means - mean[:, None]) ** 2
            return mean, np.sqrt((weights * spread).sum(axis=1))

        return self._in_blocks(of_block, x)

    def at(self, x: Array) -> Fields:
        """At inputs, (M, D)."""
        said = np.zeros((len(x), 3), x.dtype)
        if self.location is not None:
            offset, share = self.location.at(self.warped(x))
            said = namespace(offset).column_stack([*offset, share])
        return self._in_blocks(_fields, namespace(x, said).hstack([x, said]))


@jit
def _warped(shared: Shared, x: Array) -> Array:
    return shared.coordinates.warped(shared.basis.warp, shared.coordinates.encoded(x))


@jit
def _fields(shared: Shared, rows: Array) -> Fields:
    """Each row is an input, followed by what the `Location` says there."""
    (coordinates, anchors, basis, weights, _), (x, said) = shared, jnp.split(rows, [-3], axis=1)
    features = basis.features(coordinates, anchors, coordinates.encoded(x))
    mean, variance = weights.moments(features, len(basis.moves))
    fields, scale = weights.components(mean, Offset(*said.T[:2]))
    value, common, own = map(Channels.of, (fields, variance[:, :1], variance[:, 1:]))
    widening = jnp.minimum((common.log_variance + own.log_variance) / 2, _MOST_WIDENING)
    log_variance = value.log_variance + widening
    # The components were fitted to errors of the location, which thus are a part of their width.
    unknown = (said[:, 2] * weights.trust[0] ** 2)[:, None, None]
    common = common._replace(mean=common.mean + unknown * jnp.exp(log_variance))
    errors = Channels(*(jnp.sqrt(a) + 0 * b for a, b in zip(common, value, strict=True)))
    return Fields(
        value._replace(log_variance=log_variance + jnp.log1p(-unknown)).joined(),
        own._replace(mean=scale**2 * own.mean).joined(),
        errors.joined(),
    )
