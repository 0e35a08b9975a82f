"""The range of a parameter: as a user bounds it, and as training searches it."""

from typing import Any

import numpy as np

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax._base.pytrees import pytree

LOCATION_RANGE = 1e3  # steps each way: far beyond the data, yet finite for a global search


@pytree
class Bounds:
    """The range of one parameter, ends included. Each end is a number or has its shape.

    Equal ends freeze the parameter. A range above zero is searched in log space.
    """

    low: Any = -np.inf
    high: Any = np.inf


@pytree
class Parameter:
    """A parameter's start value and range, in natural units.

    `step` is a change of the size that matters to the fit; it sets the optimiser's scale.
    `log` allows log space where the range is above zero. It is False for a location, such
    as a mean, whose sign depends on where the user's zero is.
    """

    start: Array | float
    low: Array | float
    high: Array | float
    step: Array | float
    log: Array | bool

    @staticmethod
    def positive(start: Array | float, low: Array | float, high: Array | float) -> "Parameter":
        """A scale, searched in log space."""
        return Parameter(start, low, high, start, log=True)

    @staticmethod
    def location(start: Array | float, step: Array | float) -> "Parameter":
        """A value of either sign, within a thousand steps of its start."""
        return Parameter(
            start, start - LOCATION_RANGE * step, start + LOCATION_RANGE * step, step, log=False
        )

    @staticmethod
    def frozen(value: Array | float) -> "Parameter":
        """A value that training leaves alone, unless the user gives it bounds."""
        xp = namespace(value)
        return Parameter(value, value, value, xp.where(value == 0, 1, xp.abs(value)), log=True)


def is_parameter(node: Any) -> bool:
    return isinstance(node, Parameter)
