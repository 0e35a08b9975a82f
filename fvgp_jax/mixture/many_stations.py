"""Fitting a mixture to many stations: first on a shared basis, then about a full GP's location."""

from collections.abc import Callable
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import numpy as np

from fvgp_jax._base.arrays import Array, on_host
from fvgp_jax._base.blocks import map_unpadded
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.placement import placed_like
from fvgp_jax._base.progress import progress
from fvgp_jax._base.pytrees import take
from fvgp_jax._base.threads import sharing_cores
from fvgp_jax._base.tuning import EXACT_LOCATION_UP_TO, INDUCING_POINTS, SHARED_BLOCK, for_size
from fvgp_jax.data.schema import Schema, categories_of
from fvgp_jax.mixture.basis import Basis, Weights
from fvgp_jax.mixture.components import Channels, channel_count
from fvgp_jax.mixture.coordinates import Coordinates, Encoded, Warp
from fvgp_jax.mixture.fitted import MixtureFit
from fvgp_jax.mixture.joint_em import repeats
from fvgp_jax.mixture.location import Location, has_detail
from fvgp_jax.mixture.own import own_fields
from fvgp_jax.mixture.residuals import Residuals, are_repeated, discounted
from fvgp_jax.mixture.shared import Shared
from fvgp_jax.mixture.starts import standardised
from fvgp_jax.mixture.stations import Moments, Stations
from fvgp_jax.mixture.variational import FIRST_RATE, Problem, trained
from fvgp_jax.model.model import Model

COMPONENTS = 5
_CANDIDATES = 2048  # stations among which the inducing points start
_FIRST_LOOK = 8  # rounds after which residuals show how alike the values of a station are
_COMMON = 40  # stations of a level
_REFIT = 4  # a refit takes steps so many times shorter, and so many times fewer
_PER_STATION, _PER_FIELD = 150, 40_000  # the numbers held for each


def fit_many_stations(
    source: Stations, components: int, rounds: int, earlier: Shared | None
) -> MixtureFit:
    """As `fit_mixture`, in linear time."""
    stations = source.latent()
    size, fields = len(stations.x), components * channel_count(stations.coordinates)
    call = f"A mixture of {components} components on {size:,} stations"
    need = size * (_PER_STATION + 8 * stations.x.shape[1]) + _PER_FIELD * fields
    require_memory(need, call, "Give fewer components, or take a sample of the rows.")
    stations = stations if stations.valid.all() else stations.subset(stations.valid)
    stations, moments, centre, scale = standardised(replace(stations, schema=Schema()))
    with sharing_cores(), progress(None, "rounds") as bar:
        shared = _fit_shared(
            stations, moments, source.schema, components, rounds, bar.update, earlier
        )
        station_fields, station_uncertainty = own_fields(stations, moments, shared)
    arrays: dict[str, Any] = {
        "shares": np.ones(1, centre.dtype),
        "gps": None,
        "x": stations.x,
        "valid": stations.valid,
        "station_fields": station_fields,
        "station_uncertainty": station_uncertainty,
        "typical_log_variance": None,
        "centre": centre,
        "scale": scale,
        "value_scale": source.scale,
    } | {name: getattr(source, name) for name in ("lower", "upper", "strays", "resolution")}
    arrays = placed_like(on_host(arrays), source)
    fitted = MixtureFit(Model(), (components,), source.schema, shared=shared, **arrays)
    return fitted.conditioned_anew()


def _fit_shared(
    stations: Stations,
    moments: Moments,
    schema: Schema,
    components: int,
    rounds: int,
    tick: Callable[[], Any],
    earlier: Shared | None,
) -> Shared:
    """For standardised stations, all valid. It resumes an `earlier` fit that covers them."""
    x, values = np.asarray(stations.x), np.asarray(moments.mean[:, 0])
    earlier = earlier if earlier and earlier.coordinates.covers(x) else None
    coordinates = (
        earlier.coordinates if earlier else Coordinates.of(x, categories_of(schema.columns))
    )
    encoded = map_unpadded(coordinates.encoded, x, SHARED_BLOCK)
    warp = earlier.basis.warp if earlier else coordinates.first_warp(encoded.levels, values)
    order = _order(warp, encoded, values)
    shape = _first_shape(stations.coordinates, components)
    shared = earlier or _untrained(coordinates, warp, encoded, order, shape)
    problem = Problem.of(stations, shared, encoded, order)
    rate, rounds = (FIRST_RATE / _REFIT, rounds // _REFIT + 1) if earlier else (FIRST_RATE, rounds)
    spare = repeats(stations, moments)
    repeated = are_repeated(spare)

    def about(mean: np.ndarray, std: np.ndarray) -> Problem:
        return problem.weighted_as(discounted(stations, spare, mean, std))

    if shared.location is None:
        if repeated and not earlier:
            zeros = np.zeros(moments.mean.shape)
            shared = trained(shared, about(zeros, zeros + 1), rate, min(rounds, _FIRST_LOOK), tick)
        problem = about(*shared.moments(x)) if repeated else problem
        shared = trained(shared, problem, rate, rounds, tick)
        if earlier or stations.coordinates > 1:
            return shared

    pooled = shared._replace(basis=_pooled(shared.basis, encoded.levels))
    u, (mean, std) = np.asarray(pooled.warped(x)), (a[:, 0] for a in shared.moments(x))
    residuals = Residuals.of(stations, mean, std)
    # On few stations the fields have learned some of the noise, so the GP takes all of their place.
    anew = not earlier and len(x) <= EXACT_LOCATION_UP_TO
    if not (earlier or anew or has_detail(u, residuals, std, order)):
        return shared
    residuals = residuals._replace(mean=residuals.mean + anew * mean)
    location, offset = Location.of(
        np.asarray(shared.straightened(x)), schema, residuals, shared.location
    )
    shared = shared._replace(location=location)
    if repeated:
        problem = about((offset.mean + (not anew) * mean)[:, None], std[:, None])
    if anew:
        left = np.sqrt(np.mean((residuals.mean - offset.mean) ** 2) + residuals.within)
        weights = Weights.first(len(shared.weights.mean), shape, left, 0.4)
        shared = shared._replace(basis=pooled.basis, weights=weights)
    return trained(shared, problem.with_offset(offset), rate, rounds // 2 + 1, tick)


def _pooled(basis: Basis, levels: Array) -> Basis:
    """With one place for all rare levels, whose own would give their values away."""
    warp = basis.warp
    common = np.bincount(levels.ravel(), minlength=len(warp.embedding))[:, None] >= _COMMON
    return basis._replace(warp=warp._replace(embedding=warp.embedding * common))


def _order(warp: Warp, x: Encoded, values: np.ndarray) -> np.ndarray:
    """The stations in an order that depends neither on that of the rows nor on levels' names."""
    of_levels = warp.embedding[x.levels, 0]
    return np.lexsort(np.column_stack([x.places, of_levels, values]).astype(np.float32).T)


def _untrained(
    coordinates: Coordinates, warp: Warp, x: Encoded, order: np.ndarray, shape: Array
) -> Shared:
    """The inducing points start where k-means++ would: the first few cover the region."""
    rng, count = np.random.default_rng(0), for_size(INDUCING_POINTS, len(order))
    rows = rng.permutation(order)[:_CANDIDATES]
    u, chosen = np.asarray(coordinates.warped(warp, take(x, rows))), []
    apart: np.ndarray = np.ones(len(rows))
    for i in range(count):
        chosen.append(rng.choice(len(rows), p=(apart + 1e-12) / (apart + 1e-12).sum()))
        squares = ((u - u[chosen[-1]]) ** 2).sum(axis=1)
        apart = np.minimum(apart, squares) if i else squares
    basis = Basis(warp, np.zeros((count, u.shape[1])))
    weights = Weights.first(count + u.shape[1], shape, 0.8, 1.25)
    return Shared(coordinates, take(x, rows[chosen]), basis, weights)


def _first_shape(p: int, components: int) -> Array:
    """Components, (K, C), at quantiles of a normal distribution; the middle one wide and light."""
    strides = np.r_[1 / components, np.sqrt(np.arange(1, p) ** 2 + 1)]
    places = np.vectorize(NormalDist().inv_cdf)(
        (np.arange(components)[:, None] + 0.5) * strides % 1
    )
    log_weight, log_variance = np.zeros((components, 1)), 0 * places - (components > 1)
    if components > 2:
        log_weight[components // 2], log_variance[components // 2] = -1, 1
    coupling = np.zeros((components, p * (p - 1) // 2))
    return Channels(log_weight, 0.6 * places, log_variance, coupling).joined()
