"""The joint EM: the E-step sees smoothed fields, and GPs smooth what the M-step estimates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.control import repeat, select
from fvgp_jax.mixture.components import Channels, em_step
from fvgp_jax.mixture.fields import Learner, Observed, Smoothed, Smoother, log_spread
from fvgp_jax.mixture.starts import Start, starting_fields
from fvgp_jax.mixture.stations import Moments, Stations


class Member(NamedTuple):
    """One mixture of K components. Every leaf has K as its leading axis."""

    learners: Learner  # (K, C, ...), as they were when `smoothed` was made
    next_learners: Learner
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


@dataclass(frozen=True)
class JointEM:
    """The EM for standardised stations, planned for a number of rounds."""

    stations: Stations
    moments: Moments
    smoother: Smoother
    rounds: int
    tick: Callable[[], Any]  # called once a round

    def begin(self, components: int, start: Start) -> Member:
        """A mixture before its first round."""
        fields, uncertainty = starting_fields(self.stations, self.moments, components, start)
        learners = self.smoother.learners(*fields.shape[1:])
        first = tuple(part.transpose(1, 2, 0) for part in (fields, uncertainty))
        typical = Channels.of(fields[0]).log_variance
        observed, smoothed = Observed(first[0], first[1], first[1]), Smoothed(*first, *first)
        return Member(learners, learners, observed, smoothed, typical)

    def run(self, member: Member, begin: int = 0, end: int | None = None) -> Member:
        """The mixture after the rounds from `begin` to `end`, by default all."""
        ages = range(begin, self.rounds if end is None else end)
        return repeat(ages, self._round, member, traced=is_traced(member, self.smoother))

    def _round(self, age: Array, member: Member) -> Member:
        self.tick()
        fields, uncertainty = map(by_station, member.smoothed[:2])
        values, noise, _ = on_host(em_step(self.stations, fields, uncertainty))
        xp, valid = namespace(values), on_host(self.stations.valid)[:, None, None]
        log_variance = xp.where(valid, Channels.of(fields).log_variance, 0)
        typical = log_variance.sum(axis=0) / valid.sum().astype(fields.dtype)
        parts = (values, 0), (noise, 1), (log_spread(fields, typical), 0)
        observed = Observed(*(xp.where(valid, *part).transpose(1, 2, 0) for part in parts))
        rate = xp.minimum(0.5, 1 - age / self.rounds)  # settle in the second half
        schedule = xp.asarray(rate, fields.dtype), xp.asarray(age, np.int32)
        moved, smoothed = self.smoother.smooth(member.next_learners, observed, *schedule)
        # EM creeps. Every other round overshoots, and the next one repairs what went too far.
        leaps = (age > 3) & (age < self.rounds - 4) & (age % 2 == 1)
        leap = smoothed.value + 3 * (smoothed.value - member.smoothed.value)
        smoothed = smoothed._replace(value=select(leaps, leap, smoothed.value))
        return Member(member.next_learners, moved, observed, smoothed, typical)
