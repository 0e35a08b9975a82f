"""The `Approximation` of a non-Gaussian posterior, and its bound, with their derivatives.

None passes through the iterations. At the optimum the bound has no slope in the sites, so its
gradient is that of the regression on them. The sites' own follow from the implicit function theorem.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import gmres

from fvgp_jax._base.arrays import Array, PyTree, is_eager
from fvgp_jax._base.closures import hoist
from fvgp_jax._base.precision import full_precision
from fvgp_jax.data.data import Data
from fvgp_jax.inference.variational import Approximation, Problem, approximation
from fvgp_jax.model.prior import Prior

# What may be left to gain, in nats. The sites, and so a gradient, are off by about its root.
PRECISE = {np.dtype(np.float64): 1e-13, np.dtype(np.float32): 1e-5}
_KRYLOV, _RESTARTS = 30, 10


def gaussian(prior: Prior) -> Prior:
    """The same prior without its likelihood, for the regression on the sites."""
    return type(prior)(replace(prior.model, likelihood=None), prior.params)


def approximate(prior: Prior, data: Data) -> Approximation:
    """The best approximation. Its bound is not differentiable."""
    found = _constant(prior, data)
    return found if is_eager() else _attached(*_hoisted_step(prior, data, found), found)


def with_bound_of(surrogate: Callable[[Approximation], Array], prior: Prior, data: Data) -> Array:
    """The bound, with the slopes that `surrogate(found)` has in all that it closes over."""
    found = _constant(prior, data)
    if is_eager():
        return found.bound
    (step, read), (closed, values) = _hoisted_step(prior, data, found), hoist(surrogate, found)
    return _bound(step, closed, (read, values), found)


def _constant(prior: Prior, data: Data) -> Approximation:
    def solve() -> Approximation:
        tolerance = np.array(PRECISE[data.y.dtype], data.y.dtype)
        return approximation(prior, data, Approximation.nothing(data), tolerance, 0 * tolerance)

    if is_eager():
        return solve()
    closed, values = hoist(solve)
    return closed(jax.lax.stop_gradient(values))


def _hoisted_step(prior: Prior, data: Data, found: Approximation) -> tuple[Any, list[Array]]:
    def step(now: Approximation) -> Approximation:
        problem, counts = Problem.of(prior, data), now.variance > 0
        _, precision, slope = problem.asked(now.mean, jnp.where(counts, now.variance, 1))
        slope += precision * (now.mean - problem.mean)
        return problem.at(precision, slope, problem.mean, 0 * slope).found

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
    units = jnp.stack([variance**0.5, variance])
    direct = jax.jvp(lambda values: step(values, found), (values,), (tangents[0],))[1]
    linear = jax.linearize(partial(step, values), found)[1]

    def answer(move: Array) -> Approximation:
        """To a move of the mean and the variance, which are all that a step reads."""
        mean, variance = move * units
        return linear(jax.tree.map(jnp.zeros_like, found)._replace(mean=mean, variance=variance))

    def moved(change: Approximation) -> Array:
        return jnp.stack([change.mean, change.variance]) * (found.variance > 0)[None] / units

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
