"""A parameter as training sees it: its range, and what is believed of it beforehand."""

from dataclasses import field
from typing import Any, NamedTuple, Protocol

import numpy as np

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax._base.pytrees import STATIC, pytree

LOCATION_RANGE = 1e3  # steps each way: far beyond the data, yet finite for a global search


@pytree
class Bounds:
    """The range of one parameter, ends included. Each end is a number or has its shape.

    Equal ends freeze the parameter. A range above zero is searched in log space.
    """

    low: Any = -np.inf
    high: Any = np.inf


@pytree
class Hyperprior:
    """A weak prior in the form of Student's t: (1 + z² / (tail scale²))^(-tail / 2).

    z is log(value / centre) for a scale, and value - centre for a location. Near the centre it is
    a normal density of sd `scale`; far away it falls as |z|^-tail, so that data can overrule it.
    If `pooled`, it holds for a robust mean of z over the entries, which are drawn to that mean.
    """

    centre: Array | float
    scale: Array | float
    tail: Array | float = 4.0
    pooled: bool = field(default=False, metadata=STATIC)


class Clues(NamedTuple):
    """K other values, (K, ...). Those whose `evidence`, (K,), is above zero are worth a search."""

    values: Array
    evidence: Array


class Seeker(Protocol):
    """A pytree that looks for what a fit has missed."""

    @property
    def factors(self) -> tuple[float, ...]:
        """Multiples of the value that may be better, if the rest of the fit stays as it is."""

    @property
    def count(self) -> int:
        """K, the number of its clues."""

    def __call__(self, residuals: Array, value: Array) -> Clues:
        """From the fit's residuals, (N or more,), and its value of the parameter, (D,) or (1,)."""


@pytree
class Parameter:
    """A parameter's start value and range, in natural units.

    `step` is a change of the size that matters to the fit; it sets the optimiser's scale.
    `log` allows log space where the range is above zero. It is False for a location, such
    as a mean, whose sign depends on where the user's zero is. Without a `prior`, all of the
    range is equally likely. `seek` suggests where to search
    again. `usual` is the default start, if the user gave another. `is_own` marks one that
    no piece has a default for.
    """

    start: Array | float
    low: Array | float
    high: Array | float
    step: Array | float
    log: Array | bool
    prior: Hyperprior | None = None
    seek: Seeker | None = None
    usual: Array | None = None
    is_own: bool = field(default=False, metadata=STATIC)

    @staticmethod
    def positive(
        start: Array | float,
        low: Array | float,
        high: Array | float,
        prior: Hyperprior | None = None,
    ) -> Parameter:
        """A scale, searched in log space."""
        return Parameter(start, low, high, start, True, prior)

    @staticmethod
    def location(
        start: Array | float, step: Array | float, prior: Hyperprior | None = None
    ) -> Parameter:
        """A value of either sign, within a thousand steps of its start."""
        reach = LOCATION_RANGE * step
        return Parameter(start, start - reach, start + reach, step, False, prior)

    @staticmethod
    def frozen(value: Array | float) -> Parameter:
        """A value that training leaves alone, unless the user gives it bounds."""
        xp = namespace(value)
        return Parameter(value, value, value, xp.where(value == 0, 1, xp.abs(value)), log=True)


def is_parameter(node: Any) -> bool:
    return isinstance(node, Parameter)
