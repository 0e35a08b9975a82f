"""`summary` of a mixture: what was assumed, the components, and which inputs matter."""

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, overload

import numpy as np

from fvgp_jax import training
from fvgp_jax._base.arrays import on_host
from fvgp_jax.data.data import Data
from fvgp_jax.data.levels import without_codes
from fvgp_jax.data.schema import categories_of
from fvgp_jax.data.tables import Table
from fvgp_jax.mixture.distribution import Mixture
from fvgp_jax.mixture.fitted import MixtureFit
from fvgp_jax.mixture.prediction import predict_mixture, require_fit
from fvgp_jax.mixture.vector import VectorMixture
from fvgp_jax.model.model import Model
from fvgp_jax.training.priors import LogPrior
from fvgp_jax.training.report import aligned

_ROWS = 256  # of the sample: an influence is then known to about a twentieth of itself
_LEAST_SHOWN = 5e-4  # of the weights that are printed
_LEVELS = 12  # of the quantiles at each row


class Influence(NamedTuple):
    """How far the predicted distribution moves when one input takes another station's value.

    `change` is the mean Wasserstein-1 distance, as a share of the mean distance between two values.
    """

    name: str
    change: float


class Component(NamedTuple):
    """Means over the stations: of a component's weight, median and interquartile range.

    The last two are in the values' units, with an entry for each coordinate if there are several.
    """

    weight: float
    median: Any
    interquartile_range: Any


@dataclass(frozen=True, repr=False)
class MixtureSummary:
    """Print it, or pass `.inputs` or `.components`, which are ranked, to `pandas.DataFrame`."""

    headline: str
    assumptions: list[str]
    inputs: list[Influence]
    components: list[Component]

    def __repr__(self) -> str:
        inputs = [(name, f"{change:.1%}") for name, change in self.inputs]
        components = [
            (str(k), f"{weight:.1%}", _listed(median, 6), _listed(spread, 3))
            for k, (weight, median, spread) in enumerate(self.components, 1)
            if weight >= _LEAST_SHOWN
        ]
        parts = (
            [self.headline, *self.assumptions],
            aligned([("input", "moves the distribution by"), *inputs], "<>"),
            aligned(
                [("component", "weight", "median", "interquartile range"), *components], "<>>>"
            ),
        )
        return "\n\n".join(map("\n".join, parts))


def _listed(numbers: Any, digits: int) -> str:
    return ", ".join(f"{float(f'{number:.{digits}g}'):g}" for number in np.ravel(numbers))


@overload
def summary(model: MixtureFit) -> MixtureSummary: ...
@overload
def summary(
    model: Model, found: training.Fit, data: Data, *, log_prior: LogPrior | None = None
) -> training.Summary: ...
def summary(model: Any, found: Any = None, data: Any = None, *, log_prior: Any = None) -> Any:
    """A fit in words and in the data's units.

    `summary(model, found, data)` has the parameters with standard errors, which of them rest on a
    bound, and why the fit stopped. The errors come from the curvature of the likelihood and of the
    fit's priors, or of `log_prior` in place of those.

    `summary(fitted)`, of a mixture, has what was assumed about the values, the components, and the
    inputs ranked by how much the predicted distribution changes with each.
    """
    given = [part is not None for part in (found, data, log_prior)]
    if isinstance(model, MixtureFit) and not any(given):
        return _of_mixture(model)
    if isinstance(model, MixtureFit) or not all(given[:2]):
        raise TypeError("Call summary(model, found, data), or for a mixture summary(fitted) alone.")
    return training.summary(model, found, data, log_prior=log_prior)


def locations(fitted: MixtureFit) -> np.ndarray:
    """The stations that were fitted, (N, D)."""
    require_fit(fitted)
    return np.asarray(fitted.x)[np.asarray(fitted.valid)]


def input_names(fitted: MixtureFit) -> list[str]:
    """Of each column of x: its name, or "x[0]" and so on."""
    columns = fitted.schema.of_width(fitted.x.shape[1])
    return [c.name if isinstance(c.name, str) else f"x[{i}]" for i, c in enumerate(columns)]


def predict_nearby(fitted: MixtureFit, x: np.ndarray) -> Any:
    """The prediction a rounding error away from x, (M, D): never a training station's own."""
    nudge = 4 * np.spacing(np.abs(x).max(axis=0, keepdims=True))
    x = x + without_codes(nudge, categories_of(fitted.schema.columns))
    return on_host(predict_mixture(fitted, Table(x, fitted.schema)))


def _of_mixture(fitted: MixtureFit) -> MixtureSummary:
    x, rng = locations(fitted), np.random.default_rng(0)
    size = f"{fitted.components} component{'s' * (fitted.components > 1)}"
    headline = f"A mixture of {size} on {len(x):,} stations."
    x = x[np.lexsort(x.T)]  # the same sample, whatever order the rows came in
    sample = x[rng.permutation(np.resize(rng.permutation(len(x)), _ROWS))]
    donors = np.roll(sample, 1, axis=0)
    dist = predict_nearby(fitted, sample)
    directions = _directions(dist)
    # Each row has its own levels, so that together they reach the tails, and rare counts.
    levels = (np.arange(_LEVELS)[:, None] + (np.arange(_ROWS) + 0.5) / _ROWS) / _LEVELS

    def quantiles(dist: Any) -> np.ndarray:  # (directions, levels × rows)
        return np.array([np.ravel(_along(dist, u).quantile(levels)) for u in directions])

    before, inputs = quantiles(dist), []
    # Gini's mean difference: the mean distance between two entries, from the sorted entries.
    apart = 2 * np.mean(np.sort(before) * np.linspace(-1, 1, before.shape[1]), axis=1)
    for i, name in enumerate(input_names(fitted)):
        swapped = np.where(np.arange(x.shape[1]) == i, donors, sample)
        moved = np.abs(quantiles(predict_nearby(fitted, swapped)) - before).mean(axis=1)
        inputs.append(Influence(name, float(np.mean(moved / np.where(apart > 0, apart, 1)))))
    inputs.sort(key=lambda influence: -influence.change)
    return MixtureSummary(headline, _assumptions(fitted), inputs, _components(dist))


def _directions(dist: Mixture | VectorMixture) -> list[Any]:
    """For vectors, the standardised coordinates and their sums in pairs, which show correlation."""
    if isinstance(dist, Mixture):
        return [None]
    variance = np.var(dist.mean, axis=0) + np.mean(dist.covariance, axis=0).diagonal()
    pairs = itertools.combinations_with_replacement(np.diag(variance**-0.5), 2)
    return [first + second for first, second in pairs]


def _along(dist: Any, direction: Any) -> Mixture:
    if direction is None:
        return dist
    variances = dist.component_covariances @ direction @ direction
    return Mixture(dist.weights, dist.component_means @ direction, variances)


def _components(dist: Any) -> list[Component]:
    is_vector, found = isinstance(dist, VectorMixture), []
    marginals = list(map(dist.marginal, range(dist.mean.shape[1]))) if is_vector else [dist]
    for k, weight in enumerate(dist.weights.T):
        alone = 0 * dist.weights + (np.arange(dist.weights.shape[1]) == k)
        quartiles = [replace(m, weights=alone).quantiles([0.25, 0.5, 0.75]) for m in marginals]
        # Where a component has no weight, its place means nothing.
        low, median, high = np.average(quartiles, axis=2, weights=weight + 1e-30).T
        numbers = (tuple(a.tolist()) if is_vector else a.item() for a in (median, high - low))
        found.append(Component(float(weight.mean()), *numbers))
    return sorted(found, key=lambda component: -component.weight)


def _assumptions(fitted: MixtureFit) -> list[str]:
    lines = [f"Values: {fitted.assumptions}."]
    are_counts = fitted.value_scale is not None and fitted.value_scale.step > 0
    if fitted.resolution is not None and np.any(fitted.resolution) and not are_counts:
        lines.append(
            f"Each value is taken as spread over a step of {_listed(fitted.resolution, 3)}."
        )
    return lines
