"""`condition` a model on data, and `append` more."""

import math
import warnings
from collections.abc import Callable
from dataclasses import field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_eager, is_traced, namespace, on_host
from fvgp_jax._base.blocks import map_points, map_unpadded
from fvgp_jax._base.padding import capacity, pad_rows
from fvgp_jax._base.placement import placed_like, to_device_of
from fvgp_jax._base.pytrees import STATIC, read_only, take
from fvgp_jax._base.tuning import PADDED_UP_TO, PREDICTION_BLOCK
from fvgp_jax.data.data import Data, require_same_fields, require_single
from fvgp_jax.data.inputs import as_queries
from fvgp_jax.data.readings import row_count
from fvgp_jax.inference.allowance import Allowance
from fvgp_jax.inference.conditioned import Conditioned, conditioned_pytree
from fvgp_jax.inference.failures import require_factorized, require_finite_at
from fvgp_jax.inference.likelihood import log_likelihood
from fvgp_jax.inference.problem import (
    as_fitted,
    check_problem,
    continued,
    is_fit,
    planning_params,
    posed,
    prepared,
    read_params,
    runs_eagerly,
    system_of,
)
from fvgp_jax.inference.sites import Approximation, gaussian
from fvgp_jax.inference.variational import approximate
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior, compiled_unless_eager, is_rowwise
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.parameters.trees import Params
from fvgp_jax.parameters.varied import Varied
from fvgp_jax.solvers.exact import solver_of
from fvgp_jax.solvers.gaussian import jitter
from fvgp_jax.solvers.prepared import plan_of
from fvgp_jax.solvers.protocol import Factor


class State(NamedTuple):
    """A solver's factor, and what it has made of the residual."""

    factor: Factor
    weights: PyTree
    log_likelihood: Array | None
    usable: Array
    allowance: Allowance | None = None
    approximation: Approximation | None = None  # if the factor is that of a regression on its sites

    @staticmethod
    def of(factor: Factor, residual: Array) -> State:
        weights, value = factor.absorb(residual)
        xp, usable = namespace(weights), factor.usable
        for part in jax.tree.leaves(weights):
            usable = usable & xp.isfinite(part).all()
        return State(factor, weights, value, usable)

    @property
    def size(self) -> int:
        """The number of sites, padding included."""
        return len(self.factor.sites.noise)

    def padded(self, size: int) -> State:
        factor = self.factor.padded(size)
        if factor is self.factor:
            return self
        size = len(factor.sites.noise)
        allowance = self.allowance and self.allowance.padded(size)
        found = self.approximation and self.approximation.padded(size)
        weights = pad_rows(self.weights, size)
        return self._replace(
            factor=factor, weights=weights, allowance=allowance, approximation=found
        )

    def regression(self, data: Data) -> Data:
        """The data that the factor is for: as it is, or with the sites in place of its values."""
        return data if self.approximation is None else self.approximation.regression(data)

    def moments(self, prior: Prior, x: Array, term: Prior | None = None) -> tuple[Array, Array]:
        """The posterior mean less the prior's, and the variance, at inputs, (M, D)."""
        if self.allowance is None:
            return self.factor.moments(prior, self.weights, prior.points(x), term)
        return self.allowance.moments(prior, self.factor, self.weights, x, term)[:2]

    def noise(self, prior: Prior, x: Array) -> Array:
        """The variance that the model's noise adds to a new measurement, (M,)."""
        return prior.noise(x) * (self.allowance.noise_inflation if self.allowance else 1)


@conditioned_pytree
class Posterior(Conditioned):
    """A model conditioned on data. A pytree: it passes into and out of jit and vmap.

    It keeps to what the model's functions computed when it was made. After an assignment to an
    entry of `params`, or as a copy or a pickle, it is conditioned anew when it is next used.

    Attributes:
        model, params, data: What `condition` was given.
        prior_spread: That of the `Fit`, if it was given one; else the params count as known.
        planned_at: That of the `Fit` too.
    """

    model: Model = field(metadata=STATIC)
    params: Params
    data: Data
    prior_spread: list[Array] | None = None
    planned_at: list[Array] | None = None

    def conditioned_anew(self) -> Posterior:
        fields = self.params, self.data, self.prior_spread, self.planned_at
        if isinstance(self.data, Data) and self.data.x.ndim > 2:
            return jax.vmap(lambda *own: Posterior(self.model, *own).conditioned_anew())(*fields)
        return _conditioned(self.model, *fields)

    @property
    def log_likelihood(self) -> jax.Array:
        """The log marginal likelihood; -inf if the factorisation failed under a transform."""
        post = self.current()
        if post.state.approximation is not None and is_eager():
            return placed_like(post.state.approximation.bound, post.state)
        if post.state.log_likelihood is None:
            return log_likelihood(post.snapshot, post.params, post.data)
        return placed_like(post.state.log_likelihood, post.state)

    @property
    def jitter(self) -> jax.Array:
        """The most variance that was added to a point's noise to keep the matrix factorisable."""
        factor = self.state.factor
        return placed_like(jitter(*on_host((factor.variance, factor.sites))), factor)


def condition(model: Model, params: Any, data: Data) -> Posterior:
    """The posterior of `model`, given `data`.

    If `params` is a whole `Fit`, variances allow for the error of what was fitted. A plain pytree
    of parameters is taken as known.
    """
    if is_fit(params):
        if np.ndim(params.log_likelihood):
            raise ValueError("The fit is a batch. Use jax.vmap over it and over the data.")
        _require_same_order(params.column_checksums, require_single(data))
        params = jax.tree.map(lambda leaf: leaf, params)  # new dicts, which the fit does not share
        planned_at, data = getattr(params, "planned_at", None), as_fitted(model, params, data)
        return _conditioned(model, params.params, data, params.prior_spread, planned_at)
    return _conditioned(model, params, data, None)


def _require_same_order(checksums: Array | None, data: Data) -> None:
    if checksums is None or is_traced(checksums):
        return
    fitted, given = np.asarray(checksums).tolist(), data.schema.checksums(data.x.shape[1]).tolist()
    if fitted != given and sorted(fitted) == sorted(given):
        raise ValueError(
            f"data has its columns in the order {list(data.schema.labels)}, but the fit had them "
            "in another, which its parameters follow. Pass them in that order."
        )


def _conditioned(
    model: Model,
    params: Params,
    data: Data,
    spread: list[Array] | None,
    planned_at: list[Array] | None = None,
) -> Posterior:
    checked = check_problem(model, data)
    params = read_params(model, params, data)
    snapshot = checked.snapshot(params, data.x)
    spread = _checked_spread(spread, params)
    post = Posterior(model, params, data, spread, planned_at if spread else None)
    return _anew(post, snapshot, *posed(snapshot, params, _for_predictions(post, snapshot)))


def _anew(post: Posterior, snapshot: Model, prior: Prior, rows: Data) -> Posterior:
    if snapshot.likelihood is None:
        return _holding(post, snapshot, prior, rows, state_of(prior, rows))
    found = approximate(prior, rows)
    state = state_of(gaussian(prior), found.regression(rows))
    usable = on_host(state.usable) & (on_host(found.bound) > -np.inf)
    state = state._replace(log_likelihood=None, usable=usable, approximation=found)
    return _holding(post, snapshot, prior, rows, state)


def _for_predictions(post: Posterior, snapshot: Model) -> Data:
    """The data, with a plan if one is of use: the fit's own, which a solver remembers."""
    helps = is_eager() and solver_of(snapshot).predicts_with_plan(snapshot, post.data.x.shape[1])
    if not (post.prior_spread or helps or snapshot.likelihood):
        return post.data
    return prepared(snapshot, planning_params(post), post.data)


def _checked_spread(spread: list[Array] | None, params: Params) -> list[Array] | None:
    """None if no parameter is uncertain."""
    sizes, wanted = (
        Varied.of_spread(spread or []).sizes,
        list(map(np.size, jax.tree.leaves(params))),
    )
    if not any(sizes):
        return None
    if len(sizes) != len(wanted) or any(
        a not in (0, b) for a, b in zip(sizes, wanted, strict=True)
    ):
        raise ValueError("These params have other shapes than the fit had. Pass them alone.")
    return spread


def _holding(post: Posterior, snapshot: Model, prior: Prior, rows: Data, state: State) -> Posterior:
    if post.prior_spread:  # first, so that it compiles while the factorisation runs
        state = state._replace(allowance=_allowance(prior, state, rows, on_host(post.prior_spread)))
    require_factorized(state.usable, snapshot, post.params, post.data)
    if not is_traced(state) and (caveat := state.factor.caveat()):
        warnings.warn(caveat, stacklevel=4)
    params, state = to_device_of((post.params, read_only(state)), (post.data, post.params))
    return replace(post, params=params).holding(snapshot, state)


@compiled_unless_eager
def _allowance(prior: Prior, state: State, data: Data, spread: list[Array]) -> Allowance:
    data = state.regression(data).filled()
    residual = system_of(prior, data)[1]
    return Allowance.of(prior, state.factor, state.weights, data.x, residual, spread)


@compiled_unless_eager
def state_of(prior: Prior, data: Data) -> State:
    """For Gaussian noise: `condition` without conversion, padding or checks."""
    sites, residual = system_of(prior, data.plain().filled())
    return State.of(solver_of(prior.model).factor(prior, plan_of(data), sites), residual)


def append(post: Posterior, more: Data) -> Posterior:
    """The posterior after M more observations, at the same parameters. Exact, it takes O(N² M)."""
    old, (now, snapshot, _) = solved(post).data.plain(), post.parts()
    if require_single(more).x.shape[1] != old.x.shape[1] or more.x.dtype != old.x.dtype:
        raise ValueError(
            f"more has x of {more.x.dtype} {more.x.shape} but the posterior's is "
            f"{old.x.dtype} {old.x.shape}. Only the number of rows may differ."
        )
    require_same_fields({"the posterior's data": old, "more": more})
    old = old.including({"more": more})
    parts = on_host((old, more.plain().continuing(old, "more")))
    data = jax.tree.map(lambda *leaves: namespace(leaves).concatenate(leaves), *parts)
    params = jax.tree.map(lambda leaf: leaf, now.params)  # new dicts: an edit reaches one posterior
    data = continued(snapshot, params, now.data, data)
    return extended(post, post.model, params, to_device_of(data, old), snapshot)


def extended(
    post: Posterior, model: Model, params: Params, data: Data, snapshot: Model | None = None
) -> Posterior:
    """`condition`, where K + diag(d) of the first rows of the data is known to be `post`'s."""
    start, size, factor = len(post.data.y), len(data.y), post.state.factor
    snapshot = check_problem(snapshot or model, data)
    now = post.current()
    longer = Posterior(model, params, data, now.prior_spread, now.planned_at)
    prior, rows = posed(snapshot, params, _for_predictions(longer, snapshot), factor)
    # The data may have grown into another default solver. New rows move the sites of the old ones,
    # and new values come before the old slopes.
    moved = snapshot.likelihood is not None or data.slopes is not None
    if snapshot.solver != post.snapshot.solver or moved:
        return _anew(longer, snapshot, prior, rows)
    length = max(len(rows.y), len(factor.sites.noise))
    factor = (on_host(factor) if prior.eager else factor).padded(length)
    rows = rows.padded(length)
    state = _extended(prior, factor, rows, start, count=size - start)
    return _holding(longer, snapshot, prior, rows, state)


@partial(compiled_unless_eager, static="count")
def _extended(prior: Prior, factor: Factor, data: Data, start: Array, count: int) -> State:
    sites, residual = system_of(prior, data.filled())
    quickly = factor.extend(prior, sites, start, count)
    return State.of(quickly or solver_of(prior.model).factor(prior, plan_of(data), sites), residual)


class Solved(NamedTuple):
    """What every answer of a posterior is computed from, in the form that this call takes."""

    prior: Prior
    state: State
    data: Data

    def queries(self, x_new: Any) -> tuple[Array, tuple[int, ...]]:
        """Prediction points as (M, D), checked against the data; and the shape of an answer."""
        return as_queries(x_new, self.data.x, self.data.schema)

    def for_predictions(self, count: float) -> Solved:
        """The same, made ready for variances at so many points; at infinitely many, on any path."""
        if count == 1 or not (self.prior.eager or count == math.inf):
            return self
        factor = self.state.factor.for_predictions(count)
        return self._replace(state=self.state._replace(factor=factor))

    def pointwise[T](self, function: Callable[..., T], x: Array, **options: Any) -> T:
        """`function(prior, state, x)`, a block of x at a time; an error if it is not finite."""
        prior, state, data = self
        if len(x) == 0:  # only the shapes are asked for, which tiles cannot give
            traced = partial(function, Prior(prior.model, prior.params), state, **options)
            return map_points(traced, x, 1, state)
        x = np.asarray(x) if prior.eager else x
        block = partial(function, prior, state, **options)
        if prior.eager or not is_rowwise(prior.model):
            values = map_unpadded(block, x, PREDICTION_BLOCK)
        else:
            exact = solver_of(prior.model).exact  # else each point has small algebra of its own
            values = map_points(
                block, x, row_count(data) if exact else 1, self[:2], threaded=not exact
            )
        require_finite_at(values, prior, x)
        return values

    def jointly(
        self, function: Callable[..., Array], x: Array, advice: str | None, axes: int
    ) -> Array:
        """`function(prior, state, x)` for all of x at once; its last `axes` are M long.

        `advice` is for too many points, and None if the function makes no matrix of them.
        """
        prior, state, _ = self
        if advice is not None:
            solver_of(prior.model).check_joint(len(x), advice)
        if len(x) == 0:
            one = jax.ShapeDtypeStruct((1, x.shape[1]), x.dtype)
            shape = jax.eval_shape(function, Prior(prior.model, prior.params), state, one).shape
            return np.zeros(shape[:-axes] + (0,) * axes, x.dtype)
        if prior.eager:
            result = function(prior, state, np.asarray(x))
        elif (
            is_traced(x, prior.params, state)
            or len(x) > PADDED_UP_TO
            or not is_rowwise(prior.model)
        ):
            result = function(Prior(prior.model, prior.params), state, x)
        else:
            result = function(prior, state, pad_rows(x, capacity(len(x)), repeat=True))
            result = take(result, (..., *[slice(len(x))] * axes))
        if not is_traced(result):
            values = np.asarray(result)
            require_finite_at(values.diagonal() if axes == 2 else values[0], prior, x)
        return result

    def placed(self, values: PyTree, *sources: PyTree) -> PyTree:
        """Values as JAX arrays, on the device that the user put the data or the sources on."""
        return placed_like(values, (self.data.x, *sources, self.prior.params))


def solved(post: Posterior, *, compiled: bool = False) -> Solved:
    """The present parts of one posterior whose precision is available; else a refusal."""
    if not isinstance(post, Posterior):
        raise TypeError(
            f"post must come from condition(model, params, data), not be a {type(post).__name__}."
        )
    require_single(post.data)
    post, model, state = post.parts()
    forms, eager = vars(post).setdefault("_forms", {}), not compiled and is_eager()
    if eager not in forms:
        size, prior = row_count(post.data), Prior(model, post.params)
        if eager and state.size == size and runs_eagerly(model, size, post.params, state):
            prior, state = Tiled(model, on_host(post.params)), jax.tree.map(_in_c_order, state)
        elif state.size == size <= PADDED_UP_TO and not is_traced(state) and is_rowwise(model):
            with jax.core.eval_context():  # this is kept, so it must hold no tracer
                state = to_device_of(state.padded(capacity(size)), state)  # to share compiled code
        forms[eager] = Solved(prior, state, post.data)
    return forms[eager]


def _in_c_order(array: Array) -> np.ndarray:
    return np.asarray(array, order="C")


def planned(post: Posterior) -> Posterior:
    """The same posterior, with the plan that its solver needs for more than predictions."""
    post, model, _ = post.parts()
    if solver_of(model).exact or post.prior_spread or model.likelihood:  # those needed the plan too
        return post
    data = prepared(model, post.params, post.data)
    return post if data is post.data else condition(model, post.params, data)
