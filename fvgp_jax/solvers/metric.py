"""Coordinates in which near points are the correlated ones, for the search for neighbours.

One set of coordinates cannot serve a sum, whose terms disagree on what is near. So the kernel has
a *view* for each term and each period. Its units are measured on the kernel itself, so that they
exist for any kernel.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.blocks import map_blocks
from fvgp_jax._base.snapshots import is_built_in
from fvgp_jax._base.tuning import METRIC_ENTRIES
from fvgp_jax.data.levels import is_category, without_codes
from fvgp_jax.data.schema import Column
from fvgp_jax.kernels.base import Kernel, Wrapper, parts_of
from fvgp_jax.kernels.composed import Product, Sum
from fvgp_jax.kernels.coregional import Coregional
from fvgp_jax.kernels.spatial import OnSphere, unit_vectors
from fvgp_jax.model.prior import Prior
from fvgp_jax.parameters.columns import numbers_of
from fvgp_jax.parameters.hints import Hints

_LOG_STEPS = np.linspace(-22, 10, 257)  # that are tried, in units of the spread: past any bound
_LOST = 0.1  # a direction's unit is the step at which this share of the correlation is gone
_EXTREME = 100  # epsilons: a correlation counts as no nearer than this to 0 or 1
_ROUNDING = 0.2  # of the log units, which then hold still while a fit settles
_SHEARED_UP_TO = 4  # columns; each pair of them takes two more measurements
_MOST_SHEAR = 3.0  # the log of the ratio between the units of two diagonals
_MOST_TERMS = 16  # that a product of sums is multiplied out to


class View(NamedTuple):
    """All but `shear` are (F,). A `Metric` is the same with a leading axis for its views.

    Attributes:
        units: The step along each column that loses as much correlation. For a column of codes,
            unequal levels are 1 / unit apart.
        periods: Where not 0, the column is wound on a helix.
        drifts: The units of steps by whole periods; `units` where there is none.
        coded: Whether the column holds levels, which are only ever equal or not.
        angles: 1 for a longitude, 2 for its latitude, else 0. The two make a place on a sphere.
        shear: For each pair of a few columns, the log of how much faster the kernel decays along
            their diagonal than across it.
    """

    units: Array
    periods: Array
    drifts: Array
    coded: Array
    angles: Array
    shear: Array

    def places(self, points: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """On the host: points, (N, F), in these coordinates, (N, E). Codes stay as they are."""
        moved, wound = points.astype(float) - origin, self.periods > 0
        line = np.where(self.angles > 0, 0, moved / self.drifts)
        if self.shear.any():
            form = np.eye(len(self.units))
            form[np.triu_indices(len(form), 1)] = np.tanh(self.shear)
            spectrum, axes = np.linalg.eigh(form, "U")
            line = np.where(self.coded, 0, line) @ axes * spectrum.clip(1e-3) ** 0.5 @ axes.T
        angle = 2 * np.pi * moved[:, wound] / self.periods[wound]
        radius = (self.periods / self.units)[wound] / (2 * np.pi)
        parts = np.where(self.coded, points, line), radius * np.cos(angle), radius * np.sin(angle)
        return np.nan_to_num(np.hstack([*parts, self._on_sphere(points)]), posinf=0, neginf=0)

    def _on_sphere(self, points: np.ndarray) -> np.ndarray:
        if not self.angles.any():
            return points[:, :0]
        east, north = (np.argmax(self.angles == i) for i in (1, 2))
        degrees = points[:, [east, north]].astype(float)
        return np.asarray(unit_vectors(*degrees.T)) / np.radians(self.units[north])

    def finest(self) -> Metric:
        """For a `Metric`, that of one view in which points are near only if they are so in all."""
        units, coded = self.units.min(axis=0), self.coded.any(axis=0)
        view: Any = units, 0 * units, units, coded, self.angles[0], self.shear.mean(axis=0)
        return Metric(*(part[None] for part in view))

    def gaps(self) -> np.ndarray:
        """How far apart two levels are in each column of `places`, (E,); 0 for numbers."""
        added = 2 * np.count_nonzero(self.periods > 0) + 3 * int(self.angles.any())
        return np.r_[self.coded / self.units, np.zeros(added)]


Metric = View


def measured(prior: Prior, points: Array, valid: Array) -> tuple[Metric, Array]:
    """The kernel's views of these points, (N, F); and the variance of each view's term, (V,)."""
    prior, points = jax.lax.stop_gradient((prior, points))
    numbers = without_codes(points, prior.model.categories)
    hints = Hints(points, points[:, 0], valid)
    spread = hints.spread(numbers)
    # Measure near the middle; but off it, where no two points of a grid are equally near.
    middle = hints.mean(numbers) + spread * np.sin(np.arange(len(spread)) + 1.0) / 10
    apart = (((numbers - middle[None]) / spread[None]) ** 2).sum(axis=1)
    origin = points[jnp.argmin(jnp.where(valid, apart, jnp.inf))][None]
    views = [
        (_view(term, origin, spread, *columns), term.variance(origin)[0])
        for term, *columns in _aspects(prior, points.shape[1])
    ]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *views)


def _terms(kernel: Kernel) -> list[Kernel]:
    """Kernels that add up to this one, and read the same params."""
    if not is_built_in(kernel):
        return [kernel]
    if isinstance(kernel, Sum):
        return [Sum(**{name: term}) for name, part in kernel.terms for term in _terms(part)]
    if isinstance(kernel, Product):
        factors = [[(name, term) for term in _terms(part)] for name, part in kernel.terms]
        if math.prod(map(len, factors)) <= _MOST_TERMS:
            return [Product(**dict(choice)) for choice in itertools.product(*factors)]
    if isinstance(kernel, Wrapper):
        return [kernel.around(term) for term in _terms(kernel.kernel)]
    return [kernel]


def _aspects(prior: Prior, width: int) -> Iterator[tuple[Prior, Any, Any, Any]]:
    """For each view: its term, which columns count as levels, its `angles`, and any periods."""
    categories, has_plain = is_category(prior.model.categories, width), False
    columns = tuple(Column(i) for i in range(width))
    for kernel in _terms(prior.model.kernel):
        term = Prior(replace(prior.model, kernel=kernel), prior.params)
        outputs, angles = np.zeros(width, bool), np.zeros(width, np.int32)
        cycles: list[Array | None] = []
        for part, own, seen in parts_of(kernel, prior.params, columns):
            numbers = np.array([column.name for column in seen], int)
            if isinstance(part, Coregional):
                outputs[numbers[-1]] = True
            if isinstance(part, OnSphere) and not angles.any():
                angles[numbers[list(numbers_of((part.longitude, part.latitude), seen))]] = 1, 2
            has_period = isinstance(own, dict) and "period" in own and not isinstance(part, Wrapper)
            if has_period and np.shape(own["period"]) in ((), (1,), numbers.shape):
                cycles.append(jnp.zeros(width).at[numbers].set(own["period"]))
        has_plain |= not cycles
        for periods in cycles or [None]:
            yield term, categories | outputs, angles, periods
            if outputs.any():  # another output matters most at the very same place
                yield term, categories, angles, periods
    if not has_plain:  # what is near in time matters too, for as long as a period is wrong
        yield prior, categories, angles, None


def _view(
    prior: Prior,
    origin: Array,
    spread: Array,
    coded: np.ndarray,
    angles: np.ndarray,
    periods: Array | None,
) -> View:
    width, log_steps = len(spread), jnp.asarray(_LOG_STEPS, origin.dtype)
    least = _EXTREME * jnp.finfo(origin.dtype).eps
    heading = jnp.where((angles == 2) & (origin[0] > 0), -1, 1)  # no step may cross a pole

    def kept(moved: Array) -> Array:
        deviations = jnp.sqrt(prior.variance(jnp.vstack([origin, moved])))
        correlation = prior.covariance(origin, moved)[0] / deviations[0] / deviations[1:]
        return jnp.nan_to_num(correlation, nan=1)

    def log_unit(direction: Array, whole: Array | None = None) -> Array:
        """As a multiple of the direction, (F,); with `whole`, in multiples of that."""
        steps = jnp.exp(log_steps)[:, None] * direction[None]
        steps = steps if whole is None else jnp.floor(steps / whole[None]) * whole[None]
        lost = jnp.log(jnp.maximum(1 - kept(origin + steps), least)) - math.log(_LOST)
        after = jnp.argmax(lost > 0).clip(1)
        share = jnp.nan_to_num(lost[after] / (lost[after] - lost[after - 1])).clip(0, 1)
        found = log_steps[after] - share * (_LOG_STEPS[1] - _LOG_STEPS[0])
        return jnp.where((lost > 0).any(), found, log_steps[-1])

    def log_unit_of_one(moved: Array) -> Array:
        """As a multiple of the one step to each of these points, on a Gaussian profile."""
        correlation = jnp.abs(kept(moved)).clip(least, 1 - least)
        return jnp.log(math.log1p(-_LOST) / jnp.log(correlation)) / 2

    def along_axes(whole: Array | None = None) -> Array:
        def one(axis: Array) -> Array:
            return log_unit(jnp.where(jnp.arange(width) == axis, heading * spread, 0), whole)

        block = min(max(METRIC_ENTRIES // width, 1), width)
        return map_blocks(jax.vmap(one), jnp.arange(width), block, traced=True) + jnp.log(spread)

    units = along_axes()
    if coded.any():
        changed = np.eye(width, dtype=bool)[coded]
        other = jnp.where(changed, jnp.where(origin == 0, 1, 0), origin)
        units = jnp.asarray(units).at[np.flatnonzero(coded)].set(log_unit_of_one(other))
    first, second = np.triu_indices(width if width <= _SHEARED_UP_TO else 0, 1)
    drifts, shear = units, jnp.zeros(len(first), origin.dtype)
    if periods is not None:
        periods = jnp.where(coded, 0, jnp.abs(periods)).astype(origin.dtype)
        whole = jnp.where(periods > 0, periods, 1)
        within_one = log_unit_of_one(origin + jnp.diag(periods))
        drifts = jnp.where(within_one < 0, within_one + jnp.log(whole), along_axes(whole))
        drifts = jnp.where(periods > 0, jnp.maximum(drifts, units), units)
    elif len(first):
        axes = jnp.diag(jnp.where(coded, 0, jnp.exp(units)))
        diagonals = jnp.vstack([axes[first] - axes[second], axes[first] + axes[second]])
        across, along = jax.vmap(log_unit)(diagonals).reshape(2, -1)
        straight = ~coded & (angles == 0)
        shear = (across - along).clip(-_MOST_SHEAR, _MOST_SHEAR) * (
            straight[first] & straight[second]
        )

    def rounded(values: Array) -> Array:
        return _ROUNDING * jnp.round(jnp.nan_to_num(values) / _ROUNDING)

    units, drifts = (jnp.exp(rounded(part - units.min())) for part in (units, drifts))
    periods = jnp.zeros_like(units) if periods is None else periods
    return View(units, periods, drifts, jnp.asarray(coded), jnp.asarray(angles), rounded(shear))
