"""`LowRank`: the factor of Q + diag(d), where Q is K projected on the inducing points."""

from dataclasses import field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax._base.tuning import FEW_POINTS
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.parameters.trees import Params
from fvgp_jax.parameters.varied import Varied
from fvgp_jax.solvers.gaussian import remaining_variance
from fvgp_jax.solvers.projection import Basis, Chunks, Layout, Projection, gram_of, precision_of
from fvgp_jax.solvers.protocol import Factor, Sensitivity, Sites
from fvgp_jax.solvers.triangular import inverse, whiten, with_diagonal


class Weights(NamedTuple):
    """C⁻¹ r, (N,); and the weights of the kernel at the inducing points in the mean, (M,)."""

    solved: Array
    inducing: Array


@pytree
class LowRank(Factor):
    """Its matrices are M × M. Each pass computes K_fu anew, so it keeps the model and the params.

    New points keep the variance that Q lacks, so far from the inducing points the prior returns.

    Attributes:
        inducing: The inducing points, (M, F).
        precision: P, (N,), which is 0 in the inducing rows.
        explained: That of the projection.
    """

    model: Model = field(metadata=STATIC)
    params: Params
    sites: Sites
    variance: Array
    layout: Layout
    inducing: Array
    precision: Array
    basis: Basis
    projection: Projection
    explained: Array
    has_centres: ClassVar[bool] = True

    @staticmethod
    def of(prior: Prior, sites: Sites, layout: Layout) -> LowRank:
        own = layout.sites(prior, Sites(*(part[layout.numbers] for part in sites)))
        layout = layout._replace(used=own.valid)
        cross = partial(prior.cross, points=own.points, width=len(own.points))
        basis = Basis.of(*cross(own.points), own.noise, free=layout.free is not None)
        chunks = Chunks.of(prior, len(sites.noise))
        variance = chunks.joined(lambda numbers, _: cross(sites.points[numbers])[1])
        precision = precision_of(variance, sites.noise, layout.ranks == 0)

        def gram(numbers: Array, real: Array) -> Array:
            white = basis.whitened(cross(sites.points[numbers])[0])
            return gram_of(white, real * precision[numbers])

        projection = Projection.of(basis, chunks.summed(gram))
        parts = layout, own.points, precision, basis, projection, projection.explained()
        return LowRank(prior.model, prior.params, sites, variance, *parts)

    @property
    def usable(self) -> Array:  # type: ignore[override]
        return namespace(self.precision).isfinite(self.projection.log_det())

    def _cross(self, prior: Prior, new: Array) -> tuple[Array, Array]:
        return prior.cross(new, self.inducing, len(self.inducing) * (len(new) > FEW_POINTS))

    def _whitened(self, cross: Array) -> tuple[Array, Array]:
        """A, and the variance that the data explain at its rows."""
        white = self.basis.whitened(cross)
        return white, (white @ self.explained * white).sum(axis=1)

    def _per_row(self, prior: Prior, function: Any) -> Array:
        """`function(K_fu)` for all sites, (N, ...)."""
        return Chunks.of(prior, len(self.precision)).joined(
            lambda numbers, _: function(self._cross(prior, self.sites.points[numbers])[0])
        )

    def _projected(self, prior: Prior, values: Array) -> Array:
        """valuesᵀ A: (N, K) to (K, M)."""

        def of_chunk(numbers: Array, real: Array) -> Array:
            cross = self._cross(prior, self.sites.points[numbers])[0]
            return (real[:, None] * values[numbers]).T @ self.basis.whitened(cross)

        return Chunks.of(prior, len(values)).summed(of_chunk)

    def _regress(
        self, prior: Prior, values: Array, start: Array | float = 0
    ) -> tuple[Array, Array]:
        """For values, (N, K), and a prior mean `start` of v, (K, M): C⁻¹ (values - A startᵀ), and
        the posterior mean of v.
        """
        values = namespace(values).where(self.sites.valid[:, None], values, 0)
        projected = self._projected(prior, self.precision[:, None] * values) + start
        mean, own = self.projection.regress(projected, self.layout.gathered(values))
        weights = self.basis.weights(mean)
        errors = values - self._per_row(prior, lambda cross: cross @ weights.T)
        return self.layout.scattered(own, self.precision[:, None] * errors), mean

    def solve(self, prior: Prior, vector: Array) -> Array:
        return self._regress(prior, vector[:, None])[0][:, 0]

    def absorb(self, residual: Array) -> tuple[Weights, None]:
        xp = namespace(self.precision, residual)
        prior = (Tiled if xp is np else Prior)(self.model, self.params)
        solved, mean = self._regress(prior, residual[:, None])
        return Weights(solved[:, 0], self.basis.weights(mean[0])), None

    def solved_residual(self, prior: Prior, weights: Weights) -> Array:
        return weights.solved

    def centres(self, x: Array) -> Array:
        return self.layout.inputs(x)

    def centre_weights(self, prior: Prior, weights: Weights) -> Array:
        return weights.inducing

    def correction(self, prior: Prior, at_centres: Array, errors: Array) -> Array:
        """The sites see the function through the inducing points alone."""
        own = self.basis.weights(at_centres @ self.basis.whitening)
        seen = self._per_row(prior, lambda cross: cross @ own) + errors
        return self.basis.weights(self._regress(prior, seen[:, None])[1][0])

    def _noise(self) -> Array:
        """1 / P; and 1 where that is 0."""
        return 1 / namespace(self.precision).where(self.precision != 0, self.precision, 1)

    def log_det(self, prior: Prior) -> Array:
        return self.projection.log_det() + namespace(self.precision).log(self._noise()).sum()

    def inverse_diagonal(self, prior: Prior) -> Array:
        def left(cross: Array) -> Array:
            white, explained = self._whitened(cross)
            return (white**2).sum(axis=1) - explained

        others = self.precision * (1 - self.precision * self._per_row(prior, left))
        own = (inverse(self.projection.last) ** 2).sum(axis=1) * self.layout.used
        return self.layout.scattered(own[None], others[:, None])[:, 0]

    def shift(self, prior: Prior, weights: Weights, new: Array) -> Array:
        return self._cross(prior, new)[0] @ weights.inducing

    def moments(
        self, prior: Prior, weights: Weights, new: Array, term: Prior | None = None
    ) -> tuple[Array, Array]:
        return self._moments(weights, *self._cross(term or prior, new))

    def _moments(self, weights: Weights, cross: Array, variance: Array) -> tuple[Array, Array]:
        return cross @ weights.inducing, remaining_variance(variance, self._whitened(cross)[1])

    def covariance(self, prior: Prior, new: Array) -> Array:
        cross, variance = self._cross(prior, new)
        white, explained = self._whitened(cross)
        matrix = prior.covariance(new, new) - white @ self.explained @ white.T
        return with_diagonal((matrix + matrix.T) / 2, remaining_variance(variance, explained))

    def sensitivity(self, prior: Prior, varied: Varied, x: Array, weights: Weights) -> Sensitivity:
        """With β the kernel's weights, ∂C w = s + A ηᵀ, where s = ∂K_fu β + ∂D w, and
        η = (wᵀ ∂K_fu - β ∂K_uu) U⁻¹. Solving with it is regressing s with the prior mean -η.
        """
        xp, layout, count = namespace(weights), self.layout, sum(varied.sizes)
        (solved, own), inducing, chunks = weights, layout.inputs(x), Chunks.of(prior, len(x))

        def along_rows(numbers: Array, _: Array) -> Array:
            return prior.cross_and_slopes(varied, x[numbers], inducing, own, solved[numbers])[2]

        def along_columns(columns: Array, weights: Array) -> Array:
            return prior.cross_and_slopes(varied, inducing, columns, weights, 0 * own)[2][:, count:]

        slopes = chunks.joined(along_rows) * self.sites.valid[:, None]
        moved = chunks.summed(
            lambda numbers, real: along_columns(x[numbers], real * solved[numbers])
        )
        moved = (moved - along_columns(inducing, own)).T @ self.basis.whitening
        moved = xp.vstack([xp.zeros_like(moved), moved])
        inverse_slopes, mean = self._regress(prior, slopes, -moved)

        # Sᵀ C⁻¹ S = Wᵀ (D + A Aᵀ) W for W = C⁻¹ S, which rounding cannot make indefinite.
        noise = layout.scattered(self.basis.noise[None], self._noise()[:, None])
        projected = mean + moved
        information = inverse_slopes.T @ (noise * inverse_slopes) + projected @ projected.T
        score, stretch = (solved @ slopes + moved @ (self.basis.upper @ own)).reshape(2, count)
        informations = information[:count, :count], information[count:, count:] / 2
        kept = self.basis.weights(mean).T
        return Sensitivity(slopes[:, :count], *informations, score, stretch, kept)

    def moments_and_slopes(
        self,
        prior: Prior,
        varied: Varied,
        x: Array,
        weights: Weights,
        kept: Any,
        new: Array,
        term: Prior | None = None,
    ) -> tuple[Array, Array, Array]:
        inducing, nothing = (self.centres(x), weights.inducing), np.zeros(len(new), new.dtype)
        cross, variance, slopes = (term or prior).cross_and_slopes(varied, new, *inducing, nothing)
        return *self._moments(weights, cross, variance), slopes - cross @ kept

    def colour(self, white: Array) -> Array:
        """The other rows first: I + V (I + Rᵀ)⁻¹ Vᵀ is a root of I + V Vᵀ, for V = √P A."""
        prior, (root, loadings, last) = Prior(self.model, self.params), self.projection
        raised, errors = (
            with_diagonal(root.copy(), root.diagonal() + 1),
            self._noise() ** 0.5 * white,
        )
        draw = whiten(raised, self._projected(prior, (self.precision * errors)[:, None]))
        weights = self.basis.weights(draw)
        others = errors[:, None] + self._per_row(prior, lambda cross: cross @ weights.T)
        own = draw @ raised.T @ loadings.T + self.layout.gathered(white[:, None]) @ last
        return self.layout.scattered(own, others)[:, 0]
