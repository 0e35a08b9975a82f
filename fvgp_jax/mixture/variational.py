"""Training the shared fields by stochastic variational inference, in rounds that are checked."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fvgp_jax._base.arrays import Array, on_host
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import take
from fvgp_jax._base.threads import imported
from fvgp_jax._base.tuning import MINIBATCH, ROUND_STEPS, for_size
from fvgp_jax.mixture.basis import Basis, Offset, Weights
from fvgp_jax.mixture.cells import Cells
from fvgp_jax.mixture.components import log_densities
from fvgp_jax.mixture.coordinates import EMBEDDING, Coordinates, Encoded
from fvgp_jax.mixture.shared import Shared
from fvgp_jax.mixture.stations import Stations

FIRST_RATE, _LEAST_RATE = 0.04, 0.002  # Adam's
_LAST_ROUNDS = 12  # in which the rate falls to 0 at the latest
_CHECKED = 6  # minibatches, always the same, on which a round is judged
_LEAST_GAIN, _MOST_LOSS = 5e-4, 0.05  # nats a value: a round with less is idle, or is taken back
_PATIENCE = 2  # idle rounds, after which the rate halves
_LONGEST_GRADIENT, _NOISE_ROWS = 3.0, 8192
_ENDLESS = 1e6  # the open end of a bin, where infinity would have no slope
_MOST_TRUST = 1.0, 1.5  # with less than 0, a left-out mean would give its own value away

type State = tuple[Basis, Weights]
type _Draws = tuple[Array, Array]  # standard normal, for each row: of the fields, and of its levels


class Problem(NamedTuple):
    """Standardised stations, with what stays fixed while the fields are trained.

    Attributes:
        anchors, x: The inputs of the inducing points' stations, and of all.
        orders: For the points and the bins, their rows in an order that the data alone decide.
    """

    stations: Stations
    coordinates: Coordinates
    anchors: Encoded
    x: Encoded
    offset: Offset
    orders: Any

    @staticmethod
    def of(stations: Stations, shared: Shared, x: Encoded, order: np.ndarray) -> Problem:
        """Without an offset, for the stations in this order, (N,)."""
        ranks, cells = order.argsort(), (stations.points, stations.bins)
        orders = [np.argsort(ranks[own.station], stable=True) for own in cells]
        parts = shared.coordinates, shared.anchors, x, Offset(*np.zeros((2, len(order))))
        bins = stations.bins._replace(values=stations.bins.values.clip(-_ENDLESS, _ENDLESS))
        return Problem(
            replace(stations, x=stations.x[:0], bins=bins), *_cast(parts, np.float32), orders
        )

    def weighted_as(self, stations: Stations) -> Problem:
        """With the weights of the same observations in `stations`."""
        points, bins = self.stations.points, self.stations.bins
        points = points._replace(weights=stations.points.weights)
        bins = bins._replace(weights=stations.bins.weights)
        return self._replace(stations=replace(self.stations, points=points, bins=bins))

    def with_offset(self, offset: Offset) -> Problem:
        return self._replace(offset=_cast(offset, np.float32))


def _cast[T](tree: T, dtype: Any) -> T:
    """The fields are trained in float32: a minibatch's noise far exceeds its rounding."""
    return jax.tree.map(lambda a: np.asarray(a, dtype if a.dtype.kind == "f" else None), tree)


def _loss(state: State, problem: Problem, rows: tuple[Array, Array], draws: _Draws) -> Array:
    """Minus the variational bound, for each value, from two opposite draws of the fields."""
    noise, of_levels = draws
    (basis, weights), stations = state, problem.stations
    tables = stations.points, stations.bins
    points, bins = (take(cells, own) for cells, own in zip(tables, rows, strict=True))
    x, offset = take((problem.x, problem.offset), jnp.r_[points.station, bins.station])
    features = basis.features(problem.coordinates, problem.anchors, x, of_levels)
    mean, variance = weights.moments(features, len(basis.moves))
    numbers = jnp.split(jnp.arange(len(features)), [len(points.station)])
    batch = replace(
        stations, points=points._replace(station=numbers[0]), bins=bins._replace(station=numbers[1])
    )

    def densities(sign: Array) -> Array:
        fields = weights.components(mean + sign * jnp.sqrt(variance) * noise, offset)[0]
        return log_densities(batch, fields.astype(stations.resolution.dtype))

    def counts(cells: Cells, whole: Cells) -> Array:
        return cells.weights.ravel() * (len(whole.station) / max(len(cells.station), 1))

    log_density = jax.vmap(densities)(np.array([1, -1], noise.dtype)).mean(axis=0)
    count = jnp.r_[counts(points, tables[0]), counts(bins, tables[1])]
    total = sum(cells.weights.sum() for cells in tables)
    return ((basis.penalty() + weights.penalty() - count @ log_density) / total).astype(noise.dtype)


class _Round(NamedTuple):
    """The rows of the points and of the bins, (S, B) each, and where each step's noise starts."""

    rows: tuple[Array, Array]
    starts: Array


@jit
def _run(
    state: State,
    adam: Any,
    rates: Array,
    problem: Problem,
    plan: _Round,
    noise: _Draws,
    count: Array,
) -> tuple[State, Any, State, Array]:
    """After `count` steps: the state, Adam's, the mean of the states and the mean loss.

    `rates` are those of the basis and of the weights. With both 0, this only evaluates the loss.
    """
    optax, size = imported("optax"), sum(own.shape[1] for own in plan.rows)
    (start, unravel), places = ravel_pytree(state), np.arange(_size(state))
    rate = jnp.where(places < _size(state[0]), rates[0], rates[1])
    low, high = np.full((2, len(places)), [[-np.inf], [np.inf]], start.dtype)
    low[-2:], high[-2:] = 0, _MOST_TRUST  # the last entries of the weights
    rule = optax.chain(optax.clip_by_global_norm(_LONGEST_GRADIENT), optax.scale_by_adam(b2=0.99))

    def step(i: Array, carried: Any) -> Any:
        (point, adam, points, losses), (rows, first) = carried, take(plan, i)
        own = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, first, size), noise)
        loss, slope = jax.value_and_grad(lambda at: _loss(unravel(at), problem, rows, own))(point)
        update, adam = rule.update(slope * (rate > 0), adam)
        point = jnp.clip(point - rate * update, low, high)
        return point, adam, points + point / count, losses + loss / count

    zeros = jnp.zeros_like(start)
    adam = jax.tree.unflatten(jax.tree.structure(rule.init(start)), adam)
    point, adam, mean, loss = jax.lax.fori_loop(0, count, step, (start, adam, zeros, zeros[0]))
    return unravel(point), jax.tree.leaves(adam), unravel(mean), loss


def trained(
    shared: Shared, problem: Problem, rate: float, rounds: int, tick: Callable[[], Any]
) -> Shared:
    """The best of up to so many rounds. If a location's GP rests on the basis, that stays as it is.

    A round counts by the mean of its steps. The rate halves when that no longer gains.
    """
    rng, orders = np.random.default_rng(0), on_host(problem.orders)
    total = sum(map(len, orders))
    steps, sizes = for_size(ROUND_STEPS, total), [-(-MINIBATCH * len(o) // total) for o in orders]
    state, with_basis = _cast((shared.basis, shared.weights), np.float32), shared.location is None
    shapes = state[1].base.shape, (len(shared.coordinates.codes), EMBEDDING)
    noise = tuple(rng.standard_normal((_NOISE_ROWS, *shape), np.float32) for shape in shapes)
    problem, noise = jax.device_put((problem._replace(orders=None), noise))
    fresh = [np.zeros((), np.int32), *np.zeros((2, _size(state)), np.float32)]

    def dealt() -> _Round:
        points, bins = (_dealt(rng, o, (steps, n)) for o, n in zip(orders, sizes, strict=True))
        return _Round((points, bins), rng.integers(_NOISE_ROWS - sum(sizes), size=steps))

    def run(state: State, adam: Any, rate: float, plan: _Round, count: int) -> Any:
        rates = np.array([rate * with_basis, rate], np.float32)
        return on_host(_run(state, adam, rates, problem, plan, noise, np.int32(count)))

    checks, adam, idle, first = dealt(), fresh, 0, state
    best, least = state, float(run(state, fresh, 0, checks, _CHECKED)[3])
    for left in range(rounds, 0, -1):
        tick()
        rate = min(rate, FIRST_RATE * left / _LAST_ROUNDS)
        state, adam, mean, _ = run(state, adam, rate, dealt(), steps)
        loss = float(run(mean, fresh, 0, checks, _CHECKED)[3])
        idle = 0 if loss < least - _LEAST_GAIN else idle + 1
        if loss < least:
            best, least = mean, loss
        elif not loss < least + _MOST_LOSS:
            state, adam, idle = best, fresh, _PATIENCE
        if idle >= _PATIENCE:
            rate, idle = rate / 2, _PATIENCE - 1
        if rate < _LEAST_RATE:
            break
    if best is first and not np.isfinite(loss):
        raise FloatingPointError(
            "The mixture's training has no finite gradient, even at its start."
        )
    basis, weights = _cast(best, problem.stations.resolution.dtype)
    # A mean of steps rounds even a basis that stood still, and a short length scale would notice.
    return shared._replace(basis=basis if with_basis else shared.basis, weights=weights)


def _size(tree: Any) -> int:
    return sum(map(np.size, jax.tree.leaves(tree)))


def _dealt(rng: np.random.Generator, order: Array, shape: tuple[int, int]) -> Array:
    """Row numbers, of which none comes twice before all have come."""
    count, size = shape[0] * shape[1], max(len(order), 1)
    passes = [rng.choice(size, min(count, size), replace=False) for _ in range(count // size + 1)]
    return order[np.concatenate(passes)[:count].reshape(shape)]
