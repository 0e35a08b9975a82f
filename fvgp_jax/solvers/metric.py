"""Units in which a kernel decays equally fast along every axis, for the search for neighbours.

They are measured on the kernel itself, so that they exist for any kernel.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.blocks import map_blocks
from fvgp_jax._base.padding import capacity, pad_rows
from fvgp_jax._base.precision import jit
from fvgp_jax._base.tuning import METRIC_ENTRIES
from fvgp_jax.data.levels import Categories, is_category, without_codes
from fvgp_jax.model.prior import Prior, is_rowwise
from fvgp_jax.parameters.hints import Hints

_LOG_STEPS = np.linspace(-22, 10, 257)  # that are tried, in units of the spread: past any bound
_LOST = 0.1  # an axis's unit is the step at which this share of the correlation is gone
_EXTREME = 100  # epsilons: a correlation between levels counts as no nearer than this to 0 or 1
_ROUNDING = 0.2  # of the log units, which then hold still while a fit settles


def located(prior: Prior, points: Array, valid: Array) -> tuple[Array, Array]:
    """The points, (N, F), in those units from the first valid one; and the units, (F,).

    Codes stay as they are. Unequal ones differ by 1, which is 1 / unit in those units.
    """
    prior, points = jax.lax.stop_gradient((prior, points))
    origin, log_steps = points[jnp.argmax(valid)][None], jnp.asarray(_LOG_STEPS, points.dtype)
    categories = prior.model.categories
    spread = Hints(points, points[:, 0], valid).spread(without_codes(points, categories))

    def correlation(moved: Array) -> Array:
        variances = prior.variance(moved) * prior.variance(origin)
        return prior.covariance(origin, moved)[0] / jnp.sqrt(variances)

    def log_scale(axis: Array) -> Array:
        step = jnp.where(jnp.arange(len(spread)) == axis, spread, 0)
        lost = 1 - correlation(origin + jnp.exp(log_steps)[:, None] * step[None])
        lost = jax.lax.cummax(jnp.nan_to_num(lost, nan=0).clip(1e-12))
        rising = jnp.log(lost) + 1e-6 * log_steps  # strictly, as interpolation needs
        return jnp.interp(jnp.log(_LOST), rising, log_steps)

    block = min(max(METRIC_ENTRIES // len(spread), 1), len(spread))
    axes = jnp.arange(len(spread))
    log_scales = map_blocks(jax.vmap(log_scale), axes, block, traced=True) + jnp.log(spread)
    if categories:  # another level is as far as the step that loses as much, on a Gaussian profile
        changed = np.eye(len(spread), dtype=bool)[list(categories)]
        kept = correlation(jnp.where(changed, jnp.where(origin == 0, 1, 0), origin))
        least = _EXTREME * jnp.finfo(kept.dtype).eps
        kept = jnp.nan_to_num(kept, nan=1).clip(least, 1 - least)
        log_units = jnp.log(math.log1p(-_LOST) / jnp.log(kept)) / 2
        log_scales = jnp.asarray(log_scales).at[np.array(categories)].set(log_units)
    scales = jnp.exp(_ROUNDING * jnp.round((log_scales - log_scales.min()) / _ROUNDING))
    return placed(points, origin, scales, categories), scales


def placed(points: Array, origin: Array, scales: Array, categories: Categories) -> Array:
    """Points, (N, F), in the units `scales`, (F,), from `origin`, (1, F); codes as they are."""
    coded = is_category(categories, len(scales))[None]
    return jnp.where(coded, points, (points - origin) / scales[None])


def level_gaps(scales: Array, categories: Categories) -> Array:
    """How far apart two levels are in each column, (F,); 0 in a column of numbers."""
    return is_category(categories, len(scales)) / scales


def located_inputs(prior: Prior, x: Array, valid: Array) -> tuple[Array, Array]:
    """`located` for concrete inputs, (N, D). The places are followed by those of padding."""
    size = capacity(len(x)) if is_rowwise(prior.model) else len(x)
    return _of_inputs(prior, pad_rows(x, size), pad_rows(valid, size))


@jit
def _of_inputs(prior: Prior, x: Array, valid: Array) -> tuple[Array, Array]:
    filled = jnp.where(valid[:, None], x, x[jnp.argmax(valid)][None])
    return located(prior, prior.points(filled), valid)
