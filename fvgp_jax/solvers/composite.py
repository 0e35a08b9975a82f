"""Vecchia's likelihood: the product of a plan's conditionals, a chunk of them at a time."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree
from fvgp_jax._base.devices import Devices, shard_rows
from fvgp_jax._base.padding import pad_rows
from fvgp_jax.model.prior import Prior
from fvgp_jax.solvers import closed_form, conditionals, sums
from fvgp_jax.solvers.cholesky import Cholesky
from fvgp_jax.solvers.gaussian import white_log_density
from fvgp_jax.solvers.groups import Groups
from fvgp_jax.solvers.protocol import Sites
from fvgp_jax.solvers.repeats import Repeats
from fvgp_jax.solvers.selection import chunk_size, masked
from fvgp_jax.solvers.strips import System

BLOCK = 512  # conditionals that have one weight. Every size of chunk divides it


class Neighbors(NamedTuple):
    """The plan. A site has the number of one of its rows, counted from 1.

    Attributes:
        sets: For each site, those that it is conditioned on and then itself. 0 stands for none,
            and rows of zeros fill it up to (N, k + 1).
        offsets: For each row, how many rows earlier its site stands, (N,).
        weights: How often each set counts in the likelihood, (N,).
        groups: Those whose effects are kept apart from the neighbours.
    """

    sets: Array
    offsets: Array
    weights: Array
    groups: Groups | None = None

    @staticmethod
    def of(sets: Array, offsets: Array, groups: Groups | None = None) -> Neighbors:
        return Neighbors(sets, offsets, (sets[..., -1] > 0).astype(np.float32), groups)

    def padded(self, size: int) -> Neighbors:
        return jax.tree.map(partial(pad_rows, size=size), self)


def innovation(prior: Prior, near: Sites, numbers: Array) -> Array:
    """For a `gathered` set, u: times the residuals, it is the last one's whitened value."""
    near = masked(near, numbers)
    return conditionals.last_innovation(Cholesky.of(prior, near).upper) * near.valid[-1]


def innovations_log_density(white: Array, u: Array) -> Array:
    """Of conditionals with these whitened values, (M,), and innovations, (M, k + 1), or zeros."""
    last = u[:, -1]
    return white_log_density(white, 1 / jnp.where(last == 0, 1, last), last != 0)


def log_density(
    prior: Prior,
    plan: Neighbors,
    sites: Sites,
    residual: Array,
    devices: Devices,
    uncertain: Array | None = None,
) -> Array:
    """Of a residual, (N,). If that holds errors in the effects of the plan's groups, and
    `uncertain` is their covariance, (M, M), this is the mean over those errors.
    """
    within: Array | float = 0.0
    if plan.offsets is not None:
        repeats = Repeats.of(prior, sites, plan.offsets)
        within = repeats.log_density(residual).sum()
        sites, residual = repeats.merged(sites), repeats.pooled(residual)
    if uncertain is None or plan.groups is None:
        return within + _summed(_known, plan, devices, (sites, residual), prior)
    rows = sites, residual, plan.groups.numbers
    return within + _summed(_averaged, plan, devices, rows, prior, uncertain)


def _known(prior: Prior, near: tuple[Sites, Array], sets: Array) -> Array:
    def one(sites: Sites, residual: Array, numbers: Array) -> System:
        return System.of(prior, masked(sites, numbers), residual, whole=True)

    return closed_form.log_density(partial(jax.vmap(one), *near, sets), conditionals)


def _averaged(prior: Prior, uncertain: Array, near: PyTree, sets: Array) -> Array:
    sites, residual, groups = near
    u = jax.vmap(partial(innovation, prior))(sites, sets)
    between = uncertain[groups[:, :, None, :, None], groups[:, None, :, None, :]].sum(axis=(3, 4))
    value = innovations_log_density((u * residual).sum(axis=1), u)
    return value - jnp.sum(u[:, :, None] * between * u[:, None]) / 2


def _summed(
    term: Callable[..., Array], plan: Neighbors, devices: Devices, rows: PyTree, *shared: PyTree
) -> Array:
    """The weighted sum of `term(*shared, gathered rows, sets)` over chunks of the sets."""

    def of_chunks(chunks: tuple[Array, Array], sets: Array, rows: PyTree, *shared: PyTree) -> Array:
        total = sums.summed(partial(term, *shared), rows, sets, chunks)
        return pad_rows(total[None], len(chunks[0]))  # `shard_rows` expects an entry for each chunk

    points, (count, width) = rows[0].points, plan.sets.shape
    size = 1 << min(chunk_size(BLOCK, width, points.shape[1]), count).bit_length() - 1
    multiple = size * len(devices or [None])
    length = -(-count // multiple) * multiple
    weights = pad_rows(plan.weights, length).reshape(-1, size).max(axis=1).astype(points.dtype)
    chunks = jnp.arange(length, dtype=np.int32).reshape(-1, size), jax.lax.stop_gradient(weights)
    return shard_rows(of_chunks, devices, chunks, plan.sets, rows, *shared).sum()
