"""Hybrid global deflated local search (HGDL; Noack and Funke, 2017), which lists distinct optima.

Walkers search locally. Each optimum found is deflated, that is, walled off, and the next round
of walkers starts from random points or from blends of the optima so far.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.progress import progress
from fvgp_jax._base.threads import cores
from fvgp_jax._base.tuning import WALKERS_THREADED_FROM
from fvgp_jax.data.inputs import as_floats, require_count
from fvgp_jax.optimize.deflation import Found, LocalSearch, Walk
from fvgp_jax.optimize.evolution import scattered
from fvgp_jax.optimize.lbfgs import LBFGS
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.search import Limits, minimize
from fvgp_jax.optimize.workers import map_unordered

type Restarts = str | Callable[[np.ndarray, np.ndarray, np.ndarray, int], np.ndarray]

_PATIENCE = 5  # rounds without progress, after which the search ends
_PROGRESS = 0.01  # in nats; a smaller gain is the same optimum, found more exactly
_CANDIDATES = 10  # values that are screened for each start; a local search costs several times that
_JITTER = (
    0.3  # of a child of two optima; without it, the child of one optimum would be that optimum
)
_MIN_MUTATION = 0.2  # each child redraws a share of its entries, between this and all of them


@dataclass(frozen=True)
class HGDL:
    """The method of `find_optima`, for any loss and any local search."""

    walkers: int
    rounds: int
    restarts: Restarts = "genetic"
    radius: float | None = None
    local: LocalSearch = partial(minimize, LBFGS())
    client: Any = None
    stop: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        require_count(self.walkers, "The number of walkers")
        require_count(self.rounds, "The number of rounds")
        if not callable(self.restarts) and self.restarts not in ("genetic", "random"):
            raise ValueError(
                f'Restarts are "genetic", "random" or a function, not {self.restarts!r}.'
            )
        if self.radius is not None and not self.radius > 0:
            raise ValueError(f"deflation_radius must be above zero, not {self.radius!r}.")

    def finish(self, key: Array, loss: Loss, limits: Limits) -> list[Found]:
        """The last optima that `run` yields."""
        optima: list[Found] = []
        with progress(None, "walkers") as bar:
            for so_far in self.run(key, loss, limits):
                optima = so_far
                bar.update()
        return optima

    def run(self, key: Array, loss: Loss, limits: Limits) -> Iterator[list[Found]]:
        """Yield the optima so far, best first, whenever a walker returns, until `stop` is set."""
        loss.space.require_bounded("HGDL")
        size = len(limits.lower)
        numbers = self.walkers * size * (2 * size + 8 * _CANDIDATES) + 10 * size**2
        call = f"HGDL with {self.walkers:,} walkers, each with a Hessian of {size:,} parameters,"
        require_memory(numbers, call, "Use fewer walkers, or a local or an evolutionary search.")
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        walk = Walk(loss, limits, self.local, self.radius)
        threads = 1 if loss.rows() < WALKERS_THREADED_FROM else max(1, cores() // 2)
        optima: list[Found] = []
        record, record_round = np.inf, 0
        for number in range(self.rounds):
            starts = self._starts(rng, loss, limits, optima)
            if number == 0:
                starts[0] = 0
            tasks, known = [(start, optima) for start in starts], optima
            ended: dict[int, Found] = {}
            for i, found in map_unordered(walk, tasks, self.client, self.stop, threads):
                ended[i] = found  # merged in a fixed order, so that timing changes no result
                optima = walk.distinct([*known, *(ended[j] for j in sorted(ended))])
                yield optima
            if optima and optima[0].outcome.loss < record - _PROGRESS:
                record, record_round = float(optima[0].outcome.loss), number
            if self.stop.is_set() or number - record_round >= _PATIENCE:
                return

    def _starts(
        self, rng: np.random.Generator, loss: Loss, limits: Limits, optima: list[Found]
    ) -> np.ndarray:
        space, shape = loss.space, (self.walkers * _CANDIDATES, len(limits.lower))
        points = np.array([found.outcome.point for found in optima])
        losses = np.array([found.outcome.loss for found in optima])
        if optima and callable(self.restarts):
            box = np.column_stack([space.low, space.high])
            chosen = as_floats(
                self.restarts(np.asarray(space.flat(points)), losses, box, self.walkers), "restarts"
            )
            if chosen.shape != (self.walkers, shape[1]):
                raise ValueError(
                    f"restarts returned shape {chosen.shape}, not {self.walkers, shape[1]}."
                )
            return np.array([space.coordinates(row) for row in chosen.clip(space.low, space.high)])
        candidates = scattered(rng.uniform(size=(2, *shape)), limits)
        if optima and self.restarts == "genetic":
            fitness = 1 / np.arange(1, len(optima) + 1)
            mother, father = points[
                rng.choice(len(optima), (2, shape[0]), p=fitness / fitness.sum())
            ]
            share = rng.uniform(size=shape)
            children = share * mother + (1 - share) * father + _JITTER * rng.normal(size=shape)
            mutated = rng.uniform(size=shape) < rng.uniform(_MIN_MUTATION, 1, (shape[0], 1))
            candidates = np.where(mutated, candidates, limits.clip(children))
        # Values are cheap beside a local search, so each walker takes the best of several points.
        groups = np.asarray(candidates, limits.lower.dtype).reshape(_CANDIDATES, self.walkers, -1)
        values = np.nan_to_num([loss.at(group) for group in groups], nan=np.inf)
        return groups[values.argmin(axis=0), np.arange(self.walkers)]
