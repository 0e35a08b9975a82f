"""Local searches from several starts."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.control import select, while_loop
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.threads import imported
from fvgp_jax.optimize.batched import minimize_batchable, only_if
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.search import Limits, Optimizer, Outcome, Status, minimize
from fvgp_jax.optimize.space import Space

NEAR_START = 3.0  # half the width of the box around the start: in log space, a factor of twenty
_SAME_LOSS = 100  # times the tolerance: searches that end this close have found the same optimum
OTHER_OPTIMUM = 0.5  # nats: the least gain for which a retry counts as having found one


def best_index(outcomes: Outcome, tolerance: Array | float) -> Array:
    """The search with the lowest loss. At the same optimum, prefer one that converged."""
    return namespace(outcomes).argmin(_ranked(outcomes, tolerance))


def _ranked(outcome: Outcome, tolerance: Array | float) -> Array:
    return outcome.loss + _SAME_LOSS * tolerance * (outcome.status != Status.CONVERGED)


def spread_starts(space: Space, count: int) -> np.ndarray:
    """The start, and `count - 1` points of a Sobol sequence in a box around it: (count, P)."""
    size, dtype = len(space.lower), space.lower.dtype
    if count == 1:  # which spares the slow import
        return np.zeros((1, size), dtype)
    require_memory(4 * count * size, f"Searching from {count:,} starts", "Use fewer.")
    sobol = imported("scipy.stats.qmc").Sobol
    # The sequence begins with a corner, and then the centre. A large network reuses its columns.
    unit = sobol(min(size, sobol.MAXDIM), scramble=False).fast_forward(1).random(count)
    return (NEAR_START * (2 * unit[:, np.arange(size) % sobol.MAXDIM] - 1)).astype(dtype)


class Proposer(Protocol):
    """A pytree that says where else to search, after a search has ended at a point, (P,)."""

    @property
    def most(self) -> int:
        """How many of its proposals may be searched from, in all."""

    @property
    def count(self) -> int:
        """K, the number of its proposals."""

    def scale(self, point: Array) -> Array:
        """The length of a step that matters in each entry there, (P,)."""

    def __call__(self, point: Array) -> tuple[Array, Array]:
        """Points, (K, P), and the evidence for each, (K,). Those above zero are worth a search."""


class _Progress(NamedTuple):
    best: Outcome
    proposals: Array
    evidence: Array
    started: Array  # the starts that have been searched from
    retried: Array
    steps: Array
    steps_left: Array  # to the last start and its retries


@dataclass(frozen=True)
class BestOf:
    """Search from each of several starts, (S, P), and keep the best.

    After each better optimum, search from what `propose` suggests too. It is one loop, so that a
    transform compiles one search.
    """

    optimizer: Optimizer

    def __call__(
        self, loss: Loss, limits: Limits, starts: Array, propose: Proposer | None = None
    ) -> Outcome:
        dtype, zero = limits.lower.dtype, np.zeros((), np.int32)
        proposals = np.zeros((propose.count if propose else 1, len(limits.lower)), dtype)
        nothing = Outcome(proposals[0], np.full((), np.inf, dtype), Status.FAILED.array, zero)
        first = _Progress(nothing, proposals, proposals.sum(axis=1), *[zero] * 4)
        return self._continued(first, loss, limits, starts, propose)

    def after(self, ended: Outcome, loss: Loss, limits: Limits, propose: Proposer) -> Outcome:
        """The retries alone, of a search that has ended. Only their steps are counted."""
        zero = np.zeros((), np.int32)
        if ended.status == Status.FAILED:
            return ended._replace(steps=zero)
        counts = zero + 1, zero, zero, limits.max_steps
        first = _Progress(ended, *on_host(propose(ended.point)), *counts)
        return self._continued(first, loss, limits, ended.point[None], propose)

    def _continued(
        self, first: _Progress, loss: Loss, limits: Limits, starts: Array, propose: Proposer | None
    ) -> Outcome:
        traced, most = is_traced(loss, limits, starts, propose), propose.most if propose else 0
        search = partial(minimize_batchable if traced else minimize, self.optimizer, loss)

        def retrying(now: _Progress) -> Array:
            return (now.evidence > 0).any() & (now.retried < most) & (now.steps_left > 0)

        def running(now: _Progress) -> Array:
            return retrying(now) | (now.started < len(starts))

        def advance(now: _Progress) -> _Progress:
            xp, retry, i = namespace(now), retrying(now), now.evidence.argmax()
            start = xp.asarray(starts)[xp.minimum(now.started, len(starts) - 1)]
            # Under vmap a member that is done passes through here too, so it gets no steps.
            allowed = select(retry, now.steps_left, limits.max_steps * running(now))
            to_beat = xp.where(retry, now.best.loss - OTHER_OPTIMUM, np.inf)
            start = select(retry, now.proposals[i], start)
            own = limits._replace(max_steps=allowed, to_beat=to_beat)
            ended = on_host(
                search(own._replace(scale=propose.scale(start)) if propose else own, start)
            )
            gain = _ranked(now.best, limits.tolerance) - _ranked(ended, limits.tolerance)
            better = (now.started == 0) | xp.where(retry, ended.loss < to_beat, gain > 0)
            ahead = now.proposals, now.evidence * (~retry | (xp.arange(len(now.evidence)) != i))
            if propose and most:
                is_new = (gain > OTHER_OPTIMUM) & (ended.status != Status.MAX_STEPS)
                ahead = only_if(is_new, lambda: on_host(propose(ended.point)), ahead)
            counts = now.started + ~retry, now.retried + retry, now.steps + ended.steps
            return _Progress(
                select(better, ended, now.best), *ahead, *counts, allowed - ended.steps
            )

        with np.errstate(invalid="ignore"):  # of two searches that failed, neither gains
            last = while_loop(running, advance, first, traced=traced)
        return last.best._replace(steps=last.steps)
