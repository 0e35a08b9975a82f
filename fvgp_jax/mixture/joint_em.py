"""The joint EM: the E-step sees smoothed fields, and GPs smooth what the M-step estimates."""

from typing import NamedTuple

import numpy as np

from fvgp_jax.mixture.components import Channels, em_step
from fvgp_jax.mixture.fields import Learner, Observed, Smoothed, Smoother, log_spread
from fvgp_jax.mixture.stations import Stations
from fvgp_jax.tracing import Array, is_traced, namespace, on_host, repeat


class Member(NamedTuple):
    """One mixture of K components. Every leaf has K as its leading axis."""

    learners: Learner  # (K, C, ...)
    observed: Observed  # (K, C, N)
    smoothed: Smoothed  # (K, C, N)
    typical_log_variance: Array  # (K, P)

    def left_out(self) -> Array:
        """Fields, (N, K, C), of the distribution that the other stations predict for each."""
        return widened(*map(by_station, self.smoothed[2:]))


def by_station(array: Array) -> Array:
    """(K, C, N) to (N, K, C)."""
    return array.transpose(2, 0, 1)


def widened(fields: Array, uncertainty: Array) -> Array:
    """Fields whose component variances include the uncertainty of the component means."""
    channels, xp = Channels.of(fields), namespace(fields)
    variance = xp.exp(channels.log_variance) + Channels.of(uncertainty).mean
    return channels._replace(log_variance=xp.log(variance)).joined()


def run_em(
    stations: Stations, smoother: Smoother, fields: Array, uncertainty: Array, rounds: int
) -> Member:
    """Improve starting fields and their variances, both (N, K, C)."""
    valid, traced = on_host(stations.valid), is_traced(fields, smoother)
    xp, dtype = namespace(fields), fields.dtype

    def step(age: Array, state: tuple[Learner, Member]) -> tuple[Learner, Member]:
        learners, member = state
        fields, uncertainty = map(by_station, member.smoothed[:2])
        values, noise, _ = on_host(em_step(stations, fields, uncertainty))
        log_variance = xp.where(valid[:, None, None], Channels.of(fields).log_variance, 0)
        typical = log_variance.sum(axis=0) / valid.sum().astype(dtype)
        parts = values, noise, log_spread(fields, typical)
        observed = Observed(
            *(
                xp.where(valid[:, None, None], part, filler).transpose(1, 2, 0)
                for part, filler in zip(parts, (0, 1, 0), strict=True)
            )
        )
        rate = xp.asarray(xp.minimum(0.5, 1 - age / rounds), dtype)  # settle in the second half
        moved, smoothed = smoother.smooth(learners, observed, rate, xp.asarray(age, np.int32))
        return moved, Member(learners, observed, smoothed, typical)

    learners = smoother.learners(*fields.shape[1:])
    first = tuple(part.transpose(1, 2, 0) for part in (fields, uncertainty))
    typical = Channels.of(fields[0]).log_variance
    member = Member(learners, Observed(*first, first[1]), Smoothed(*first, *first), typical)
    return repeat(rounds, step, (learners, member), traced=traced)[1]
