"""What an exact factorisation gives without another: more data, leave-one-out, single terms."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.blocks import map_points
from fvgp_jax._base.padding import capacity, pad_rows
from fvgp_jax._base.placement import placed_like, to_device_of
from fvgp_jax.data.data import Data, require_single
from fvgp_jax.inference.prediction import Posterior, Prediction, Solved, solved
from fvgp_jax.kernels import Sum
from fvgp_jax.model.model import Model
from fvgp_jax.parameters.trees import Params
from fvgp_jax.solvers import dense
from fvgp_jax.solvers.exact import Factorized, system
from fvgp_jax.solvers.likelihood import check_problem, require_factorized


def solved_exactly(post: Posterior, feature: str) -> Solved:
    """`solved`, or a refusal that names the feature."""
    now = solved(post)
    if not isinstance(now.state, Factorized):
        raise NotImplementedError(f"{feature} needs the exact solver, not {post.model.solver}.")
    return now


def append(post: Posterior, more: Data) -> Posterior:
    """The posterior after M more observations, at the same parameters, in O(N² M)."""
    model, params, state, old = solved_exactly(post, "append")
    if require_single(more).x.shape[1] != old.x.shape[1] or more.x.dtype != old.x.dtype:
        raise ValueError(
            f"more has x of {more.x.dtype} {more.x.shape} but the posterior's is "
            f"{old.x.dtype} {old.x.shape}. Only the number of rows may differ."
        )
    old, more = old.unchecked(neighbors=None), more.unchecked(neighbors=None)
    more = more.continuing(old, "more")
    data = jax.tree.map(lambda *parts: namespace(parts).concatenate(parts), *on_host((old, more)))
    check_problem(model, data)
    traced = is_traced(params, state, more)
    state = _enlarged(state, len(data.y) if traced else capacity(len(data.y)))
    state = _extended(model, params, state, more.unlabelled(), len(old.y))
    require_factorized(state.usable, model, params, data)
    own = jax.tree.map(
        lambda leaf: leaf, params
    )  # new dicts, so that an edit reaches one posterior
    return Posterior(post.model, own, data).holding(model, state)


def _enlarged(state: Factorized, size: int) -> Factorized:
    """The same factorisation with masked rows up to `size`."""
    if size <= len(state.features):
        return state
    features = pad_rows(state.features, size, repeat=True)
    return to_device_of(Factorized(features, dense.enlarged(state.factor, size)), state)


@partial(jax.jit, static_argnames="model")
def _extended(model: Model, params: Params, state: Factorized, more: Data, at: Array) -> Factorized:
    features, added = system(model, params, more, strips=False)
    factor = dense.extend(
        state.factor, model.covariance(params, features, state.features), added, at
    )
    return Factorized(jax.lax.dynamic_update_slice_in_dim(state.features, features, at, 0), factor)


def leave_one_out(post: Posterior) -> Prediction:
    """The prediction of each observation from all the others, noise included: (N,) and (N,).

    In closed form, at the posterior's parameters. Masked rows are NaN.
    """
    factor, y = solved_exactly(post, "leave_one_out").state.factor, on_host(post.data.y)
    shift, variance = (part[: len(y)] for part in on_host(_left_out(factor)))
    prediction = Prediction(y - shift, variance)
    return placed_like(prediction, factor)


@jax.jit
def _left_out(factor: dense.Factor) -> tuple[Array, Array]:
    variance = 1 / jnp.sum(dense.with_inverse(factor).inverse ** 2, axis=1)
    shift = factor.weights * variance
    return jnp.where(factor.valid, shift, jnp.nan), jnp.where(factor.valid, variance, jnp.nan)


def predict_term(post: Posterior, x_new: Any, name: str) -> Prediction:
    """The part of the prediction that one term of a `Sum` kernel explains: (M,) and (M,).

    `name` is the term's, with dots for nested sums. The prior mean is in no term.
    """
    now = solved_exactly(post, "predict_term")
    (x, shape), kernel, params = now.queries(x_new), now.model.kernel, now.params
    for part in name.split("."):
        terms = dict(kernel.terms) if isinstance(kernel, Sum) else {}
        if part not in terms:
            raise ValueError(
                f"name must be a term of a Sum kernel, one of {list(terms)}, not {part!r}."
            )
        kernel, params = terms[part], params[part]
    block = partial(_term, now.model, Model(kernel), now.params, params, now.state)
    return now.answer(map_points(block, x, len(now.data.y), (now.params, now.state)), x, shape)


@jax.jit(static_argnums=(0, 1))
def _term(
    model: Model, term: Model, params: Params, own: Params, state: Factorized, x: Array
) -> Prediction:
    new = model.features_at(params, x)
    cross = term.covariance(own, new, state.features)
    return Prediction(*dense.moments(state.factor, cross, term.variance(own, new)))
