"""`predict_slopes`: what a posterior says of the function's gradient."""

import math
from typing import Any

import numpy as np

from fvgp_jax._base.arrays import Array, namespace, on_host
from fvgp_jax.data.readings import slope_readings
from fvgp_jax.inference.posterior import Posterior, solved
from fvgp_jax.inference.prediction import Prediction, moments_at
from fvgp_jax.model.slopes import discrete_columns, with_slopes


def predict_slopes(post: Posterior, x_new: Any) -> Prediction:
    """The posterior mean and variance of the slope along each column at `x_new`, each (M, D).

    The data need not have slopes. As in `predict`, the variances allow for fitted parameters.
    Along a category or an output number, both are NaN. Along times, slopes are per second.

    Args:
        post: From `condition`, with the exact solver and a smooth kernel.
        x_new: As for `predict`. If the data has T outputs, points without an output number are
            predicted for all of them, as (M, T, D).
    """
    now = solved(post)
    x, shape = now.queries(x_new)
    model, width = now.prior.model, x.shape[1]
    discrete = {*discrete_columns(model, width), *([width - 1] if now.data.schema.outputs else [])}
    columns = [i for i in range(width) if i not in discrete]
    model = with_slopes(model, width, columns, noisy=False)
    points = on_host(x)
    points = namespace(points).repeat(points, len(columns), axis=0)
    readings = slope_readings(points, np.tile(columns, len(x)))
    now = now._replace(prior=type(now.prior)(model, now.prior.params))
    moments = on_host(now.for_predictions(len(readings)).pointwise(moments_at, readings))

    def by_column(values: Array) -> Array:
        values = values.reshape(*shape, len(columns))
        own = dict(zip(columns, namespace(values).moveaxis(values, -1, 0), strict=True))
        absent, asked = np.full(shape, math.nan, x.dtype), width - (len(shape) > 1)
        return namespace(values).stack([own.get(i, absent) for i in range(asked)], axis=-1)

    return Prediction(*now.placed(tuple(map(by_column, moments)), x))
