"""`fit_mixture`: from stations to a trained mixture of GPs."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import field, replace
from typing import Any

import jax
import numpy as np

from fvgp_jax import inputs
from fvgp_jax.data import Data
from fvgp_jax.devices import Devices, as_devices
from fvgp_jax.mixture.fields import FieldPosterior, Smoother
from fvgp_jax.mixture.joint_em import JointEM, by_station
from fvgp_jax.mixture.selection import best_blend, best_start
from fvgp_jax.mixture.starts import standardised
from fvgp_jax.mixture.stations import Moments, Stations
from fvgp_jax.model import Model
from fvgp_jax.parameters import Hints, Params, starts_of
from fvgp_jax.progress import progress
from fvgp_jax.solvers import prepare
from fvgp_jax.threads import sharing_cores
from fvgp_jax.tracing import STATIC, Array, is_traced, namespace, placed_like, pytree
from fvgp_jax.training.defaults import resolve
from fvgp_jax.training.space import Space


@pytree
class MixtureFit:
    """A trained mixture, for `predict_mixture`. A pytree.

    It may be a blend of several mixtures, whose K components then stand one after another.
    Fields are in units of the standardised values.

    Attributes:
        model: The GP model of every field.
        sizes: The number of components of each mixture in the blend.
        shares: Their weights in the blend.
        gps: The GP of each field; `gps.params` has leading axes (K, C).
        x, valid: The stations, (N, D) and (N,).
        station_fields, station_uncertainty: The fields there and their variances, (N, K, C).
        typical_log_variance: Each component's average over the stations, (K, P).
        centre, scale: What standardised the values, (P,).
        lower, upper: The hard limits.
    """

    model: Model = field(metadata=STATIC)
    sizes: tuple[int, ...] = field(metadata=STATIC)
    columns: inputs.Columns = field(metadata=STATIC)
    shares: Array
    gps: FieldPosterior
    x: Array
    valid: Array
    station_fields: Array
    station_uncertainty: Array
    typical_log_variance: Array
    centre: Array
    scale: Array
    lower: Array
    upper: Array

    @property
    def components(self) -> int:
        """K, the number of components of a prediction."""
        return sum(self.sizes)


def fit_mixture(
    stations: Stations,
    components: int | None = None,
    *,
    model: Model | None = None,
    params: Params = None,
    bounds: Any = None,
    fixed: Any = None,
    rounds: int = 40,
    devices: Sequence[Any] | None = None,
) -> MixtureFit:
    """Fit a Gaussian mixture whose weights, means and variances are each a GP over x.

    Args:
        stations: The data.
        components: K. Left out, mixtures of growing size are tried, and those that best predict
            each station from the others are blended. Under jit or vmap it must be given.
        model: The GP model of every field. The default is `Model()`.
        params, bounds, fixed: As for `fit`. Entries in the units of x, such as length scales
            and periods, are as usual; variances and means refer to a standardised field.
        rounds: Steps of EM, each of which also moves every GP's parameters once.
        devices: JAX devices to shard the components' GPs over.
    """
    if not isinstance(stations, Stations) or stations.x.ndim != 2:
        raise TypeError("stations must be one Stations, as from Stations.from_samples(x, values).")
    inputs.require_precision(stations.x.dtype)
    inputs.require_count(rounds, "rounds")
    traced, source = is_traced(stations), stations
    if components is None and traced:
        raise ValueError("Under jit or vmap, components must be given: it sets the result's shape.")
    model = Model() if model is None else model
    stations = stations if traced else stations.at_capacity()
    stations, moments, centre, scale = standardised(replace(stations, columns=None))
    smoother = _smoother(
        model, stations, moments, len(source.x), as_devices(devices), params, bounds, fixed
    )
    if not traced:
        stations, smoother = placed_like((stations, smoother), None if devices else source)

    compiling = nullcontext() if traced else smoother.compiling()
    with sharing_cores(), compiling, progress(None, "EM rounds", shown=not traced) as bar:
        em = JointEM(stations, moments, smoother, rounds, bar.update)
        if components is None:
            members, shares = best_blend(em)
        else:
            size = inputs.require_count(components, "components")
            members, shares = [best_start(em, size)], np.ones(1)
        whole = jax.tree.map(lambda *parts: namespace(parts).concatenate(parts), *members)
        gps = smoother.condition(whole.learners, whole.observed)
    if not is_traced(gps) and not np.all(gps.state.usable):
        raise np.linalg.LinAlgError(
            "A field's covariance matrix is not positive definite. Test the model's kernel with "
            "kernels.check_kernel, and check params and bounds."
        )
    fitted = MixtureFit(
        model,
        tuple(len(member.typical_log_variance) for member in members),
        source.columns,
        shares.astype(centre.dtype),
        gps,
        stations.x,
        stations.valid,
        by_station(whole.smoothed.value),
        by_station(whole.smoothed.variance),
        whole.typical_log_variance,
        centre,
        scale,
        stations.lower,
        stations.upper,
    )
    return placed_like(fitted, source)


def _smoother(
    model: Model, stations: Stations, moments: Moments, size: int, devices: Devices, *overrides: Any
) -> Smoother:
    """The fields' GPs start from the defaults for the standardised means of the stations."""
    x, valid, y = stations.x, stations.valid, moments.mean[:, 0]
    hints = Hints(x, y, valid)
    y = (y - hints.mean(y)) / hints.spread(y - hints.mean(y))
    layout = Data.tree_unflatten(None, (x, y, 0 * y, valid, None))
    real = jax.tree.map(lambda a: a[:size], layout)
    parameters = resolve(model, real, *overrides)
    layout = prepare(model, starts_of(parameters), real).padded(len(x)).unchecked(x=x)
    return Smoother(model, devices, Space.of(parameters, x.dtype), layout)
