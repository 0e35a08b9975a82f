"""Mixture components as unconstrained fields, and what the observations say about each.

A component of P coordinates has C channels: its log weight, P means, P log variances, and the
entries below the diagonal of L in its covariance L diag(variances) Lᵀ. An array of fields is
(N, K, C), for N stations and K components.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

from fvgp_jax._base.arrays import Array, namespace, on_host
from fvgp_jax._base.blocks import map_blocks
from fvgp_jax._base.precision import jit
from fvgp_jax._base.tuning import E_STEP_BLOCK, E_STEP_ROWS
from fvgp_jax.mixture.cells import Cells
from fvgp_jax.mixture.stations import Stations

# Observations taken off a component's count for each of its parameters. This is a Dirichlet prior
# with negative exponents, under which a component that is not needed fades away.
_PENALTY = 1.0
_LEAST_SHARE = 1e-3  # of its count that a component keeps, so that its log weight stays finite
_TINY_COUNT = 1e-6  # added to counts that we divide by
_MAX_LOG_RATIO = 30  # of the density at a bin's end to its mass; more is rounding in a far tail
_ABSENT = -1e30  # the log weight of a component that is only padding
_MOST_DOUBT = 0.5  # the variance of a log variance that counts, so no unused component explodes
FAR_TAIL = 1e3  # standard deviations that stand for infinity, which would give NaN
_LONGEST_STEP = 2.0  # for a log weight or a log variance, whose likelihood is far from quadratic


def channel_count(coordinates: int) -> int:
    """C, for values with so many coordinates."""
    return (coordinates + 1) * (coordinates + 2) // 2


class Channels(NamedTuple):
    """Fields split by meaning. The last axes are 1, P, P and P (P - 1) / 2 long."""

    log_weight: Array
    mean: Array
    log_variance: Array
    coupling: Array

    @staticmethod
    def of(fields: Array) -> Channels:
        p = (math.isqrt(8 * fields.shape[-1] + 1) - 3) // 2
        edges = (0, 1, 1 + p, 1 + 2 * p, None)
        return Channels(*(fields[..., a:b] for a, b in pairwise(edges)))

    def joined(self) -> Array:
        return namespace(self).concatenate(self, axis=-1)

    def mixing(self) -> Array:
        """L, (..., P, P)."""
        p = self.mean.shape[-1]
        identity = jnp.broadcast_to(jnp.eye(p, dtype=self.mean.dtype), (*self.mean.shape, p))
        return identity.at[..., *np.tril_indices(p, -1)].set(self.coupling) if p > 1 else identity

    def marginal_variance(self) -> Array:
        """The diagonal of the covariance, (..., P)."""
        return (self.mixing() ** 2 * jnp.exp(self.log_variance)[..., None, :]).sum(axis=-1)


class Statistics(NamedTuple):
    """Sums over each station's observations, weighted by each component's responsibility.

    They are of the innovations e = L⁻¹ (value - mean), in standard deviations.
    """

    total: Array  # Σ 1, (N, K)
    first: Array  # Σ e, (N, K, P)
    second: Array  # Σ e eᵀ, (N, K, P, P)
    log_likelihood: Array  # (N,)


class Step(NamedTuple):
    """The `pseudo_observations` of the fields, and how well the old fields did."""

    values: Array  # (N, K, C)
    noise: Array  # (N, K, C)
    log_likelihood: Array  # of all stations
    log_prior: Array  # of the components' weights
    log_densities: Array  # as from `log_densities`


def statistics(stations: Stations, fields: Array) -> tuple[Statistics, Array]:
    """The E-step, and the `log_densities`."""
    totals, densities = [], []
    for cells, (rows, density) in _by_row(stations, fields):
        densities.append(density.ravel())
        flat = jnp.concatenate([part.reshape(len(part), -1) for part in rows], axis=1)
        totals.append(cells.total(flat, len(fields)))  # one scatter compiles faster than four
    edges = np.cumsum([math.prod(part.shape[1:]) for part in rows])[:-1]
    pieces = zip(jnp.split(sum(totals), edges, axis=1), rows, strict=True)
    sums = Statistics(*(piece.reshape(-1, *part.shape[1:]) for piece, part in pieces))
    return sums, jnp.concatenate(densities)


@jit
def log_densities(stations: Stations, fields: Array) -> Array:
    """The log density of every entry of the points, then the log mass of every bin; flat."""
    return jnp.concatenate([density.ravel() for _, (_, density) in _by_row(stations, fields)])


def _by_row(stations: Stations, fields: Array) -> Iterator[tuple[Cells, tuple[Statistics, Array]]]:
    channels = Channels.of(fields)
    channels = channels._replace(log_weight=jax.nn.log_softmax(channels.log_weight, axis=1))
    for of_row, cells in ((_of_points, stations.points), (_of_bins, stations.bins)):

        def one(row: Cells, of_row: Callable[..., Any] = of_row) -> tuple[Statistics, Array]:
            here = jax.tree.map(lambda a: a[row.station], channels)
            return of_row(here, row.values, row.weights, stations.resolution)

        if len(cells.station) > E_STEP_ROWS:
            yield cells, map_blocks(jax.vmap(one), cells, E_STEP_BLOCK, traced=True)
        elif len(cells.station):
            yield cells, jax.vmap(one)(cells)


def _responsibilities(log_terms: Array, weights: Array) -> tuple[Array, Array]:
    """Log terms, (K, W), to weighted responsibilities, (K, W), and log densities, (W,)."""
    top = log_terms.max(axis=0)
    terms = jnp.exp(log_terms - top[None])
    total = terms.sum(axis=0)
    return terms * (weights / total)[None], top + jnp.log(total)


def _of_points(
    channels: Channels, values: Array, weights: Array, resolution: Array
) -> tuple[Statistics, Array]:
    """One row, (P, W). A rounded value counts as spread evenly over its step."""
    p, mixing = len(values), channels.mixing()
    inverse_std = jnp.exp(-channels.log_variance / 2)
    innovations: list[Array] = []
    for i in range(p):
        explained = sum(mixing[:, i, j, None] * innovations[j] for j in range(i))
        innovations.append(values[i][None] - channels.mean[:, i, None] - explained)
    e = [innovation * inverse_std[:, i, None] for i, innovation in enumerate(innovations)]
    # A uniform rounding error has the variance step² / 12.
    rounding = (resolution[None] * inverse_std) ** 2 / 12
    width = (channels.log_variance + rounding + math.log(2 * math.pi)).sum(axis=1, keepdims=True)
    log_terms = channels.log_weight - (width + sum(a**2 for a in e)) / 2
    share, log_density = _responsibilities(log_terms, weights)
    count = share.sum(axis=1)
    first = jnp.stack([(share * a).sum(axis=1) for a in e], axis=1)
    second = jnp.stack([jnp.stack([(share * (a * b)).sum(axis=1) for b in e], 1) for a in e], 1)
    second += (count[:, None] * rounding)[:, :, None] * jnp.eye(p, dtype=rounding.dtype)[None]
    return Statistics(count, first, second, weights @ log_density), log_density


def _of_bins(
    channels: Channels, ends: Array, weights: Array, resolution: Array
) -> tuple[Statistics, Array]:
    """One row, (2, W), by the moments of each normal distribution cut off at the two ends."""
    std = jnp.exp(channels.log_variance / 2)
    a, b = (jnp.clip((end[None] - channels.mean) / std, -FAR_TAIL, FAR_TAIL) for end in ends)
    log_mass = log_normal_mass(a, b)
    at_a, at_b = (
        jnp.exp(jnp.minimum(norm.logpdf(end) - log_mass, _MAX_LOG_RATIO)) for end in (a, b)
    )
    share, log_density = _responsibilities(channels.log_weight + log_mass, weights)
    count = share.sum(axis=1)
    first = (share * (at_a - at_b)).sum(axis=1)
    second = (share * (1 + a * at_a - b * at_b)).sum(axis=1)
    # Nothing in the counts stops a component from shrinking to a spike inside one bin.
    second = jnp.maximum(second, count * (resolution / std[:, 0]) ** 2 / 12)
    sums = Statistics(count, first[:, None], second[:, None, None], weights @ log_density)
    return sums, log_density


def log_normal_mass(a: Array, b: Array) -> Array:
    """log(Φ(b) - Φ(a)), accurate in both tails."""
    flip = a + b > 0
    log_low, log_high = norm.logcdf(jnp.where(flip, -b, a)), norm.logcdf(jnp.where(flip, -a, b))
    log_ratio = jnp.minimum(log_low - log_high, -1e-12)  # below 0, also where the ends round alike
    return log_high + jnp.log(-jnp.expm1(log_ratio))


def em_step(stations: Stations, fields: Array, uncertainty: Array, width: int = 0) -> Step:
    """An E-step and an M-step, on the host. Up to `width` components share compiled code."""
    count = fields.shape[1]
    if count < width:
        absent = np.zeros((len(fields), width - count, fields.shape[2]), fields.dtype)
        uncertainty = np.concatenate([uncertainty, absent], axis=1)
        absent[..., 0] = _ABSENT
        fields = np.concatenate([fields, absent], axis=1)
    step = on_host(_em_step(stations, fields, uncertainty))
    return step._replace(values=step.values[:, :count], noise=step.noise[:, :count])


@jit
def _em_step(stations: Stations, fields: Array, uncertainty: Array) -> Step:
    sums, densities = statistics(stations, fields)
    penalty = _PENALTY * fields.shape[-1]
    log_prior = -penalty * jnp.log(jnp.maximum(sums.total.sum(axis=0) / penalty, 1)).sum()
    values, noise = pseudo_observations(fields, uncertainty, sums)
    return Step(values, noise, sums.log_likelihood.sum(), log_prior, densities)


def pseudo_observations(fields: Array, uncertainty: Array, sums: Statistics) -> tuple[Array, Array]:
    """The M-step, as a noisy observation of every field: values and variances, (N, K, C).

    Each is one Fisher-scoring step from the current field. `uncertainty` is the fields' variance.
    """
    current = Channels.of(fields)
    mixing, std = current.mixing(), jnp.exp(current.log_variance / 2)
    count = sums.total[..., None] + _TINY_COUNT
    support = count.sum(axis=0, keepdims=True)
    penalised = count * jnp.maximum(1 - _PENALTY * fields.shape[-1] / support, _LEAST_SHARE)
    second = sums.second / count[..., None]

    log_weight = jax.nn.log_softmax(current.log_weight, axis=1)
    expected = penalised.sum(axis=1, keepdims=True) * jnp.exp(log_weight) + _TINY_COUNT
    weight_step, weight_noise = _capped(penalised / expected - 1, 1 / expected)

    mean_step = (mixing * (std * sums.first / count)[..., None, :]).sum(axis=-1)
    marginal = current.marginal_variance()

    # Counting the mean's own uncertainty keeps a component from collapsing on a single value.
    mean_variance = jnp.minimum(Channels.of(uncertainty).mean / marginal, 1)
    # So does that of the log variance, u, as the expected precision is exp(u / 2) times greater.
    inflation = jnp.exp(jnp.minimum(Channels.of(uncertainty).log_variance, _MOST_DOUBT) / 2)
    excess = (jnp.diagonal(second, axis1=-2, axis2=-1) + mean_variance) * inflation - 1
    excess *= sums.total[..., None] / count  # 0 without observations
    variance_step, variance_noise = _capped(excess, jnp.broadcast_to(2 / count, excess.shape))

    rows, columns = np.tril_indices(std.shape[-1], -1)
    ratio = std[..., :, None] / std[..., None, :]
    slope = jnp.tril(jnp.clip(second, -1, 1) * ratio, -1)
    values = Channels(
        log_weight + weight_step,
        current.mean + mean_step,
        current.log_variance + variance_step,
        current.coupling + (mixing @ slope)[..., rows, columns],
    )
    noise = Channels(
        weight_noise, marginal / count, variance_noise, ratio[..., rows, columns] ** 2 / count
    )
    return values.joined(), noise.joined()


def _capped(step: Array, noise: Array) -> tuple[Array, Array]:
    """Cap a step and shrink its variance alike: the gradient, step / noise, stays the same."""
    shrink = _LONGEST_STEP / jnp.maximum(step, _LONGEST_STEP)
    return step * shrink, noise * shrink
