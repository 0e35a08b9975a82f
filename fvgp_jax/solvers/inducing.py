"""Inducing points with the variational bound: N M² time, and memory for M² and N numbers."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_eager, namespace, on_host
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.padding import pad_rows
from fvgp_jax._base.placement import on_cpu
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax._base.tuning import INDUCING_ROWS
from fvgp_jax.data.inputs import require_count
from fvgp_jax.model.prior import Prior, compiled_unless_eager
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.solvers import pivots
from fvgp_jax.solvers.bound import Subset, compiled_bound, eager_bound, eager_smoother
from fvgp_jax.solvers.gaussian import JITTER, floored_noise
from fvgp_jax.solvers.low_rank import LowRank
from fvgp_jax.solvers.projection import Basis, Layout
from fvgp_jax.solvers.protocol import Movable, Sites, Solver, SystemOf
from fvgp_jax.solvers.smoothing import Smoother

# The least rows of a first search, in all and per point; and it takes one in so many at least.
_FIRST_SEARCH, _FIRST_SEARCH_EACH, _MOST_THINNING = 2000, 5, 16
# A retry is out of reach if the points hold less than this share of its variance, at so many rows.
# That leaves about two points in a cycle of what its clue has seen.
_LEAST_HELD, _TRIED = 0.5, 256
_MOVED_ON_EACH = 200  # rows for each point, to learn their places: all rows would add little
_STILL_HOLD = 2  # moved points follow the values, and may leave so many times as much variance
_NEIGHBORS = 8  # of an inducing point, whose differences from it give its spacing


@pytree
class Chosen:
    """The plan.

    Attributes:
        points: How many were asked for.
        ranks: Each row's place among the inducing ones, (N,), counted from 1; 0 for the others.
        order: All rows, (N,), of which any first ones are a sample.
        size: How many of those the bound takes.
        sample_size: How many a first search takes.
        free: The inducing inputs, (M, D), if they are no rows.
    """

    points: int = field(metadata=STATIC)
    ranks: Array
    order: Array
    size: Array
    sample_size: Array
    free: Array | None = None

    def padded(self, size: int) -> Chosen:
        more = np.arange(len(self.order), size, dtype=self.order.dtype)
        order = namespace(self.order).concatenate([self.order, more])
        return replace(self, ranks=pad_rows(self.ranks, size), order=order)


@dataclass(frozen=True)
class Inducing(Solver):
    """A low-rank solver, for many noisy points of a smooth function.

    The likelihood is Titsias's variational lower bound. With a point for every row it is exact.

    Attributes:
        points: How many inducing points there are. Time grows as its square.
        steps: The most evaluations that `fit` spends on moving them. With 0 they stay at rows.
    """

    points: int = 200
    steps: int = 50
    exact: ClassVar[bool] = False
    eager: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "points", require_count(self.points, "points"))
        object.__setattr__(self, "steps", require_count(self.steps, "steps", least=0))

    def memory(self, size: int) -> tuple[float, float]:
        count, chunk = min(self.points, size), min(INDUCING_ROWS, size)
        choosing, kept = 2 * pivots.candidate_count(count, size) ** 2, 5 * count**2 + 8 * size
        return 8.0 * max(choosing, 16 * count * (count + chunk)) + 8.0 * size, 8.0 * kept

    def check(self, size: int, plan: Any, *, eager: bool) -> None:
        call = f"Inducing with {self.points:,} points for {size:,} rows"
        require_memory(self.memory(size)[0] / 8, call, "Use fewer, or solver=Vecchia().")
        if plan is not None and not (isinstance(plan, Chosen) and plan.points == self.points):
            raise ValueError(
                f"data was prepared for another solver than {self}. Call prepare with this model."
            )

    def plan(self, prior: Prior, x: Array, valid: Array) -> Chosen:
        if not is_eager():  # new points for each value of the params would make the bound jump
            raise TypeError(
                "The Inducing solver chooses its points once, which it cannot do under jit, vmap "
                "or grad. Call data = prepare(model, params, data) outside them."
            )
        ranks = on_host(_ranks(*_posed(prior, x, valid), most=self.points))
        x, valid = on_host((x, valid))
        least = max(
            _FIRST_SEARCH, _FIRST_SEARCH_EACH * self.points, int(valid.sum()) // _MOST_THINNING
        )
        order, sample_size = _sampled(x, valid, ranks > 0, least)
        return Chosen(self.points, ranks, order, np.array(len(x), np.int32), sample_size)

    def plan_key(self, prior: Prior, x: Array, valid: Array) -> Array:
        return _key(*_posed(prior, x, valid), most=self.points)

    def alike(self, key: Array, other: Array) -> bool:
        return pivots.alike(*on_host((key, other)))

    def thinned(self, plan: Chosen, x: Array) -> tuple[Chosen, int]:
        return replace(plan, size=plan.sample_size), round(int(plan.size) / int(plan.sample_size))

    def movable(
        self, prior: Prior, plan: Chosen, x: Array, sites: Sites, gain: float
    ) -> Movable | None:
        if not self.steps or np.count_nonzero(plan.ranks) < self.points:
            return None
        layout = self._read(plan)[0]
        tried = on_host(_tried(*_posed(prior, x, sites.valid), layout))
        if not tried.trace(sites.noise) > gain:
            return None
        start = layout.inputs(x)
        nearest = np.argsort(-tried.correlation)[:, : _NEIGHBORS + 1]
        spacing = np.sqrt(np.mean((start[nearest] - start[:, None]) ** 2, axis=1))
        order, size = _sampled(x, sites.valid, plan.ranks > 0, _MOVED_ON_EACH * self.points)
        return Movable(start, spacing, order[:size], self.steps)

    def plan_with(self, inputs: Array, size: int) -> Chosen | None:
        if len(inputs) != self.points:
            return None
        rows, count = np.arange(size, dtype=np.int32), np.array(size, np.int32)
        return Chosen(self.points, 0 * rows, rows, count, count, inputs)

    def continued(self, prior: Prior, plan: Chosen, *rows: Array) -> Chosen | None:
        """Moved points stay unless the rows have spread beyond them, where new ones hold more."""
        (x, valid, _), moved = rows, on_host(plan.free)
        if moved is None or (kept := self.plan_with(moved, len(x))) is None:
            return None
        layouts = (self._read(own)[0] for own in (kept, self.plan(prior, x, valid)))
        tried = (on_host(_tried(*_posed(prior, x, valid), layout)) for layout in layouts)
        lost, least = (np.sum(own.variance - own.held) for own in tried)
        return kept if lost < _STILL_HOLD * least else None

    def finer(self, size: int) -> Inducing | None:
        return replace(self, points=2 * self.points) if self.points < size else None

    def resolves(self, prior: Prior, plan: Chosen, x: Array, valid: Array) -> bool:
        tried = on_host(_tried(*_posed(prior, x, valid), self._read(plan)[0]))
        return bool(tried.held.sum() > _LEAST_HELD * tried.variance.sum())

    def log_density(self, prior: Prior, plan: Chosen, rows: PyTree, system_of: SystemOf) -> Array:
        if not isinstance(prior, Tiled):
            return compiled_bound(prior, *self._read(plan), rows, system_of)
        return eager_bound(prior, *self._read(plan), *system_of(prior, rows), gradient=False)

    def log_density_and_gradient(
        self, prior: Tiled, plan: Chosen, sites: Sites, residual: Array
    ) -> tuple[Any, ...]:
        return eager_bound(prior, *self._read(plan), sites, residual, gradient=True)

    def smoother(self, prior: Tiled, plan: Chosen, sites: Sites) -> Smoother:
        return eager_smoother(prior, *self._read(plan), sites)

    def _read(self, plan: Chosen) -> tuple[Layout, Subset]:
        plan = on_host(plan)
        return Layout.of(plan.ranks, self.points, plan.free), Subset(plan.order, plan.size)

    def factor(self, prior: Prior, plan: Chosen | None, sites: Sites) -> LowRank:
        if plan is not None:
            return LowRank.of(prior, sites, self._read(plan)[0])
        ranks = pivots.ranks(prior, sites.points, sites.valid, self.points)
        return LowRank.of(prior, sites, Layout.of(on_host(ranks), self.points))


def _sampled(x: Array, valid: Array, first: Array, least: int) -> tuple[Array, Array]:
    """The rows in a random order that the inputs alone decide; and how many make a sample.

    Rows of one input stay together, also at the sample's end. Those of the `first` inputs lead.
    """
    inputs = np.unique(pivots.projected(x, valid), return_inverse=True)[1]
    turns = np.random.default_rng(0).uniform(size=inputs.max() + 1)
    turns[inputs[first]], turns[inputs[~valid]] = 0, 1
    order = turns[inputs].argsort()
    last = turns[inputs[order[least - 1]]] if 2 * least <= valid.sum() else 1
    return order.astype(np.int32), np.array(np.sum(turns[inputs] <= last), np.int32)


def _posed(prior: Prior, x: Array, valid: Array) -> tuple[Prior, Array, Array]:
    """For the host's work, which takes the eager path if it can."""
    if on_cpu((prior.params, x)):
        return Tiled(prior.model, on_host(prior.params)), *on_host((x, valid))
    return prior, x, valid


def _points(prior: Prior, x: Array, valid: Array) -> Array:
    return prior.points(namespace(x).where(valid[:, None], x, x[valid.argmax()][None]))


@partial(compiled_unless_eager, static="most")
def _ranks(prior: Prior, x: Array, valid: Array, most: int) -> Array:
    return pivots.ranks(prior, _points(prior, x, valid), valid, most)


@partial(compiled_unless_eager, static="most")
def _key(prior: Prior, x: Array, valid: Array, most: int) -> Array:
    return pivots.fingerprint(prior, _points(prior, x, valid), valid, most)


class _Tried(NamedTuple):
    """Some rows, the diagonals of K and of Q at them, and the inducing points' correlations."""

    rows: Array
    variance: Array
    held: Array
    correlation: Array

    def trace(self, noise: Array) -> Array:
        """What the bound's trace costs a row, beyond rounding, for the noise of all rows."""
        lost = self.variance * (1 - pivots.EXHAUSTED * JITTER[noise.dtype]) - self.held
        return np.mean(lost.clip(0) / floored_noise(self.variance, noise[self.rows])) / 2


@compiled_unless_eager
def _tried(prior: Prior, x: Array, valid: Array, layout: Layout) -> _Tried:
    points = _points(prior, x, valid)
    rows = pivots.spread_rows(points, valid, _TRIED)
    own = layout.sites(prior, Sites(points[layout.numbers], 0 * points[layout.numbers, 0]))
    cross = partial(prior.cross, points=own.points, width=len(own.points))
    (matrix, scale), (to_rows, variance) = cross(own.points), cross(points[rows])
    white = Basis.of(matrix, scale, own.noise, free=layout.free is not None).whitened(to_rows)
    return _Tried(
        rows, variance, (white**2).sum(axis=1), matrix / (scale[None] * scale[:, None]) ** 0.5
    )
