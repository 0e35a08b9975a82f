"""`summary`: a fit in words and in the data's units."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from fvgp_jax.data import Data
from fvgp_jax.model import Model
from fvgp_jax.parameters import Bounds
from fvgp_jax.training.curvature import hessian
from fvgp_jax.training.objective import Fit, LogPrior, training_loss
from fvgp_jax.training.search import Limits, Status

_MOST_ENTRIES = 100  # the Hessian takes two gradients for each


class Row(NamedTuple):
    """One entry of the parameters. The standard error is NaN where the note says why."""

    name: str
    value: float
    standard_error: float
    note: str


@dataclass(frozen=True, repr=False)
class Summary:
    """Print it, or pass `.rows` to `pandas.DataFrame`."""

    headline: str
    rows: list[Row]

    def __repr__(self) -> str:
        width = max([9, *(len(row.name) for row in self.rows)])
        lines = [self.headline, "", f"{'parameter':<{width}}  {'value':>12}  {'std. error':>10}"]
        for name, value, error, note in self.rows:
            shown = "" if np.isnan(error) else f"{error:.2g}"
            lines.append(f"{name:<{width}}  {value:>12.6g}  {shown:>10}  {note}".rstrip())
        return "\n".join(lines)


def summary(model: Model, found: Fit, data: Data, *, log_prior: LogPrior | None = None) -> Summary:
    """A fit's parameters with standard errors, which of them rest on a bound, and why it stopped.

    The errors come from the curvature at the optimum. Pass the `log_prior` that the fit had.
    """
    if np.ndim(found.log_likelihood):
        raise ValueError("found is a batch. Pick a member: jax.tree.map(lambda a: a[i], found).")
    bounds = jax.tree.map(Bounds, found.bounds.low, found.bounds.high)
    loss = training_loss(model, data, found.params, bounds, None, log_prior)
    space, limits = loss.space, Limits.of(loss.space)
    if len(space.start) > _MOST_ENTRIES:
        raise ValueError(f"summary takes up to {_MOST_ENTRIES} parameters, not {len(space.start)}.")
    notes = np.select(
        [limits.lower == limits.upper, limits.lower > -1e-6, limits.upper < 1e-6],
        ["fixed", "on its lower bound", "on its upper bound"],
        "",
    ).astype(object)
    free, origin, errors = notes == "", 0 * space.start, np.full(len(notes), np.nan)
    spectrum, axes = np.linalg.eigh(hessian(loss, limits, origin)[np.ix_(free, free)])
    errors[free] = np.sqrt(axes**2 @ (1 / np.maximum(spectrum, 1e-6)))
    vague = errors > np.where(space.log, 3 / space.unit, 300)  # in log space, a factor of twenty
    notes[vague], errors[vague] = "not determined by the data", np.nan
    columns = zip(
        _names(found.params, data, model),
        space.start,
        errors * space.slope(origin),
        notes,
        strict=True,
    )
    status = Status(int(found.status))
    verdict = "Converged" if found.converged else "Not converged"
    headline = (
        f"Log-likelihood {float(found.log_likelihood):.3f} on {int(np.sum(data.valid)):,} points. "
        f"{verdict} after {int(found.steps)} steps: {status.message}."
    )
    return Summary(headline, [Row(name, float(v), float(e), note) for name, v, e, note in columns])


def entry_names(
    path: tuple[object, ...], shape: tuple[int, ...], columns: tuple[str, ...] | None = None
) -> list[str]:
    """A name for each entry of one leaf, such as `trend.lengthscale[age]`."""
    name = jax.tree_util.keystr(path, simple=True, separator=".") or "params"
    if (
        columns
        and shape == (len(columns),)
        and name.endswith(("lengthscale", "period", "slope", "origin", "centre", "decay"))
    ):
        return [f"{name}[{column}]" for column in columns]
    return [f"{name}{list(index)}" if np.prod(shape) > 1 else name for index in np.ndindex(shape)]


def _names(params: object, data: Data, model: Model) -> list[str]:
    # Features and chosen columns may have any order, so names are then not certain.
    plain = model.features is None and "OnColumns" not in repr(model.kernel)
    leaves = jax.tree.leaves_with_path(params)
    return [
        n
        for path, leaf in leaves
        for n in entry_names(path, leaf.shape, data.columns if plain else None)
    ]
