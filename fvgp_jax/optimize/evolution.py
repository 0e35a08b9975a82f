"""Differential evolution (Storn and Price, 1997) over the whole box, polished by L-BFGS."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.control import select, while_loop
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.progress import progress
from fvgp_jax._base.pytrees import take
from fvgp_jax._base.threads import sharing_cores
from fvgp_jax.data.inputs import require_count
from fvgp_jax.optimize.lbfgs import LBFGS, compiling
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.multistart import NEAR_START, BestOf, Proposer
from fvgp_jax.optimize.search import Limits, Outcome
from fvgp_jax.optimize.space import Space

_RANDOM_GENERATIONS = 8  # before breeding begins: one would leave most of a wide box unseen
_PATIENCE = 30  # generations without progress, after which the search ends
_PROGRESS = 1.0  # in nats; smaller gains are left to L-BFGS
_POLISHED = 2  # members that L-BFGS starts from: the best may not lie in the best basin
_MIN_WEIGHT = 0.4  # of the difference in a mutant; Storn and Price advise 0.4 to 1

# Differences between members never find a narrow optimum, such as a period's. So only a share of
# the trials are bred. Others redraw one entry anywhere in its range, and the rest multiply one,
# since a period also has optima at its multiples. Those usually lie above it.
_BRED, _REDRAWN = 0.4, 0.4
_FACTORS = 1 / 2, 1 / 2, 1 / 3, 1 / 5, 2
_FROM_BEST = 0.3  # the share of those multiples that are of the best member, the likeliest alias
_CHOICES = 6  # random numbers per trial, beside those for its entries


class _Population(NamedTuple):
    points: Array
    losses: Array
    generation: Array
    record: Array  # the lowest loss at the last progress
    record_generation: Array


@dataclass(frozen=True)
class Evolution:
    """The method of `fit_global`, for any loss."""

    size: int
    generations: int

    def __post_init__(self) -> None:
        require_count(self.size, "population", least=4)
        require_count(self.generations, "generations")

    def __call__(
        self,
        loss: Loss,
        limits: Limits,
        key: Array,
        propose: Proposer | None = None,
        start: Array | None = None,
    ) -> Outcome:
        origin = np.zeros(limits.lower.shape, limits.lower.dtype)
        call = f"A population of {self.size:,} for {len(origin):,} parameters"
        require_memory(16 * self.size * (len(origin) + _CHOICES), call, "Use a smaller one.")

        def running(state: _Population) -> Array:
            patient = state.generation - state.record_generation < _PATIENCE
            return patient & (state.generation < self.generations)

        def breed(state: _Population) -> _Population:
            bar.update()
            trials = _trials(seed, state, loss.space)
            losses = on_host(loss.at(trials))
            xp, better = namespace(losses), losses <= state.losses
            points = xp.where(better[:, None], trials, state.points)
            losses, generation = xp.where(better, losses, state.losses), state.generation + 1
            new = state._replace(points=points, losses=losses, generation=generation)
            with_record = new._replace(record=losses.min(), record_generation=generation)
            return select(losses.min() < state.record - _PROGRESS, with_record, new)

        seed, zero = on_host(jax.random.key_data(key)), np.zeros((), np.int32)
        losses = np.full(self.size, np.inf, origin.dtype)
        first = _Population(np.tile(origin, (self.size, 1)), losses, zero, losses[0], zero)
        traced = is_traced(loss, key)
        with (
            sharing_cores(),
            compiling(limits.lower),
            progress(None, "evolving", shown=not traced) as bar,
        ):
            last = while_loop(running, breed, first, traced=traced)
        fittest = last.points[last.losses.argsort()[:_POLISHED]]
        starts = namespace(last).concatenate([(origin if start is None else start)[None], fittest])
        best = BestOf(LBFGS())(loss, limits, starts, propose)
        return best._replace(steps=best.steps + last.generation * self.size)


def scattered(uniform: Array, limits: Limits) -> Array:
    """Random points, (S, P), from uniform numbers, (2, S, P).

    Entries come from the whole box or from near the start: in a box that spans many orders of
    magnitude, nearly every point has some entry that makes it useless.
    """
    xp, lower, upper = namespace(uniform, limits), limits.lower[None], limits.upper[None]
    anywhere = uniform[0] < 0.5
    low = xp.where(anywhere, lower, xp.maximum(lower, -NEAR_START))
    return low + uniform[1] * (xp.where(anywhere, upper, xp.minimum(upper, NEAR_START)) - low)


def _trials(seed: Array, state: _Population, space: Space) -> Array:
    """One challenger for each member, (S, P)."""
    xp, points, (size, width) = namespace(seed, state, space), state.points, state.points.shape
    uniform = _uniform([*seed, state.generation], size * (_CHOICES + 3 * width)).astype(
        points.dtype
    )
    choices = uniform[: size * _CHOICES].reshape(_CHOICES, size, 1)
    entries = uniform[size * _CHOICES :].reshape(3, size, width)
    limits, rows = Limits.of(space), take(space, np.newaxis)
    kind, weight, crossover_rate, *picks = choices

    def pick(options: Array, choice: Array) -> Array:
        return xp.asarray(options)[(choice[:, 0] * len(options)).astype(int)]

    # One entry of each member, which is not frozen, is sure to change.
    order = xp.where(rows.lower < rows.upper, entries[2], np.inf)
    chosen = entries[2] == order.min(axis=1, keepdims=True)

    # The scheme rand/1/bin. A mutant that leaves the box goes halfway from its parent to the bound.
    a, b, c = (pick(points, choice) for choice in picks)
    mutant = a + (_MIN_WEIGHT + (1 - _MIN_WEIGHT) * weight) * (b - c)
    inside = xp.clip(mutant, rows.lower, rows.upper)
    mutant = xp.where(inside == mutant, mutant, (inside + points) / 2)
    bred = xp.where(chosen | (entries[2] < crossover_rate), mutant, points)

    redrawn = xp.where(chosen, rows.lower + entries[1] * (rows.upper - rows.lower), points)

    parent = xp.where(picks[1] < _FROM_BEST, points[state.losses.argmin()][None], points)
    factor = pick(np.array(_FACTORS, points.dtype)[:, None], picks[0])
    multiple = xp.clip(rows.coordinates(factor * rows.flat(parent)), rows.lower, rows.upper)
    multiplied = xp.where(chosen, multiple, parent)

    trials = xp.where(kind < _BRED, bred, xp.where(kind < _BRED + _REDRAWN, redrawn, multiplied))
    return xp.where(state.generation < _RANDOM_GENERATIONS, scattered(entries[:2], limits), trials)


def _uniform(words: list[Array], count: int) -> Array:
    """Numbers in [0, 1), from their index and some integers, by the finaliser of MurmurHash3.

    NumPy and JAX give the same ones, and `jax.random` would take a second to compile.
    """
    bits: Array = np.arange(count, dtype=np.uint32) * np.uint32(0x9E3779B9)  # as in SplitMix
    for word in words:
        bits = bits ^ word.astype(np.uint32)
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
        bits = bits ^ bits >> 16
    return (bits >> 8).astype(np.float32) / 2**24
