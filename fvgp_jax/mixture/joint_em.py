"""The joint EM: the E-step sees smoothed fields, and GPs smooth what the M-step estimates.

A round is judged by two scores: Laplace's approximation of the log marginal likelihood, and the
log score of each station under what the others predict for it. The first follows the fit to the
stations, the second that between them. A round that improves neither is taken back.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.control import select, while_loop
from fvgp_jax._base.tuning import E_STEP_ROWS
from fvgp_jax.mixture.components import Channels, Step, em_step
from fvgp_jax.mixture.fields import Field, Observed, Smoothed, Smoother, log_spread
from fvgp_jax.mixture.stations import Moments, Stations

SIZES = (1, 3, 6, 10)  # of a blend: few and far apart, since each costs whole fits

# The GPs' parameters move by Rprop: a step grows while its slope keeps its sign, and shrinks when
# that turns. It needs no curvature, which each round's new pseudo-observations would change.
_FIRST_STEP, _LONGEST_STEP = 0.5, 1.5
_GROWTH, _SHRINKAGE = 1.35, 0.55
_FLAT = 0.2  # nats per unit; a smaller slope counts in proportion, so that no step jumps
# A run has converged when a round adds less to its scores. A blend makes up for what members lack.
_TOLERANCE, _BLEND_TOLERANCE = 3e-4, 7e-4
_CLEAR_EVIDENCE = 8.0  # nats, or four standard errors, as any of many fields may show it
_PATIENCE = 8  # tolerances that a gain counts for at most: three idle rounds end any run


class Member(NamedTuple):
    """One mixture of K components. Every leaf has K as its leading axis."""

    points: Array  # of the GPs' parameters, (K, C, Q)
    slope: Array  # of the log marginal likelihood there
    gps: Field  # (K, C, ...)
    smoothed: Smoothed  # (K, C, N)
    typical_log_variance: Array  # (K, P)

    def fields(self) -> tuple[Array, Array]:
        """At the stations, and their variances: both (N, K, C)."""
        return by_station(self.smoothed.value), by_station(self.smoothed.variance)

    def left_out(self) -> Array:
        """Fields, (N, K, C), of the distribution that the other stations predict for each."""
        parts = self.smoothed.left_out_value, self.smoothed.left_out_variance
        return widened(*map(by_station, parts))


class Scores(NamedTuple):
    """Of a mixture, per observation."""

    marginal: Array
    left_out: Array


class Run(NamedTuple):
    """A mixture, and the state of the search for a better one."""

    member: Member
    scores: Scores
    velocity: Array  # the last change of the fields, (N, K, C)
    steps: Array  # the size of each parameter's next step, (K, C, Q)
    streak: Array  # the rounds since one was taken back
    rounds: Array
    gain: Array  # a moving average over the rounds, in tolerances


def by_station(array: Array) -> Array:
    """(K, C, N) to (N, K, C)."""
    return array.transpose(2, 0, 1)


def widened(fields: Array, uncertainty: Array) -> Array:
    """Fields whose component variances include the uncertainty of the component means."""
    channels, xp = Channels.of(fields), namespace(fields)
    variance = xp.exp(channels.log_variance) + Channels.of(uncertainty).mean
    return channels._replace(log_variance=xp.log(variance)).joined()


def repeats(stations: Stations, moments: Moments) -> Array:
    """Each station's observations after its first, (N,). One weighted value has none."""
    cells = on_host((stations.points, stations.bins))
    distinct = sum(c.total((c.weights > 0).sum(axis=1), len(stations.x)) for c in cells)
    return (distinct > 1) * (moments.count - 1).clip(0)


def can_show_nuggets(stations: Stations, moments: Moments) -> Array:
    """Without enough repeats, a nugget cannot be told from the components' own width."""
    return repeats(stations, moments).sum() > _CLEAR_EVIDENCE


@dataclass(frozen=True)
class JointEM:
    """The EM for standardised stations."""

    stations: Stations
    moments: Moments
    smoother: Smoother
    rounds: int  # the most that a run gets
    tick: Callable[[], Any]  # called once a round
    tolerance: float = _TOLERANCE
    width: int = 0  # as for `em_step`

    def for_blend(self) -> JointEM:
        """For several mixtures. They share one compilation, unless that costs less than padding."""
        rows = len(self.stations.points.station) + len(self.stations.bins.station)
        return replace(self, tolerance=_BLEND_TOLERANCE, width=SIZES[-1] * (rows <= E_STEP_ROWS))

    def step(self, fields: Array, uncertainty: Array) -> Step:
        """`em_step` on these stations."""
        return em_step(self.stations, fields, uncertainty, self.width)

    def left_out(self, member: Member) -> Step:
        """The E-step of each station under what the others predict for it."""
        fields = member.left_out()
        return self.step(fields, 0 * fields)

    def begin(self, fields: Array, uncertainty: Array, points: Array | None = None) -> Run:
        """A run after its first round, from fields and their variances, (N, K, C)."""
        points = self.smoother.origin(*fields.shape[1:]) if points is None else points
        member, scores = self._round(fields, uncertainty, points)
        one, gain = np.ones((), np.int32), np.asarray(_PATIENCE, points.dtype)
        return Run(member, scores, 0 * fields, _FIRST_STEP + 0 * points, one, one, gain)

    def resume(self, fields: Array, uncertainty: Array, points: Array) -> Run:
        """`begin` near an optimum: with shorter steps, and with fewer idle rounds to wait for."""
        run = self.begin(fields, uncertainty, points)
        return run._replace(steps=run.steps / 2, gain=run.gain / 2)

    def run(self, run: Run, rounds: int | None = None) -> Run:
        """Go on until it has converged, or has had so many rounds in all."""
        most = min(rounds or self.rounds, self.rounds)

        def running(run: Run) -> Array:
            return (run.rounds < most) & (run.gain > 1)

        return while_loop(running, self._checked_round, run, traced=is_traced(run))

    def _checked_round(self, run: Run) -> Run:
        """Where components overlap, EM's steps are short and keep one direction. So the E-step
        looks ahead by Nesterov's momentum, which grows until a round is taken back."""
        old, xp = run.member, namespace(run)
        (fields, uncertainty), direction = old.fields(), _soft_sign(old.slope)
        momentum = (run.streak / (run.streak + 2)).astype(fields.dtype)
        points = self.smoother.clipped(old.points + run.steps * direction)
        new, scores = self._round(fields + momentum * run.velocity, uncertainty, points)

        gain = xp.maximum(*(a - b for a, b in zip(scores, run.scores, strict=True)))
        agreement = direction * _soft_sign(new.slope)
        factor = xp.where(agreement > 0, _GROWTH**agreement, _SHRINKAGE**-agreement)
        steps = xp.minimum(run.steps * factor, _LONGEST_STEP)
        run = run._replace(rounds=run.rounds + 1, gain=run.gain / 2)
        average = xp.minimum(run.gain + gain / self.tolerance / 2, _PATIENCE)
        kept = Run(
            new, scores, new.fields()[0] - fields, steps, run.streak + 1, run.rounds, average
        )
        return select(gain > 0, kept, run._replace(steps=run.steps / 2, streak=0 * run.streak))

    def _round(self, fields: Array, uncertainty: Array, points: Array) -> tuple[Member, Scores]:
        self.tick()
        observed, typical = self.observed(fields, uncertainty)
        gps, smoothed, slope, cost = self.smoother.smooth(points, observed)
        member = Member(points, slope, gps, smoothed, typical)
        step, count = self.step(*member.fields()), self.moments.count.sum()
        marginal = step.log_likelihood + step.log_prior - cost.sum()
        return member, Scores(marginal / count, self.left_out(member).log_likelihood / count)

    def have_nuggets(self, member: Member) -> Array:
        """Whether the repeated values show that stations have something of their own."""
        xp, ratio = namespace(member), member.smoothed.nugget_ratio
        # A station's expected log likelihood ratio, which its repeats must be enough to bear out.
        most = repeats(self.stations, self.moments)[None, None]
        evidence = xp.minimum((ratio - xp.log1p(ratio)) / 2, most)
        return evidence.sum(axis=-1).max() > _CLEAR_EVIDENCE

    def observed(self, fields: Array, uncertainty: Array) -> tuple[Observed, Array]:
        """What a step of EM says of the fields; and their typical log variances, (K, P)."""
        values, noise, *_ = self.step(fields, uncertainty)
        xp, valid = namespace(values), on_host(self.stations.valid)[:, None, None]
        log_variance = xp.where(valid, Channels.of(fields).log_variance, 0)
        typical = log_variance.sum(axis=0) / valid.sum().astype(fields.dtype)
        parts = (values, 0), (noise, 1), (log_spread(fields, typical), 0)
        return Observed(*(xp.where(valid, *part).transpose(1, 2, 0) for part in parts)), typical


def _soft_sign(slope: Array) -> Array:
    return slope / (slope**2 + _FLAT**2) ** 0.5
