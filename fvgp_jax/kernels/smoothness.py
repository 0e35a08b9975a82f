"""Whether a kernel's draws have slopes: known for the built-in kernels, and tested for others."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax.kernels.base import BaseKernel, Kernel, Wrapper, parts_of
from fvgp_jax.kernels.stationary import compact, exponential, matern
from fvgp_jax.parameters.trees import Params

_STEPS = 10.0 ** np.arange(-14, 12)  # they must reach well below and above any length scale
# An error of higher order than h² is so many times smaller at a tenth of the step h. That is 100
# for the order h² itself, and 1,000 for the Matérn-3/2 kernel.
_FASTER = 150
_NEGLIGIBLE = 1e-4  # of the variance of a difference
# At ten times the step, that variance is 100 times as large for a smooth kernel and 10 times for
# the exponential. A factor in this range that holds steady over three decades marks a cusp.
_ROUGH_GROWTH, _STEADY = (3, 60), 1.2


def _formula(part: Kernel) -> Kernel:
    """The part itself, or the built-in formula that it adapts to categories."""
    adapts = isinstance(part, BaseKernel) and not isinstance(part, Wrapper)
    return getattr(part, "kernel", part) if adapts else part


def is_rough(part: Kernel) -> bool:
    """Whether this part of a kernel is a built-in one without slopes at any parameters."""
    return any(_formula(part) is rough for rough in (exponential, compact))


def matern_params(kernel: Kernel, params: Params) -> list[Params]:
    """The branches of `params` that hold the smoothness of a `matern` part."""
    return [own for part, own, _ in parts_of(kernel, params) if _formula(part) is matern]


def matches_differences(
    entry: Callable[[Array, Array], Array], point: Array, direction: Array, variance: Array
) -> Array:
    """Whether `variance` is that of the slope at one point, (F,), for the kernel `entry(a, b)`.

    If it is, f(x + h direction) - f(x) has the variance h² `variance`, but for an error of higher
    order. We look at the shortest step h at which that error stands out from rounding. A cusp or
    white noise fails, and so does a guarded square root, which hides a term from autodiff.
    """
    moved = point[None] + _STEPS.astype(point.dtype)[:, None] * direction[None]
    own = entry(point, point)
    found = own + jax.vmap(lambda b: entry(b, b) - 2 * entry(point, b))(moved)
    squared_steps = jnp.sum((moved - point[None]) ** 2, axis=1)  # as they were rounded
    length = direction @ direction
    expected = variance * squared_steps / jnp.where(length > 0, length, 1)
    error = jnp.abs(found - expected)
    visible = error[:-1] > np.finfo(point.dtype).eps ** (2 / 3) * own
    agrees = (_FASTER * error[:-1] < error[1:]) | (error < _NEGLIGIBLE * expected)[:-1]
    agrees = agrees[visible.argmax()] | ~visible.any()
    return jnp.isfinite(variance) & agrees & ~_has_cusp(jnp.where(visible, found[:-1], jnp.nan))


def _has_cusp(variances: Array) -> Array:
    """From those of differences at all steps. It sees a cusp whose tip a guard has rounded."""
    growth = variances[1:] / variances[:-1]
    runs = jnp.stack([growth[:-2], growth[1:-1], growth[2:]])
    least, most = runs.min(axis=0), runs.max(axis=0)
    return jnp.any(
        (least > _ROUGH_GROWTH[0]) & (most < _ROUGH_GROWTH[1]) & (most < _STEADY * least)
    )
