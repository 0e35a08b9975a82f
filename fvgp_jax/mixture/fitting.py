"""`fit_mixture`: from stations to a trained mixture of GPs."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import field, replace
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.devices import Devices, as_devices
from fvgp_jax._base.limits import points_for, require_memory
from fvgp_jax._base.padding import capacity
from fvgp_jax._base.placement import placed_like
from fvgp_jax._base.progress import progress
from fvgp_jax._base.pytrees import STATIC, short_repr, take
from fvgp_jax._base.threads import sharing_cores
from fvgp_jax._base.tuning import COMPILED_UP_TO, FIELDS_COMPILED_UP_TO, FIELDS_PADDING
from fvgp_jax.data import inputs
from fvgp_jax.data.data import Data
from fvgp_jax.data.schema import Schema, categories_of
from fvgp_jax.inference.conditioned import Conditioned, conditioned_pytree
from fvgp_jax.inference.problem import check_problem, model_for, prepare, runs_eagerly
from fvgp_jax.mixture.components import channel_count
from fvgp_jax.mixture.fields import Field, Smoother, factorized
from fvgp_jax.mixture.joint_em import JointEM, by_station, can_show_nuggets
from fvgp_jax.mixture.many_stations import COMPONENTS, fit_shared
from fvgp_jax.mixture.refits import parameters_of, resumed, search_of
from fvgp_jax.mixture.scales import Scale, describe
from fvgp_jax.mixture.selection import MOST_COMPONENTS, best_blend, best_start
from fvgp_jax.mixture.shared import Shared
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
_PER_MANY, _PER_SHARED_FIELD = 150, 40_000  # the numbers held for a station, and for a shared field
# A station is full with so many values. Up to so many stations each field gets a GP of its own.
_FULL, _MOST_FULL_STATIONS, _MOST_SPARSE_STATIONS = 10, 800, 300


@conditioned_pytree
class MixtureFit(Conditioned):
    """A trained mixture, for `predict_mixture`. A pytree.

    It may be a blend of several mixtures, whose K components then stand one after another.
    Fields are in units of the standardised latent values.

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
        value_scale: How the values follow from latent ones; None if they are the same.
        strays: How many values were set aside.
        resolution: The step to which values were taken as rounded, (P,).
        shared: For many stations, the fields on one basis. Then `gps` and what it gives are None.
        continuous: False if a prediction at a station's own x is from `station_fields`.
        search: The start and the range of each entry of a GP's params, for a refit.
    """

    model: Model = field(metadata=STATIC)
    sizes: tuple[int, ...] = field(metadata=STATIC)
    schema: Schema = field(metadata=STATIC)
    shares: Array
    gps: Field
    x: Array
    valid: Array
    station_fields: Array
    station_uncertainty: Array
    typical_log_variance: Array
    centre: Array
    scale: Array
    lower: Array
    upper: Array
    value_scale: Scale | None = None
    strays: Array | None = None
    resolution: Array | None = None
    shared: Shared | None = None
    continuous: Array | None = None
    search: Array | None = None

    def __repr__(self) -> str:
        def details() -> str:
            p, count = self.centre.shape[-1], self.components
            size = f"{np.sum(self.valid):,} stations, {count} component{'s' * (count != 1)}"
            return f"{size}; {self.assumptions if p == 1 else f'{p} coordinates'}"

        return short_repr(self, self.x, 2, details)

    @property
    def assumptions(self) -> str:
        """The values' scale, their limits and the strays, in plain words."""
        return describe(self.value_scale, self.lower, self.upper, self.strays)

    @property
    def components(self) -> int:
        """K, the number of components of a prediction."""
        return sum(self.sizes)

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of the columns of x; None if it had none."""
        return self.schema.names

    def conditioned_anew(self) -> MixtureFit:
        if self.x.ndim > 2:
            arrays = {name: getattr(self, name) for name in self._arrays}
            return jax.vmap(lambda member: replace(self, **member).conditioned_anew())(arrays)
        inputs.require_precision(self.x.dtype)
        if self.shared is not None:
            return replace(self).holding(self.model, ())
        params = as_params(self.gps.params, self.x.dtype)
        if any(a.shape[:2] != self.gps.centre.shape for a in jax.tree.leaves(params)):
            raise ValueError(f"Each leaf of gps.params needs the axes {self.gps.centre.shape}.")
        gps, model = self.gps._replace(params=params), model_for(self.model, self.schema, self.x)
        snapshot = model.snapshot(take(params, (0, 0)), self.x)
        state = factorized(snapshot, gps, self.x, self.valid)
        if not is_traced(state) and not np.all(state.usable):
            raise np.linalg.LinAlgError(
                "A field's covariance matrix is not positive definite. Test the model's kernel "
                "with kernels.check_kernel, and check params and bounds."
            )
        return replace(self, gps=gps).holding(snapshot, state)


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

    Args:
        stations: The data.
        components: K. Left out, mixtures of growing size are tried, and those that best predict
            each station from the others are blended. Under jit or vmap it must be given.
        model: The GP model of every field. The default is `Model()`.
        params, bounds, fixed: As for `fit`. Entries in the units of x, such as length scales
            and periods, are as usual; variances and means refer to a standardised field.
        start: An earlier fit to carry on from, on these stations or others. It sets the number of
            components, the model, and what `params`, `bounds` and `fixed` did.
        rounds: The most steps of EM for one mixture, which stops sooner if it has converged.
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
    traced, source = is_traced(stations), stations
    if components is None and traced:
        raise ValueError("Under jit or vmap, components must be given: it sets the result's shape.")
    if components is not None:
        components = inputs.require_count(components, "components")
    is_usual = all(own is None for own in (model, params, bounds, fixed, devices))
    earlier = start.shared if start else None
    if earlier and devices is not None:
        raise ValueError("start shares one basis among its fields, so devices cannot shard them.")
    if earlier or (is_usual and not traced and _are_many(stations)):
        return _fit_many_stations(stations, components or COMPONENTS, rounds, earlier)
    model = Model() if model is None else model
    _require_room(model, stations, components, as_devices(devices))
    stations = stations.latent() if traced else stations.latent().at_capacity()
    stations, moments, centre, scale = standardised(replace(stations, schema=Schema()))
    smoother = _smoother(
        model, stations, moments, source, as_devices(devices), start, params, bounds, fixed
    )
    if not traced:
        shards = devices or solver_of(model).devices
        stations, smoother = placed_like(on_host((stations, smoother)), None if shards else source)

    compiling = nullcontext() if traced else smoother.compiling()
    quiet = np.errstate(all="ignore")  # a round that fails has no score, and is taken back
    with sharing_cores(), quiet, compiling, progress(None, "EM rounds", shown=not traced) as bar:
        em = JointEM(stations, moments, smoother, rounds, bar.update)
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


def _fit_many_stations(
    source: Stations, components: int, rounds: int, earlier: Shared | None
) -> MixtureFit:
    stations = source.latent()
    size, fields = len(stations.x), components * channel_count(stations.coordinates)
    call = f"A mixture of {components} components on {size:,} stations"
    need = size * (_PER_MANY + 8 * stations.x.shape[1]) + _PER_SHARED_FIELD * fields
    require_memory(need, call, "Give fewer components, or take a sample of the rows.")
    stations = stations if stations.valid.all() else stations.subset(stations.valid)
    stations, moments, centre, scale = standardised(replace(stations, schema=Schema()))
    categories = categories_of(source.schema.columns)
    with sharing_cores(), progress(None, "rounds") as bar:
        shared = fit_shared(stations, moments, categories, components, rounds, bar.update, earlier)
    nothing: Any = None
    arrays = np.ones(1, centre.dtype), nothing, stations.x, stations.valid, *[nothing] * 3
    of_values = centre, scale, source.lower, source.upper, source.scale, source.strays
    placed = placed_like(on_host((*arrays, *of_values, source.resolution)), source)
    return MixtureFit(Model(), (components,), source.schema, *placed, shared).conditioned_anew()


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
    layout = Data.tree_unflatten(source.schema, (x, y, 0 * y, valid))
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
