"""The data of a `GP`: as it is given, and in the units that the model works in."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.pytrees import read_only
from fvgp_jax.data import inputs
from fvgp_jax.data.data import Data
from fvgp_jax.parameters.hints import Hints


def given_data(dimension: int, x_data: Any, y_data: Any, variances: Any) -> Data:
    """The arguments of the constructor or of an update, checked, on the host."""
    table = inputs.as_numeric_locations(x_data, "x_data", dimension)
    one_row = len(table.values) == 1  # whose index holds the names of the columns
    inputs.require_same_order(
        x_data=None if one_row else x_data, y_data=y_data, variances=variances
    )
    x = np.asarray(inputs.rounded(table, "x_data", np.float64))
    if x.shape[1] != dimension:
        raise ValueError(f"x_data has shape {x.shape}, but input_space_dim is {dimension}.")
    y = np.atleast_1d(inputs.as_floats(y_data, "y_data"))
    y = np.asarray(inputs.as_per_point(y, "y_data", x, float))
    known = 0 if variances is None else variances
    known = np.asarray(inputs.as_per_point(known, "variances", x, float, scalar=True))
    inputs.require_finite(x, "x_data", cure="Remove that row.")
    inputs.require_finite(y, "y_data", cure="Remove that row.")
    inputs.require_non_negative(known, "variances")
    return Data(x, y, noise_variance=known).unchecked(schema=table.schema)


def normalization(y: Array, normalize: bool) -> tuple[float, float]:
    """The offset and the scale that bring values, (N,), to [0, 1]; or that leave them."""
    return (float(y.min()), float(np.ptp(y)) or 1.0) if normalize else (0.0, 1.0)


@dataclass(frozen=True)
class Observations:
    """Data in the units that the model works in: y = (given y - offset) / scale."""

    data: Data  # its noise is 0 if no variances were given
    level: float  # the one noise level that stands in for them; else 0
    learned: bool = False  # whether training has set that level
    offset: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        read_only(self.data)  # an edit in place would leave the factorisation stale

    @cached_property
    def mean(self) -> float:
        return float(self.data.y.mean())

    @staticmethod
    def of(
        given: Data, has_variances: bool, normalize: bool, before: Observations | None = None
    ) -> Observations:
        """Of data as it was given. A noise level that was learned `before` is kept."""
        offset, scale = normalization(given.y, normalize)
        data = given.unchecked(
            y=(given.y - offset) / scale, noise_variance=given.noise_variance / scale**2
        )
        if has_variances:
            return Observations(data, 0.0, False, offset, scale)
        if before is not None and before.learned:
            level = before.level * (before.scale / scale) ** 2
            return Observations(data, level, True, offset, scale)
        level = float(0.01 * Hints(data.x, data.y, data.valid).spread(data.y)) ** 2
        return Observations(data, level, False, offset, scale)

    def as_given(self) -> Data:
        """The data in the user's units."""
        return self.data.unchecked(
            y=self.data.y * self.scale + self.offset,
            noise_variance=self.data.noise_variance * self.scale**2,
        )

    def updated(self, given: Data, *, append: bool) -> Data:
        """The data as given after an update, with its columns in the order that they have here."""
        old = self.data
        if old.schema.columns or (append and not given.columns):
            given = given.continuing(old, "x_data")
        if not append:
            return given
        old = self.as_given().unchecked(schema=given.schema)
        return jax.tree.map(lambda *parts: np.concatenate(parts), old, given)
