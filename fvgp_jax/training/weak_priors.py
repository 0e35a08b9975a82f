"""The default priors of all the pieces, as one density with its derivatives in closed form."""

from dataclasses import field
from typing import Any, NamedTuple

import numpy as np

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax.parameters.ranges import Hyperprior, Parameter
from fvgp_jax.parameters.varied import Varied

# Pooled entries are drawn to a centre with this sd, and one can leave at a cost of so many nats.
# The more there are, the more a few points can overfit them, so the cost grows with their number.
_POOL_SCALE, _POOL_COST_EACH, _POOL_COST_MOST = 0.16, 0.33, 5.0
# The centre is a mean whose weights fade this far from the plain one. Else a few entries that have
# left would drag all the others after them.
_POOL_REACH = 2.0
# A search never notices that most of a prior's mass lies in a flat tail, but a sampler would. There
# Student's t of this scale stands for the pool, and no tail is heavier than Cauchy's.
_SAMPLED_SCALE, _SAMPLED_TAIL = 0.3, 2.0
_TINY = 1e-14  # of the centre: a scale whose range includes zero counts as no smaller
_UNUSED = Hyperprior(1.0, 1.0)


class _Term(NamedTuple):
    """Minus a log density at z, and the precision h with which its slope is h z."""

    penalty: Array
    precision: Array

    @staticmethod
    def student(z: Array, scale: Array | float, tail: Array) -> _Term:
        ratio = 1 + (z / scale) ** 2 / tail
        return _Term(tail / 2 * namespace(ratio).log(ratio), 1 / (scale**2 * ratio))

    @staticmethod
    def bounded(z: Array, scale: float, most: Array) -> _Term:
        """Geman and McClure's penalty: even Student's would keep a column from switching off."""
        normal = (z / scale) ** 2 / 2
        share = most / (most + normal)
        return _Term(share * normal, (share / scale) ** 2)


class _Pooled(NamedTuple):
    """For each entry: its pool's size and centre, and the centre's derivative in the entry."""

    size: Array
    centre: Array
    influence: Array


@pytree
class WeakPriors:
    """The `Hyperprior`s of the Q varied entries, each field (Q,). `counts` is 1 where one holds."""

    centre: Array
    scale: Array
    tail: Array
    is_scale: Array
    counts: Array
    pools: tuple[tuple[int, int], ...] = field(metadata=STATIC)  # ranges of entries
    sampled: bool = field(default=False, metadata=STATIC)

    @staticmethod
    def of(parameters: list[Parameter], varied: Varied, wanted: Array, dtype: Any) -> WeakPriors:
        """Those of the leaves `parameters`, on the entries that are `wanted`, (Q,)."""
        priors = [parameter.prior or _UNUSED for parameter in parameters]

        def flat(values: list[Any]) -> Array:
            pairs = zip(values, parameters, strict=True)
            return varied.chosen([v + 0 * p.start for v, p in pairs])

        centre, scale, tail = (
            flat([getattr(prior, name) for prior in priors]).astype(dtype)
            for name in ("centre", "scale", "tail")
        )
        counts = flat([p.prior is not None for p in parameters]) * wanted
        ranges = zip(varied.sizes, np.cumsum(varied.sizes).tolist(), priors, strict=True)
        pools = tuple((end - size, end) for size, end, p in ranges if p.pooled and size > 1)
        is_scale = flat([p.log for p in parameters]).astype(bool)
        return WeakPriors(centre, scale, tail, is_scale, counts.astype(dtype), pools)

    def log_ratio(self, values: Array) -> Array:
        """log(value / centre) for the scales, and 0 for the locations: (Q,) to (Q,)."""
        xp = namespace(self, values)
        ratio = values / xp.where(self.is_scale, self.centre, 1)
        return xp.log(xp.where(self.is_scale, xp.maximum(ratio, _TINY), 1))

    def _summed(self, values: Array) -> Array:
        """For each entry, the sum over those that count in its pool, which may be itself alone."""
        xp = namespace(self, values)
        for start, end in self.pools:
            inside = (np.arange(len(values)) >= start) & (np.arange(len(values)) < end)
            values = xp.where(inside, self.counts[start:end] @ values[start:end], values)
        return values

    def _pooled(self, z: Array) -> _Pooled:
        xp = namespace(self, z)
        size = xp.maximum(self._summed(0 * z + 1), 1)
        apart = (z - self._summed(z) / size) / _POOL_REACH
        closeness = 1 / (1 + apart**2)
        total = xp.maximum(self._summed(closeness**2), _TINY)
        share = closeness**2 / total
        centre = self._summed(share * z)
        bend = -4 * share * closeness * apart * (z - centre) / _POOL_REACH
        return _Pooled(size, centre, share + bend - self._summed(bend) / size)

    def _terms(self, values: Array) -> tuple[Array, _Pooled, _Term, _Term]:
        xp = namespace(self, values)
        z = xp.where(self.is_scale, self.log_ratio(values), values - self.centre)
        pooled = self._pooled(z)
        apart, cost = z - pooled.centre, xp.minimum(_POOL_COST_EACH * pooled.size, _POOL_COST_MOST)
        if self.sampled:
            tail, cost = (xp.maximum(t, _SAMPLED_TAIL) for t in (self.tail, cost))
            own = _Term.student(apart, _SAMPLED_SCALE, cost)
        else:
            tail, own = self.tail, _Term.bounded(apart, _POOL_SCALE, cost)
        return apart, pooled, _Term.student(pooled.centre, self.scale, tail), own

    def _rate(self, values: Array) -> Array:
        """The derivative of z in the values."""
        xp, floor = namespace(self, values), _TINY * self.centre
        safe = xp.where(self.is_scale, xp.maximum(values, floor), 1)
        return (~self.is_scale | (values > floor)) / safe

    def log_density(self, values: Array) -> Array:
        """Of z, up to a constant, at the entries' natural values, (Q,)."""
        return self.with_gradient(values)[0]

    def with_gradient(self, values: Array) -> tuple[Array, Array]:
        """`log_density`, and its gradient, (Q,)."""
        apart, (size, centre, influence), common, own = self._terms(values)
        pull = own.precision * apart
        slope = pull + influence * (common.precision * centre - self._summed(pull))
        value = -self.counts @ (common.penalty / size + own.penalty)
        return value, -self.counts * slope * self._rate(values)

    def precision(self, values: Array, slope: Array) -> Array:
        """Of the normal density that pulls as hard there, (Q, Q), in coordinates of this slope."""
        _, (size, _, influence), common, own = self._terms(values)
        xp, pool = namespace(self, values, slope), np.arange(len(values))
        for start, end in self.pools:
            pool[start:end] = start
        change = self.counts * self._rate(values) * slope
        mean = (pool[:, None] == pool[None]) * (change * influence)[None]
        apart = xp.diag(change) - mean
        weights = self.counts * common.precision / size, self.counts * own.precision
        return (mean.T * weights[0][None]) @ mean + (apart.T * weights[1][None]) @ apart
