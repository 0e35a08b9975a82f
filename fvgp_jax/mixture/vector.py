"""`VectorMixture`: a predicted distribution of values with P coordinates."""

from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import STATIC, pytree, short_repr
from fvgp_jax.data import inputs
from fvgp_jax.data.tables import is_table
from fvgp_jax.mixture.distribution import (
    Mixture,
    choose_components,
    require_draws,
    require_index,
    size_of,
)


@pytree
class VectorMixture:
    """A mixture of P-dimensional Gaussians at each of M locations. A pytree.

    Attributes:
        weights: (M, K); each row sums to 1.
        component_means: (M, K, P).
        component_covariances: (M, K, P, P), with `component_uncertainty` on the diagonal.
        component_uncertainty: (M, K, P), the variances of the component means; None for none.
        names: Of the coordinates, if the values had any.
    """

    weights: Array
    component_means: Array
    component_covariances: Array
    component_uncertainty: Array | None = None
    names: tuple[Any, ...] = field(default=(), metadata=STATIC)

    def __repr__(self) -> str:
        def details() -> str:
            coordinates = list(self.names) or self.component_means.shape[-1]
            return f"{size_of(self.weights)}; coordinates: {coordinates}"

        return short_repr(self, self.weights, 3, details)

    def __getitem__(self, index: Any) -> VectorMixture:
        """The distributions at some of the locations."""
        require_index(index, self.weights)
        return jax.tree.map(lambda a: a[index], self)

    @property
    def mean(self) -> Array:
        """(M, P)."""
        return jnp.einsum("...k,...kp->...p", self.weights, self.component_means)

    @property
    def covariance(self) -> Array:
        """(M, P, P)."""
        deviation = self.component_means - self.mean[..., None, :]
        total = self.component_covariances + deviation[..., :, None] * deviation[..., None, :]
        return jnp.einsum("...k,...kpq->...pq", self.weights, total)

    def marginal(self, coordinate: int | str) -> Mixture:
        """The distribution of one coordinate, with its CDF, quantiles and scores."""
        if isinstance(coordinate, str):
            if coordinate not in self.names:
                raise ValueError(f"{coordinate!r} is none of the coordinates {list(self.names)}.")
            coordinate = self.names.index(coordinate)
        i = range(self.component_means.shape[-1])[coordinate]
        means, uncertainty = jax.tree.map(
            lambda a: a[..., i], (self.component_means, self.component_uncertainty)
        )
        return Mixture(self.weights, means, self.component_covariances[..., i, i], uncertainty)

    def log_prob(self, y: Any) -> Array:
        """The log density at y, which broadcasts against (M, P); the result against (M,)."""
        y = inputs.as_per_output(y, "y", self.names) if self.names and is_table(y) else y
        y, means = inputs.as_floats(y, "y", self.weights.dtype), self.component_means
        if y.shape[-1:] != means.shape[-1:]:
            raise ValueError(f"y has shape {y.shape}; its last axis must be {means.shape[-1]}.")
        return _log_prob(self, y)

    def sample(self, key: Array, count: int) -> Array:
        """Independent draws, (count, M, P)."""
        count = require_draws(count, self.component_covariances.size // self.weights.shape[-1])
        return _sample(self, inputs.as_key(key), count)


@jit
def _log_prob(mixture: VectorMixture, y: Array) -> Array:
    root = jnp.linalg.cholesky(mixture.component_covariances)
    log_scale = jnp.log(jnp.diagonal(root, axis1=-2, axis2=-1) * (2 * jnp.pi) ** 0.5).sum(axis=-1)
    with jax.numpy_rank_promotion("allow"):
        deviation = y[..., None, :] - mixture.component_means
        white = (jnp.linalg.inv(root) * deviation[..., None, :]).sum(axis=-1)
        return logsumexp(-(white**2).sum(axis=-1) / 2 - log_scale, b=mixture.weights, axis=-1)


@jit(static_argnames="count")
def _sample(mixture: VectorMixture, key: Array, count: int) -> Array:
    choice_key, normal_key = jax.random.split(key)
    chosen = choose_components(choice_key, mixture.weights, count)[..., None]
    mean = jnp.take_along_axis(mixture.component_means[None], chosen, axis=-2)[..., 0, :]
    roots = jnp.linalg.cholesky(mixture.component_covariances)
    root = jnp.take_along_axis(roots[None], chosen[..., None], axis=-3)[..., 0, :, :]
    return mean + (root @ jax.random.normal(normal_key, mean.shape, mean.dtype)[..., None])[..., 0]
