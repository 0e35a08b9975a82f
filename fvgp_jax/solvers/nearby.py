"""`Nearby`: the factor of the Vecchia solver, and all that it answers."""

from collections.abc import Callable
from dataclasses import field, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax.model.prior import Prior
from fvgp_jax.parameters.varied import Varied
from fvgp_jax.solvers import conditionals, selection
from fvgp_jax.solvers.cells import cell_levels, cell_offsets
from fvgp_jax.solvers.chain import Chain
from fvgp_jax.solvers.cholesky import Cholesky
from fvgp_jax.solvers.composite import Neighbors, innovation, innovations_log_density
from fvgp_jax.solvers.gaussian import jitter, remaining_variance
from fvgp_jax.solvers.metric import Metric, measured
from fvgp_jax.solvers.protocol import Factor, Sensitivity, Sites
from fvgp_jax.solvers.repeats import Repeats
from fvgp_jax.solvers.selection import gathered, map_sets, masked, prediction_width
from fvgp_jax.solvers.strips import System
from fvgp_jax.solvers.triangular import unwhiten, whiten

_UNPLANNED: Any = None

# The allowance for a fit shrinks as 1 / N. Beyond so many sites it needs no more than a sample of
# the conditionals, and the first few sites of a prediction.
_SAMPLED_FROM = 2048


@pytree
class Nearby(Factor):
    """A prediction is kriging on near `cells`, whose sites are `coarse`. It needs no plan.

    The rest follows from the plan's `repeats` and `sets`. Each set has a sparse vector u, its row
    of `innovations`, and for the merged sites C⁻¹ = Σ u uᵀ. Without a plan all three are None.
    """

    count: int = field(metadata=STATIC)
    sites: Sites
    variance: Array
    usable: Array
    metric: Metric
    cells: Repeats
    coarse: Sites
    repeats: Repeats = _UNPLANNED
    sets: Array = _UNPLANNED
    innovations: Array = _UNPLANNED
    simulates: ClassVar[bool] = True

    @staticmethod
    def of(prior: Prior, sites: Sites, count: int) -> Nearby:
        variance, metric = (
            prior.variance(sites.points),
            measured(prior, sites.points, sites.valid)[0],
        )
        usable = jnp.isfinite(jitter(variance, sites)) & jnp.isfinite(sites.points).all()
        levels = cell_levels(sites, variance)
        offsets = cell_offsets(prior, sites, metric, count, levels)
        cells = Repeats.of(prior, sites, offsets)
        return Nearby(count, sites, variance, usable, metric, cells, cells.merged(sites))

    def planned(self, prior: Prior, plan: Neighbors) -> Nearby:
        repeats = Repeats.of(prior, self.sites, plan.offsets)
        merged = repeats.merged(self.sites)

        def one(numbers: Array) -> Array:
            return innovation(prior, gathered(merged, numbers), numbers)

        innovations = map_sets(one, merged.points.shape[1], plan.sets)
        return replace(self, repeats=repeats, sets=plan.sets, innovations=innovations)

    def _over_sets(self, add: Callable[[jax.Array, Array, Array], Array], size: int) -> Array:
        """A sum over the columns of `sets` and `innovations`, so that neither is copied."""

        def step(j: Array, total: jax.Array) -> Array:
            return add(total, jnp.asarray(self.sets)[:, j], jnp.asarray(self.innovations)[:, j])

        return jax.lax.fori_loop(0, self.count + 1, step, jnp.zeros(size, self.variance.dtype))

    def _whitened(self, values: Array) -> Array:
        """u · the sites' means of values, (N,), for each conditional."""
        means = self.repeats.pooled(values)
        return self._over_sets(lambda total, at, u: total + u * gathered(means, at), len(means))

    def _scattered(self, term: Callable[[Array], Array]) -> Array:
        """Σ term(u) over the conditionals, for each row's site, times the row's share in it."""
        totals = self._over_sets(lambda total, at, u: total.at[at].add(term(u)), len(self.sets) + 1)
        return self.repeats.spread(totals[1:])

    @jit
    def solved(self, vector: Array) -> Array:
        between = self._scattered(partial(jnp.multiply, self._whitened(vector)))
        return between + self.repeats.deviations(vector) / self.repeats.noise

    def solve(self, prior: Prior, vector: Array) -> Array:
        return self.solved(vector)

    def solved_columns(self, columns: Array, then: Callable[[Array], Array]) -> Array:
        """`then(C⁻¹ column)` for each of the columns, (N, Q), of which most are zero."""

        def one(column: Array) -> Array:
            return then(jax.lax.cond(column.any(), self.solved, jnp.zeros_like, column))

        return jax.lax.map(one, columns.T)

    def log_det(self, prior: Prior) -> Array:
        last = self.innovations[:, -1]
        return self.repeats.log_det().sum() - 2 * jnp.log(jnp.where(last == 0, 1, last)).sum()

    def inverse_diagonal(self, prior: Prior) -> Array:
        repeats = self.repeats
        return repeats.share * self._scattered(jnp.square) + repeats.freedom / repeats.noise

    def absorb(self, residual: Array) -> tuple[Array, Array | None]:
        if self.sets is None:
            return residual, None
        between = innovations_log_density(self._whitened(residual), self.innovations)
        return residual, between + self.repeats.log_density(residual).sum()

    def moments(
        self, prior: Prior, weights: Array, new: Array, term: Prior | None = None
    ) -> tuple[Array, Array]:
        residual = self.cells.pooled(weights)

        def one(numbers: Array, point: Array) -> tuple[Array, Array]:
            near = masked(gathered(self.coarse, numbers), numbers)
            return _krige(prior, near, gathered(residual, numbers), point, term)[:2]

        return self._at(one, new, self._around(prior, new), new)

    def kriged(
        self, prior: Prior, use: Callable[[Array, Array], Array], new: Array, term: Prior
    ) -> Array:
        """`use(the weights in its mean, the numbers of their cells)` for each of the new points."""

        def one(numbers: Array, point: Array) -> Array:
            near = masked(gathered(self.coarse, numbers), numbers)
            return use(_weighted(prior, near, point, term)[0], numbers)

        return self._at(one, new, self._around(prior, new), new)

    def _around(self, prior: Prior, new: Array) -> Array:
        width = min(prediction_width(self.count), len(self.variance))
        return selection.around(prior, self.coarse, self.metric, new, min(self.count, width), width)

    def _at[T](self, one: Callable[..., T], new: Array, sets: Array, rows: Array) -> T:
        """`one(its set, its row)` for each of the new points; NaN if that is, or the factor."""
        answers = map_sets(one, new.shape[1], sets, rows)
        failed = jnp.where(self.usable & jnp.isfinite(new).all(axis=1), 0, jnp.nan)
        return jax.tree.map(lambda answer: jax.vmap(jnp.add)(answer, failed), answers)

    def sensitivity(self, prior: Prior, varied: Varied, x: Array, weights: Array) -> Sensitivity:
        """A conditional N(μ, v) has the information ∂μ ∂μᵀ / v + ½ ∂log v ∂log vᵀ.

        With its innovation u and the others' weights a, a change of the covariance gives
        ∂μ / √v = aᵀ ∂C u and ∂log v = uᵀ ∂C u. The deviations of repeats add to that of the noise.
        """
        repeats, solved = self.repeats, self.solved(weights)
        merged = repeats.merged(self.sites)
        of_sites = repeats.pooled(weights), x[repeats.source], repeats.pooled(repeats.share)

        def one(numbers: Array) -> tuple[Array, Array, Array]:
            near, (residual, rows, noise_share) = gathered((merged, of_sites), numbers)
            system = System.of(prior, masked(near, numbers), residual, whole=True)
            u, a, z = conditionals.innovation(system)
            slopes = prior.cross_and_slopes(varied, rows, rows, u, noise_share * u)[2]
            along = jnp.split(slopes, 2, axis=1)[1]
            return z, a @ along, u @ along

        sample, stands_for = _sample(self.sets)
        z, shift, spread = map_sets(one, x.shape[1], sample)
        stands_for = stands_for.astype(z.dtype)
        information = (stands_for[None] * shift.T) @ shift + (
            stands_for[None] * spread.T
        ) @ spread / 2
        stretch = 2 * (stands_for * z) @ shift + (stands_for * z**2) @ spread

        trend, noise = (part * self.sites.valid[:, None] for part in _slopes(prior, varied, x))
        relative, within = noise / repeats.noise[:, None], repeats.deviations(weights)
        information += (repeats.freedom[None] * relative.T) @ relative / 2
        stretch += (within * (2 * solved - within / repeats.noise)) @ relative
        of_mean = self.solved_columns(trend, partial(jnp.matmul, trend.T))
        return Sensitivity(trend, of_mean, information, solved @ trend, stretch, None)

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
        """With the kriging weights a and w = C⁻¹ r, the mean's slope is ∂k w - aᵀ ∂C w."""
        cells, residual = self.cells, self.cells.pooled(weights)
        within = cells.pooled(cells.deviations(weights) / cells.noise)
        of_sites = x[cells.source], cells.pooled(cells.share), within
        first = slice(self.count if len(x) > _SAMPLED_FROM else None)

        def one(numbers: Array, row: Array) -> tuple[Array, Array, Array]:
            near, point = masked(gathered(self.coarse, numbers), numbers), prior.points(row[None])
            *moments, upper, white = _krige(
                prior, near, gathered(residual, numbers), point[0], term
            )
            a, w = unwhiten(upper[first, first], white[:, first])
            rows, noise_share, own = gathered(of_sites, numbers[first])
            both, own = jnp.vstack([row[None], rows]), jnp.r_[0, noise_share * w + own]
            slopes = prior.cross_and_slopes(varied, both, rows, w, own)[2]
            direct = (
                term.cross_and_slopes(varied, both[:1], rows, w, own[:1])[2] if term else slopes
            )
            return moments[0], moments[1], direct[0] - a @ slopes[1:]

        points = prior.points(new)
        return self._at(one, points, self._around(prior, points), new)

    def chain(self, prior: Prior, residuals: Callable[[Array], Array], new: Array) -> Chain:
        """The new points in sequence, each given the data around it and a few of those before it.

        `residuals` takes the numbers of some cells, (width,), and returns (width, S).
        """
        offsets = selection.repeat_offsets(new, jnp.ones(len(new), bool))
        unseen = Sites(new, selection.noise_free(offsets == 0, new.dtype))
        count, size = min(self.count, len(new)), len(self.variance)
        sequence = selection.in_sequence(prior, unseen, self.metric, count)
        sites = Sites(*map(jnp.concatenate, zip(self.coarse, unseen, strict=True)))
        earlier = (
            jnp.zeros((len(new) + 1, count), sequence.dtype)
            .at[sequence[:, -1]]
            .set(sequence[:, :-1])[1:]
        )
        sets = jnp.hstack([self._around(prior, new), jnp.where(earlier > 0, earlier + size, 0)])

        def one(numbers: Array, point: Array) -> tuple[Array, Array, Array]:
            weights, variance = _weighted(prior, masked(gathered(sites, numbers), numbers), point)
            return weights[:-count] @ residuals(numbers[:-count]), variance, weights[-count:]

        shift, variance, links = self._at(one, new, sets, new)
        return Chain(shift, variance, sequence, links, offsets)

    def simulate(self, prior: Prior, weights: Array, new: Array, white: Array, key: Array) -> Array:
        residuals = partial(gathered, self.cells.pooled(weights)[:, None])
        return self.chain(prior, residuals, new).draws(white)

    def covariance(self, prior: Prior, new: Array) -> Array:
        return self.chain(prior, lambda numbers: 0 * numbers[:, None], new).covariance()

    def colour(self, white: Array) -> Array:
        raise NotImplementedError("Drawing from the prior needs the exact solver, not Vecchia.")


def _krige(
    prior: Prior, near: Sites, residual: Array, point: Array, term: Prior | None = None
) -> tuple[Array, Array, Array, Array]:
    """At one point, (F,): `moments`, the sites' U, and the whitened covariance and residual."""
    upper = Cholesky.of(prior, near).upper
    cross, variance = (term or prior).cross(point[None], near.points)
    white = whiten(upper, jnp.where(near.valid[None], jnp.stack([cross[0], residual]), 0))
    return white[0] @ white[1], remaining_variance(variance[0], white[0] @ white[0]), upper, white


def _weighted(
    prior: Prior, near: Sites, point: Array, term: Prior | None = None
) -> tuple[Array, Array]:
    """At one point, the sites' weights in its mean; and its variance."""
    _, variance, upper, white = _krige(prior, near, jnp.zeros_like(near.noise), point, term)
    return unwhiten(upper, white[0]), variance


def _sample(sets: Array) -> tuple[Array, Array]:
    """Some of the sets, and how many each stands for. The first span the region, so all count."""
    if len(sets) <= _SAMPLED_FROM:
        return sets, np.ones(len(sets))
    half, places = _SAMPLED_FROM // 2, jnp.arange(_SAMPLED_FROM)
    stride = jnp.maximum(jnp.count_nonzero(sets[:, -1]) / half - 1, 1)
    rows = jnp.where(places < half, places, half + (places - half) * stride)
    return sets[rows.astype(sets.dtype)], jnp.where(places < half, 1, stride)


def _slopes(prior: Prior, varied: Varied, x: Array) -> tuple[Array, Array]:
    """Of the mean and of the noise at x, (N, D), per `varied.units`: each (N, Q)."""

    def at(change: Array) -> tuple[Array, Array]:
        moved = prior.moved(varied, change)
        return moved.mean(x), moved.noise(x)

    return jax.jacfwd(at)(jnp.zeros(sum(varied.sizes), x.dtype))
