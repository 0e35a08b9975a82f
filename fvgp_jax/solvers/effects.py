"""Vecchia's low-rank part: the effects of `Groups` are exact, and neighbours serve the rest.

With the rows' groups Z and the effects' covariance UᵀU, C = Z UᵀU Zᵀ + C₀, where C₀ holds the rest
of the kernel and the noise. The effects are Uᵀ γ, and under the prior γ is standard normal.
"""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.devices import Devices
from fvgp_jax._base.pytrees import pytree
from fvgp_jax.model.prior import Prior
from fvgp_jax.parameters.varied import Varied
from fvgp_jax.solvers import composite
from fvgp_jax.solvers.chain import Chain
from fvgp_jax.solvers.cholesky import Cholesky
from fvgp_jax.solvers.closed_form import Moving, differentiable
from fvgp_jax.solvers.composite import Neighbors
from fvgp_jax.solvers.gaussian import floored_noise
from fvgp_jax.solvers.groups import Groups
from fvgp_jax.solvers.nearby import Nearby
from fvgp_jax.solvers.protocol import Factor, Sensitivity, Sites
from fvgp_jax.solvers.selection import gathered
from fvgp_jax.solvers.triangular import cholesky, inverse, whiten

Weights = tuple[Array, Array]  # the residual less the effects, (N,), and the mean of γ, (M,)


class _System(NamedTuple):
    """The rest of the kernel, its sites with the floored noise of the whole, and U, (M, M)."""

    rest: Prior
    plan: Any
    sites: Sites
    upper: Array
    residual: Array

    @staticmethod
    def of(prior: Prior, plan: Any, sites: Sites, residual: Array) -> _System:
        *priors, rest = plan.groups.split(prior)
        blocks = map(Cholesky.of, priors, plan.groups.sites(sites), strict=True)
        upper = jax.scipy.linalg.block_diag(*(block.upper for block in blocks))
        noise = floored_noise(prior.variance(sites.points), sites.finite_noise)
        floored = Sites(sites.points, jnp.where(sites.valid, noise, jnp.inf))
        return _System(rest, plan, floored, upper, residual)

    def expected(self, devices: Devices, effects: Array, uncertain: Array) -> Array:
        left = self.residual - self.plan.groups.spread(effects)
        return composite.log_density(self.rest, self.plan, self.sites, left, devices, uncertain)

    def posterior(self, devices: Devices) -> tuple[Array, Array]:
        """The mean of γ, (M,), and a triangular root of its covariance, (M, M).

        They need Zᵀ C₀⁻¹ residual and Zᵀ C₀⁻¹ Z, which are slopes of the `expected` log density.
        """
        upper, zeros = self.upper, jnp.zeros_like(self.upper)
        score, slope = jax.grad(partial(self.expected, devices), (0, 1))(zeros[0], zeros)
        root = inverse(
            cholesky(jnp.eye(len(upper), dtype=upper.dtype) - 2 * upper @ slope @ upper.T)
        )
        return root @ (upper @ score @ root), root

    def bound(self, devices: Devices, mean: Array, root: Array) -> Array:
        """The variational bound for a Gaussian γ. At the `posterior` it is the log density."""
        divergence = (mean @ mean + jnp.sum(root**2) - len(mean)) / 2 - _log_det(root)
        spread = root.T @ self.upper
        return self.expected(devices, mean @ self.upper, spread.T @ spread) - divergence


def _log_det(triangular: Array) -> Array:
    return jnp.log(triangular.diagonal()).sum()


def log_density(
    prior: Prior, plan: Neighbors, sites: Sites, residual: Array, devices: Devices
) -> Array:
    """The bound is highest at the posterior, so its gradient need not follow that."""

    def value(build: Callable[[], _System]) -> Array:
        return (system := build()).bound(devices, *system.posterior(devices))

    def with_gradient(build: Callable[..., _System], moving: Moving) -> tuple[Array, Moving]:
        best = build(moving).posterior(devices)
        return jax.value_and_grad(lambda moved: build(moved).bound(devices, *best))(moving)

    return differentiable(value, with_gradient, partial(_System.of, prior, plan, sites, residual))


@pytree
class Grouped(Factor):
    """By Woodbury's identity, from the factor of C₀, `local`; U; and a `root` of γ's covariance."""

    sites: Sites
    variance: Array
    groups: Groups
    local: Nearby
    upper: Array
    root: Array
    simulates: ClassVar[bool] = True

    @staticmethod
    def of(prior: Prior, plan: Any, sites: Sites, count: int) -> Grouped:
        system = _System.of(prior, plan, sites, jnp.zeros_like(sites.noise))
        local = Nearby.of(system.rest, system.sites, count).planned(system.rest, plan)
        root, variance = system.posterior(None)[1], prior.variance(sites.points)
        return Grouped(sites, variance, plan.groups, local, system.upper, root)

    @property
    def usable(self) -> Array:  # type: ignore[override]
        return self.local.usable & jnp.isfinite(self.root).all()

    def _rest(self, prior: Prior, term: Prior | None = None) -> Prior:
        return self.groups.split(prior, term)[-1]

    def _white(self, solved: Array) -> Array:
        """From C₀⁻¹ residual, (N,), to root⁻¹ times the mean of γ."""
        return self.upper @ self.groups.totals(solved) @ self.root

    def _weights(self, residual: Array) -> Weights:
        mean = self.root @ self._white(self.local.solved(residual))
        return residual - self.groups.spread(mean @ self.upper), mean

    def absorb(self, residual: Array) -> tuple[Weights, Array]:
        left, mean = self._weights(residual)
        local: Any = self.local.absorb(left)[1]
        return (left, mean), local - mean @ mean / 2 + _log_det(self.root)

    def solved_residual(self, prior: Prior, weights: Weights) -> Array:
        return self.local.solved(weights[0])

    def solve(self, prior: Prior, vector: Array) -> Array:
        return self.solved_residual(prior, self._weights(vector))

    def log_det(self, prior: Prior) -> Array:
        return self.local.log_det(prior) - 2 * _log_det(self.root)

    def inverse_diagonal(self, prior: Prior) -> Array:
        def less(diagonal: Array, effects: Array) -> tuple[Array, None]:
            return diagonal - self.local.solved(self.groups.spread(effects)) ** 2, None

        return jax.lax.scan(less, self.local.inverse_diagonal(prior), self.root.T @ self.upper)[0]

    def _groups_of(self, numbers: Array) -> Array:
        """Those of some of the `local` cells: (width, T)."""
        return self.groups.numbers[gathered(self.local.cells.source, numbers)]

    def _at(
        self, prior: Prior, mean: Array, new: Array, term: Prior | None
    ) -> tuple[Array, Array, Array]:
        """What the effects add to the `local` moments; and the error's loadings on root⁻¹ γ.

        The local kriging takes its sites' effects as known, and so passes on their errors.
        """
        groups, size = self.groups, len(mean)
        *priors, rest = groups.split(prior, term)
        crosses, variances = [], []
        for own, sites in zip(priors, groups.sites(self.sites), strict=True):
            cross, variance = own.cross(new, sites.points)
            crosses.append(jnp.where(sites.valid[None], cross, 0))
            variances.append(variance)
        white = whiten(self.upper, jnp.hstack(crosses))

        def passed_on(weights: Array, numbers: Array) -> Array:
            return jnp.zeros(size, new.dtype).at[self._groups_of(numbers)].add(weights[:, None])

        used = self.local.kriged(self._rest(prior), passed_on, new, rest)
        loadings = (white - used @ self.upper.T) @ self.root
        unseen = jnp.maximum(sum(variances) - (white**2).sum(axis=1), 0)
        return white @ mean, unseen + (loadings**2).sum(axis=1), loadings

    def moments(
        self, prior: Prior, weights: Weights, new: Array, term: Prior | None = None
    ) -> tuple[Array, Array]:
        shift, variance = self.local.moments(
            self._rest(prior), weights[0], new, self._rest(prior, term)
        )
        added = self._at(prior, weights[1], new, term)
        return shift + added[0], variance + added[1]

    def sensitivity(self, prior: Prior, varied: Varied, x: Array, weights: Weights) -> Sensitivity:
        """The effects follow the mean. That they follow the covariance too is left out: where many
        rows have one, it hardly does, and where few do, the many groups fix its variance.
        """
        found = self.local.sensitivity(self._rest(prior), varied, x, weights[0])
        kept = self.local.solved_columns(found.trend, self._white)
        return found._replace(mean_information=found.mean_information - kept @ kept.T, kept=kept.T)

    def moments_and_slopes(
        self,
        prior: Prior,
        varied: Varied,
        x: Array,
        weights: Weights,
        kept: Array,
        new: Array,
        term: Prior | None = None,
    ) -> tuple[Array, Array, Array]:
        shift, variance, slopes = self.local.moments_and_slopes(
            self._rest(prior), varied, x, weights[0], None, new, self._rest(prior, term)
        )
        added = self._at(prior, weights[1], prior.points(new), term)
        slopes = jnp.asarray(slopes).at[:, : kept.shape[1]].add(-added[2] @ kept)
        return shift + added[0], variance + added[1], slopes

    def _chains(
        self, prior: Prior, new: Array, residual: Array, effects: Array, errors: Array
    ) -> Iterator[Chain]:
        """Given effects + errors, (M,) and (M, S), each part of the kernel has a `chain`."""
        groups, (*priors, rest) = self.groups, self.groups.split(prior)
        pooled = self.local.cells.pooled(residual)

        def left(numbers: Array) -> Array:
            return gathered(pooled, numbers)[:, None] - errors[self._groups_of(numbers)].sum(axis=1)

        yield self.local.chain(rest, left, new)
        values = groups.parts(effects[:, None] + errors)
        for own, columns, sites, known in zip(
            priors, groups.columns, groups.sites(self.sites), values, strict=True
        ):
            seen = jnp.where(np.isin(np.arange(new.shape[1]), columns)[None], new, 0)
            yield Nearby.of(own, sites, self.local.count).chain(own, partial(gathered, known), seen)

    def simulate(
        self, prior: Prior, weights: Weights, new: Array, white: Array, key: Array
    ) -> Array:
        (left, mean), (key, others) = weights, jax.random.split(key)
        errors = jax.random.normal(key, (len(mean), white.shape[1]), new.dtype)
        more = jax.random.normal(others, (len(self.groups.sizes), *white.shape), new.dtype)
        chains = self._chains(
            prior, new, left, mean @ self.upper, self.upper.T @ self.root @ errors
        )
        return reduce(jnp.add, map(Chain.draws, chains, (white, *more), strict=True))

    def covariance(self, prior: Prior, new: Array) -> Array:
        zeros = jnp.zeros_like(self.variance), jnp.zeros_like(self.root[0])
        chains = list(self._chains(prior, new, *zeros, self.upper.T @ self.root))
        loadings = reduce(jnp.add, (chain.draws(0) for chain in chains))
        return sum((chain.covariance() for chain in chains), loadings @ loadings.T)

    def colour(self, white: Array) -> Array:
        return self.local.colour(white)
