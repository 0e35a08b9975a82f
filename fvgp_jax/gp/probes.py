"""Noticing that a host function has changed: it may read anything, so its values are compared."""

from typing import Any

import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax.model.prior import OnHost, Prior


def spread_rows(size: int) -> np.ndarray:
    """The numbers of up to eight rows that stand for all."""
    return np.arange(0, size, -(-size // 8))


def probe(prior: Prior, x: Array) -> np.ndarray:
    """What the host functions return now: the mean, and a few rows of the kernel's matrix."""
    parts = [np.zeros(0)]
    if isinstance(prior.model.kernel, OnHost):
        parts.append(prior.covariance(x[spread_rows(len(x))], x).ravel())
    if isinstance(prior.model.mean, OnHost):
        parts.append(prior.mean(x))
    return np.concatenate(parts)


def entries(prior: Prior, x: Array, size: int) -> np.ndarray | None:
    """A few rows and the diagonal of a host kernel's matrix at x, among the first `size` points.

    None if they differ with the shape of the call, as when it adds an identity matrix. While they
    stay the same as x grows, so does the matrix that was factorised.
    """
    rows = spread_rows(size)
    wide, tall = prior.covariance(x[rows], x), prior.covariance(x, x[rows])
    square = prior.covariance(x[rows], x[rows])
    if not (same(wide, tall.T) and same(wide[:, rows], square)):
        return None
    return np.vstack([wide, prior.variance(x)])[:, :size]


def same(first: Any, second: Any) -> bool:
    """Whether both are known, and equal to rounding."""
    known = first is not None and second is not None
    return known and np.allclose(first, second, rtol=1e-12, atol=0)
