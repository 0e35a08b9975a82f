"""Vecchia's approximation: each point given a few near ones. Time and memory linear in N."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, on_host
from fvgp_jax._base.blocks import map_blocks
from fvgp_jax._base.closures import call_host
from fvgp_jax._base.devices import as_devices, require_in_mesh, shard_rows
from fvgp_jax._base.limits import MAX_MEMORY, gradient_memory, require_memory
from fvgp_jax._base.padding import capacity, pad_rows
from fvgp_jax._base.threads import imported
from fvgp_jax.data.data import Data, at_capacity
from fvgp_jax.data.inputs import require_count
from fvgp_jax.model.model import Model
from fvgp_jax.parameters.hints import Hints
from fvgp_jax.parameters.trees import Params
from fvgp_jax.solvers import closed_form, conditionals, dense, neighbors
from fvgp_jax.solvers.exact import system


class Nearby(NamedTuple):
    """What predictions need: the data, and where it lies in the metric of the neighbour search."""

    data: Data
    points: Array
    scales: Array
    jitter: Array
    usable: Array


@dataclass(frozen=True)
class Vecchia:
    """A solver for large data. With N - 1 neighbours it is exact.

    Attributes:
        neighbors: How many earlier points each conditional of the likelihood depends on. Time
            grows about as its square. A prediction uses about four times as many.
        devices: JAX devices to shard the conditionals over.
    """

    neighbors: int = 20
    devices: Sequence[Any] | None = None
    max_memory: ClassVar[float] = MAX_MEMORY

    def __post_init__(self) -> None:
        require_count(self.neighbors, "neighbors")
        object.__setattr__(self, "devices", as_devices(self.devices))

    def memory(self, size: int) -> tuple[float, float]:
        count = self._count(size)
        matrices = gradient_memory(neighbors.prediction_width(count))
        return 16.0 * size * (count + 1) + matrices, 64.0 * size

    def check(self, data: Data) -> None:
        require_in_mesh(self.devices)
        call = f"Vecchia with {self.neighbors:,} neighbours for {len(data.y):,} points"
        require_memory(self.memory(len(data.y))[0] / 8, call, "Use fewer neighbours.")
        if data.neighbors is not None and data.neighbors.shape[1] != self._count(len(data.y)) + 1:
            raise ValueError(
                f"data was prepared for {data.neighbors.shape[1] - 1} neighbours, not "
                f"{self.neighbors}. Call prepare with this model."
            )

    def _count(self, size: int) -> int:
        return min(self.neighbors, capacity(size) - 1)

    def prepare(self, model: Model, params: Params, data: Data) -> Data:
        points = None if is_traced(params, data) else _located(model, params, at_capacity(data))[0]
        if points is None or is_traced(points):
            raise TypeError(
                "The Vecchia solver searches for neighbours on the host, which it cannot do under "
                "jit, vmap or grad. Call data = prepare(model, params, data) outside them."
            )
        points, count = np.asarray(points)[: len(data.y)], self._count(len(data.y))
        return data.unchecked(
            neighbors=neighbors.conditioning_sets(points, on_host(data.valid), count)
        )

    def metric(self, model: Model, params: Params, data: Data) -> np.ndarray:
        """The scale of each feature in the neighbour search, (F,). Equal scales give equal sets."""
        return np.asarray(_located(model, params, at_capacity(data))[1])

    def chunk(self, data: Data) -> int:
        """Conditionals per chunk: their matrices, or their inputs, fit the cache together."""
        rows, columns = data.neighbors.shape[1], data.x.shape[1]
        return min(max(2**16 // (rows * max(rows, columns // 8)), 1), len(data.y))

    def log_likelihood(self, model: Model, params: Params, data: Data) -> Array:
        size = self.chunk(data)
        chunks = pad_rows(data.neighbors, -(-len(data.y) // size) * size).reshape(
            -1, size, data.neighbors.shape[1]
        )

        def of_chunks(chunks: Array, params: Params, data: Data) -> Array:
            def value(sets: Array) -> Array:
                blocks = _gathered(data, sets)
                build = jax.vmap(lambda block: system(model, params, block, strips=False)[1])
                return closed_form.log_density(partial(build, blocks), conditionals)

            nothing = jnp.zeros((), data.y.dtype)  # padding, or rows left out of a subset
            return jax.lax.map(
                lambda s: jax.lax.cond(s[:, -1].any(), value, lambda _: nothing, s), chunks
            )

        values = data.filled().unchecked(neighbors=None)
        total = shard_rows(of_chunks, self.devices, chunks, params, values).sum()
        return jnp.where(total > -jnp.inf, total, -jnp.inf)

    def condition(self, model: Model, params: Params, data: Data) -> Nearby:
        points, scales = _located(model, params, data)
        data = data.filled().unchecked(neighbors=None)
        noise = data.noise_variance + model.noise_at(params, data.x)
        added = (
            dense.floored_noise(model.variance(params, model.features_at(params, data.x)), noise)
            - noise
        )
        usable = (
            jnp.isfinite(added + model.mean_at(params, data.x)).all() & jnp.isfinite(points).all()
        )
        usable &= jnp.isfinite(data.y).all()
        # The host's search refuses NaN, which under vmap would fail the whole batch.
        return Nearby(data, jnp.where(usable, points, 0), scales, jnp.max(added), usable)

    def moments(self, model: Model, params: Params, state: Nearby, x: Array) -> tuple[Array, Array]:
        imported("scipy.spatial")  # here, and not in the thread in which XLA calls the host
        count, new = self._count(len(state.points)), model.features_at(params, x)
        origin = model.features_at(params, state.data.x[jnp.argmax(state.data.valid)][None])
        places = jnp.nan_to_num((new - origin) / state.scales[None])
        where = jax.lax.stop_gradient((state.points, state.data.valid, places))
        shape = jax.ShapeDtypeStruct((len(x), neighbors.prediction_width(count)), np.int32)
        sets = call_host(partial(neighbors.prediction_sets, count), shape, *where)

        def one(rows: tuple[Array, Array]) -> tuple[Array, Array]:
            features, near = system(model, params, _gathered(state.data, rows[0]), strips=False)
            cross = model.covariance(params, rows[1][None], features)
            return dense.moments(
                dense.factorize(near), cross, model.variance(params, rows[1][None])
            )

        block = min(max(2**16 // shape.shape[1] ** 2, 1), len(x))
        shift, variance = map_blocks(jax.vmap(one), (sets, new), block, traced=True)
        failed = jnp.where(state.usable & jnp.isfinite(new).all(axis=1), 0, jnp.nan)
        return model.mean_at(params, x) + shift[:, 0] + failed, variance[:, 0] + failed

    def check_joint(self, size: int, advice: str) -> None:
        """There is no such matrix, as `covariance` says."""

    def covariance(self, model: Model, params: Params, state: Nearby, x: Array) -> Array:
        raise NotImplementedError(
            "The Vecchia solver predicts each point on its own, so it has no covariance or joint "
            "draws. Use predict, or the exact solver on the data near those points."
        )

    def width(self, size: int) -> int:
        return 1


def _gathered(data: Data, sets: Array) -> Data:
    rows = jax.tree.map(lambda leaf: leaf[jnp.maximum(sets - 1, 0)], data)
    return rows.unchecked(valid=rows.valid & (sets > 0))


@jax.jit(static_argnums=0)
def _located(model: Model, params: Params, data: Data) -> tuple[Array, Array]:
    """The features in units in which the kernel decays equally fast along every axis; those units.

    They are measured on the kernel itself, so that they exist for any kernel: the step along each
    axis at which a tenth of the correlation is gone.
    """
    params, data = jax.lax.stop_gradient((params, data.filled()))
    features = model.features_at(params, data.x)
    origin = features[jnp.argmax(data.valid)][None]
    log_steps = jnp.linspace(-14, 10, 193, dtype=features.dtype)
    spread = Hints(features, data.y, data.valid).spread(features)

    def log_scale(axis: Array) -> Array:
        step = jnp.where(jnp.arange(len(spread)) == axis, spread, 0)
        moved = origin + jnp.exp(log_steps)[:, None] * step[None]
        variances = model.variance(params, moved) * model.variance(params, origin)
        lost = 1 - model.covariance(params, origin, moved)[0] / jnp.sqrt(variances)
        lost = jax.lax.cummax(jnp.nan_to_num(lost, nan=0).clip(1e-12))
        return jnp.interp(jnp.log(0.1), jnp.log(lost) + 1e-6 * log_steps, log_steps)

    block = min(max(2**10 // len(spread), 1), len(spread))  # all at once would take 193 F² numbers
    axes = jnp.arange(len(spread))
    log_scales = map_blocks(jax.vmap(log_scale), axes, block, traced=True) + jnp.log(spread)
    # Only ratios matter. Rounded to steps of a fifth, they hold still while a fit settles.
    scales = jnp.exp(0.2 * jnp.round((log_scales - log_scales.min()) / 0.2))
    return (features - origin) / scales[None], scales
