"""What each of many stations has of its own, beyond the fields that they share."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax

from fvgp_jax._base.arrays import Array, on_host
from fvgp_jax.mixture.components import Channels, em_step
from fvgp_jax.mixture.joint_em import repeats, widened
from fvgp_jax.mixture.residuals import are_repeated, correlation, moments_of
from fvgp_jax.mixture.shared import Shared
from fvgp_jax.mixture.stations import Moments, Stations

# Stations differ if their residuals are so correlated; or if a field's estimates vary by so many
# times their noise, which chance keeps below 1. Either must hold by so many standard errors.
_CORRELATED, _VARYING, _SIGMAS = 0.05, 1.2, 4
_ROUNDS, _FIRST_OWN = 25, 0.05


def own_fields(
    stations: Stations, moments: Moments, shared: Shared
) -> tuple[Array, Array] | tuple[None, None]:
    """Each station's fields and their variances, (N, K, C), if repeats show that they differ."""
    spare = repeats(stations, moments)
    if not are_repeated(spare):
        return None, None
    value, variance, common = on_host(shared.at(stations.x))
    channels = Channels.of(widened(value, variance + common**2))
    log_weight = log_softmax(np.asarray(channels.log_weight), axis=1)
    base = channels._replace(log_weight=log_weight).joined()
    if not _differ(stations, spare, base):
        return None, None

    ones = Channels.of(np.ones_like(base))
    unit = ones._replace(mean=ones.mean * moments_of(base)[1][:, None]).joined()
    fields, uncertainty, effects = base, 0 * base, _Effects(1.0, _FIRST_OWN)
    for _ in range(_ROUNDS):
        values, noise, *_ = em_step(stations, fields, uncertainty)
        mean, variance, effects = effects.given((values - base) / unit, noise / unit**2)
        fields, uncertainty = base + unit * mean, unit**2 * variance
    return fields, uncertainty


class _Effects(NamedTuple):
    """The variances of two normal effects of a station: on all its components, and on each."""

    common: Any
    own: Any

    def given(self, values: Array, noise: Array) -> tuple[Array, Array, _Effects]:
        """For noisy values, (N, K, C): the posterior means and variances, and a step of EM."""
        precision = 1 / (noise + self.own)
        total, share = precision.sum(axis=1, keepdims=True), self.own * precision
        typical = (precision * values).sum(0, keepdims=True) / precision.sum(0, keepdims=True)
        doubt = 1 / (1 / self.common + total)
        common = doubt * (precision * (values - typical)).sum(axis=1, keepdims=True)
        own = share * (values - typical - common)
        squares = common**2 + doubt, own**2 + share * noise + share**2 * doubt
        effects = _Effects(*(square.mean(axis=0, keepdims=True) for square in squares))
        return typical + common + own, share * noise + (1 - share) ** 2 * doubt, effects


def _differ(stations: Stations, spare: Array, fields: Array) -> bool:
    alike, error = correlation(stations, spare, *moments_of(fields))
    if alike > _CORRELATED + _SIGMAS * error:
        return True
    values, noise, *_ = em_step(stations, fields, 0 * fields)
    weights = np.exp(fields[..., :1])  # a rare component's estimates are far from normal
    excess = (weights * (values - fields) ** 2 / noise).sum(axis=1)[spare > 0]
    errors = excess.std(axis=0) / len(excess) ** 0.5
    return bool(np.any(excess.mean(axis=0) > _VARYING + _SIGMAS * errors))
