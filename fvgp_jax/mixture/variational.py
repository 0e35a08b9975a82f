"""Training the shared fields by stochastic variational inference, in rounds that are checked."""

import math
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
from fvgp_jax.data.schema import Schema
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
_SHARE = 32  # rows; points and bins split a minibatch in these units, so similar data compiles once
_ENDLESS = 1e6  # the open end of a bin, where infinity would have no slope
_MOST_TRUST = 1.0, 1.5  # with less than 0, a left-out mean would give its own value away

type State = tuple[Basis, Weights]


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
        return Problem(replace(stations, bins=bins), *_cast(parts, np.float32), orders)

    def weighted_as(self, stations: Stations) -> Problem:
        """With the weights of the same observations in `stations`."""
        points, bins = self.stations.points, self.stations.bins
        points = points._replace(weights=stations.points.weights)
        bins = bins._replace(weights=stations.bins.weights)
        return self._replace(stations=replace(self.stations, points=points, bins=bins))

    def with_offset(self, offset: Offset) -> Problem:
        return self._replace(offset=_cast(offset, np.float32))

    def dealt(self, rng: np.random.Generator, steps: int) -> _Batches:
        """Minibatches. They are gathered here, so that one compilation serves any size."""
        total, tables = sum(map(len, self.orders)), []
        for cells, order in zip(
            (self.stations.points, self.stations.bins), self.orders, strict=True
        ):
            size = _SHARE * math.ceil(MINIBATCH / _SHARE * len(order) / total)
            part = take(cells, _dealt(rng, order, (steps, size)))
            tables.append(part._replace(weights=part.weights * (len(order) / max(size, 1))))
        own = np.hstack([cells.station for cells in tables])
        starts = rng.integers(_NOISE_ROWS - own.shape[1], size=steps)
        return _Batches(tables[0], tables[1], *take((self.x, self.offset), own), starts)


class _Batches(NamedTuple):
    """For each step: observations, weighted to stand for all; their rows; its noise's start."""

    points: Cells
    bins: Cells
    x: Encoded
    offset: Offset
    start: Array


class _Fixed(NamedTuple):
    """What all steps share. `count` is that of all values."""

    coordinates: Coordinates
    anchors: Encoded
    resolution: Array
    count: Array  # type: ignore[assignment]  # hides tuple.count
    noise: tuple[Array, Array]  # standard normal rows: for the fields, and for the levels


def _cast[T](tree: T, dtype: Any) -> T:
    """The fields are trained in float32: a minibatch's noise far exceeds its rounding."""
    return jax.tree.map(lambda a: np.asarray(a, dtype if a.dtype.kind == "f" else None), tree)


def _loss(state: State, fixed: _Fixed, batch: _Batches) -> Array:
    """Minus the variational bound, for each value, from two opposite draws of the fields."""
    (basis, weights), (points, bins, x, offset, start) = state, batch
    noise, of_levels = (jax.lax.dynamic_slice_in_dim(a, start, len(x.places)) for a in fixed.noise)
    features = basis.features(fixed.coordinates, fixed.anchors, x, of_levels)
    mean, variance = weights.moments(features, len(basis.moves))
    numbers = jnp.split(jnp.arange(len(features)), [len(points.station)])
    tables = points._replace(station=numbers[0]), bins._replace(station=numbers[1])
    unread: Any = None
    stations = Stations(unread, unread, *tables, fixed.resolution, unread, unread, Schema())

    def densities(sign: Array) -> Array:
        fields = weights.components(mean + sign * jnp.sqrt(variance) * noise, offset)[0]
        return log_densities(stations, fields.astype(fixed.resolution.dtype))

    log_density = jax.vmap(densities)(np.array([1, -1], noise.dtype)).mean(axis=0)
    log_likelihood = jnp.r_[points.weights.ravel(), bins.weights.ravel()] @ log_density
    return ((basis.penalty() + weights.penalty() - log_likelihood) / fixed.count).astype(
        noise.dtype
    )


@jit
def _run(
    state: State, adam: Any, rates: Array, fixed: _Fixed, batches: _Batches, count: Array
) -> tuple[State, Any, State, Array]:
    """After `count` steps: the state, Adam's, the mean of the states and the mean loss.

    `rates` are those of the basis and of the weights. With both 0, this only evaluates the loss.
    """
    optax = imported("optax")
    (start, unravel), places = ravel_pytree(state), np.arange(_size(state))
    rate = jnp.where(places < _size(state[0]), rates[0], rates[1])
    low, high = np.full((2, len(places)), [[-np.inf], [np.inf]], start.dtype)
    low[-2:], high[-2:] = 0, _MOST_TRUST  # the last entries of the weights
    rule = optax.chain(optax.clip_by_global_norm(_LONGEST_GRADIENT), optax.scale_by_adam(b2=0.99))

    def step(i: Array, carried: Any) -> Any:
        (point, adam, points, losses), batch = carried, take(batches, i)
        loss, slope = jax.value_and_grad(lambda at: _loss(unravel(at), fixed, batch))(point)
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
    rng, stations = np.random.default_rng(0), problem.stations
    steps = for_size(ROUND_STEPS, sum(map(len, problem.orders)))
    state, with_basis = _cast((shared.basis, shared.weights), np.float32), shared.location is None
    shapes = state[1].base.shape, (len(shared.coordinates.codes), EMBEDDING)
    fields, levels = (rng.standard_normal((_NOISE_ROWS, *shape), np.float32) for shape in shapes)
    count = stations.points.weights.sum() + stations.bins.weights.sum()
    fixed = _Fixed(
        problem.coordinates, problem.anchors, stations.resolution, count, (fields, levels)
    )
    fixed = jax.device_put(fixed)
    fresh = [np.zeros((), np.int32), *np.zeros((2, _size(state)), np.float32)]

    def run(state: State, adam: Any, rate: float, batches: _Batches, count: int) -> Any:
        rates = np.array([rate * with_basis, rate], np.float32)
        return on_host(_run(state, adam, rates, fixed, batches, np.int32(count)))

    checks, adam, idle, first = problem.dealt(rng, steps), fresh, 0, state
    best, least = state, float(run(state, fresh, 0, checks, _CHECKED)[3])
    for left in range(rounds, 0, -1):
        tick()
        rate = min(rate, FIRST_RATE * left / _LAST_ROUNDS)
        state, adam, mean, _ = run(state, adam, rate, problem.dealt(rng, steps), steps)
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
