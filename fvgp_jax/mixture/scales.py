"""`Scale`: how a value follows from a latent one, which is a plain Gaussian mixture."""

from typing import Any, NamedTuple

import numpy as np

from fvgp_jax._base.arrays import Array, namespace

# How far rounding error may put a count from a multiple of the step: in ulps, and at most in steps.
_ULPS, _MOST_SLACK = 64, 0.01


class Scale(NamedTuple):
    """The map from a latent z to a value, before any hard limits clip it.

    - real: the value is z. `origin` is -inf.
    - positive: origin + unit log(1 + eᶻ). It is exponential near the origin and linear far beyond
      `unit`, so that a wide component does not blow up the mean.
    - share: origin + unit / (1 + e⁻ᶻ), if `bounded`.

    Counts are then rounded to multiples of `step`, which is 0 for other values. All fields are
    arrays, so that unlike scales can be stacked and share compiled code.
    """

    origin: Array
    unit: Array
    bounded: Array
    step: Array

    @staticmethod
    def of(
        origin: float = -np.inf,
        unit: float = 1,
        *,
        bounded: bool = False,
        step: float = 0,
        dtype: Any = np.float64,
    ) -> Scale:
        """From plain numbers. The default leaves values as they are."""
        return Scale(*(np.asarray(number, dtype) for number in (origin, unit, bounded, step)))

    def to_latent(self, y: Any) -> Any:
        """z for a value y; infinite beyond the range of the warp."""
        xp, warped, bounded = namespace(self, y), self.origin > -np.inf, self.bounded > 0
        u = (xp.where(xp.isinf(y), 0, y) - xp.where(warped, self.origin, 0)) / self.unit
        outside = (u <= 0) | ((u >= 1) & bounded) | xp.isinf(y)
        u = xp.where(outside, 0.5, u)
        odds = xp.where(bounded, u, -xp.expm1(-u)) / xp.where(bounded, 1 - u, 1)
        z = xp.log(odds) + xp.where(bounded, 0, u)
        beyond = xp.where(y > self.origin + self.unit / 2, np.inf, -np.inf).astype(z.dtype)
        return xp.where(warped, xp.where(outside, beyond, z), y)

    def from_latent(self, z: Any) -> Any:
        """The value for z, not yet rounded."""
        xp, warped = namespace(self, z), self.origin > -np.inf
        small = xp.exp(xp.where(z > 0, -z, z))
        softplus = xp.where(z > 0, z, 0) + xp.log1p(small)
        u = xp.where(self.bounded > 0, xp.where(z > 0, 1, small) / (1 + small), softplus)
        return xp.where(warped, xp.where(warped, self.origin, 0) + self.unit * u, z)

    def slope(self, z: Any) -> Any:
        """The derivative of `from_latent`."""
        xp = namespace(self, z)
        small = xp.exp(xp.where(z > 0, -z, z))
        slope = xp.where(self.bounded > 0, small / (1 + small), xp.where(z > 0, 1, small))
        return xp.where(self.origin > -np.inf, self.unit * slope / (1 + small), 1)

    def floor(self, y: Any) -> Any:
        """The largest possible value up to y."""
        xp = namespace(self, y)
        step = xp.where(self.step > 0, self.step, 1)
        slack = xp.minimum(_ULPS * np.finfo(step.dtype).eps * xp.abs(y / step), _MOST_SLACK)
        return xp.where(self.step > 0, xp.floor(y / step + slack) * step, y)

    def ceil(self, y: Any) -> Any:
        """The smallest possible value from y on."""
        return -self.floor(-y)

    def nearest(self, y: Any) -> Any:
        """The nearest possible value."""
        return self.floor(y + self.step / 2)

    def is_possible(self, y: Any) -> Any:
        """Whether y is a multiple of the step, if there is one."""
        return self.floor(y) == self.ceil(y)

    def recorded_as(self, y: Any, resolution: Any, lower: Any, upper: Any) -> tuple[Any, Any]:
        """The values that are recorded as y: from the first to below the second."""
        xp, count = namespace(self, y, resolution, lower, upper), self.nearest(y)
        low = xp.where(y <= lower, -np.inf, xp.where(y >= upper, y, y - resolution / 2))
        high = xp.where(y >= upper, np.inf, xp.where(y <= lower, y, y + resolution / 2))
        return xp.where(self.step > 0, count, low), xp.where(self.step > 0, count + self.step, high)

    def latent_bin(self, low: Array, high: Array, lower: Any, upper: Any) -> tuple[Array, Array]:
        """The latent ends of the values from `low` to below `high`, given the hard limits.

        A bin that reaches a limit stands for everything beyond it too.
        """
        xp = namespace(self, low, high, lower, upper)
        low, high = (self.ceil(end) - self.step / 2 for end in (low, high))
        return (
            xp.where(low <= lower, -np.inf, self.to_latent(low)),
            xp.where(high >= upper, np.inf, self.to_latent(high)),
        )


def describe(scale: Scale | None, lower: Any, upper: Any, strays: Any = None) -> str:
    """In plain words, such as "positive, on a log scale well below 250; a point mass at 0"."""
    if any(np.ndim(number) for number in (lower, upper, *(scale or ()))):
        return "each with its own limits and scale"
    origin, unit, bounded, step = map(float, Scale.of() if scale is None else scale)
    lower, upper, strays = float(lower), float(upper), float(strays or 0)
    log = f", on a log scale well below {unit:.3g}" if np.isfinite(origin) else ""
    if step:
        kind = "whole numbers" if step == 1 else f"multiples of {step:g}"
        ends = zip(("from", "up to"), (lower, upper), strict=True)
        parts = [kind + "".join(f" {word} {end:g}" for word, end in ends if np.isfinite(end)) + log]
    else:
        if bounded:
            parts = [f"shares from {lower:g} to {upper:g}, on a logit scale"]
        elif log:
            parts = [("positive" if lower >= 0 else f"from {lower:g}") + log]
        else:
            parts = ["real numbers"]
        reached = (lower, lower > origin), (upper, not bounded or upper < origin + unit)
        parts += [f"a point mass at {end:g}" for end, mass in reached if mass and np.isfinite(end)]
    if strays:
        parts.append(f"{strays:,.0f} stray value{'s' * (round(strays) != 1)} set aside")
    return "; ".join(parts)
