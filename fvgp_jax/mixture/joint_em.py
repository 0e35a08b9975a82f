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

# Over-relaxed EM. Where components overlap, EM's steps are short and keep one direction, so odd
# rounds step this many times as far. The plain round after each corrects an overshoot: an error
# that EM multiplies by r in [0, 1] is multiplied by r (4 r - 3) over the pair, so it never grows.
# The first and the last rounds are all plain.
_OVER_RELAXATION, _PLAIN_ROUNDS = 4, 4
_LEARNING_RATE = 0.5  # Adam's, for the GPs' parameters; it falls to 0 over the second half


class Member(NamedTuple):
    """One mixture of K components. Every leaf has K as its leading axis."""

    learners: Learner  # (K, C, ...), as they were when `smoothed` was made
    next_learners: Learner
    observed: Observed  # (K, C, N)
    smoothed: Smoothed  # (K, C, N)
    typical_log_variance: Array  # (K, P)

    def left_out(self) -> Array:
        """Fields, (N, K, C), of the distribution that the other stations predict for each."""
        parts = self.smoothed.left_out_value, self.smoothed.left_out_variance
        return widened(*map(by_station, parts))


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
        value, variance = fields.transpose(1, 2, 0), uncertainty.transpose(1, 2, 0)
        typical = Channels.of(fields[0]).log_variance
        observed = Observed(value, variance, variance)  # only its shapes matter before a round
        smoothed = Smoothed(value, variance, value, variance)
        return Member(learners, learners, observed, smoothed, typical)

    def run(self, member: Member, begin: int = 0, end: int | None = None) -> Member:
        """The mixture after the rounds from `begin` to `end`, by default all."""
        indices = range(begin, self.rounds if end is None else end)
        return repeat(indices, self._round, member, traced=is_traced(member, self.smoother))

    def _round(self, index: Array, member: Member) -> Member:
        self.tick()
        fields, uncertainty = (
            by_station(member.smoothed.value),
            by_station(member.smoothed.variance),
        )
        values, noise, _ = on_host(em_step(self.stations, fields, uncertainty))
        xp, valid = namespace(values), on_host(self.stations.valid)[:, None, None]
        log_variance = xp.where(valid, Channels.of(fields).log_variance, 0)
        typical = log_variance.sum(axis=0) / valid.sum().astype(fields.dtype)
        parts = (values, 0), (noise, 1), (log_spread(fields, typical), 0)
        observed = Observed(*(xp.where(valid, *part).transpose(1, 2, 0) for part in parts))
        rate = xp.minimum(_LEARNING_RATE, 1 - index / self.rounds)
        schedule = xp.asarray(rate, fields.dtype), xp.asarray(index, np.int32)
        updated, smoothed = self.smoother.smooth(member.next_learners, observed, *schedule)
        over_relax = (
            (index >= _PLAIN_ROUNDS) & (index < self.rounds - _PLAIN_ROUNDS) & (index % 2 == 1)
        )
        farther = smoothed.value + (_OVER_RELAXATION - 1) * (smoothed.value - member.smoothed.value)
        smoothed = smoothed._replace(value=select(over_relax, farther, smoothed.value))
        return Member(member.next_learners, updated, observed, smoothed, typical)
