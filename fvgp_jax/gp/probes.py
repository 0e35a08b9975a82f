"""Noticing that a host function has changed: it may read anything, so its values are compared."""

from typing import NamedTuple

import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax.model.prior import OnHost, Prior


def spread_rows(size: int) -> np.ndarray:
    """The numbers of up to eight rows that stand for all."""
    return np.arange(0, size, -(-size // 8))


class Probe(NamedTuple):
    """What the host functions return at the data: a few rows of the kernel's matrix; the mean."""

    rows: Array
    mean: Array

    @staticmethod
    def of(prior: Prior, x: Array) -> Probe:
        kernel, mean = (isinstance(f, OnHost) for f in (prior.model.kernel, prior.model.mean))
        return Probe(
            prior.covariance(x[spread_rows(len(x))], x) if kernel else np.zeros(0),
            prior.mean(x) if mean else np.zeros(0),
        )

    def equals(self, other: Probe) -> bool:
        return all(map(np.array_equal, self, other, strict=True))

    def continues(self, prior: Prior, x: Array, variance: Array) -> bool:
        """Whether the kernel's matrix at more points x begins with the one that was probed.

        `variance` was its diagonal. A kernel that depends on the shape of the call, as by adding an
        identity matrix, does not.
        """
        size = self.rows.shape[1]
        rows = spread_rows(size)
        wide = prior.covariance(x[rows], x)
        pairs = [
            (wide[:, :size], self.rows),
            (prior.variance(x)[:size], np.asarray(variance)[:size]),
            (prior.covariance(x, x[rows]).T, wide),
            (prior.covariance(x[rows], x[rows]), wide[:, rows]),
        ]
        return all(np.allclose(*pair, rtol=1e-12, atol=0) for pair in pairs)
