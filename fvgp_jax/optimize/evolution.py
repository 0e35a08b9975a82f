"""`fit_global`: differential evolution over the whole box, polished by L-BFGS."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.control import select, while_loop
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.progress import progress
from fvgp_jax._base.threads import sharing_cores
from fvgp_jax.data.inputs import require_count
from fvgp_jax.optimize.lbfgs import LBFGS
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.multistart import BestOf
from fvgp_jax.optimize.search import Limits, Outcome
from fvgp_jax.optimize.space import Space

_SCATTERED = 8  # generations of random points, before breeding begins
_PATIENCE = 30  # generations without progress
_GAIN = 1.0  # what counts as progress, in nats; the polish does the rest


class _Population(NamedTuple):
    points: Array
    losses: Array
    generation: Array
    record: Array  # the lowest loss
    since: Array  # the generation in which it last fell by `_GAIN`


@dataclass(frozen=True)
class Evolution:
    """The method of `fit_global`, for any loss."""

    size: int
    generations: int

    def __post_init__(self) -> None:
        require_count(self.size, "population", least=4)
        require_count(self.generations, "generations")

    def __call__(self, loss: Loss, limits: Limits, key: Array) -> Outcome:
        origin = np.zeros(limits.lower.shape, limits.lower.dtype)
        call = f"A population of {self.size:,} for {len(origin):,} parameters"
        require_memory(16 * self.size * max(len(origin), 6), call, "Use a smaller one.")

        def running(state: _Population) -> Array:
            patient = state.generation - state.since < _PATIENCE
            return patient & (state.generation < self.generations)

        def breed(state: _Population) -> _Population:
            bar.update()
            trials = on_host(_trials(key, state, loss.space))
            losses = on_host(loss.at(trials))
            xp, better = namespace(losses), losses <= state.losses
            losses = xp.where(better, losses, state.losses)
            now = state.generation + 1
            news = select(losses.min() < state.record - _GAIN, (losses.min(), now), state[3:])
            return _Population(xp.where(better[:, None], trials, state.points), losses, now, *news)

        points, zero = np.zeros((self.size, len(origin)), origin.dtype), np.int32(0)
        losses = np.full(self.size, np.inf, origin.dtype)
        with sharing_cores(), progress(None, "evolving", shown=not is_traced(loss)) as bar:
            last = while_loop(running, breed, _Population(points, losses, zero, losses[0], zero))
        starts = namespace(last).concatenate([origin[None], last.points[last.losses.argsort()[:2]]])
        best = BestOf(LBFGS())(loss, limits, starts)
        return best._replace(steps=best.steps + last.generation * self.size)


def scattered(uniform: Array, limits: Limits) -> Array:
    """Random points, (S, P), from uniform numbers, (2, S, P).

    Entries come from the whole box or from near the start: in a box that spans many orders of
    magnitude, nearly every point has some entry that makes it useless.
    """
    xp, lower, upper = namespace(uniform, limits), limits.lower[None], limits.upper[None]
    anywhere = uniform[0] < 0.5
    low = xp.where(anywhere, lower, xp.maximum(lower, -3))
    return low + uniform[1] * (xp.where(anywhere, upper, xp.minimum(upper, 3)) - low)


@jax.jit
def _trials(key: Array, state: _Population, space: Space) -> Array:
    """One challenger for each member, (S, P)."""
    points, (size, width) = state.points, state.points.shape
    limits = Limits.of(space)
    key = jax.random.fold_in(key, state.generation)
    uniform = jax.random.uniform(key, (4, size, max(width, 6)), points.dtype)
    dice, uniform = uniform[0], uniform[1:, :, :width]
    fresh = scattered(uniform[:2], limits)

    # rand/1/bin, with a step and a crossover rate drawn anew for each trial.
    a, b, c = (points[(dice[:, i] * size).astype(int)] for i in range(3))
    mutant = a + (0.4 + 0.6 * dice[:, 3:4]) * (b - c)
    inside = jnp.clip(mutant, limits.lower[None], limits.upper[None])
    mutant = jnp.where(inside == mutant, mutant, (inside + points) / 2)
    one = uniform[2] == jnp.where((limits.lower < limits.upper)[None], uniform[2], 2).min(
        axis=1, keepdims=True
    )
    bred = jnp.where(one | (uniform[2] < dice[:, 4:5]), mutant, points)

    # Many trials instead redraw one entry anywhere in its range. Differences between
    # members would never find a narrow optimum, such as that of a period.
    redrawn = limits.lower[None] + uniform[1] * (limits.upper - limits.lower)[None]
    trials = jnp.where(dice[:, 5:6] < 0.4, bred, jnp.where(one, redrawn, points))

    # A period also has optima at its multiples, so some try a fraction or multiple of one entry.
    parent = jnp.where(dice[:, 1:2] < 0.3, points[state.losses.argmin()][None], points)
    factors = jnp.array([1 / 2, 1 / 2, 1 / 3, 1 / 5, 2], points.dtype)[(dice[:, 0] * 5).astype(int)]
    multiples = jax.vmap(lambda f, u: limits.clip(space.point(f * space.flat(u))))(factors, parent)
    trials = jnp.where(dice[:, 5:6] > 0.8, jnp.where(one, multiples, parent), trials)
    return jnp.where(state.generation < _SCATTERED, fresh, trials)
