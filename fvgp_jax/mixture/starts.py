"""Starting mixtures, with components that mean the same thing at every station."""

import math
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.control import repeat
from fvgp_jax.mixture.cells import Cells
from fvgp_jax.mixture.components import Channels, em_step
from fvgp_jax.mixture.stations import Moments, Stations


class Start(NamedTuple):
    """How the components of different stations relate at first."""

    relative: Array | float  # 1: they follow each station's own mean and spread; 0: they stay put
    weight_variance: Array | float  # of a station's log weights around the common mixture's
    shape_variance: Array | float  # the same, of its other channels


MOVING_MODES = Start(1.0, 0.0, 1.0)  # for modes that move with x
FIXED_MODES = Start(0.0, 1.0, 0.0)  # for modes that stay put while their weights change

# Rounds of EM for a start, which need not converge. Each is over-relaxed by a factor below 2, so
# that it still contracts near an optimum.
_ROUNDS, _OVER_RELAXATION = 40, 1.7
_NARROWING = 0.7  # K components start K^-0.7 as wide as their station, so that neighbours overlap
_APART = 0.7  # standard deviations of a component, by which each of its halves moves
_RESTARTS, _ROUNDS_PER_RESTART = 3, 15  # of `station_mixtures`
_CONSTANT = 1e-26  # a variance below this share of the squared mean is float64's rounding
_LEAST_RESOLUTION = 1e-6  # of the pooled spread: no component gets narrower, even on equal values
_RIDGE = 1e-4  # keeps the correlations of coordinates that are equal, or constant, invertible
_TINY = 1e-12  # keeps the logarithm of a variance or a weight finite


def standardised(stations: Stations) -> tuple[Stations, Moments, Array, Array]:
    """The stations and their moments with pooled mean 0 and variance 1; the centre and scale."""
    stations = on_host(stations)
    count, mean, variance = stations.moments()
    xp, share = namespace(mean), count / count.sum()
    centre = mean[0] + share @ (mean - mean[:1])
    pooled = share @ (variance + (mean - centre[None]) ** 2) + stations.resolution**2 / 12
    size = xp.where(centre == 0, 1, centre**2)
    scale = xp.sqrt(xp.where(pooled > _CONSTANT * size, pooled, size))

    def rescaled(values: Array) -> Array:
        return (values - centre[None, :, None]) / scale[None, :, None]

    points, bins = stations.points, stations.bins
    stations = replace(
        stations,
        points=points._replace(values=rescaled(points.values)),
        bins=bins._replace(values=rescaled(bins.values)) if len(bins.values) else bins,
        resolution=xp.maximum(stations.resolution / scale, _LEAST_RESOLUTION),
    )
    moments = Moments(count, (mean - centre[None]) / scale[None], variance / scale[None] ** 2)
    return stations, moments, centre, scale


def starting_fields(
    stations: Stations, moments: Moments, components: int, start: Start, width: int
) -> tuple[Array, Array]:
    """Fields and their variances, (N, K, C), by EM with stations shrunk to one common mixture."""
    base, unit = _spread_out(stations, moments, components, start)
    xp, valid = namespace(base, start), on_host(stations.valid)
    is_weight = np.arange(base.shape[-1]) == 0
    prior_variance = xp.where(is_weight, start.weight_variance, start.shape_variance).astype(
        base.dtype
    )

    def step(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        fields, uncertainty = state
        values, noise = em_step(stations, fields, uncertainty, width)[:2]
        values = values + (_OVER_RELAXATION - 1) * (values - fields)
        values, noise = (values - base) / unit, noise / unit**2
        precision = valid[:, None, None] / (noise + prior_variance[None, None])
        common = (precision * values).sum(0, keepdims=True) / precision.sum(0, keepdims=True)
        own = prior_variance[None, None] * precision
        return base + unit * (common + own * (values - common)), unit**2 * own * noise

    return repeat(range(_ROUNDS), step, (base, 0 * base), traced=is_traced(base))


def split(
    fields: Array, uncertainty: Array, counts: Array, components: int
) -> tuple[Array, Array, Array]:
    """Cut the heaviest components in two, so that there are so many. Each keeps its moments.

    For fields and their variances, (N, K, C): the new ones, and the number of each one's parent.
    """
    old = fields.shape[1]
    heaviest = np.argsort(-counts @ softmax(fields[..., 0], axis=1))[: components - old]
    parents, side = np.r_[:old, heaviest], np.zeros((1, components, 1), fields.dtype)
    side[:, heaviest], side[:, old:] = -1, 1
    log_weight, mean, log_variance, coupling = Channels.of(fields[:, parents])
    log_weight -= abs(side) * math.log(2)
    # Along the first innovation, which moves the other coordinates by the first column of L.
    below = coupling[..., np.tril_indices(mean.shape[-1], -1)[1] == 0]
    column = np.concatenate([np.ones_like(log_weight), below], axis=-1)
    mean += side * _APART * np.exp(log_variance[..., :1] / 2) * column
    log_variance[..., :1] += abs(side) * math.log(1 - _APART**2)
    halves = Channels(log_weight, mean, log_variance, coupling)
    return halves.joined(), uncertainty[:, parents], parents


def _correlations(points: Cells, mean: Array, std: Array) -> tuple[Array, Array]:
    """For values standardised by each station's (N, P): the Cholesky factor of their correlations,
    and axes, as rows, with the same Gram matrix. Both are (P, P).

    The axes are those of the whitened values' fourth moments (Cardoso's FOBI), least first:
    clusters lie apart along a direction of low kurtosis, however thin they are along it.
    """
    station, values, weights = on_host(points)
    xp, identity = namespace(values, mean, std), np.eye(values.shape[1], dtype=values.dtype)
    if len(identity) == 1:
        return identity, identity
    z = (values - xp.asarray(mean)[station][..., None]) / xp.asarray(std)[station][..., None]
    shares = weights / weights.sum()
    second = xp.einsum("riw,rjw,rw->ij", z, z, shares) + _RIDGE * identity
    root = xp.linalg.cholesky(second)
    white = xp.einsum("ij,rjw->riw", xp.linalg.inv(root), z)
    fourth = xp.einsum("riw,rjw,rw->ij", white, white, shares * (white**2).sum(axis=1))
    root = root / second.diagonal()[:, None] ** 0.5
    axes = root @ xp.linalg.eigh(fourth)[1]
    return root, (axes * xp.where(axes[:1] < 0, -1, 1)).T


def _uncensored(bins: Cells, count: Array, mean: Array, std: Array) -> tuple[Array, Array]:
    """The moments of a normal distribution, from those that it has with its top cut off.

    EM leaves a component that lies beyond the censored values about where it starts. Without this
    that is just beyond them, and survival would fall to 0 there.
    """
    if not len(bins.station):
        return mean, std
    bins, normal = on_host(bins), NormalDist()
    xp = namespace(bins, mean)
    share = xp.where(bins.values[:, 1] == np.inf, bins.weights, 0).sum() / count
    cuts = np.linspace(6, -1.5, 76)  # the moments of min(Z, cut), for up to 93% above the cut
    above, density = np.array([(normal.cdf(-cut), normal.pdf(cut)) for cut in cuts]).T
    first, second = cuts * above - density, 1 - above - cuts * density + cuts**2 * above
    shift, variance = (
        xp.interp(share, above, moment).astype(mean.dtype) for moment in (first, second - first**2)
    )
    return mean - std * shift / variance**0.5, std / variance**0.5


def _spread_out(
    stations: Stations, moments: Moments, components: int, start: Start
) -> tuple[Array, Array]:
    """Components at the quantiles of a normal distribution, and the unit of each field."""
    count, mean, variance = moments
    xp, p = namespace(moments, start), mean.shape[1]
    # A station with few values borrows from the pooled mean 0 and variance 1.
    own_share = (start.relative * count**2 / (count**2 + 1)).astype(mean.dtype)[:, None]
    mean, std = own_share * mean, xp.sqrt(own_share * variance + (1 - own_share) + _TINY)
    mean, std = _uncensored(stations.bins, count.sum(), mean, std)
    root, axes = _correlations(stations.points, mean, std)
    ones = xp.ones((len(mean), components, p), mean.dtype)
    std = std[:, None] * ones
    # A lattice: even steps along the first axis, and irrational ones along the others, which two
    # components leave out.
    strides = np.r_[1 / components, np.sqrt(np.arange(1, p) ** 2 + 1) * (components > 2)]
    levels = (np.arange(components)[:, None] + 0.5) * strides % 1
    places = np.vectorize(NormalDist().inv_cdf)(np.where(strides > 0, levels, 0.5))
    places = (places - places.mean(axis=0)).astype(mean.dtype) @ axes
    rows, columns = np.tril_indices(p, -1)
    ratio, pivots = std[..., rows] / std[..., columns], root.diagonal()
    log_variance = 2 * xp.log(std * pivots[None, None] * components ** (-_NARROWING / p))
    coupling = ratio * (root[rows, columns] / pivots[columns])[None, None]
    fields = Channels(0 * ones[..., :1], mean[:, None] + std * places[None], log_variance, coupling)
    return fields.joined(), Channels(ones[..., :1], std, ones, ratio).joined()


def station_mixtures(
    stations: Stations, components: int, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """A mixture of its own at each station: means and variances, (N, K).

    All stations share the weights, (K,). Left out, those are learned, and the components come in
    the order of their means.
    """
    size = len(stations.x)
    stations, moments, centre, scale = standardised(stations.at_capacity())
    fields = np.asarray(_spread_out(stations, moments, components, MOVING_MODES)[0])
    fields[..., 0] = 0 if weights is None else np.log(weights + _TINY)
    own, stations = fields[:size], jax.device_put(stations)
    mean, std = (
        np.asarray(moments.mean)[:size],
        (np.asarray(moments.variance)[:size] + _TINY) ** 0.5,
    )
    for step in range(_RESTARTS * _ROUNDS_PER_RESTART):
        # Start again from the typical shape, so that the components align across stations.
        if step and step % _ROUNDS_PER_RESTART == 0:
            offset, log_variance = (own[..., 1] - mean) / std, 2 * np.log(std)
            log_ratio = own[..., 2] - log_variance
            own[..., 1] = mean + std * np.median(offset, axis=0)
            own[..., 2] = log_variance + np.median(log_ratio, axis=0)
        new = np.asarray(em_step(stations, fields.copy(), 0 * fields).values)[:size]
        own[..., 1:] = new[..., 1:]
        if weights is None:
            log_total = np.logaddexp.reduce(new[..., 0], axis=1, keepdims=True)
            shares = np.exp(new[..., 0] - log_total)
            own[..., 0] = np.log(shares.mean(axis=0))
            own[:] = np.take_along_axis(own, own[..., 1:2].argsort(axis=1), axis=1)
    centre, scale = np.asarray(centre), np.asarray(scale)
    return centre + scale * own[..., 1], scale**2 * np.exp(own[..., 2])
