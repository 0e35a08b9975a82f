"""`predict_mixture`: the whole distribution at new locations."""

from dataclasses import field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, namespace, on_host
from fvgp_jax._base.blocks import map_points
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.placement import to_device_of
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax.data import inputs
from fvgp_jax.mixture.components import Channels, channel_count
from fvgp_jax.mixture.distribution import Mixture
from fvgp_jax.mixture.fields import fields_at
from fvgp_jax.mixture.fitted import MixtureFit
from fvgp_jax.mixture.shared import Fields
from fvgp_jax.mixture.vector import VectorMixture


def predict_mixture(fitted: MixtureFit, x_new: Any) -> Any:
    """The distribution of a new value at each row of `x_new`, (M, D).

    A `Mixture`, or a `VectorMixture` if the values have several coordinates. Each component's
    variance includes the uncertainty of its mean. It is continuous in x, unless repeated values
    have shown that stations have something of their own. Then the x of a training station gives
    that station's distribution, and any other x, however close, that of a new station.
    """
    x, fitted = _new_inputs(fitted, x_new), fitted.current()
    return _distribution(fitted, *_predict(_Units.of(fitted), _fields_at(fitted, x)))


def sample_mixtures(key: Array, fitted: MixtureFit, x_new: Any, count: int) -> Any:
    """`count` plausible true distributions at each row of `x_new`: arrays are (count, M, K).

    The spread of any statistic over them, such as `.sf(30)`, is the uncertainty about that
    statistic. Rows of `x_new` are drawn independently.
    """
    x, count = _new_inputs(fitted, x_new), inputs.require_count(count, "count")
    fitted = fitted.current()
    call = f"Drawing {count:,} distributions at {len(x):,} points"
    fields = fitted.components * channel_count(fitted.centre.size)
    require_memory(4 * count * len(x) * fields, call, "Draw fewer at a time.")
    keys = jax.random.split(inputs.as_key(key), count)
    return _distribution(fitted, *_draw(keys, _Units.of(fitted), _fields_at(fitted, x)))


def _fields_at(fitted: MixtureFit, x: Array) -> Fields:
    if fitted.shared is not None:
        fields = fitted.shared.at(x)
    else:
        value, variance = map_points(partial(_fields, fitted), x, len(fitted.x), fitted)
        fields = Fields(value, variance, np.zeros((), x.dtype))
    if fitted.station_fields is not None:
        fields = _with_own(fitted, *on_host((x, fields)))
    return to_device_of(fields, fitted.x)


def _with_own(fitted: MixtureFit, x: Array, fields: Fields) -> Fields:
    """At the x of a training station, its own fields, with the slope that the others have."""
    tables = fitted.x, fitted.valid, fitted.station_fields, fitted.station_uncertainty
    (stations, valid, own, doubt), continuous = on_host(tables), on_host(fitted.continuous)
    xp, constant = namespace(x, fields, own), fields.value
    if xp is jnp:
        (stations, valid, own, doubt), x, constant = jax.tree.map(
            jnp.asarray, (tables, *jax.lax.stop_gradient((x, constant)))
        )
    keys = _row_keys(jax.lax.stop_gradient(stations) if xp is jnp else stations)
    order = keys.argsort(stable=True)
    station = order[xp.searchsorted(keys[order], _row_keys(x)).clip(max=len(keys) - 1)]
    known = (stations[station] == x).all(axis=1) & valid[station]
    known = (known if continuous is None else known & ~continuous)[:, None, None]
    return Fields(
        xp.where(known, own[station] + (fields.value - constant), fields.value),
        xp.where(known, doubt[station], fields.variance),
        xp.where(known, 0, fields.common),
    )


def _row_keys(x: Array) -> Array:
    """A hash of each row's bits, (N,), so that a search replaces the comparison of all pairs."""
    bits = namespace(x).where(x == 0, 0, x).view(f"u{x.dtype.itemsize}")
    keys = 0 * bits[:, 0]
    for column in bits.T:
        keys = (keys ^ column) * np.asarray(0x9E3779B1, bits.dtype)
        keys ^= keys >> 4 * x.dtype.itemsize
    return keys


def require_fit(fitted: MixtureFit) -> None:
    """Refuse anything but one fit, in a precision that JAX has."""
    if not isinstance(fitted, MixtureFit):
        raise TypeError(f"fitted must come from fit_mixture, not be a {type(fitted).__name__}.")
    if fitted.x.ndim != 2:
        raise ValueError("fitted is a batch. Map over it with jax.vmap.")
    inputs.require_precision(fitted.x.dtype)


def _new_inputs(fitted: MixtureFit, x_new: Any) -> Array:
    require_fit(fitted)
    return inputs.as_new_inputs(x_new, fitted.x, fitted.schema)


def _distribution(fitted: MixtureFit, *parts: PyTree) -> Any:
    if fitted.centre.shape[-1] > 1:
        return replace(VectorMixture(*parts), names=fitted.schema.outputs)
    return replace(
        Mixture(*parts), lower=fitted.lower, upper=fitted.upper, scale=fitted.value_scale
    )


@jit
def _fields(fitted: MixtureFit, x: Array) -> tuple[Array, Array]:
    """The fields at x and their variances, both (M, K, C)."""
    return fields_at(fitted.snapshot, fitted.gps, fitted.state, fitted.typical_log_variance, x)


@pytree
class _Units:
    """The little of a fit that turns fields into a mixture."""

    sizes: tuple[int, ...] = field(metadata=STATIC)
    shares: Array
    centre: Array
    scale: Array

    @staticmethod
    def of(fitted: MixtureFit) -> _Units:
        return _Units(fitted.sizes, fitted.shares, fitted.centre, fitted.scale)


def _in_user_units(fitted: _Units, fields: Array, uncertainty: Array) -> tuple[Array, ...]:
    """Weights, means, (co)variances and the means' uncertainty, for fields (M, K, C)."""
    channels, scale = Channels.of(fields), fitted.scale[None, None]
    members = jnp.split(channels.log_weight[..., 0], np.cumsum(fitted.sizes)[:-1], axis=1)
    weights = jnp.hstack([fitted.shares[i] * jax.nn.softmax(w) for i, w in enumerate(members)])
    means = fitted.centre[None, None] + scale * channels.mean
    of_means = scale**2 * Channels.of(uncertainty).mean
    root = scale[..., None] * channels.mixing() * jnp.exp(channels.log_variance / 2)[..., None, :]
    covariances = (
        root @ root.mT + of_means[..., None] * jnp.eye(scale.size, dtype=of_means.dtype)[None, None]
    )
    if scale.size == 1:
        return weights, means[..., 0], covariances[..., 0, 0], of_means[..., 0]
    return weights, means, covariances, of_means


@jit
def _predict(units: _Units, fields: Fields) -> tuple[Array, ...]:
    return _in_user_units(units, fields.value, fields.variance + fields.common**2)


@jit
def _draw(keys: Array, units: _Units, fields: Fields) -> tuple[Array, ...]:
    value, variance, common = fields

    def one(key: Array) -> tuple[Array, ...]:
        own = jax.random.normal(key, value.shape, value.dtype)
        of_all = jax.random.normal(jax.random.fold_in(key, 1), value[:, :1].shape, value.dtype)
        return _in_user_units(units, value + jnp.sqrt(variance) * own + common * of_all, 0 * value)

    return jax.vmap(one)(keys)
