"""Whether an approximate solver is close enough: what a finer one would make of a fit."""

from dataclasses import replace

import numpy as np

from fvgp_jax._base.arrays import Array, on_host
from fvgp_jax.data.data import Data
from fvgp_jax.inference.posterior import condition, solved
from fvgp_jax.inference.prediction import moments_at
from fvgp_jax.inference.problem import settled
from fvgp_jax.model.model import Model
from fvgp_jax.parameters.trees import Params
from fvgp_jax.solvers.exact import solver_of
from fvgp_jax.training.objective import Steps, loss_in
from fvgp_jax.training.retries import Retries

_HELD_OUT = 256  # rows at most, and one in ten
# A prediction that moves by 0.3 standard deviations has a tenth more variance than it need have.
_PREDICTIONS_MOVE, _PARAMETERS_MOVE = 0.3, 2.0
_DETAIL = 1.0  # standard errors beyond what a retry asks for


def advice(model: Model, params: Params, data: Data, problem: Retries, root: Array) -> str:
    """A sentence if a finer solver would change the answer; else "".

    The problem starts at `params`, and `root`, (P, Q), is a root of their covariance in its space.
    """
    finer = solver_of(model).finer(int(np.sum(data.valid)))
    if finer is None:
        return ""
    loss, data, origin = problem.loss, data.plain(), 0 * problem.loss.space.start
    checked = replace(loss.objective.model, solver=finer)
    rows = settled(checked, params, data) or data
    other = loss_in(loss.space, checked, rows, loss.objective.prior, Steps.FEW)
    change = other.with_gradient(origin)[1] - loss.with_gradient(origin)[1]
    errors = np.linalg.norm(root, axis=1)
    newton_step = root @ (root.T @ np.asarray(change))
    parameters = np.abs(newton_step / np.where(errors > 0, errors, 1)).max(initial=0)
    predictions = _predictions_move(model, replace(model, solver=finer), params, data)
    if not (predictions < _PREDICTIONS_MOVE and parameters < _PARAMETERS_MOVE):
        return (
            f"The approximation matters: {finer} would move predictions by {predictions:.2f} "
            f"standard deviations, and a parameter by {parameters:.1f} standard errors."
        )
    if problem.detail_left(origin) > _DETAIL:  # near the fit, no finer solver sees that either
        return (
            "The approximation may matter: the residuals hold finer detail, which the fit counts "
            "as noise. So intervals without the noise are too narrow. Add a kernel term with a "
            f"short length scale, or go well beyond {finer}."
        )
    return ""


def _predictions_move(model: Model, finer: Model, params: Params, data: Data) -> float:
    """The root mean square at held-out rows, in standard deviations of the function."""
    x, y, valid = on_host((data.x, data.y, data.valid))
    rows = np.flatnonzero(valid)
    rows = rows[np.lexsort((*x[rows].T, y[rows]))]  # so that their order does not matter
    held = np.random.default_rng(0).permutation(rows)[: min(-(-len(rows) // 10), _HELD_OUT)]
    rest = data.unchecked(valid=valid & ~np.isin(np.arange(len(y)), held))
    posts = (solved(condition(own, params, rest)) for own in (model, finer))
    (mean, variance), (moved, _) = (on_host(post.pointwise(moments_at, x[held])) for post in posts)
    return float(np.sqrt(np.mean((moved - mean) ** 2 / variance)))
