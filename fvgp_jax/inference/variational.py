"""Variational inference for a model with a likelihood: its posterior and its bound.

No derivative passes through the iterations. At the optimum the bound has no slope in the sites, so
its gradient is that of the regression on them. Their own follow by the implicit function theorem.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import gmres

from fvgp_jax._base.arrays import Array, PyTree, is_eager, on_host
from fvgp_jax._base.closures import hoist
from fvgp_jax._base.control import select
from fvgp_jax._base.precision import full_precision, jit
from fvgp_jax.data.data import Data
from fvgp_jax.inference.bound import Bound
from fvgp_jax.inference.gradients import log_density
from fvgp_jax.inference.matching import Matching
from fvgp_jax.inference.natural_gradient import best_sites
from fvgp_jax.inference.sites import Approximation, expected_total, gaussian
from fvgp_jax.likelihoods.base import as_likelihood
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior
from fvgp_jax.solvers.exact import solver_of

# What may be left to gain, in nats. The sites, and so a gradient, are off by about its root.
PRECISE = {np.dtype(np.float64): 1e-13, np.dtype(np.float32): 1e-5}
ROUGH = {np.dtype(np.float64): 1e-7, np.dtype(np.float32): 1e-4}  # if only the bound matters
_ALWAYS_MATCHED = 20_000  # rows; a longer series of counts gains too little for its time
_KRYLOV, _RESTARTS = 30, 10


def approximate(prior: Prior, data: Data) -> Approximation:
    """The posterior's approximation. Take derivatives of its bound through `lower_bound`."""
    return _refined(prior, data) if is_eager() else _approximate(prior, data)


@jit
def _approximate(prior: Prior, data: Data) -> Approximation:
    found = _constant(_refined, prior, data)
    return _attached(*_hoisted_step(_last_rule(prior.model, data), prior, data, found), found)


def unrefined(prior: Prior, data: Data) -> Approximation:
    """That of the bound, without derivatives."""
    return _constant(_from_nothing, prior, data)


def _last_rule(model: Model, data: Data) -> type[Bound]:
    """Matching needs each row's posterior without its own site, which a low rank cannot give."""
    pays = as_likelihood(model.likelihood).sharp or len(data.y) <= _ALWAYS_MATCHED
    return Matching if pays and solver_of(model).exact else Bound


def _refined(prior: Prior, data: Data) -> Approximation:
    if _last_rule(prior.model, data) is Bound:
        return _from_nothing(prior, data)
    first = on_host(_from_nothing(prior, data, ROUGH))
    found = best_sites(prior, data, first, PRECISE[data.y.dtype], rule=Matching)
    return found._replace(bound=select(on_host(found.bound) > -np.inf, first.bound, found.bound))


def lower_bound(prior: Prior, data: Data) -> Array:
    """On the log marginal likelihood."""
    return _from_nothing(prior, data).bound if is_eager() else _lower_bound(prior, data)


@jit
def _lower_bound(prior: Prior, data: Data) -> Array:
    def with_its_slopes(found: Approximation) -> Array:
        regression = log_density(gaussian(prior), found.regression(data))
        return regression + expected_total(prior, data, found)

    found = _constant(_from_nothing, prior, data)
    (step, read), (closed, values) = (
        _hoisted_step(Bound, prior, data, found),
        hoist(with_its_slopes, found),
    )
    return _bound(step, closed, (read, values), found)


def _from_nothing(prior: Prior, data: Data, tolerance: dict[Any, float] = PRECISE) -> Approximation:
    return best_sites(prior, data, Approximation.nothing(data), tolerance[data.y.dtype])


def _constant(solve: Callable[..., Approximation], prior: Prior, data: Data) -> Approximation:
    if is_eager():
        return solve(prior, data)
    closed, values = hoist(lambda: solve(prior, data))
    return closed(jax.lax.stop_gradient(values))


def _hoisted_step(
    rule: type[Bound], prior: Prior, data: Data, found: Approximation
) -> tuple[Any, list[Array]]:
    def step(now: Approximation) -> Approximation:
        bound, variance = rule.of(prior, data), jnp.where(now.variance > 0, now.variance, 1)
        _, precision, slope = bound.asked(now._replace(variance=variance))
        sites = jnp.stack([precision, slope + precision * (now.mean - bound.mean)])
        return bound.at(sites, bound.mean, jnp.zeros_like(slope)).point.found

    return hoist(step, found)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attached(step: Any, values: list[Array], found: Approximation) -> Approximation:
    """A fixed point of `step(values, ...)`, as a function of the values."""
    return found


@_attached.defjvp
@full_precision
def _attached_jvp(step: Any, primals: PyTree, tangents: PyTree) -> PyTree:
    values, found = primals[0], _attached(step, *primals)
    variance = jax.lax.stop_gradient(jnp.where(found.variance > 0, found.variance, 1))
    units = jnp.stack([1 / variance, variance**-0.5, variance**0.5, variance])
    direct = jax.jvp(lambda values: step(values, found), (values,), (tangents[0],))[1]
    linear = jax.linearize(partial(step, values), found)[1]

    def answer(move: Array) -> Approximation:
        return linear(Approximation._make((*(move * units), jnp.zeros_like(found.bound))))

    def moved(change: Approximation) -> Array:
        return jnp.stack(change[:-1]) * (found.variance > 0)[None] / units

    def solve(product: Any, vector: Array) -> Array:
        tolerance = np.finfo(vector.dtype).eps ** 0.5
        return gmres(product, vector, tol=tolerance, restart=_KRYLOV, maxiter=_RESTARTS)[0]

    move = jax.lax.custom_linear_solve(lambda m: m - moved(answer(m)), moved(direct), solve, solve)
    return found, jax.tree.map(jnp.add, direct, answer(move))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _bound(step: Any, surrogate: Any, values: PyTree, found: Approximation) -> Array:
    return found.bound


@_bound.defjvp
@full_precision
def _bound_jvp(step: Any, surrogate: Any, primals: PyTree, tangents: PyTree) -> PyTree:
    ((read, values), found), value = primals, _bound(step, surrogate, *primals)
    usable = jax.tree.map(lambda a: jnp.where(value > -jnp.inf, a, 1), found)
    usable = _attached(step, read, usable)  # which matters only to higher derivatives
    slope = jax.jvp(lambda values: surrogate(values, usable), (values,), (tangents[0][1],))[1]
    return value, jnp.where(value > -jnp.inf, slope, 0)
