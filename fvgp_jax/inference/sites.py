"""Gaussian sites: one for each row, which stands in for its likelihood.

The prior times the sites is the posterior of a regression on made-up values with made-up noise,
which every solver can do. Here is what the likelihood says of each row.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_eager, namespace, on_host
from fvgp_jax._base.blocks import map_blocks
from fvgp_jax._base.padding import pad_rows
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import take
from fvgp_jax._base.tuning import ROW_BLOCKS, for_size
from fvgp_jax.data.data import Data
from fvgp_jax.likelihoods import quadrature
from fvgp_jax.likelihoods.base import Likelihood, as_likelihood
from fvgp_jax.model.prior import Prior
from fvgp_jax.parameters.trees import Params

_FIRST_NOISE = 0.2  # of the prior variance, so that no outlier is followed before it shows as one


class Approximation(NamedTuple):
    """A normal distribution that stands for the posterior of f.

    Attributes:
        precision, slope: Of each site, (N,); the second is that of its log, at the mean.
        mean, variance: Of f, (N,). The variance is 0 in rows that do not count.
        bound: The lower bound on the log marginal likelihood; -inf on failure.
    """

    precision: Array
    slope: Array
    mean: Array
    variance: Array
    bound: Array

    @staticmethod
    def nothing(data: Data) -> Approximation:
        """A start that knows nothing."""
        zeros = np.zeros(data.y.shape, data.y.dtype)
        return Approximation(zeros, zeros, zeros, zeros, np.full((), -np.inf, zeros.dtype))

    def padded(self, size: int) -> Approximation:
        rows = (pad_rows(part, size, repeat=True) for part in self[:-1])
        return Approximation._make((*rows, self.bound))

    def regression(self, data: Data) -> Data:
        """The data whose Gaussian posterior this is."""
        noise = 1 / self.precision
        y, noise = self.mean + noise * self.slope, noise + on_host(data.noise_variance)
        return data.unchecked(y=y, noise_variance=noise, trials=None, exposure=None)


def gaussian(prior: Prior) -> Prior:
    """The same prior without its likelihood, for the `regression`."""
    return type(prior)(replace(prior.model, likelihood=None), prior.params)


class Observed(NamedTuple):
    """What the likelihood reads of each row, (N,). Masked rows repeat a valid one."""

    y: Array
    size: Array

    @staticmethod
    def of(data: Data) -> Observed:
        data = on_host(data.plain())
        xp, parts = namespace(data), (data.y, data.size)
        first = xp.argmax(data.valid)
        return Observed(*(xp.where(data.valid, part, xp.asarray(part)[first]) for part in parts))


def _per_row[T](function: Callable[..., T]) -> Callable[..., T]:
    """From a function of one row, one of a prior and all rows. If eager, it compiles one block."""

    @jit(static_argnums=0)
    def of_rows(likelihood: Likelihood, params: Params, rows: PyTree) -> T:
        return jax.vmap(partial(function, likelihood, params))(*rows)

    def call(prior: Prior, *rows: PyTree) -> T:
        likelihood = as_likelihood(prior.model.likelihood)
        own = partial(of_rows, likelihood, likelihood.own(prior.params))
        if not is_eager():
            return own(rows)
        return map_blocks(own, rows, for_size(ROW_BLOCKS, len(rows[-1])), traced=False)

    return call


@_per_row
def expectations(
    likelihood: Likelihood, params: Params, row: Observed, mean: Array, variance: Array
) -> tuple[Array, Array, Array]:
    """The expected `log_shape`, and the precision and the slope of the site that it asks for."""
    expected = partial(likelihood.expected, row.y, size=row.size, params=params)
    value, (slope, d_variance) = jax.value_and_grad(expected, (0, 1))(mean, variance)
    return value, -2 * d_variance, slope


@_per_row
def tilted_moments(
    likelihood: Likelihood, params: Params, row: Observed, mean: Array, variance: Array
) -> tuple[Array, Array]:
    """How far the likelihood moves the mean of a normal f, and what variance it leaves."""
    shape = partial(likelihood.log_shape, row.y, size=row.size, params=params)
    peak = likelihood.peak(row.y, row.size, params)
    return quadrature.tilted_moments(shape, mean, variance**0.5, *peak)


@_per_row
def first_sites(
    likelihood: Likelihood, params: Params, row: Observed, mean: Array, variance: Array
) -> tuple[Array, Array]:
    """For the prior's moments, a precision and a centre: the peak, unless the mean is likelier."""
    centre, width = likelihood.peak(row.y, row.size, params)
    at_centre, at_mean = (likelihood.log_shape(row.y, f, row.size, params) for f in (centre, mean))
    stays = at_mean > at_centre - (centre - mean) ** 2 / (2 * variance)
    noise = width**2 + _FIRST_NOISE * variance * (not likelihood.log_concave)
    return 1 / noise, jnp.where(stays, mean, centre)


@_per_row
def constants(likelihood: Likelihood, params: Params, row: Observed, mean: Array) -> Array:
    """What the `expectations` lack of the expected log likelihood."""
    return likelihood.log_constant(row.y, row.size, params) + jnp.zeros_like(mean)


def _total(
    params: Params, likelihood: Likelihood, rows: Observed, mean: Array, variance: Array
) -> Array:
    def of_row(row: Observed, mean: Array, variance: Array) -> Array:
        shape = likelihood.expected(row.y, mean, variance, row.size, own)
        return shape + likelihood.log_constant(row.y, row.size, own)

    own, counts = likelihood.own(params), variance > 0
    return jnp.sum(jax.vmap(of_row)(rows, mean, jnp.where(counts, variance, 1)), where=counts)


_gradient = jit(jax.grad(_total), static_argnums=1)


def expected_total(prior: Prior, data: Data, found: Approximation) -> Array:
    """The part of the bound that the likelihood's parameters enter, with f held as it was found."""
    likelihood = as_likelihood(prior.model.likelihood)
    return _total(prior.params, likelihood, Observed.of(data), found.mean, found.variance)


def expected_gradient(prior: Prior, data: Data, found: Approximation) -> Array | float:
    """In an eager call: the gradient of `expected_total` in the flattened params, (P,)."""
    likelihood = as_likelihood(prior.model.likelihood)
    if not jax.tree.leaves(own := likelihood.own(prior.params)):
        return 0.0
    size = for_size(ROW_BLOCKS, count := len(data.y))
    count += -count % size
    rows = jax.tree.map(lambda a: pad_rows(a, count, repeat=True), (Observed.of(data), found.mean))
    rows = *rows, pad_rows(found.variance, count)
    blocks = (take(rows, slice(start, start + size)) for start in range(0, count, size))
    parts = on_host([_gradient(own, likelihood, *block) for block in blocks])
    slopes = jax.tree.map(lambda *leaves: sum(leaves), *parts)
    whole = jax.tree.map(np.zeros_like, prior.params) | slopes if type(own) is dict else slopes
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(whole)])
