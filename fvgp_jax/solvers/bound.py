"""Titsias's lower bound, log N(r; 0, Q + D) - ½ tr((K - Q) D⁻¹), and its closed-form gradient.

One pass over the rows gives the posterior of v. A second gives each row's error and, for the
gradient, pulls its slopes back through the kernel. Memory does not grow as N M.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, namespace
from fvgp_jax._base.pytrees import take
from fvgp_jax._base.tuning import SMOOTHER_KEPT
from fvgp_jax.model.prior import Prior
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.solvers import closed_form, lapack
from fvgp_jax.solvers.closed_form import Moving
from fvgp_jax.solvers.gaussian import JITTER, pull_diagonal
from fvgp_jax.solvers.projection import Basis, Chunks, Layout, Projection, gram_of, precision_of
from fvgp_jax.solvers.protocol import Sites, SystemOf
from fvgp_jax.solvers.smoothing import Smoothed, Smoother
from fvgp_jax.solvers.triangular import cholesky, inverse, with_diagonal

_LOG_TAU = math.log(2 * math.pi)


class Subset(NamedTuple):
    """The rows that the bound takes: the first `size` in an `order` of all of them, (N,)."""

    order: Array
    size: Array

    def others(self, layout: Layout, places: Array, real: Array) -> tuple[Array, Array]:
        """For a chunk of places in the order: their rows, and which count and are not inducing."""
        numbers = self.order[places]
        return numbers, real & (places < self.size) & (layout.ranks[numbers] == 0)


class _Block(NamedTuple):
    """Some rows: K_fu, the diagonal of K, d and r. Where a row does not count, d is infinite."""

    cross: Array
    variance: Array
    noise: Array
    residual: Array

    @staticmethod
    def of(prior: Prior, sites: Sites, residual: Array, counts: Array, inducing: Array) -> _Block:
        xp, counts = namespace(residual, counts), counts & sites.valid
        own = xp.where(counts, sites.noise, math.inf), xp.where(counts, residual, 0)
        return _Block(*prior.cross(sites.points, inducing, len(inducing)), *own)

    @property
    def counts(self) -> Array:
        return self.noise != math.inf

    @property
    def precision(self) -> Array:
        return precision_of(self.variance, self.noise, self.counts)

    def pull_floor(self, slope: Array) -> tuple[Array, Array]:
        """From a slope in the floored noise, those in the diagonal of K and in d."""
        noise = namespace(self).where(self.counts, self.noise, 0)
        d_variance, d_noise = pull_diagonal(self.variance, noise, slope)
        return d_variance - slope, d_noise


# The block of a chunk, or without arguments that of the inducing points; and from slopes in that
# block to their share of the gradient.
type _Source = Callable[..., tuple[_Block, Callable[[_Block], PyTree]]]


def _bound(source: _Source, chunks: Chunks, count: Array, *, free: bool, gradient: bool) -> Any:
    """The slope in Q + D is ½ (w wᵀ - C⁻¹), with w = C⁻¹ r; the trace adds ½ P to that in Q."""
    own, pull_own = source()
    xp, basis = namespace(own), Basis.of(own.cross, own.variance, own.noise, free=free)

    @chunks.remembering(len(own.noise))
    def seen(*rows: Array) -> tuple[_Block, Array, Array, Any]:
        block, pull_back = source(*rows)
        return block, basis.whitened(block.cross), block.precision, pull_back

    def first_pass(*rows: Array) -> tuple[Array, Array, Array]:
        block, white, precision, _ = seen(*rows)
        lost = precision @ (block.variance - xp.einsum("ij,ij->i", white, white))
        logs = xp.sum(_LOG_TAU - xp.log(xp.where(block.counts, precision, 1)), where=block.counts)
        return gram_of(white, precision), (precision * block.residual) @ white, lost + logs

    gram, projected, terms = chunks.summed(first_pass, count)
    projection = Projection.of(basis, gram)
    mean, solved = projection.regress(projected, own.residual)
    # rᵀ C⁻¹ r as a sum of squares: Woodbury's difference would cancel where the noise is small.
    terms += mean @ mean + basis.noise @ solved**2 + projection.log_det()
    terms += own.counts.sum(dtype=terms.dtype) * _LOG_TAU
    weights = basis.weights(mean)
    to_cross = basis.weights(projection.explained()) if gradient else None

    def second_pass(*rows: Array) -> tuple[Array, PyTree]:
        block, white, precision, pull_back = seen(*rows)
        # K_fu times the weights would round otherwise than the first pass, which P magnifies.
        error = block.residual - white @ mean
        if to_cross is None:
            return precision @ error**2, None
        pulled = (to_cross.T @ white.T).T  # in the memory order of K_fu
        expected = error**2 + block.variance - xp.einsum("ij,ij->i", pulled, block.cross)
        d_variance, d_noise = block.pull_floor(precision * (precision * expected - 1) / 2)
        pulled += (weights[:, None] * error[None]).T
        pulled *= precision[:, None]
        slopes = _Block(pulled, d_variance - precision / 2, d_noise, -precision * error)
        return precision @ error**2, pull_back(slopes)

    def of_inducing_points() -> tuple[Array, PyTree]:
        root, rest = inverse(projection.last) * own.counts[:, None], weights - solved
        direct = (xp.outer(solved, solved) - root @ root.T) / 2
        slope = direct - (xp.outer(rest, rest) + projection.covariance(basis.whitening @ gram)) / 2
        slope, on_noise = slope * basis.used[:, None] * basis.used[None], direct.diagonal()
        d_variance, d_noise = own.pull_floor(on_noise)
        d_variance += slope.diagonal() + JITTER[slope.dtype] * (slope.diagonal() - on_noise)
        slopes = _Block(with_diagonal(slope, 0 * on_noise), d_variance, d_noise, -solved)
        return xp.zeros_like(terms), pull_own(slopes)

    squared_errors, slopes = chunks.summed(second_pass, count, *[of_inducing_points] * gradient)
    value = -(terms + squared_errors) / 2
    value = xp.where(xp.isfinite(value), value, -math.inf)
    return (value, slopes) if gradient else value


def compiled_bound(
    prior: Prior, layout: Layout, subset: Subset, rows: PyTree, system_of: SystemOf
) -> Array:
    """The bound for the inducing rows and a subset of the others; -inf on failure."""
    chunks = Chunks.of(prior, len(layout.ranks))
    rows, layout, subset = jax.tree.map(jnp.asarray, (rows, layout, subset))

    def system(numbers: Array) -> tuple[Sites, Array]:
        return system_of(prior, jax.tree.map(lambda leaf: leaf[numbers], rows))

    sites, residual = system(layout.numbers)
    inducing, free = layout.sites(prior, sites), layout.free is not None

    def build(*chunk: Array) -> tuple[_Block, _Block, Array]:
        """A caller takes one of the three, and the compiler drops the others."""
        (numbers, counts), points = subset.others(layout, *chunk), inducing.points
        own = _Block.of(prior, inducing, residual, layout.used, points)
        return own, _Block.of(prior, *system(numbers), counts, points), subset.size

    rules = partial(_value, chunks, free), partial(_with_gradient, chunks, free)
    return closed_form.differentiable(*rules, build, *chunks.rows(0))


def _value(chunks: Chunks, free: bool, build: Any) -> Array:
    def source(*rows: Array) -> Any:
        return build(*rows or chunks.rows(0))[bool(rows)], None

    return _bound(source, chunks, build(*chunks.rows(0))[2], free=free, gradient=False)


def _with_gradient(chunks: Chunks, free: bool, build: Any, moving: Moving) -> Any:
    def source(*rows: Array) -> Any:
        block, pull_back = jax.vjp(lambda m: build(m, *rows or chunks.rows(0))[bool(rows)], moving)
        return block, lambda slopes: pull_back(slopes)[0]

    return _bound(source, chunks, build(moving, *chunks.rows(0))[2], free=free, gradient=True)


def eager_bound(
    prior: Tiled, layout: Layout, subset: Subset, sites: Sites, residual: Array, *, gradient: bool
) -> Any:
    """The same for NumPy arrays; with `gradient`, what `log_density_and_gradient` returns."""
    inducing = layout.sites(prior, Sites(*(part[layout.numbers] for part in sites)))
    d_points, d_noise, d_residual = (np.zeros_like(part) for part in (*sites, residual))

    def source(*rows: Array) -> Any:
        numbers, counts = subset.others(layout, *rows) if rows else (layout.numbers, layout.used)
        own = Sites(*(part[numbers] for part in sites)) if rows else inducing

        def pull_back(slopes: _Block) -> tuple[Array, Array]:
            d_params, d_own, d_inducing = prior.pull_cross(own.points, inducing.points, *slopes[:2])
            counted = numbers[counts]  # no two blocks share a row that counts
            d_noise[counted], d_residual[counted] = slopes.noise[counts], slopes.residual[counts]
            if not rows:
                return d_params, d_inducing + d_own
            d_points[counted] = d_own[counts]
            return d_params, d_inducing

        return _Block.of(prior, own, residual[numbers], counts, inducing.points), pull_back

    chunks, free = Chunks.of(prior, len(residual)), layout.free is not None
    found = _bound(source, chunks, subset.size, free=free, gradient=gradient)
    if not gradient:
        return found
    value, (d_params, d_inducing) = found
    d_sites = Sites(d_points + layout.scattered(d_inducing.T), d_noise)
    if layout.free is None:
        return value, d_params, d_sites, d_residual
    through_features, d_free = prior.pull_points(layout.free, d_inducing)
    return value, d_params + through_features, d_sites, d_residual, d_free


def eager_smoother(prior: Tiled, layout: Layout, subset: Subset, sites: Sites) -> Smoother:
    """It keeps A if there is room. No noise is 0, so the inducing rows are rows like the others."""
    own, chunks = (
        layout.sites(prior, take(sites, layout.numbers)),
        Chunks.of(prior, len(sites.noise)),
    )
    cross = partial(prior.cross, points=own.points, width=len(own.points))
    basis, variance = (
        Basis.of(*cross(own.points), own.noise, free=layout.free is not None),
        0 * sites.finite_noise + 1,
    )

    is_kept = len(variance) * len(own.noise) <= SMOOTHER_KEPT

    @chunks.remembering(len(own.noise), SMOOTHER_KEPT)
    def seen(places: Array, real: Array) -> tuple[Array, Array, Array]:
        """A chunk's rows that count, their A, and the variance that it lacks."""
        rows = subset.order[places[real & (places < subset.size)]]
        rows = rows[sites.valid[rows]]
        if not len(rows):
            return rows, np.zeros((0, len(own.noise)), variance.dtype), variance[rows]
        matrix, variance[rows] = cross(sites.points[rows])
        white = basis.whitened(matrix)
        return rows, white, variance[rows] - np.einsum("ij,ij->i", white, white)

    def smoothed(noise: Array, residual: Array) -> Smoothed:
        precision, diagonal = 1 / (sites.noise + noise), 0 * noise

        def first_pass(*chunk: Array) -> tuple[Array, Array]:
            rows, white, lost = seen(*chunk)
            logs = precision[rows] @ lost - np.log(precision[rows]).sum()
            return gram_of(white, precision[rows]), logs

        def second_pass(*chunk: Array) -> None:
            rows, white, lost = seen(*chunk)
            lapack.multiply(np.asarray(root), white := np.array(white, order="F"))
            left = lost + np.einsum("ij,ij->i", white, white)
            diagonal[rows] = precision[rows] * (1 - precision[rows] * left)

        def solve(vector: Array) -> Array:
            def projected(*chunk: Array) -> Array:
                rows, white, _ = seen(*chunk)
                return (precision[rows] * vector[rows]) @ white

            def errors(*chunk: Array) -> None:
                rows, white, _ = seen(*chunk)
                solved[rows] = precision[rows] * (vector[rows] - white @ mean)

            mean, solved = root @ (chunks.summed(projected, subset.size) @ root), 0 * noise
            chunks.summed(errors, subset.size)
            return solved

        gram, logs = chunks.summed(first_pass, subset.size)
        root = inverse(cholesky(gram + np.eye(len(gram), dtype=gram.dtype)))
        chunks.summed(second_pass, subset.size)
        log_det = logs - 2 * np.log(root.diagonal()).sum()
        return Smoothed(log_det, solve(residual), diagonal, solve if is_kept else None)

    chunks.summed(lambda *chunk: len(seen(*chunk)), subset.size)  # which fills in the variance
    return Smoother(variance, smoothed)
