"""Start values and bounds from the data, so that a fit depends on neither units nor offsets."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import PyTree, is_eager, is_traced, namespace, on_host
from fvgp_jax._base.padding import capacity
from fvgp_jax._base.placement import placed_like, replicated
from fvgp_jax.data.data import Data
from fvgp_jax.inference.problem import check_problem, read_params
from fvgp_jax.inference.sites import Observed
from fvgp_jax.likelihoods.base import as_likelihood
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.parameters.hints import Hints, defaults_of, joined, starts_of
from fvgp_jax.parameters.ranges import Bounds, is_parameter
from fvgp_jax.parameters.trees import Params, as_params, merged, nested, require_finite_params
from fvgp_jax.training.entries import require_resolved_durations
from fvgp_jax.training.overrides import as_bounds, as_flags, overridden
from fvgp_jax.training.priors import Priors, by_leaf, within_supports
from fvgp_jax.training.slope_defaults import with_all_values, with_slope_defaults

# A mean with a parameter for each point fits any noise, so the data cannot show how much there is.
# The residual then counts as this multiple of the values, at which the noise starts as all of them.
_UNKNOWN_SCALE = 3.0


def init_params(model: Model, data: Data, params: Params = None) -> Params:
    """The start values that `fit` would use, as a pytree; `params` overrides what it names."""
    starts = as_params(starts_of(resolve(model, data, params)), data.x.dtype)
    return placed_like(starts, data)


def default_bounds(model: Model, data: Data, params: Params = None) -> PyTree:
    """The bounds that `fit` would use: a `Bounds` for each entry of `init_params`."""
    parameters = resolve(model, data, params)
    return jax.tree.map(lambda p: Bounds(p.low, p.high), parameters, is_leaf=is_parameter)


def resolve(
    model: Model,
    data: Data,
    params: Params = None,
    bounds: Any = None,
    fixed: Any = None,
    priors: Priors = False,
) -> PyTree:
    """A `Parameter` for each entry of the model's params, after the user's overrides."""
    model = check_problem(model, data)
    params, bounds = on_host(read_params(model, params, data)), as_bounds(bounds, data)

    def is_path(name: str) -> bool:  # a parameter of the user's own may have a dot in its name
        return not isinstance(params, dict) or name not in params

    bounds = nested(bounds, is_path)
    if isinstance(fixed, dict):
        if any(isinstance(value, bool | np.bool_) for value in jax.tree.leaves(fixed)):
            raise TypeError('fixed takes names, as in ["mean"], or values, as in {"mean": 0.0}.')
        values = nested(on_host(read_params(model, fixed, data, "fixed")), is_path)
        params, fixed = merged(params, values), jax.tree.map(lambda _: True, values)
    elif fixed is not None:
        fixed = nested(as_flags(fixed), is_path)
    require_finite_params(params)
    by_name = isinstance(params, dict | None)
    defaults = _defaults(model, data, params or {}, bounds, fixed or {}) if by_name else None
    parameters = overridden(defaults, params, bounds, fixed)
    if by_name and (bounds is not None or fixed is not None):
        longest = jax.tree.map(lambda p: p.high + 0 * p.start, parameters, is_leaf=is_parameter)
        require_resolved_durations(model, longest, data)
    return within_supports(parameters, by_leaf(priors, parameters))


def _defaults(model: Model, data: Data, params: Params, bounds: Any, fixed: Any) -> PyTree:
    """Ask the pieces in turn: the kernel and the noise have to explain what the mean leaves."""
    data = data.plain()
    if not is_traced(data):  # padded, so that a user's JAX functions do not compile for each size
        data = data.padded(capacity(len(data.y)))
    data = with_all_values(on_host(replicated(data)).filled())
    bounds = bounds if isinstance(bounds, dict) else {}
    raw = Hints(data.x, data.y, data.valid, bounds)
    if model.likelihood is not None:  # the other pieces see a rough f in place of the values
        likelihood, (y, size) = as_likelihood(model.likelihood), Observed.of(data)
        raw = replace(raw, y=y)
        own = merged(starts_of(likelihood.defaults(raw)), params)
        raw = replace(raw, y=likelihood.latent(raw, size, as_params(own, y.dtype)))
        data = data.unchecked(y=raw.y)
    defaults = defaults_of(model.mean, raw)
    fitted = [p for name, p in defaults.items() if is_parameter(p) and name not in fixed]
    saturated = data.valid.sum() <= sum(((p.low < p.high) + 0 * p.start).sum() for p in fitted)
    if model.features is not None:
        defaults = joined(defaults, defaults_of(model.features, raw))
    # A start that is free to move must not change the priors, which follow from the residual.
    free = {"mean", "slope"} & defaults.keys() - {*fixed, *bounds}
    params = {name: value for name, value in params.items() if name not in free}
    prior = (Tiled if is_eager() else Prior)(model, merged(starts_of(defaults), params))
    residual = data.y - on_host(prior.mean(data.x))
    # Where the mean explains everything, the values themselves set the scale.
    xp = namespace(residual, saturated)
    residual = xp.where(saturated, _UNKNOWN_SCALE * (data.y - raw.mean(data.y)), residual)
    residual = xp.where(((residual != 0) & data.valid).any(), residual, data.y)
    features = on_host(prior.points(data.x))
    own = defaults_of(model.kernel, Hints(features, residual, data.valid, bounds))
    defaults = joined(defaults, own)
    if model.noise is not None:
        own = defaults_of(model.noise, Hints(data.x, residual, data.valid, bounds))
        own = jax.tree.map(
            lambda p: replace(p, low=xp.where(saturated & p.log, p.start, p.low)),
            own,
            is_leaf=is_parameter,
        )
        defaults = joined(defaults, own)
    if model.likelihood is not None:
        defaults = joined(defaults, likelihood.defaults(replace(raw, y=residual)))
    return with_slope_defaults(defaults, model, data)
