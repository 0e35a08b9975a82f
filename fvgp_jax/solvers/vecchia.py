"""Vecchia's approximation: each site given a few near ones. Time and memory linear in N."""

import math
import numbers
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_traced, on_host
from fvgp_jax._base.devices import as_devices, require_in_mesh
from fvgp_jax._base.limits import MAX_MEMORY, gradient_memory, require_memory
from fvgp_jax._base.padding import capacity, pad_rows
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import read_only
from fvgp_jax.data.inputs import require_count
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior, is_rowwise
from fvgp_jax.solvers import composite, effects, selection, sums
from fvgp_jax.solvers.cells import cell_levels, cell_offsets
from fvgp_jax.solvers.composite import BLOCK, Neighbors
from fvgp_jax.solvers.effects import Grouped
from fvgp_jax.solvers.groups import Groups, partial_views
from fvgp_jax.solvers.metric import Metric, measured
from fvgp_jax.solvers.nearby import Nearby
from fvgp_jax.solvers.neighbors import GROWTH
from fvgp_jax.solvers.protocol import Factor, Sites, Solver, SystemOf

# The blocks of a first search. The leading ones span the region, and hold most of what the data say
# of the mean and of long length scales. A sample of the others places the rest: so many, or one in
# 48 if that is more, since each step that it saves on the whole costs as much as 48 of its own.
_LEADING, _SAMPLED, _ONE_IN = 2, 4, 48
# A likelihood keeps about so many cells, from which a search can find a signal that it had lost. It
# uses them if they hold so many rows on average.
_LEAST_CELLS, _WORTH_MERGING = 256, 4
_MOST_STRETCH = 3  # of such a cell, in shares of the columns' extents
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread most evenly over the unit interval
_PHASE = 0.1  # cycles over the whole data: a period that has moved less needs no new plan


class _Survey(NamedTuple):
    """The groups; the rest of the kernel, its padded sites with the model's noise, and what is
    `measured` of it.
    """

    groups: Groups | None
    rest: Prior
    sites: Sites
    metric: Metric
    variances: np.ndarray

    def wary_metric(self) -> Metric:
        """One whose cells leave no column out, so that a search can still find that it matters."""
        extent, (units, _, _, coded, *_) = np.ptp(self.sites.points, axis=0), self.metric
        extent = np.where(coded | (extent == 0), np.nan, extent)
        shortest = np.fmin.reduce(units / extent, axis=1, keepdims=True)
        return self.metric._replace(units=np.fmin(units, _MOST_STRETCH * shortest * extent))

    def plan(self, offsets: Array, valid: Array, count: int) -> Neighbors:
        """For the sites that the rows' offsets, (N,), make."""
        points, noise = self.sites
        rows = np.bincount((np.arange(len(valid)) - offsets)[valid], minlength=len(noise))
        sites = Sites(points, np.where(rows > 0, noise / rows.clip(1), np.inf).astype(noise.dtype))
        sets = selection.in_sequence(self.rest, sites, self.metric, count)[: len(valid)]
        return read_only(Neighbors.of(_sample_first(np.array(sets)), offsets, self.groups))


# The latest plan, and all that it followed from: conditioning on a fit asks for it again.
_latest: deque[tuple[Model, list[np.ndarray], Neighbors]] = deque(maxlen=1)


@dataclass(frozen=True)
class Vecchia(Solver):
    """A solver for large data. With N - 1 neighbours it is exact.

    Attributes:
        neighbors: How many earlier points each conditional of the likelihood depends on. Time
            grows about as its square. A prediction uses twice as many, and 20 more.
        devices: JAX devices to shard the conditionals over.
        memory_limit: The bytes that one call may need. A fit takes about 1.7 kB for each point.
    """

    neighbors: int = 20
    devices: Sequence[Any] | None = None
    memory_limit: float = MAX_MEMORY
    exact: ClassVar[bool] = False
    takes_sites: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_count(self.neighbors, "neighbors")
        object.__setattr__(self, "devices", as_devices(self.devices))
        if not (isinstance(self.memory_limit, numbers.Real) and float(self.memory_limit) > 0):
            raise ValueError(f"memory_limit must be bytes above zero, not {self.memory_limit!r}.")

    @property
    def max_memory(self) -> float:
        return self.memory_limit

    def __str__(self) -> str:
        return f"Vecchia(neighbors={self.neighbors})"

    def _count(self, size: int) -> int:
        return min(self.neighbors, capacity(size) - 1)

    def memory(self, size: int) -> tuple[float, float]:
        count = self._count(size)
        matrices = gradient_memory(selection.prediction_width(count))
        return size * (1100.0 + 28 * (count + 1)) + matrices, size * (144.0 + 12 * (count + 1))

    def check(self, size: int, plan: Any, *, eager: bool) -> None:
        require_in_mesh(self.devices)
        call = f"Vecchia with {self.neighbors:,} neighbours for {size:,} points"
        need = self.memory(size)[0]
        advice = f"Use fewer neighbours, or if you have the memory, memory_limit={1.1 * need:.1e}."
        require_memory(need / 8, call, advice, self.memory_limit)
        if plan is not None and not isinstance(plan, Neighbors):
            raise ValueError("data was prepared for another solver. Call prepare with this model.")
        if plan is not None and plan.sets.shape[1] != self._count(size) + 1:
            raise ValueError(
                f"data was prepared for {plan.sets.shape[1] - 1} neighbours, not "
                f"{self.neighbors}. Call prepare with this model."
            )

    def plan(self, prior: Prior, x: Array, valid: Array) -> Neighbors:
        survey, (x, valid) = _surveyed(prior, x, valid), on_host((x, valid))
        count = self._count(len(x))
        given = count, prior.params, x, valid, survey.sites.noise, survey.metric
        key = list(map(np.array, jax.tree.leaves(given)))
        for model, known, plan in tuple(_latest):
            alike = model == prior.model and len(key) == len(known)
            if alike and all(map(np.array_equal, key, known, strict=True)):
                return plan
        # Equal inputs stay equal as the parameters move; equal features may not.
        plan = survey.plan(selection.repeat_offsets(x, valid), valid, count)
        _latest.append((prior.model, key, plan))
        return plan

    def settled(self, prior: Prior, x: Array, valid: Array, known: Array) -> Neighbors | None:
        """Where the noise hides the differences of near rows, they merge: a few of them would tell
        little of long length scales and of the mean, and many cost time.
        """
        most = int(math.log(max(valid.sum() / _LEAST_CELLS, 1), GROWTH))
        if GROWTH**most < _WORTH_MERGING or (survey := _surveyed(prior, x, valid)).groups:
            return None
        (points, noise), count = survey.sites, self._count(len(x))
        noise = np.where(pad_rows(valid, len(noise)), noise + pad_rows(known, len(noise)), np.inf)
        survey = survey._replace(sites=Sites(points, noise))
        levels = np.minimum(cell_levels(survey.sites, survey.variances.sum()), most)
        if not levels:
            return None
        cells = cell_offsets(prior, survey.sites, survey.wary_metric(), count, levels)
        offsets = np.asarray(cells)[: len(x)]
        if _WORTH_MERGING * np.sum(valid & (offsets == 0)) > valid.sum():
            return None
        return survey.plan(offsets, valid, count)

    def continued(self, prior: Prior, plan: Neighbors, *rows: Array) -> Neighbors | None:
        return self.settled(prior, *rows) if np.any(plan.offsets) else None

    def predicts_with_plan(self, model: Model, width: int) -> bool:
        return bool(partial_views(model, width))

    def plan_key(self, prior: Prior, x: Array, valid: Array) -> np.ndarray:
        _, _, (points, noise), metric, variances = _surveyed(prior, x, valid)
        with np.errstate(all="ignore"):
            cycles = np.ptp(points, axis=0) / metric.periods
            # Among several views, the choice also follows the sizes of the terms and of the noise.
            sizes = np.r_[variances, np.median(noise)] if len(variances) > 1 else np.ones(1)
            shares = np.log(np.maximum(sizes / sizes.sum(), 1e-6))
        parts = metric.units, metric.drifts, metric.shear, np.round(cycles / _PHASE), shares.round()
        return np.nan_to_num(np.concatenate(parts, axis=None))

    def thinned(self, plan: Neighbors, x: Array) -> tuple[Neighbors, int]:
        """The leading conditionals, and a sample of the rest that is weighted to stand for all.

        Only the weights differ, so nothing is copied or compiled: chunks without any are skipped.
        """
        first, count = _LEADING * BLOCK, max(_SAMPLED, len(x) // _ONE_IN // BLOCK) * BLOCK
        stands_for = (np.count_nonzero(np.asarray(plan.weights)) - first) / count
        if stands_for < 2:
            return plan, 1
        weights = np.repeat([1, stands_for], [first, count]).astype(plan.weights.dtype)
        return plan._replace(weights=pad_rows(weights, len(plan.weights))), 1

    def shared_out(self, plan: Neighbors, most: int) -> list[Neighbors]:
        """Blocks are dealt out in turn. Without repeats, the parts skip the merging too."""
        count = min(most, len(plan.sets) // (2 * BLOCK))
        if count == 0 or self.devices or plan.groups:
            return [plan]
        offsets, weights = on_host((plan.offsets, plan.weights))
        owner = np.arange(len(weights)) // BLOCK % count
        repeats: Any = plan.offsets if offsets.any() else None
        return [Neighbors(plan.sets, repeats, count * weights * (owner == i)) for i in range(count)]

    def finer(self, size: int) -> Vecchia | None:
        return replace(self, neighbors=2 * self.neighbors) if self.neighbors < size - 1 else None

    def log_density(
        self, prior: Prior, plan: Neighbors, rows: PyTree, system_of: SystemOf
    ) -> Array:
        of: Any = composite.log_density if plan.groups is None else effects.log_density
        return sums.guarded(lambda: of(prior, plan, *system_of(prior, rows), self.devices))

    def factor(self, prior: Prior, plan: Neighbors | None, sites: Sites) -> Factor:
        count = self._count(len(sites.noise))
        if plan is None:
            return Nearby.of(prior, sites, count)
        if plan.groups is None:
            return Nearby.of(prior, sites, count).planned(prior, plan)
        return Grouped.of(prior, plan, sites, count)


def _sample_first(sets: np.ndarray) -> np.ndarray:
    """After the leading blocks, an order of which every beginning is an even sample of the rest."""
    rest = sets[_LEADING * BLOCK : np.count_nonzero(sets[:, -1])]
    rest[:] = rest[((np.arange(len(rest)) * _GOLDEN + 0.5) % 1).argsort().argsort()]
    return sets


def _surveyed(prior: Prior, x: Array, valid: Array) -> _Survey:
    size = capacity(len(x)) if is_rowwise(prior.model) else len(x)
    if not is_traced(prior, x, valid):
        groups = Groups.of(prior.model, np.asarray(x), np.asarray(valid))
        rest = groups.split(prior)[-1] if groups else prior
        found = _survey(rest, pad_rows(x, size), pad_rows(valid, size))
        if not is_traced(found):  # as it is if a function closes over a tracer
            return _Survey(groups, rest, *on_host(found))
    raise TypeError(
        "The Vecchia solver searches for neighbours on the host, which it cannot do under "
        "jit, vmap or grad. Call data = prepare(model, params, data) outside them."
    )


@jit
def _survey(prior: Prior, x: Array, valid: Array) -> tuple[Sites, Metric, Array]:
    x = jnp.where(valid[:, None], x, x[jnp.argmax(valid)][None])
    points = prior.points(x)
    return Sites(points, prior.noise(x)), *measured(prior, points, valid)
