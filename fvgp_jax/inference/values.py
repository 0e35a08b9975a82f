"""`Values`: the distribution of new observations, given a normal one of the function."""

from collections.abc import Iterator
from dataclasses import field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array, namespace, on_host
from fvgp_jax._base.blocks import map_points
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.placement import placed_like
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax.data import inputs
from fvgp_jax.data.tables import is_table
from fvgp_jax.likelihoods.base import Likelihood
from fvgp_jax.likelihoods.family import Family, identity
from fvgp_jax.parameters.trees import Params

_NUMBERS = 2048  # about what one integral needs: ten arrays of its nodes


@pytree
class Values:
    """One distribution for each of M points. A pytree. Arguments broadcast against (M,).

    Like a `Prediction`, it unpacks into its mean and its variance.

    Attributes:
        latent_mean, latent_variance: Of f, with any Gaussian noise, (M,).
        size: The trials or the exposure, (M,).
    """

    likelihood: Likelihood = field(metadata=STATIC)
    params: Params
    latent_mean: Array
    latent_variance: Array
    size: Array

    def _family(self, asked: str) -> Family:
        if not isinstance(self.likelihood, Family):
            raise NotImplementedError(
                f"The {asked} of y does not follow from log p alone, which is all that is known of "
                f"{self.likelihood.name}. Use log_prob, or draw f with sample and y from that."
            )
        return self.likelihood

    def _each(self, method: str, *values: Array) -> Array:
        """A method of the likelihood for each entry, as (..., 1); or as (..., 2), for a pair."""
        dtype = inputs.require_precision(self.latent_mean.dtype)
        parts = on_host((*values, self.latent_mean, self.latent_variance, self.size))
        xp = namespace(parts)
        try:
            parts = xp.broadcast_arrays(*parts)
        except ValueError:
            raise ValueError(
                f"The shape {values[0].shape} does not fit distributions of the shape "
                f"{self.size.shape}. For T values at every point, pass a column, (T, 1)."
            ) from None
        rows = xp.stack(parts, axis=-1).reshape(-1, len(parts)).astype(dtype)
        function = partial(_of_rows, self.likelihood, method, self.params)
        result = on_host(map_points(function, rows, _NUMBERS, self.params))
        return result.reshape(*parts[0].shape, result.shape[1])

    def _read(self, y: Any) -> Array:
        """A data frame has a row for each point, though it has one column."""
        values = inputs.as_floats(y, "y")
        return values[:, 0] if is_table(y) and values.shape == (*self.size.shape, 1) else values

    def _one(self, method: str, *values: Array) -> Array:
        return placed_like(self._each(method, *values)[..., 0], self.latent_mean)

    def __iter__(self) -> Iterator[Array]:
        if self._family("mean or variance") is identity:
            return iter((self.latent_mean, self.latent_variance))
        moments = self._each("moments")
        return iter(placed_like((moments[..., 0], moments[..., 1]), self.latent_mean))

    @property
    def mean(self) -> Array:
        """(M,). For `bernoulli`, the chance of a 1."""
        return tuple(self)[0]

    @property
    def variance(self) -> Array:
        """(M,)."""
        return tuple(self)[1]

    @property
    def std(self) -> Array:
        """The standard deviation, (M,)."""
        return self.variance**0.5

    def log_prob(self, y: Any) -> Array:
        """The log density at y, or for counts the log of its chance; -inf where it cannot be."""
        return self._one("log_marginal", self._read(y))

    def cdf(self, y: Any) -> Array:
        """P(Y ≤ y)."""
        self._family("cdf")
        return self._one("cdf", self._read(y))

    def quantile(self, q: Any) -> Array:
        """The smallest y with `cdf(y)` ≥ q. A column of T levels, (T, 1), gives (T, M)."""
        self._family("quantile")
        return self._one("quantile", inputs.as_levels(q))

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The ends, each (M,), of the central interval that holds at least this share."""
        share = inputs.as_levels(level, "level")
        return self.quantile((1 - share) / 2), self.quantile((1 + share) / 2)

    def sample(self, key: Array, count: int) -> Array:
        """Draws, (count, M), which are independent between the points."""
        self._family("draw")
        inputs.require_precision(self.latent_mean.dtype)
        count = inputs.require_count(count, "count")
        call = f"Making {count:,} draws of each distribution"
        require_memory(8 * count * self.size.size, call, "Make fewer at a time, with new keys.")
        return _sample(self, inputs.as_key(key), count)


@jit(static_argnums=(0, 1))
def _of_rows(likelihood: Likelihood, method: str, params: Params, rows: Array) -> Array:
    def one(row: Array) -> Array:
        *values, mean, variance, size = row
        result = getattr(likelihood, method)(*values, mean, variance**0.5, size, params)
        return jnp.where(jnp.isnan(mean), mean, jnp.array(result, row.dtype, ndmin=1))

    return jax.vmap(one)(rows)


@jit(static_argnums=2)
def _sample(values: Values, key: Array, count: int) -> Array:
    (key, latent_key), shape = jax.random.split(key), (count, *values.size.shape)
    white = jax.random.normal(latent_key, shape, values.latent_mean.dtype)
    f = values.latent_mean[None] + values.latent_variance[None] ** 0.5 * white
    return values._family("draw").draw(key, f, jnp.broadcast_to(values.size, shape), values.params)
