"""Vecchia's approximation: each site given a few near ones. Time and memory linear in N."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_traced, on_host
from fvgp_jax._base.devices import as_devices, require_in_mesh, shard_rows
from fvgp_jax._base.limits import gradient_memory, require_memory
from fvgp_jax._base.padding import capacity, pad_rows
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import read_only
from fvgp_jax.data.inputs import require_count
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior, is_rowwise
from fvgp_jax.solvers import closed_form, conditionals, selection, sums
from fvgp_jax.solvers.metric import Metric, measured
from fvgp_jax.solvers.nearby import Nearby
from fvgp_jax.solvers.neighbors import GROWTH, NESTED
from fvgp_jax.solvers.protocol import Sites, Solver, SystemOf
from fvgp_jax.solvers.repeats import Repeats
from fvgp_jax.solvers.strips import System

# Conditionals are weighted in blocks of this many, which every size of chunk divides.
_BLOCK = 512
# The blocks of a first search. The leading ones span the region, and hold most of what the data say
# of the mean and of long length scales. A sample of the others places the rest: so many, or one in
# 48 if that is more, since each step that it saves on the whole costs as much as 48 of its own.
_LEADING, _SAMPLED, _ONE_IN = 2, 4, 48
_LEAST_CELLS = 512  # in a likelihood, so that a search can still find a signal that it had lost
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread most evenly over the unit interval
_PHASE = 0.1  # cycles over the whole data: a period that has moved less needs no new plan


class Neighbors(NamedTuple):
    """The plan. A site has the number of one of its rows, counted from 1.

    Attributes:
        sets: For each site, those that it is conditioned on and then itself. 0 stands for none,
            and rows of zeros fill it up to (N, k + 1).
        offsets: For each row, how many rows earlier its site stands, (N,).
        weights: How often each set counts in the likelihood, (N,).
    """

    sets: Array
    offsets: Array
    weights: Array

    @staticmethod
    def of(sets: Array, offsets: Array) -> "Neighbors":
        return Neighbors(sets, offsets, (sets[..., -1] > 0).astype(np.float32))

    def padded(self, size: int) -> "Neighbors":
        return Neighbors(*(pad_rows(part, size) for part in self))


# The latest plan, and all that it followed from: conditioning on a fit asks for it again.
_latest: deque[tuple[Model, list[np.ndarray], Neighbors]] = deque(maxlen=1)


@dataclass(frozen=True)
class Vecchia(Solver):
    """A solver for large data. With N - 1 neighbours it is exact.

    Attributes:
        neighbors: How many earlier points each conditional of the likelihood depends on. Time
            grows about as its square. A prediction uses twice as many, and 20 more.
        devices: JAX devices to shard the conditionals over.
    """

    neighbors: int = 20
    devices: Sequence[Any] | None = None
    exact: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_count(self.neighbors, "neighbors")
        object.__setattr__(self, "devices", as_devices(self.devices))

    def __str__(self) -> str:
        return f"Vecchia(neighbors={self.neighbors})"

    def _count(self, size: int) -> int:
        return min(self.neighbors, capacity(size) - 1)

    def memory(self, size: int) -> tuple[float, float]:
        count = self._count(size)
        matrices = gradient_memory(selection.prediction_width(count))
        return 16.0 * size * (count + 1) + matrices, size * (96.0 + 12 * (count + 1))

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
        (points, noise), metric, _ = survey = _surveyed(prior, x, valid)
        size, (x, valid) = len(noise), on_host((x, valid))
        key = [
            np.array(a)
            for a in jax.tree.leaves((self._count(len(x)), prior.params, x, valid, noise, metric))
        ]
        for model, known, plan in tuple(_latest):
            if (
                model == prior.model
                and len(key) == len(known)
                and all(map(np.array_equal, key, known))
            ):
                return plan
        offsets = self._cell_offsets(prior, valid, *survey)
        if offsets is None:  # equal inputs stay equal as the parameters move; features may not
            offsets = selection.repeat_offsets(x, valid)
        rows = np.bincount((np.arange(len(valid)) - offsets)[valid], minlength=size)
        sites = Sites(points, np.where(rows > 0, noise / rows.clip(1), np.inf).astype(noise.dtype))
        sets = selection.in_sequence(prior, sites, metric, self._count(len(valid)))
        plan = read_only(Neighbors.of(_sample_first(np.array(sets[: len(valid)])), offsets))
        _latest.append((prior.model, key, plan))
        return plan

    def plan_key(self, prior: Prior, x: Array, valid: Array) -> np.ndarray:
        (points, noise), metric, variances = survey = _surveyed(prior, x, valid)
        offsets = self._cell_offsets(prior, np.asarray(valid), *survey)
        cells = 0 if offsets is None else np.round(2 * np.log(np.sum(offsets == 0)))
        with np.errstate(all="ignore"):
            cycles = np.ptp(points, axis=0) / metric.periods
            # Among several views, the choice also follows the sizes of the terms and of the noise.
            sizes = np.r_[variances, np.median(noise)] if len(variances) > 1 else np.ones(1)
            shares = np.log(np.maximum(sizes / sizes.sum(), 1e-6))
        parts = metric.units, metric.drifts, metric.shear, np.round(cycles / _PHASE), shares.round()
        return np.nan_to_num(np.concatenate((*parts, cells), axis=None))

    def _cell_offsets(
        self, prior: Prior, valid: np.ndarray, sites: Sites, metric: Metric, variances: Array
    ) -> np.ndarray | None:
        """Where noise drowns the signal, a few neighbours say nothing of the length scales. Then
        near rows merge until the two are about equal. Else None.
        """
        with np.errstate(all="ignore"):
            rows = np.fmin(np.median(sites.noise) / variances.sum(), valid.sum() / _LEAST_CELLS)
        if not rows >= GROWTH:
            return None
        levels = np.int32(min(math.log(rows, GROWTH), NESTED))
        sites = sites._replace(
            noise=np.where(pad_rows(valid, len(sites.noise)), sites.noise, np.inf)
        )
        offsets = selection.cell_offsets(prior, sites, metric, self._count(len(valid)), levels)
        return np.asarray(offsets)[: len(valid)]

    def thinned(self, plan: Neighbors, x: Array) -> tuple[Neighbors, int]:
        """The leading conditionals, and a sample of the rest that is weighted to stand for all.

        Only the weights differ, so nothing is copied or compiled: chunks without any are skipped.
        """
        first, count = _LEADING * _BLOCK, max(_SAMPLED, len(x) // _ONE_IN // _BLOCK) * _BLOCK
        stands_for = (np.count_nonzero(np.asarray(plan.weights)) - first) / count
        if stands_for < 2:
            return plan, 1
        weights = np.repeat([1, stands_for], [first, count]).astype(plan.weights.dtype)
        return plan._replace(weights=pad_rows(weights, len(plan.weights))), 1

    def shared_out(self, plan: Neighbors, most: int) -> list[Neighbors]:
        """Blocks are dealt out in turn. Without repeats, the parts skip the merging too."""
        count = min(most, len(plan.sets) // (2 * _BLOCK))
        if count == 0 or self.devices:
            return [plan]
        offsets, weights = on_host(plan[1:])
        owner = np.arange(len(weights)) // _BLOCK % count
        repeats: Any = plan.offsets if offsets.any() else None
        return [Neighbors(plan.sets, repeats, count * weights * (owner == i)) for i in range(count)]

    def finer(self, size: int) -> "Vecchia | None":
        return replace(self, neighbors=2 * self.neighbors) if self.neighbors < size - 1 else None

    def log_density(
        self, prior: Prior, plan: Neighbors, rows: PyTree, system_of: SystemOf
    ) -> Array:
        def of_chunks(
            chunks: tuple[Array, Array], sets: Array, prior: Prior, merged: tuple[Sites, Array]
        ) -> Array:
            def one(near: tuple[Sites, Array], numbers: Array) -> System:
                return System.of(prior, selection.masked(near[0], numbers), near[1], whole=True)

            def of_chunk(near: tuple[Sites, Array], sets: Array) -> Array:
                return closed_form.log_density(partial(jax.vmap(one), near, sets), conditionals)

            # One entry for each chunk is what `shard_rows` expects.
            return pad_rows(sums.summed(of_chunk, merged, sets, chunks)[None], len(chunks[0]))

        def total() -> Array:
            sites, residual = system_of(prior, rows)
            merged = sites, residual
            within: Array | float = 0.0
            if plan.offsets is not None:
                repeats = Repeats.of(sites, prior.variance(sites.points), plan.offsets)
                merged = repeats.merged(sites), repeats.pooled(residual)
                within = repeats.log_density(residual).sum()
            fitting = selection.chunk_size(_BLOCK, plan.sets.shape[1], sites.points.shape[1])
            size = 1 << min(fitting, len(plan.sets)).bit_length() - 1
            multiple = size * len(self.devices or [None])
            length = -(-len(plan.sets) // multiple) * multiple
            weights = pad_rows(plan.weights, length).reshape(-1, size).max(axis=1)
            places = jnp.arange(length, dtype=np.int32).reshape(-1, size)
            chunks = places, jax.lax.stop_gradient(weights.astype(residual.dtype))
            between = shard_rows(of_chunks, self.devices, chunks, plan.sets, prior, merged)
            return between.sum() + within

        return sums.guarded(total)

    def factor(self, prior: Prior, plan: Neighbors | None, sites: Sites) -> Nearby:
        factor = Nearby.of(prior, sites, self._count(len(sites.noise)))
        return factor.planned(prior, plan.sets, plan.offsets) if plan else factor


def _sample_first(sets: np.ndarray) -> np.ndarray:
    """After the leading blocks, an order of which every beginning is an even sample of the rest."""
    rest = sets[_LEADING * _BLOCK : np.count_nonzero(sets[:, -1])]
    rest[:] = rest[((np.arange(len(rest)) * _GOLDEN + 0.5) % 1).argsort().argsort()]
    return sets


def _surveyed(prior: Prior, x: Array, valid: Array) -> tuple[Sites, Metric, np.ndarray]:
    """On the host: the padded points with the model's noise, and what is `measured`."""
    size = capacity(len(x)) if is_rowwise(prior.model) else len(x)
    traced = is_traced(prior, x, valid)
    if traced or is_traced(found := _survey(prior, pad_rows(x, size), pad_rows(valid, size))):
        raise TypeError(
            "The Vecchia solver searches for neighbours on the host, which it cannot do under "
            "jit, vmap or grad. Call data = prepare(model, params, data) outside them."
        )
    return on_host(found)


@jit
def _survey(prior: Prior, x: Array, valid: Array) -> tuple[Sites, Metric, Array]:
    x = jnp.where(valid[:, None], x, x[jnp.argmax(valid)][None])
    points = prior.points(x)
    return Sites(points, prior.noise(x)), *measured(prior, points, valid)
