"""`fit_mixture`: from stations to a trained mixture of GPs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fvgp_jax._base.arrays import is_traced
from fvgp_jax.data import inputs
from fvgp_jax.mixture.few_stations import fit_few_stations
from fvgp_jax.mixture.fitted import MixtureFit
from fvgp_jax.mixture.many_stations import COMPONENTS, fit_many_stations
from fvgp_jax.mixture.stations import Stations
from fvgp_jax.model.model import Model
from fvgp_jax.parameters.trees import Params

# A station is full with so many values. Up to so many stations each field gets a GP of its own.
_FULL, _MOST_FULL_STATIONS, _MOST_SPARSE_STATIONS = 10, 800, 300


def fit_mixture(
    stations: Stations,
    components: int | None = None,
    *,
    model: Model | None = None,
    params: Params = None,
    bounds: Any = None,
    fixed: Any = None,
    start: MixtureFit | None = None,
    rounds: int = 40,
    devices: Sequence[Any] | None = None,
) -> MixtureFit:
    """Fit a Gaussian mixture whose weights, means and variances are each a GP over x.

    Above a few hundred stations the GPs share one basis, and the cost is linear in the values. That
    needs an eager call without `model`, `params`, `bounds`, `fixed` or `devices`.

    Args:
        stations: The data.
        components: K. Left out, many stations get five. For few, mixtures of growing size are
            tried, and the best are blended. Under jit or vmap it must be given.
        model: The GP model of every field. The default for few stations is `Model()`.
        params, bounds, fixed: As for `fit`. Entries in the units of x, such as length scales
            and periods, are as usual; variances and means refer to a standardised field.
        start: An earlier fit to carry on from, on these stations or others. It sets the number of
            components, the model, and what `params`, `bounds` and `fixed` did.
        rounds: The most rounds of training for one mixture, which stops once it has converged.
        devices: JAX devices to shard the components' GPs over.
    """
    if not isinstance(stations, Stations) or stations.x.ndim != 2:
        raise TypeError("stations must be one Stations, as from Stations.from_samples(x, values).")
    inputs.require_precision(stations.x.dtype)
    inputs.require_count(rounds, "rounds")
    if start is not None:
        given = {"components": components, "model": model, "params": params}
        stations = _continuing(stations, start, given | {"bounds": bounds, "fixed": fixed})
        components, model = start.components, start.model
    if isinstance(model, Model):
        model.require_gaussian("fit_mixture")
    traced = is_traced(stations)
    if components is None and traced:
        raise ValueError("Under jit or vmap, components must be given: it sets the result's shape.")
    if components is not None:
        components = inputs.require_count(components, "components")
    is_usual = all(own is None for own in (model, params, bounds, fixed, devices))
    earlier = start.shared if start else None
    if earlier and devices is not None:
        raise ValueError("start shares one basis among its fields, so devices cannot shard them.")
    if earlier or (is_usual and not traced and _are_many(stations)):
        return fit_many_stations(stations, components or COMPONENTS, rounds, earlier)
    model, overrides = Model() if model is None else model, (params, bounds, fixed)
    return fit_few_stations(stations, components, rounds, start, model, devices, overrides)


def _continuing(stations: Stations, start: MixtureFit, others: dict[str, Any]) -> Stations:
    """The stations with the columns of an earlier fit; it refuses what does not go with that."""
    if not isinstance(start, MixtureFit) or start.x.ndim != 2:
        raise TypeError("start must be one MixtureFit, as fit_mixture returns.")
    for name in (name for name, value in others.items() if value is not None):
        raise ValueError(f"start sets {name} too. Pass only one of them.")
    if is_traced(stations, start):
        raise ValueError("start does not work under jit or vmap. Give components there.")
    if start.gps is not None and start.search is None:
        raise ValueError("start is from version 0.1, which kept no bounds. Fit once without it.")
    now, before = (
        (s.x.dtype.name, s.x.shape[1], p)
        for s, p in ((stations, stations.coordinates), (start, start.centre.size))
    )
    if now != before:
        raise ValueError(
            f"The precision, the columns of x and the coordinates of a value are {now} in "
            f"stations, but {before} in start. They must be the same."
        )
    schema = start.schema.including({"stations": stations.schema}, start.x.shape[1])
    return stations.continuing(schema, start.x, "stations")


def _are_many(stations: Stations) -> bool:
    """Whether to share a basis. A GP for each field pays only where stations have many values."""
    size = int(np.sum(stations.valid))
    values = sum(float(np.sum(cells.weights)) for cells in (stations.points, stations.bins))
    return size > (_MOST_FULL_STATIONS if values >= _FULL * size else _MOST_SPARSE_STATIONS)
