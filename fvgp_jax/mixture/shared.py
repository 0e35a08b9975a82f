"""`Shared`: a mixture for many stations, and its fields at new inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import hadamard

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.blocks import map_points, map_unpadded
from fvgp_jax._base.precision import full_precision
from fvgp_jax._base.tuning import SHARED_BLOCK
from fvgp_jax.mixture.basis import Basis, Offset, Weights
from fvgp_jax.mixture.components import Channels
from fvgp_jax.mixture.coordinates import EMBEDDING, Coordinates, Encoded
from fvgp_jax.mixture.location import Location
from fvgp_jax.mixture.residuals import moments_of

# A level that is unseen, or uncertain, takes so many places. Draws that are orthogonal have the
# right variance for whatever is linear in them.
_DRAWS = hadamard(8)[:, 1:]
_UNSEEN = 1.3  # times the variance over those places, since the seen levels are only a sample
_MOST_UNKNOWN = 0.999  # of a variance, so that a noise-free function keeps a density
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
        """In NumPy, which compiles nothing, unless the call is traced."""
        own = on_host(self._replace(location=None))
        if is_traced(own, x):
            own, x = jax.tree.map(jnp.asarray, (own, x))
            return map_points(partial(full_precision(function), own), x, len(own.basis.moves), own)
        return map_unpadded(partial(function, own), np.asarray(x), SHARED_BLOCK)

    def warped(self, x: Array) -> Array:
        """Inputs, (M, D), in the learned coordinates, (M, U)."""
        return self._in_blocks(_warped, x)

    def moments(self, x: np.ndarray) -> Any:
        """Without the location's GP: the values' mean and standard deviation, (M, P) each."""
        return self._in_blocks(_moments, x)

    def straightened(self, x: Array) -> Array:
        """Inputs, (M, D), as the location's GP takes them."""
        return self._in_blocks(lambda own, x: own.coordinates.straightened(own.basis.warp, x), x)

    def at(self, x: Array) -> Fields:
        """At inputs, (M, D). An unseen level may be like any of those that were seen."""
        x, said = on_host(x), np.zeros((len(x), 3), x.dtype)
        if self.location is not None:
            offset, share = self.location.at(self.straightened(x))
            said = namespace(offset).column_stack([*offset, share])
        rows = namespace(x, said).hstack([x, said])
        return self._in_blocks(_over_levels if self.coordinates.codes else _fields, rows)


def _warped(shared: Shared, x: Array) -> Array:
    return shared.coordinates.warped(shared.basis.warp, shared.coordinates.encoded(x))


def _moments(shared: Shared, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return moments_of(_fields(shared, np.pad(x, ((0, 0), (0, 3)))).value)


def _over_levels(shared: Shared, rows: Array) -> Fields:
    """`_fields`, with the error of not knowing where the levels lie."""
    xp, coordinates, count = namespace(rows), shared.coordinates, len(_DRAWS)
    copies = coordinates.stand_ins(shared.basis.warp, rows, count).reshape(-1, rows.shape[1])
    columns = np.arange(len(coordinates.codes) * EMBEDDING).reshape(-1, EMBEDDING)
    draws = _DRAWS[:, columns % _DRAWS.shape[1]].astype(rows.dtype)
    each = _fields(shared, copies, xp.repeat(draws, len(rows), axis=0))
    value, variance, common = (a.reshape(count, len(rows), *a.shape[1:]) for a in each)
    between = _UNSEEN * value.var(axis=0) + (common**2).mean(axis=0)
    return Fields(value.mean(axis=0), variance.mean(axis=0), between**0.5)


def _fields(shared: Shared, rows: Array, draw: Array | float = 0) -> Fields:
    """Each row is an input, followed by what the `Location` says there."""
    xp, (coordinates, anchors, basis, weights, _) = namespace(rows), shared
    features = basis.features(coordinates, anchors, coordinates.encoded(rows[:, :-3]), draw)
    mean, variance = weights.moments(features, len(basis.moves))
    fields, scale = weights.components(mean, Offset(*rows.T[-3:-1]))
    value, common, own = map(Channels.of, (fields, variance[:, :1], variance[:, 1:]))
    widening = xp.minimum((common.log_variance + own.log_variance) / 2, _MOST_WIDENING)
    log_variance = value.log_variance + widening
    # The components were fitted to errors of the location, which thus are a part of their width.
    unknown = (rows[:, -1] * weights.trust[0] ** 2)[:, None, None].clip(max=_MOST_UNKNOWN)
    common = common._replace(mean=common.mean + unknown * xp.exp(log_variance))
    errors = Channels(*(xp.sqrt(a) + 0 * b for a, b in zip(common, value, strict=True)))
    return Fields(
        value._replace(log_variance=log_variance + xp.log1p(-unknown)).joined(),
        own._replace(mean=scale**2 * own.mean).joined(),
        errors.joined(),
    )
