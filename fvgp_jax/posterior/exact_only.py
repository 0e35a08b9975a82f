"""What an exact factorisation gives without another: more data, leave-one-out, single terms."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fvgp_jax.blocks import map_points
from fvgp_jax.data import Data, require_single
from fvgp_jax.kernels import Sum
from fvgp_jax.model import Model
from fvgp_jax.padding import capacity, pad_rows
from fvgp_jax.parameters import Params
from fvgp_jax.posterior.prediction import Posterior, Prediction, new_inputs, require_posterior
from fvgp_jax.solvers import dense
from fvgp_jax.solvers.exact import Conditioned, system
from fvgp_jax.solvers.likelihood import check_problem, require_factorized
from fvgp_jax.tracing import Array, following, is_traced, namespace, on_host, placed_like


def exact_state(post: Posterior, feature: str) -> Conditioned:
    """The posterior's factorisation, or a refusal that names the feature."""
    require_posterior(post)
    if not isinstance(post.state, Conditioned):
        raise NotImplementedError(f"{feature} needs the exact solver, not {post.model.solver}.")
    return post.state


def append(post: Posterior, more: Data) -> Posterior:
    """The posterior after M more observations, at the same parameters, in O(N² M)."""
    state, old = exact_state(post, "append"), post.data
    if require_single(more).x.shape[1] != old.x.shape[1] or more.x.dtype != old.x.dtype:
        raise ValueError(
            f"more has x of {more.x.dtype} {more.x.shape} but the posterior's is "
            f"{old.x.dtype} {old.x.shape}. Only the number of rows may differ."
        )
    old, more = old.unchecked(neighbors=None), more.unchecked(neighbors=None)
    more = more.with_column_order(old.columns, "more")
    data = jax.tree.map(lambda *parts: namespace(parts).concatenate(parts), *on_host((old, more)))
    check_problem(post.model, data)
    traced = is_traced(post, more)
    state = _enlarged(state, len(data.y) if traced else capacity(len(data.y)))
    state = _extended(post.model, post.params, state, more.unchecked(columns=None), len(old.y))
    require_factorized(state.usable, post.model, post.params, data)
    return replace(post, data=data, state=state)


def _enlarged(state: Conditioned, size: int) -> Conditioned:
    """The same factorisation with masked rows up to `size`."""
    if size <= len(state.features):
        return state
    features = pad_rows(state.features, size, repeat=True)
    return following(Conditioned(features, dense.enlarged(state.factor, size)), state)


@partial(jax.jit, static_argnames="model")
def _extended(
    model: Model, params: Params, state: Conditioned, more: Data, at: Array
) -> Conditioned:
    features, added = system(model, params, more, strips=False)
    factor = dense.extend(
        state.factor, model.covariance(params, features, state.features), added, at
    )
    return Conditioned(jax.lax.dynamic_update_slice_in_dim(state.features, features, at, 0), factor)


def leave_one_out(post: Posterior) -> Prediction:
    """The prediction of each observation from all the others, noise included: (N,) and (N,).

    In closed form, at the posterior's parameters. Masked rows are NaN.
    """
    factor, y = exact_state(post, "leave_one_out").factor, on_host(post.data.y)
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
    state, x = exact_state(post, "predict_term"), new_inputs(post, x_new)
    kernel, params = post.model.kernel, post.params
    for part in name.split("."):
        terms = dict(kernel.terms) if isinstance(kernel, Sum) else {}
        if part not in terms:
            raise ValueError(
                f"name must be a term of a Sum kernel, one of {list(terms)}, not {part!r}."
            )
        kernel, params = terms[part], params[part]
    block = partial(_term, post.model, Model(kernel), post.params, params, state)
    return map_points(block, x, len(post.data.y), (post.params, state))


@jax.jit(static_argnums=(0, 1))
def _term(
    model: Model, term: Model, params: Params, own: Params, state: Conditioned, x: Array
) -> Prediction:
    new = model.features_at(params, x)
    cross = term.covariance(own, new, state.features)
    return Prediction(*dense.moments(state.factor, cross, term.variance(own, new)))
