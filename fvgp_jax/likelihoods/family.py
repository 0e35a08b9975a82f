"""`Family`: a built-in likelihood, which knows the whole distribution of a new value."""

import functools
import operator
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

from fvgp_jax._base.arrays import Array, PyTree
from fvgp_jax.likelihoods import quadrature
from fvgp_jax.likelihoods.base import Likelihood
from fvgp_jax.parameters.trees import Params

_REACH, _HALVINGS = 40.0, 45  # of the bisection for a quantile, in asinh of its distance


class Family(Likelihood):
    """There is one of each, which is saved by its name. Where a method takes a `mean` and a `std`,
    f is normal with those.

    Attributes:
        discrete: Whether its values are whole numbers from 0.
        reads: The names of its parameters.
    """

    discrete: ClassVar[bool] = False
    reads: ClassVar[tuple[str, ...]] = ()

    def own(self, params: Params) -> Params:
        for name in self.reads:
            if not isinstance(params, dict) or isinstance(params.get(name, {}), dict):
                raise ValueError(f"{self.name} reads the number {name!r}. Add it to params.")
            if np.size(params[name]) != 1:
                raise ValueError(f"{name} has shape {np.shape(params[name])}. Pass one number.")
        return {name: params[name].reshape(()) for name in self.reads}

    def __call__(self, y: Array, f: Array, params: Params = None, **sizes: Array) -> Array:
        """log p(y | f), elementwise."""
        if unknown := sizes.keys() - {self.size}:
            raise TypeError(f"{self.name} takes no {min(unknown)}.")
        given = jnp.broadcast_arrays(y, f, next(iter(sizes.values()), 1))
        y, f, size = (part.astype(jnp.result_type(y, f, 1.0)) for part in given)
        return self.log_prob(y, f, size, params)

    def moments(self, mean: Array, std: Array, size: Array, params: Params) -> tuple[Array, Array]:
        """The mean and the variance of y."""
        raise NotImplementedError

    def log_threshold(self, y: Array, f: Array, size: Array, params: Params) -> Array:
        """Y ≤ y if f is below a threshold of the density -d P(Y ≤ y | f) / df.

        This is the log of that over p(y | f).
        """
        raise NotImplementedError

    def rate(self, f: Array) -> Array:
        """The inverse link: what is expected of y for a size of 1, elementwise."""
        return f

    def largest(self, size: Array) -> Array | float:
        """The largest value that y can have."""
        return np.inf

    def draw(self, key: Array, f: Array, size: Array, params: Params) -> Array:
        """A y for each entry of f, given sizes of the same shape."""
        raise NotImplementedError

    def log_marginal(self, y: Array, mean: Array, std: Array, size: Array, params: Params) -> Array:
        impossible = functools.reduce(operator.or_, self.impossible(y, size).values(), jnp.isinf(y))
        value = super().log_marginal(jnp.where(impossible, 0, y), mean, std, size, params)
        return jnp.where(jnp.isnan(y), y, jnp.where(impossible, -jnp.inf, value))

    def cdf(self, y: Array, mean: Array, std: Array, size: Array, params: Params) -> Array:
        """P(Y ≤ y)."""
        below, above = y < 0 if self.discrete else y == -jnp.inf, y >= self.largest(size)
        inside = jnp.where(below | above, 0, jnp.floor(y) if self.discrete else y)

        def density(f: Array) -> Array:
            return self.log_shape(inside, f, size, params) + self.log_threshold(
                inside, f, size, params
            )

        log_chance = quadrature.log_chance_below(
            density, mean, std, *self.peak(inside, size, params)
        )
        chance = jnp.minimum(jnp.exp(log_chance + self.log_constant(inside, size, params)), 1)
        return jnp.where(jnp.isnan(y), y, jnp.where(below, 0, jnp.where(above, 1, chance)))

    def quantile(self, q: Array, mean: Array, std: Array, size: Array, params: Params) -> Array:
        """The least y whose `cdf` reaches q."""
        given = mean, std, size, params
        fixed = jax.lax.stop_gradient((q, *given))

        def value(t: Array) -> Array:
            return jnp.floor(jnp.sinh(t)) if self.discrete else fixed[1] + fixed[2] * jnp.sinh(t)

        def halve(state: PyTree) -> PyTree:
            (low, high, count), middle = state, (state[0] + state[1]) / 2
            reaches = self.cdf(value(middle), *fixed[1:]) >= fixed[0]
            return jnp.where(reaches, low, middle), jnp.where(reaches, middle, high), count + 1

        def is_open(state: PyTree) -> Array:
            return (value(state[1]) - value(state[0]) > int(self.discrete)) & (state[2] < _HALVINGS)

        ends = 0 * fixed[1] + (-0.5 if self.discrete else -_REACH), 0 * fixed[1] + _REACH
        y = value(jax.lax.while_loop(is_open, halve, (*ends, jnp.zeros((), int)))[1])
        if not self.discrete:  # a Newton step of no length brings the derivatives
            excess = self.cdf(y, *given) - q
            density = jnp.exp(self.log_marginal(y, *fixed[1:]))
            y -= (excess - jax.lax.stop_gradient(excess)) / density
        least = 0 if self.discrete else -jnp.inf
        return jnp.where(q == 0, least, jnp.where(q == 1, self.largest(size), y))

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name


class _Identity(Family):
    """y is f, whose variance includes any Gaussian noise."""

    name = "identity"

    def draw(self, key: Array, f: Array, size: Array, params: Params) -> Array:
        return f

    def log_marginal(self, y: Array, mean: Array, std: Array, size: Array, params: Params) -> Array:
        return norm.logpdf(y, mean, std)

    def cdf(self, y: Array, mean: Array, std: Array, size: Array, params: Params) -> Array:
        return norm.cdf(y, mean, std)

    def quantile(self, q: Array, mean: Array, std: Array, size: Array, params: Params) -> Array:
        return norm.ppf(q, mean, std)


identity = _Identity()
