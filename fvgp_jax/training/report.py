"""`summary`: a fit in words and in the data's units."""

import contextlib
import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from fvgp_jax.data.data import Data
from fvgp_jax.data.schema import DURATION, TIME, Column, duration_unit
from fvgp_jax.inference.problem import as_fitted, check_problem
from fvgp_jax.likelihoods.base import as_likelihood
from fvgp_jax.model.model import Model
from fvgp_jax.optimize.curvature import hessian
from fvgp_jax.optimize.search import Limits, Status
from fvgp_jax.parameters.ranges import Bounds
from fvgp_jax.parameters.varied import Varied
from fvgp_jax.solvers.exact import solver_of
from fvgp_jax.training.defaults import resolve
from fvgp_jax.training.entries import entries
from fvgp_jax.training.objective import Fit, loss_of
from fvgp_jax.training.priors import LogPrior
from fvgp_jax.training.refinement import advice
from fvgp_jax.training.retries import Retries

_MOST_ENTRIES = 100  # the Hessian takes two gradients for each
_RTOL, _ATOL = 1e-3, 0.1  # a log-likelihood that is off by more than rounding is of other data
_ON_BOUND = 1e-6  # the distance from a bound, in steps of the search, that counts as none
_LEAST_CURVATURE = 1e-6  # so that a flat or concave direction gets a huge error, and not NaN
# Standard errors beyond these say nothing: a factor of e³ = 20 in log space, else so many steps.
_VAGUE_LOG, _VAGUE_STEPS = 3, 300
_LEAST_SHARE = 0.1  # of the prior's curvature, below which the likelihood's has no say


class Row(NamedTuple):
    """One entry of the parameters. The standard error is NaN where the note says why.

    Along a column of times the numbers are seconds, and `time` is the value as a `timedelta`, or
    as a `datetime` if it is a place. Elsewhere `time` is None.
    """

    name: str
    value: float
    standard_error: float
    note: str
    time: datetime.timedelta | datetime.datetime | None = None


@dataclass(frozen=True, repr=False)
class Summary:
    """Print it, or pass `.rows` to `pandas.DataFrame`.

    `advice` is empty unless a finer setting of an approximate solver would change the answer.
    """

    headline: str
    rows: list[Row]
    advice: str = ""

    def __repr__(self) -> str:
        table = [("parameter", "value".rjust(12), "std. error", ""), *map(_cells, self.rows)]
        return "\n".join([self.headline, "", *aligned(table, "<>><"), "", self.advice]).rstrip()


def aligned(table: Sequence[Sequence[str]], sides: str) -> list[str]:
    """The lines of a table whose columns are flush left, "<", or right, ">"."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(sides, widths, strict=True)]
    return ["  ".join(map(format, row, formats, strict=True)).rstrip() for row in table]


def _cells(row: Row) -> tuple[str, str, str, str]:
    show = _number if row.time is None else _duration
    error = "" if np.isnan(row.standard_error) else show(row.standard_error, 2)
    if isinstance(row.time, datetime.datetime):
        return row.name, row.time.isoformat(" ", "seconds"), error, row.note
    return row.name, show(row.value, 6), error, row.note


def _number(value: float, digits: int) -> str:
    return f"{value:.{digits}g}"


def _duration(seconds: float, digits: int) -> str:
    size, unit = duration_unit(seconds)
    return f"{float(_number(seconds / size, digits)):g} {unit}"


def summary(model: Model, found: Fit, data: Data, *, log_prior: LogPrior | None = None) -> Summary:
    """The public `summary`, for a GP: standard errors from the curvature at the optimum."""
    if np.ndim(found.log_likelihood):
        raise ValueError("found is a batch. Pick a member: jax.tree.map(lambda a: a[i], found).")
    bounds = jax.tree.map(Bounds, found.bounds.low, found.bounds.high)
    parameters = resolve(model, data, found.params, bounds, None, False)
    loss = loss_of(parameters, model, as_fitted(model, found, data), False, log_prior)
    space, limits = loss.space, Limits.of(loss.space)
    if len(space.start) > _MOST_ENTRIES:
        raise ValueError(f"summary takes up to {_MOST_ENTRIES} parameters, not {len(space.start)}.")
    has_one_optimum = model.likelihood is None or as_likelihood(model.likelihood).log_concave
    if solver_of(loss.objective.model).exact and has_one_optimum:  # else the value may differ
        value = -loss.with_gradient(0 * space.start)[0] - loss.objective.log_prior(found.params)
        if not np.isclose(value, found.log_likelihood, _RTOL, _ATOL):
            raise ValueError(
                f"found has a log-likelihood of {found.log_likelihood:.1f}, but {value:.1f} with "
                "this model and data. Pass those that it was fitted with, in their column order."
            )
    notes = np.select(
        [limits.lower == limits.upper, limits.lower > -_ON_BOUND, limits.upper < _ON_BOUND],
        ["fixed", "on its lower bound", "on its upper bound"],
        "",
    ).astype(object)
    free, origin, errors = notes == "", 0 * space.start, np.full(len(notes), np.nan)
    curvature, vague = hessian(loss, limits, origin), np.zeros(len(notes), bool)
    if log_prior is None and found.log_posterior != found.log_likelihood:
        varied = Varied.of_spread(found.prior_spread).indices(found.params)
        root = (np.hstack(found.prior_spread) / space.slope(origin)[None, varied])[:, free[varied]]
        precision, varied = np.linalg.inv(root.T @ root), varied[free[varied]]
        vague[varied] = curvature.diagonal()[varied] < _LEAST_SHARE * precision.diagonal()
        curvature[np.ix_(varied, varied)] += precision
    spectrum, axes = np.linalg.eigh(curvature[np.ix_(free, free)])
    spread = np.zeros((len(notes), len(spectrum)))  # a root of the covariance
    spread[free] = axes / np.sqrt(np.maximum(spectrum, _LEAST_CURVATURE))
    errors[free] = np.linalg.norm(spread[free], axis=1)
    vague |= errors > np.where(space.log, _VAGUE_LOG / space.unit, _VAGUE_STEPS)
    notes[vague], errors[vague] = "not determined by the data", np.nan
    named = entries(check_problem(model, data), found.params, data)
    numbers = zip(space.start.tolist(), (errors * space.slope(origin)).tolist(), strict=True)
    rows = [
        Row(name, value, error, note, _as_time(value, column))
        for (name, column), (value, error), note in zip(named, numbers, notes, strict=True)
    ]
    status = Status(int(found.status))
    verdict = "Converged" if found.converged else "Not converged"
    headline = (
        f"Log-likelihood {float(found.log_likelihood):.3f} on {int(np.sum(data.valid)):,} points. "
        f"{verdict} after {int(found.steps)} steps: {status.message}."
    )
    problem, root = Retries.of(parameters, loss), spread * ~vague[:, None]
    return Summary(headline, rows, advice(model, found.params, data, problem, root))


def _as_time(seconds: float, column: Column) -> Any:
    with contextlib.suppress(OverflowError):  # a column that does not matter, at its upper bound
        if column.kind == DURATION:
            return datetime.timedelta(seconds=seconds)
        if column.kind == TIME:
            return column.as_datetime(seconds)
    return None
