"""One regression problem in every library, each with the same methods.

A library is built from a `Problem`. Each method does its set-up and returns the call to time, whose
result is made of NumPy arrays. A library lacks the methods for what it cannot do.
"""

from typing import NamedTuple

import numpy as np


class Problem(NamedTuple):
    """Zero mean, and theta = (variance, noise, length scales). The kernel is one of three.

    "matern" is Matérn-3/2, "sum" adds a squared exponential with length scales three times as
    long, and "own" is exp(-Σ |x1 - x2| / length scale), written as a user would write it.
    """

    x: np.ndarray
    y: np.ndarray
    theta: np.ndarray
    kernel: str

    @staticmethod
    def of(size, dimension, kernel="matern"):
        rng = np.random.default_rng(size)
        x = rng.uniform(size=(size, dimension))
        y = np.sin(4 * x).sum(axis=1) + 0.3 * rng.normal(size=size)
        theta = np.r_[1.3, 0.1, rng.uniform(0.2, 0.5, dimension) * dimension**0.5]
        return Problem(x, y - y.mean(), theta, kernel)

    def points(self, count):
        return np.random.default_rng(count).uniform(size=(count, self.x.shape[1]))


def compiled(function, *args):
    """The call of a jitted function on arguments that are on the device already."""
    import jax

    call, args = jax.jit(function), jax.device_put(args)
    return lambda: jax.tree.map(np.asarray, call(*args))


def in_blocks(predict, points):
    """A peer's prediction at many points, in blocks that spare its memory and cache."""
    blocks = np.split(points, range(2000, len(points), 2000))
    return lambda: np.concatenate([predict(block) for block in blocks], axis=-1)
