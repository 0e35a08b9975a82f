"""What each of many stations has of its own, beyond the fields that they share."""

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
_ROUNDS = 25


def own_fields(
    stations: Stations, moments: Moments, shared: Shared
) -> tuple[Array, Array] | tuple[None, None]:
    """Each station's fields and their variances, (N, K, C), if repeated values show a difference.

    The differences are normal random effects, whose means and variances EM finds too.
    """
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
    unit = ones._replace(mean=np.exp(channels.log_variance / 2)).joined()
    fields, uncertainty, shift, nugget = base, 0 * base, 0 * base[:1], 1 + 0 * base[:1]
    for _ in range(_ROUNDS):
        values, noise, *_ = em_step(stations, fields, uncertainty)
        values, noise = (values - base) / unit, noise / unit**2
        precision = 1 / (noise + nugget)
        shift = (precision * values).sum(0, keepdims=True) / precision.sum(0, keepdims=True)
        own, doubt = nugget * precision * (values - shift), nugget * precision * noise
        fields, uncertainty = base + unit * (shift + own), unit**2 * doubt
        nugget = (own**2 + doubt).mean(axis=0, keepdims=True)
    return fields, uncertainty


def _differ(stations: Stations, spare: Array, fields: Array) -> bool:
    alike, error = correlation(stations, spare, *moments_of(fields))
    if alike > _CORRELATED + _SIGMAS * error:
        return True
    values, noise, *_ = em_step(stations, fields, 0 * fields)
    weights = np.exp(fields[..., :1])  # a rare component's estimates are far from normal
    excess = (weights * (values - fields) ** 2 / noise).sum(axis=1)[spare > 0]
    errors = excess.std(axis=0) / len(excess) ** 0.5
    return bool(np.any(excess.mean(axis=0) > _VARYING + _SIGMAS * errors))
