"""From the slopes that users pass, and their noise, to checked arrays like x, (N, D)."""

import math
from typing import Any

import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace
from fvgp_jax.data import inputs
from fvgp_jax.data.schema import Schema, categories_of, describe_category, positions
from fvgp_jax.data.tables import is_named_column, read

SLOPES = "slopes", "slope_noise_variance"  # the fields of `Data` that have the columns of x


def as_slopes(slopes: Any, noise: Any, x: Array, schema: Schema, valid: Array) -> dict[str, Any]:
    """The fields `SLOPES` for inputs x, (N, D), of this schema. Both are None without slopes."""
    if slopes is None:
        if noise is not None:
            raise ValueError("slope_noise_variance is the noise of slopes. Pass slopes= too.")
        return dict.fromkeys(SLOPES)
    slopes = _by_column(slopes, "slopes", x, schema, math.nan)
    noise = _by_column(0.0 if noise is None else noise, "slope_noise_variance", x, schema, 0.0)
    if slopes.shape != x.shape:
        raise ValueError(
            f"slopes has shape {slopes.shape} but x has shape {x.shape}. Pass one slope for each "
            "entry of x, and NaN where none was observed."
        )
    if noise.shape not in ((), x.shape[1:], (1, x.shape[1]), x.shape):
        raise ValueError(
            f"slope_noise_variance has shape {noise.shape} but slopes has shape {x.shape}. Pass "
            "one number, one per column, or one per slope."
        )
    xp = namespace(slopes, noise)
    missing = xp.isnan(slopes)
    noise = xp.where(missing, 0, xp.broadcast_to(noise, x.shape))
    inputs.require_non_negative(noise, "slope_noise_variance", valid)
    if not is_traced(slopes, valid):
        inputs.refuse_rows(np.isinf(slopes), valid, "slopes is infinite in {row}. Pass NaN there.")
        for i in categories_of(schema.columns):
            if (~missing[:, i] & valid).any():
                raise ValueError(
                    f"slopes has a slope where {describe_category(schema.columns, i)}, whose "
                    "levels have no order. Leave that column out, or fill it with NaN."
                )
    return dict(zip(SLOPES, (slopes, noise), strict=True))


def _by_column(value: Any, name: str, x: Array, schema: Schema, absent: float) -> Array:
    """Floats whose labelled columns are in the order of those of x. Named ones may be `absent`."""
    width = x.shape[1]
    if schema.names and width > 1 and is_named_column(value) and value.name in schema.names:
        value = {value.name: value}
    array, given = read(value, name, width)
    array, xp = array.astype(x.dtype), namespace(array)
    if schema.names and given.names:
        numbers = positions(given.names, schema.names, name, width, of_data=False)
        columns = dict(zip(numbers, array.T, strict=True))
        return xp.column_stack(
            [columns.get(i, xp.full_like(array[:, 0], absent)) for i in range(width)]
        )
    if width == 1 and array.ndim == 1:
        return array[:, None]
    return array[:, schema.order(given, name, width)] if array.shape[1:] == (width,) else array


def require_values(y: Array, slopes: Array | None, valid: Array) -> None:
    """Refuse values that are not finite, but for NaN in a row that has a slope."""
    if slopes is None:
        inputs.require_finite(y, "y", valid)
    elif not is_traced(y, slopes, valid):
        has_slope = ~np.isnan(slopes).all(axis=1)
        cure = "Only a row with a slope may lack its value. Remove it, or mark it False in valid=."
        inputs.require_finite(np.where(np.isnan(y) & has_slope, 0, y), "y", valid, cure)
