"""Data with slopes as one long table, in which each value and each slope is a row of its own.

Such a *reading* of a function f is [x, direction, is_value], (2 D + 1,). It stands for f(x) if
is_value is 1, and else for the derivative of f at x along the direction.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.placement import replicated, to_device_of
from fvgp_jax.data.data import Data
from fvgp_jax.data.schema import Schema


def value_readings(x: Array) -> Array:
    """The values at points: (M, D) to (M, 2 D + 1)."""
    xp = namespace(x)
    return xp.hstack([x, xp.zeros_like(x), xp.ones_like(x[:, :1])])


def slope_readings(x: Array, columns: Array) -> Array:
    """At each point, (M, D), the slope along the column of its number, (M,): (M, 2 D + 1)."""
    directions = (columns[:, None] == np.arange(x.shape[1] + 1)[None]).astype(x.dtype)
    return namespace(x, columns).hstack([x, directions])


def split(readings: Array) -> tuple[Array, Array, Array]:
    """The points and the directions, both (R, D), and which readings are values, (R,)."""
    width = readings.shape[1] // 2
    return readings[:, :width], readings[:, width:-1], readings[:, -1] > 0


def read_off(function: Callable[[Array], Array], readings: Array, axis: int = 0) -> Array:
    """The readings of a function of points, whose result has an entry per point along `axis`.

    Each entry depends on its own point alone, so one pass of forward mode gives all the slopes.
    """
    points, directions, is_value = split(readings)
    values, slopes = jax.jvp(function, (points,), (directions,))
    others = [i for i in range(values.ndim) if i != axis]
    return jnp.where(jnp.expand_dims(is_value, others), values, slopes)


def observed_slopes(data: Data) -> Array:
    """Which of the slopes of the data count, (N, D)."""
    slopes, valid = on_host(replicated((data.slopes, data.valid)))
    return ~namespace(slopes).isnan(slopes) & valid[:, None]


def row_count(data: Data) -> int:
    """How many rows `as_readings` gives. Under a transform, missing slopes take room too."""
    if data.slopes is None:
        return len(data.y)
    observed = observed_slopes(data)
    return len(data.y) + (observed.size if is_traced(observed) else int(observed.sum()))


def as_readings(data: Data, size: int | None = None) -> Data:
    """Data without slopes as it is; else as plain data whose x holds up to `size` readings.

    The N values come first and masked slopes last. So a row has the same number whether or not
    a transform hides which slopes are missing.
    """
    if data.slopes is None:
        return data
    own, count = on_host(replicated(data)), row_count(data) if size is None else size
    xp, observed = namespace(own), observed_slopes(own).ravel()
    chosen = namespace(observed).argsort(~observed, stable=True)[: count - len(data.y)]
    points, columns = divmod(chosen, data.x.shape[1])

    def joined(of_values: Array, of_slopes: Array | None) -> Array:
        return xp.concatenate([of_values, xp.ravel(of_slopes)[chosen]])

    table = Data.of_arrays(
        Schema(),
        x=xp.vstack([value_readings(own.x), slope_readings(xp.asarray(own.x)[points], columns)]),
        y=joined(own.y, own.slopes),
        noise_variance=joined(own.noise_variance, own.slope_noise_variance),
        valid=joined(own.valid & ~namespace(own.y).isnan(own.y), observed),
    )
    return to_device_of(table, data)
