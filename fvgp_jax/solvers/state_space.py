"""The state-space solver: a series of one input, in time and memory linear in N."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_traced
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax._base.tuning import STATE_BLOCKS, STATE_SPACE_ABOVE, for_size
from fvgp_jax.data.inputs import require_count
from fvgp_jax.kernels.base import state_space
from fvgp_jax.kernels.markov import NoStateSpace, Term
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior
from fvgp_jax.solvers import closed_form, lanes, panels
from fvgp_jax.solvers.filtered import Filtered
from fvgp_jax.solvers.form import Form, state_size
from fvgp_jax.solvers.gaussian import floored_noise
from fvgp_jax.solvers.protocol import Sites, Solver, SystemOf
from fvgp_jax.solvers.strips import System

_LARGEST_DEFAULT = 128  # numbers in a state; with more, the exact solver can be the faster


@pytree
class Order:
    """The plan: the rows in the order of this column of x, (N,), with the masked ones last."""

    rows: Array
    column: int = field(metadata=STATIC)

    def padded(self, size: int) -> Order:
        more = np.arange(len(self.rows), size, dtype=np.int32)
        return replace(self, rows=(jnp if is_traced(self) else np).concatenate([self.rows, more]))


@dataclass(frozen=True)
class StateSpace(Solver):
    """A solver for one input, whose time and memory are linear in N.

    It is exact for `exponential`, `matern32`, `matern52`, `oscillator` and their sums and products,
    and for those `Model` uses it by itself above 1,500 points.

    Attributes:
        harmonics: How many multiples of its frequency stand for a `periodic` or `quasi_periodic`
            kernel. They leave out less than 1e-6 of its variance if its lengthscale is at least
            5.2 / harmonics. Time grows about as their square.
    """

    harmonics: int = 32
    exact: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "harmonics", require_count(self.harmonics, "harmonics"))

    def memory(self, size: int) -> tuple[float, float]:
        """For a small state. The memory for a large one is checked when the kernel is known."""
        return 200.0 * size, 300.0 * size

    def check(self, size: int, plan: Any, *, eager: bool) -> None:
        call = f"StateSpace for {size:,} points"
        require_memory(max(self.memory(size)) / 8, call, "Average neighbouring values first.")

    def plan(self, prior: Prior, x: Array, valid: Array) -> Order | None:
        """Without it, compiled code sorts the rows in each call, if they need it."""
        if prior.model.features is not None:
            return None
        column = _terms(prior.model, x.shape[1])[0].column
        if is_traced(x, valid):
            return None
        times = np.where(np.asarray(valid), np.asarray(x)[:, column], np.inf)
        return Order(np.argsort(times, kind="stable").astype(np.int32), column)

    def _form(self, prior: Prior, points: Array) -> Form:
        terms = _terms(prior.model, points.shape[1])
        size, count = state_size(terms, self.harmonics), len(points)
        block = min(for_size(STATE_BLOCKS, size), count)
        require_memory(
            (count + 4 * block) * (block + 2 * size + 2 * size**2 / block),
            f"StateSpace for {count:,} points, with a state of {size:,} numbers,",
            "Use fewer harmonics, or fewer products of kernels.",
        )
        jax.eval_shape(prior.covariance, points[:1], points[:2])  # it names a faulty parameter
        return Form.of(terms, self.harmonics, prior.params, points)

    def factor(self, prior: Prior, plan: Any, sites: Sites) -> Filtered:
        form = self._form(prior, sites.points)
        order = _order(prior, plan, form, sites)
        ordered = Sites(sites.points[order], sites.noise[order])
        return Filtered.of(form, sites, order, *_times_and_noise(form, ordered))

    def log_density(self, prior: Prior, plan: Any, rows: PyTree, system_of: SystemOf) -> Array:
        sites = system_of(prior, rows)[0]
        form = self._form(prior, sites.points)
        order = _order(prior, plan, form, sites)

        def build() -> System:
            sites, residual = system_of(prior, jax.tree.map(lambda leaf: leaf[order], rows))
            times, noise = _times_and_noise(form, sites)
            return System((form, times), noise, residual, sites.valid)

        return closed_form.log_density(build, lanes if lanes.takes(form) else panels)


def with_default_solver(model: Model, size: int, width: int) -> Model:
    """The model with `StateSpace`, if it names no solver and that is both exact and the faster."""
    if size <= STATE_SPACE_ABOVE or model.solver is not None or model.features is not None:
        return model
    try:
        terms = state_space(model.kernel, tuple(range(width)))
    except NoStateSpace:
        return model
    suits = not any(term.cycles for term in terms) and state_size(terms, 0) <= _LARGEST_DEFAULT
    return replace(model, solver=StateSpace()) if suits else model


def _terms(model: Model, width: int) -> tuple[Term, ...]:
    try:
        return state_space(model.kernel, tuple(range(width)))
    except NoStateSpace as reason:
        raise ValueError(
            f"{reason} StateSpace takes exponential, matern32, matern52, oscillator, periodic and "
            "quasi_periodic of one input, and their sums and products. Exact() takes any kernel, "
            "and for large data so do Vecchia() and Inducing()."
        ) from None


def _order(prior: Prior, plan: Any, form: Form, sites: Sites) -> Array:
    if isinstance(plan, Order) and plan.column == form.column and prior.model.features is None:
        return jax.lax.optimization_barrier(plan.rows)  # XLA would gather constants, and slowly
    times = jnp.where(sites.valid, jax.lax.stop_gradient(form.times(sites.points)), jnp.inf)
    rows = jnp.arange(len(times), dtype=np.int32)
    is_sorted = jnp.all(times[:-1] <= times[1:])
    return jax.lax.cond(is_sorted, lambda: rows, lambda: jax.lax.sort_key_val(times, rows)[1])


def _times_and_noise(form: Form, sites: Sites) -> tuple[Array, Array]:
    """Of sorted sites. Masked ones take the last time, and a stale plan gives NaN."""
    times = form.times(sites.points)
    times = jnp.where(sites.valid, times, jax.lax.stop_gradient(times).max())
    noise = floored_noise(form.variance, sites.finite_noise) + form.left_out
    return times, jnp.where(jnp.all(times[:-1] <= times[1:]), noise, jnp.nan)
