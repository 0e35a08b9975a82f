"""Vecchia's approximation: each point given a few near ones. Time and memory linear in N."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_traced
from fvgp_jax._base.blocks import map_blocks
from fvgp_jax._base.closures import call_host
from fvgp_jax._base.devices import as_devices, require_in_mesh, shard_rows
from fvgp_jax._base.limits import gradient_memory, require_memory
from fvgp_jax._base.padding import capacity, pad_rows
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax._base.threads import imported
from fvgp_jax._base.tuning import CACHED_ENTRIES
from fvgp_jax.data.inputs import require_count
from fvgp_jax.model.prior import Prior
from fvgp_jax.parameters.varied import Varied
from fvgp_jax.solvers import closed_form, conditionals, neighbors
from fvgp_jax.solvers.cholesky import Cholesky
from fvgp_jax.solvers.gaussian import jitter
from fvgp_jax.solvers.metric import level_gaps, located, located_inputs, placed
from fvgp_jax.solvers.protocol import Factor, Sensitivity, Sites, Solver, SystemOf
from fvgp_jax.solvers.strips import System

T = TypeVar("T")

_FIRST_SEARCH = 6000  # conditionals: enough to place a few parameters, at a hundredth of a second


class Neighbors(NamedTuple):
    """The plan: for each row, those that it is conditioned on and then itself, (N, k + 1)."""

    sets: Array

    def padded(self, size: int) -> "Neighbors":
        return Neighbors(pad_rows(self.sets, size))

    def chunk(self, columns: int) -> int:
        """Conditionals per chunk: their matrices, or their inputs, fit the cache together."""
        size, rows = self.sets.shape
        return min(max(CACHED_ENTRIES // (rows * max(rows, columns // 8)), 1), size)


@dataclass(frozen=True)
class Vecchia(Solver):
    """A solver for large data. With N - 1 neighbours it is exact.

    Attributes:
        neighbors: How many earlier points each conditional of the likelihood depends on. Time
            grows about as its square. A prediction uses about four times as many.
        devices: JAX devices to shard the conditionals over.
    """

    neighbors: int = 20
    devices: Sequence[Any] | None = None
    exact: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_count(self.neighbors, "neighbors")
        object.__setattr__(self, "devices", as_devices(self.devices))

    def _count(self, size: int) -> int:
        return min(self.neighbors, capacity(size) - 1)

    def memory(self, size: int) -> tuple[float, float]:
        count = self._count(size)
        matrices = gradient_memory(neighbors.prediction_width(count))
        return 16.0 * size * (count + 1) + matrices, 64.0 * size

    def check(self, size: int, plan: Any, *, eager: bool) -> None:
        require_in_mesh(self.devices)
        call = f"Vecchia with {self.neighbors:,} neighbours for {size:,} points"
        require_memory(self.memory(size)[0] / 8, call, "Use fewer neighbours.")
        if plan is not None and not isinstance(plan, Neighbors):
            raise ValueError("data was prepared for another solver. Call prepare with this model.")
        if plan is not None and plan.sets.shape[1] != self._count(size) + 1:
            raise ValueError(
                f"data was prepared for {plan.sets.shape[1] - 1} neighbours, not "
                f"{self.neighbors}. Call prepare with this model."
            )

    def plan(self, prior: Prior, x: Array, valid: Array) -> Neighbors:
        metric = None if is_traced(prior, x, valid) else located_inputs(prior, x, valid)
        if metric is None or is_traced(metric):
            raise TypeError(
                "The Vecchia solver searches for neighbours on the host, which it cannot do under "
                "jit, vmap or grad. Call data = prepare(model, params, data) outside them."
            )
        places, scales = map(np.asarray, metric)
        found = places[: len(x)], np.asarray(valid), self._count(len(x))
        gaps = np.asarray(level_gaps(scales, prior.model.categories))
        return Neighbors(neighbors.conditioning_sets(*found, gaps))

    def plan_key(self, prior: Prior, x: Array, valid: Array) -> np.ndarray:
        return np.asarray(located_inputs(prior, x, valid)[1])

    def thinned(self, plan: Neighbors, x: Array) -> tuple[Neighbors, int]:
        """It has the same shape, so it needs no new compilation: whole chunks are skipped."""
        sets = np.asarray(plan.sets)
        stride = max(int(np.count_nonzero(sets[:, -1])) // _FIRST_SEARCH, 1)
        kept = np.arange(len(sets)) // plan.chunk(x.shape[1]) % stride == 0
        return Neighbors(sets * kept[:, None]), stride

    def log_density(
        self, prior: Prior, plan: Neighbors, rows: PyTree, system_of: SystemOf
    ) -> Array:
        sites, residual = jax.eval_shape(system_of, prior, rows)
        size = plan.chunk(sites.points.shape[1])
        chunks = pad_rows(plan.sets, -(-len(plan.sets) // size) * size)

        def of_chunks(chunks: Array, prior: Prior, rows: PyTree) -> Array:
            def one(near: PyTree, numbers: Array) -> System:
                sites, residual = system_of(prior, near)
                return System.of(prior, _masked(sites, numbers), residual, whole=True)

            def value(sets: Array) -> Array:
                build = partial(jax.vmap(one), _gathered(rows, sets), sets)
                return closed_form.log_density(build, conditionals)

            nothing = jnp.zeros((), residual.dtype)  # padding, or rows that were thinned out
            return jax.lax.map(
                lambda s: jax.lax.cond(s[:, -1].any(), value, lambda _: nothing, s), chunks
            )

        chunks = chunks.reshape(-1, size, chunks.shape[1])
        total = shard_rows(of_chunks, self.devices, chunks, prior, rows).sum()
        return jnp.where(total > -jnp.inf, total, -jnp.inf)

    def factor(self, prior: Prior, plan: Neighbors | None, sites: Sites) -> "Nearby":
        places, scales = located(prior, sites.points, sites.valid)
        variance = prior.variance(sites.points)
        usable = jnp.isfinite(jitter(variance, sites)) & jnp.isfinite(places).all()
        places = jnp.where(usable, places, 0)  # the host's search would fail a whole batch on NaN
        return Nearby(self._count(len(places)), sites, plan, places, scales, variance, usable)


@pytree
class Nearby(Factor):
    """The sites, and their places in the metric of the neighbour search.

    A prediction is exact kriging on near sites. The rest follows from C⁻¹ = Σ u uᵀ, with one sparse
    vector u for each conditional of the plan.
    """

    count: int = field(metadata=STATIC)
    sites: Sites
    plan: Any
    places: Array
    scales: Array
    variance: Array
    usable: Array

    def _innovations(self, prior: Prior) -> Array:
        def one(numbers: Array) -> Array:
            near = _masked(_gathered(self.sites, numbers), numbers)
            return conditionals.innovation(
                System.of(prior, near, 0 * near.finite_noise, whole=True)
            )[0]

        size = self.plan.chunk(self.places.shape[1])
        return map_blocks(jax.vmap(one), self.plan.sets, size, traced=True)

    def _scattered(self, values: Array) -> Array:
        return jnp.zeros(len(values) + 1, values.dtype).at[self.plan.sets].add(values)[1:]

    @jit
    def solve(self, prior: Prior, vector: Array) -> Array:
        u = self._innovations(prior)
        white = jnp.sum(u * _gathered(vector, self.plan.sets), axis=1, keepdims=True)
        return self._scattered(u * white)

    def log_det(self, prior: Prior) -> Array:
        return -2 * jnp.log(jnp.where(self.sites.valid, self._innovations(prior)[:, -1], 1)).sum()

    def inverse_diagonal(self, prior: Prior) -> Array:
        return self._scattered(self._innovations(prior) ** 2)

    def absorb(self, residual: Array) -> tuple[Array, None]:
        return residual, None

    def moments(
        self, prior: Prior, weights: Array, new: Array, term: Prior | None = None
    ) -> tuple[Array, Array]:
        def one(numbers: Array, point: Array) -> tuple[Array, Array]:
            near, residual = self._near(prior, weights, numbers)
            shift, variance = near.moments(prior, near.absorb(residual)[0], point[None], term)
            return shift[0], variance[0]

        return self._krige(prior, one, new, new)

    def sensitivity(self, prior: Prior, varied: Varied, x: Array, weights: Array) -> Sensitivity:
        """A conditional N(μ, v) has the information ∂μ ∂μᵀ / v + ½ ∂log v ∂log vᵀ.

        With its innovation u and the others' weights a, a change of the covariance gives
        ∂μ / √v = aᵀ ∂C u and ∂log v = uᵀ ∂C u.
        """

        def one(numbers: Array) -> tuple[Array, ...]:
            sites, residual, rows = _gathered((self.sites, weights, x), numbers)
            system = System.of(prior, _masked(sites, numbers), residual, whole=True)
            u, a, z = conditionals.innovation(system)
            trend, along = jnp.split(prior.cross_and_slopes(varied, rows, rows, u, u)[2], 2, axis=1)
            return z, trend[-1] * system.valid[-1], u @ trend, a @ along, u @ along

        size = self.plan.chunk(self.places.shape[1])
        z, trend, mean, shift, spread = map_blocks(jax.vmap(one), self.plan.sets, size, traced=True)
        information = shift.T @ shift + spread.T @ spread / 2
        stretch = 2 * z @ shift + z**2 @ spread
        return Sensitivity(trend, mean.T @ mean, information, z @ mean, stretch, None)

    def moments_and_slopes(
        self,
        prior: Prior,
        varied: Varied,
        x: Array,
        weights: Array,
        kept: None,
        new: Array,
        term: Prior | None = None,
    ) -> tuple[Array, Array, Array]:
        def one(numbers: Array, row: Array) -> tuple[Array, Array, Array]:
            (near, residual), rows = self._near(prior, weights, numbers), _gathered(x, numbers)
            own = near.absorb(residual)[0]
            solved = near.sensitivity(prior, varied, rows, own).kept
            answers = near.moments_and_slopes(prior, varied, rows, own, solved, row[None], term)
            return jax.tree.map(lambda answer: answer[0], answers)

        return self._krige(prior, one, prior.points(new), new)

    def _near(self, prior: Prior, residual: Array, numbers: Array) -> tuple[Cholesky, Array]:
        sites, residual = _gathered((self.sites, residual), numbers)
        return Cholesky.of(prior, _masked(sites, numbers)), residual

    def _krige(self, prior: Prior, one: Callable[[Array, Array], T], new: Array, rows: Array) -> T:
        """`one(numbers of the sites near a point, its row)` for each new point, (M, F)."""
        imported("scipy.spatial")  # here, and not in the thread in which XLA calls the host
        valid = self.sites.valid
        origin = self.sites.points[jnp.argmax(valid)][None]
        places = jnp.nan_to_num(placed(new, origin, self.scales, prior.model.categories))
        gaps = jnp.nan_to_num(level_gaps(self.scales, prior.model.categories))
        where = jax.lax.stop_gradient((self.places, valid, places, gaps))
        shape = jax.ShapeDtypeStruct((len(new), neighbors.prediction_width(self.count)), np.int32)
        sets = call_host(partial(neighbors.prediction_sets, self.count), shape, *where)
        block = min(max(CACHED_ENTRIES // shape.shape[1] ** 2, 1), len(new))
        answers = map_blocks(jax.vmap(lambda row: one(*row)), (sets, rows), block, traced=True)
        failed = jnp.where(self.usable & jnp.isfinite(new).all(axis=1), 0, jnp.nan)
        return jax.tree.map(lambda answer: jax.vmap(jnp.add)(answer, failed), answers)

    def covariance(self, prior: Prior, new: Array) -> Array:
        raise NotImplementedError(
            "The Vecchia solver predicts each point on its own, so it has no covariance or joint "
            "draws. Use predict, or variance_only=True in a class; or the exact solver on the "
            "data near those points."
        )

    def colour(self, white: Array) -> Array:
        raise NotImplementedError("Drawing from the prior needs the exact solver, not Vecchia.")


def _gathered(rows: T, numbers: Array) -> T:
    return jax.tree.map(lambda leaf: leaf[jnp.maximum(numbers - 1, 0)], rows)


def _masked(sites: Sites, numbers: Array) -> Sites:
    return sites._replace(noise=jnp.where(numbers > 0, sites.noise, jnp.inf))
