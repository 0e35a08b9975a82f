"""Fitting a mixture to few stations: a GP for each field, trained by the joint EM."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import is_traced, namespace, on_host
from fvgp_jax._base.devices import Devices, as_devices
from fvgp_jax._base.limits import points_for, require_memory
from fvgp_jax._base.padding import capacity
from fvgp_jax._base.placement import placed_like
from fvgp_jax._base.progress import progress
from fvgp_jax._base.threads import sharing_cores
from fvgp_jax._base.tuning import COMPILED_UP_TO, FIELDS_COMPILED_UP_TO, FIELDS_PADDING
from fvgp_jax.data.data import Data
from fvgp_jax.data.schema import Schema
from fvgp_jax.inference.problem import check_problem, model_for, prepare, runs_eagerly
from fvgp_jax.mixture.components import channel_count
from fvgp_jax.mixture.fields import Smoother
from fvgp_jax.mixture.fitted import MixtureFit
from fvgp_jax.mixture.joint_em import JointEM, Member, by_station, can_show_nuggets
from fvgp_jax.mixture.refits import parameters_of, resumed, search_of
from fvgp_jax.mixture.selection import MOST_COMPONENTS, best_blend, best_start
from fvgp_jax.mixture.starts import standardised
from fvgp_jax.mixture.stations import Moments, Stations
from fvgp_jax.model.model import Model
from fvgp_jax.optimize.space import Space
from fvgp_jax.parameters.hints import Hints, starts_of
from fvgp_jax.parameters.trees import Params, as_params
from fvgp_jax.solvers import solver_of
from fvgp_jax.training.defaults import resolve
from fvgp_jax.training.objective import MEASURED_FROM, Steps, training_loss

_PER_STATION, _PER_ROW = 200, 24  # the bytes that the EM holds of each field


def fit_few_stations(
    source: Stations,
    components: int | None,
    rounds: int,
    start: MixtureFit | None,
    model: Model,
    devices: Sequence[Any] | None,
    overrides: tuple[Params, Any, Any],
) -> MixtureFit:
    """As `fit_mixture`, whose `params`, `bounds` and `fixed` are the overrides."""
    traced, stations = is_traced(source), source
    _require_room(model, stations, components, as_devices(devices))
    stations = stations.latent() if traced else stations.latent().at_capacity()
    stations, moments, centre, scale = standardised(replace(stations, schema=Schema()))
    smoother = _smoother(model, stations, moments, source, as_devices(devices), start, *overrides)
    if not traced:
        shards = devices or solver_of(model).devices
        stations, smoother = placed_like(on_host((stations, smoother)), None if shards else source)

    compiling = nullcontext() if traced else smoother.compiling()
    quiet = np.errstate(all="ignore")  # a round that fails has no score, and is taken back
    with sharing_cores(), quiet, compiling, progress(None, "EM rounds", shown=not traced) as bar:
        em = JointEM(stations, moments, smoother, rounds, bar.update)
        members: Sequence[Member]
        if start is not None:
            members, shares = resumed(em, start.current(), centre, scale, source.scale)
        elif components is None:
            members, shares = best_blend(em)
        else:
            members, shares = [best_start(em, components)], np.ones(1)
    whole = jax.tree.map(lambda *parts: namespace(parts).concatenate(parts), *members)
    arrays = (
        shares.astype(centre.dtype),
        whole.gps,
        stations.x,
        stations.valid,
        by_station(whole.smoothed.value),
        by_station(whole.smoothed.variance),
        whole.typical_log_variance,
        centre,
        scale,
        source.lower,
        source.upper,
        source.scale,
        source.strays,
        source.resolution,
        None,
        ~em.have_nuggets(whole),
        search_of(smoother.space),
    )
    sizes = tuple(len(member.typical_log_variance) for member in members)
    arrays = placed_like(on_host(arrays), source)
    return MixtureFit(model, sizes, source.schema, *arrays).conditioned_anew()


def _require_room(
    model: Model, stations: Stations, components: int | None, devices: Devices
) -> None:
    """Refuse a fit whose GPs, one for each field, or whose E-step would not fit the memory."""
    if not isinstance(model, Model):
        raise TypeError(f"model must be a Model(...), not a {type(model).__name__}.")
    size, p = len(stations.x), stations.coordinates
    solver = solver_of(model_for(model, stations.schema, stations.x))
    count = components or MOST_COMPONENTS
    fields = count * channel_count(p)
    gradient, kept = solver.memory(capacity(size))
    rows = len(stations.points.station) + len(stations.bins.station)
    need = gradient * len(devices or [None]) + fields * (
        kept + _PER_STATION * size + _PER_ROW * rows
    )
    advice = "Give fewer components" if components else "Give a number of components"
    if kept > _PER_STATION * size:
        enough = points_for(need)
        advice = (
            "Pass model=Model(solver=Vecchia(neighbors=20)), whose memory is linear in the "
            f"stations; or if you have the memory, Model(solver=Exact(max_points={enough}))"
        )
    call = f"A mixture of up to {count} components on {size:,} stations"
    require_memory(need / 8, call, f"{advice}.", solver.max_memory)


def _smoother(
    model: Model,
    stations: Stations,
    moments: Moments,
    source: Stations,
    devices: Devices,
    earlier: MixtureFit | None,
    *overrides: Any,
) -> Smoother:
    """The fields' GPs start from the defaults for the standardised means of the stations."""
    x, valid, y = stations.x, stations.valid, moments.mean[:, 0]
    hints = Hints(x, y, valid)
    y = (y - hints.mean(y)) / hints.spread(y - hints.mean(y))
    layout = Data.of_arrays(source.schema, x=x, y=y, noise_variance=0 * y, valid=valid)
    real = jax.tree.map(lambda a: a[: len(source.x)], layout)
    parameters = resolve(model, real, *overrides) if earlier is None else parameters_of(earlier)
    if earlier is None and len(real.y) > MEASURED_FROM and isinstance(real.y, np.ndarray):
        params, bounds, fixed = overrides
        # This refuses too heavy a kernel.
        training_loss(model, real, params, bounds, fixed, None, Steps.COMPILED)
    start = as_params(starts_of(parameters), x.dtype)
    model = check_problem(model, real, compiled=True).snapshot(start, x)
    layout = prepare(model, start, real.unlabelled())
    size = min(capacity(len(real.y), FIELDS_PADDING), len(x))
    # A refit is too short to repay a compilation, so it needs the size that the earlier fit had.
    repays = earlier is None or size == capacity(
        int(np.sum(on_host(earlier.valid))), FIELDS_PADDING
    )
    most = FIELDS_COMPILED_UP_TO if repays else COMPILED_UP_TO
    eager = not devices and runs_eagerly(model, len(real.y), source, above=most)
    layout = layout if eager else layout.padded(size).unchecked(x=x[:size])
    smoother = Smoother(model, devices, eager, Space.of(parameters, x.dtype), layout)
    return smoother.without_nugget(~can_show_nuggets(stations, moments))
