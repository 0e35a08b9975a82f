"""`Stations`: locations that each have a whole distribution of values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.padding import capacity, pad_rows
from fvgp_jax._base.pytrees import STATIC, pytree, read_only, short_repr
from fvgp_jax.data import inputs
from fvgp_jax.data.levels import first_rows
from fvgp_jax.data.schema import Schema, categories_of
from fvgp_jax.data.tables import Table, Text, is_table
from fvgp_jax.mixture.arguments import (
    closed_above,
    grid_masses,
    host_table,
    open_above,
    per_station,
    require_same_values,
    station_array,
    vector_pair,
)
from fvgp_jax.mixture.cells import Cells
from fvgp_jax.mixture.latent import Treatment, latent_cells
from fvgp_jax.mixture.measurement import Observations, as_counts, rows_as_counts
from fvgp_jax.mixture.reading import read_values
from fvgp_jax.mixture.scales import Scale, describe

_OPTIONS = ("scale", "lower", "upper", "resolution", "dtype")


class Moments(NamedTuple):
    """The total weight, (N,), and the mean and variance, (N, P), of each station's values."""

    count: Array  # type: ignore[assignment]  # hides tuple.count
    mean: Array
    variance: Array


@pytree
class Stations:
    """Locations with a distribution of values at each. A pytree; build it with a `from_` method.

    Every `from_` method also takes these options:

    - `scale`: "real", "positive", "share" or "count". Left out, it is read from the values, and a
      few strays, such as a -999, are set aside. `assumptions` says what was read.
    - `lower`, `upper`: hard limits of the values. What sits on a limit gets a point mass, and
      nothing is predicted beyond it. Left out, a limit is assumed where values pile up on their
      extreme; pass `-np.inf` or `np.inf` to rule one out.
    - `resolution`: the step to which values were rounded. Left out, it is read from the values.
    - `dtype`: `jnp.float32` to compute in single precision.

    Attributes:
        x: The distinct locations, (N, D), sorted as by `np.unique(x, axis=0)`. The levels of a
            category are codes, in the order in which they first appeared.
        valid: (N,) booleans; False for padding.
        points: The values that were observed as such.
        bins: The values only known to lie between two ends.
        resolution: (P,), for values with P coordinates.
        lower, upper: The hard limits; infinite where there is none.
        scale: How the values follow from latent ones; None if they are the same.
        treatment: What `latent` does with each point; None if it has nothing to do.
        given: The options that were not left out, by name, for `join`.
    """

    x: Array
    valid: Array
    points: Cells
    bins: Cells
    resolution: Array
    lower: Array
    upper: Array
    schema: Schema = field(metadata=STATIC)
    scale: Scale | None = None
    treatment: Treatment | None = None
    given: tuple[tuple[str, str | None], ...] = field(default=(), metadata=STATIC)

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of the columns of x; None if it had none."""
        return self.schema.names

    @staticmethod
    def from_samples(
        x: Any,
        values: Any,
        *,
        weights: Any = None,
        valid: Any = None,
        censored: Any = None,
        **options: Any,
    ) -> Stations:
        """From a long table, one row per observation. Equal rows of x are one station.

        Args:
            x: (T, D) or (T,).
            values: (T,), or (T, P) for observations with P coordinates.
            weights: (T,), how often each row was observed. Weights that are plainly no
                frequencies, such as probabilities or a survey's, count as relative.
            valid: (T,) booleans. Rows marked False may hold anything, and are left out.
            censored: (T,) booleans. True: the value is only known to be at least this.
        """
        inputs.require_same_order(
            x=x, values=values, weights=weights, valid=valid, censored=censored
        )
        rows, schema = host_table(x, "x")
        values, named = host_table(values, "values", Text.REFUSED)
        if len(values) != len(rows):
            raise ValueError(
                f"values has shape {values.shape} but x has shape {rows.shape}. Pass one row of x "
                "per value, or one array of values per row of x to Stations.from_groups."
            )
        valid = inputs.as_mask(valid, rows)
        weights = 1.0 if weights is None else weights
        weights = np.asarray(inputs.as_per_point(weights, "weights", rows, float, scalar=True))
        inputs.require_finite(rows, "x", valid, "Remove it, or mark it False in valid=.")
        inputs.require_finite(values, "values", valid)
        inputs.require_non_negative(weights, "weights", valid)
        high = values if censored is None else open_above(values, censored, valid)
        schema = replace(schema, outputs=named.names or ())
        table = (column[valid] for column in (rows, values, high, weights))
        return _build(rows_as_counts, schema, *table, **options)

    @staticmethod
    def from_groups(x: Any, samples: Sequence[Any], **options: Any) -> Stations:
        """From one array of values, (T_i,) or (T_i, P), for each row of x, (N, D)."""
        samples = per_station(x, samples, "samples")
        for i, group in enumerate(samples):
            if is_table(group) and is_table(samples[0]):
                own, first = (inputs.as_table(g, "samples").schema for g in (group, samples[0]))
                require_same_values(own.names, first.names, f"samples[{i}]")
        groups = [station_array(group, f"samples[{i}]") for i, group in enumerate(samples)]
        groups = [group.reshape(len(group), -1) for group in groups]
        if len({group.shape[1] for group in groups}) > 1:
            raise ValueError("samples must have the same number of coordinates at every station.")
        return _from_lists(x, "samples", [(g, g, np.ones(len(g))) for g in groups], options)

    @staticmethod
    def from_densities(
        x: Any, pairs: Sequence[Any], *, counts: Any = 1000, **options: Any
    ) -> Stations:
        """From one `(grid, density)` pair of vectors for each row of x, (N, D).

        Grids may differ and be uneven; densities need no normalising, and negative entries
        count as 0. `counts`, one number or (N,), is how many observations each is worth.
        """
        inputs.require_same_order(x=x, counts=counts)
        pairs, (rows, _) = per_station(x, pairs, "pairs"), host_table(x, "x")
        counts = inputs.as_per_point(counts, "counts", rows, float, scalar=True)
        inputs.require_non_negative(counts, "counts")
        masses = [grid_masses(pair, f"pairs[{i}]") for i, pair in enumerate(pairs)]
        worth = np.resize(counts, len(masses))
        entries = [(g[:, None], g[:, None], q * n) for (g, q), n in zip(masses, worth, strict=True)]
        cell = min((np.ptp(grid) / max(len(grid) - 1, 1) for grid, _ in masses), default=0)
        usual = {"lower": -np.inf, "upper": np.inf, "resolution": cell}
        if options.get("scale") in ("positive", "share", "count"):  # these set their own limits
            usual = {"resolution": cell}
        usual["scale"] = "real"  # a grid's points are neither counts nor strays
        return _from_lists(x, "pairs", entries, usual | options)

    @staticmethod
    def from_histograms(x: Any, histograms: Sequence[Any], **options: Any) -> Stations:
        """From one `(counts, edges)` pair, as `np.histogram` returns, for each row of x, (N, D).

        Bins may be uneven, and the outer edges infinite. Each count is fitted as the
        probability of its whole bin.
        """
        entries = []
        for i, pair in enumerate(per_station(x, histograms, "histograms")):
            counts, edges = vector_pair(pair, f"histograms[{i}]", "(counts, edges)", extra=1)
            inputs.require_non_negative(counts, f"histograms[{i}]")
            if not (np.diff(edges) > 0).all() or not np.isfinite(edges).any():
                raise ValueError(f"histograms[{i}] has edges that do not increase. Sort them.")
            if options.get("scale") == "count":
                edges = closed_above(edges)
            entries.append((edges[:-1, None], edges[1:, None], counts))
        return _from_lists(x, "histograms", entries, options)

    @staticmethod
    def join(members: Sequence[Stations], **options: Any) -> Stations:
        """All the observations of several `Stations`. Equal locations become one station.

        The scale is read again. Options that were given to a member still hold, unless they are
        given here; None has one read again.
        """
        if isinstance(members, Stations) or not (members := list(members)):
            raise TypeError("members must be a list of Stations, as in join([old, new]).")
        if not all(isinstance(m, Stations) and m.x.ndim == 2 for m in members):
            raise TypeError("Each member must be one Stations, and no stack.")
        if is_traced(members):
            raise TypeError("members is traced. Join Stations outside jit and vmap.")
        members = _with_same_columns(on_host(members), "members")
        parts = []
        for m in members:
            for cells in (c for c in (m.points, m.bins) if len(c.station)):
                station, values, weights = cells.entries()
                ends = (values, values) if cells is m.points else (values[:, :1], values[:, 1:])
                parts.append((m.x[station], *ends, weights))
        x, low, high, weights = (np.concatenate(a, dtype=float) for a in zip(*parts, strict=True))
        options = _kept_options(members, options) | options
        return _build(None, members[0].schema, x, low, high, weights, **options)

    def __repr__(self) -> str:
        def details() -> str:
            count = np.sum(self.points.weights) + np.sum(self.bins.weights)
            kind = self.assumptions if self.coordinates == 1 else f"{self.coordinates} coordinates"
            return f"{np.sum(self.valid):,} stations, {count:,.0f} values; {kind}"

        return short_repr(self, self.x, 2, details)

    @property
    def coordinates(self) -> int:
        """P, the number of coordinates of one value."""
        return self.resolution.shape[-1]

    @property
    def strays(self) -> Array:
        """How many values are set aside in a fit."""
        points, scale, treatment = on_host((self.points, self.scale, self.treatment))
        if treatment is None:
            return np.zeros(self.x.shape[:-2], self.x.dtype)
        if self.x.ndim > 2:
            return jax.vmap(lambda member: member.strays)(self)
        scale = scale or Scale.of(dtype=self.x.dtype)
        return (points.weights * treatment.is_stray(points.values, scale)).sum()

    @property
    def assumptions(self) -> str:
        """The scale, the limits and the strays, in plain words."""
        return describe(self.scale, self.lower, self.upper, self.strays)

    def latent(self) -> Stations:
        """The same stations as a plain mixture is fitted to them. It works under jit and vmap.

        Points and bins are on the latent scale, which has no limits. A point on a limit, or with a
        coarse rounding step, becomes a bin. Strays are left out, and a station that had nothing
        else is no longer `valid`.
        """
        self = replace(on_host(self), given=())
        if self.treatment is None:
            return self
        points, bins = latent_cells(
            self.points,
            self.bins,
            self.scale,
            self.treatment,
            self.resolution,
            self.lower,
            self.upper,
        )
        count = sum(c.total(c.weights.sum(axis=1), len(self.x)) for c in (points, bins))
        far = np.asarray(np.inf, self.x.dtype)
        valid = self.valid & (count > 0)
        return Stations(
            self.x, valid, points, bins, self.treatment.resolution, -far, far, self.schema
        )

    def moments(self) -> Moments:
        """Each station's count, (N,), and mean and variance, (N, P). A bin is at its middle."""
        points, bins = on_host((self.points, self.bins))
        xp, size = namespace(points, bins), len(self.x)
        ends = xp.where(xp.isinf(bins.values), bins.values[:, ::-1], bins.values)
        tables = [(points, points.values), (bins, ends.mean(axis=1, keepdims=True))]

        def total(term: Callable[[Cells, Array], Array]) -> Array:
            sums = [
                c.total((c.weights[:, None] * term(c, v)).sum(axis=2), size)
                for c, v in tables
                if len(v)
            ]
            return sum(sums[1:], sums[0])

        count = total(lambda _, values: xp.ones_like(values[:, :1]))
        mean = total(lambda _, values: values) / xp.where(count > 0, count, 1)
        squares = total(lambda cells, values: (values - mean[cells.station][..., None]) ** 2)
        return Moments(count[:, 0], mean, squares / xp.where(count > 0, count, 1))

    def subset(self, index: Any) -> Stations:
        """The stations that `index` picks, by number or by a mask, in that order."""
        self = on_host(self)
        chosen = np.atleast_1d(np.arange(len(self.x))[np.asarray(index)])
        if not 0 < len(chosen) == len(set(chosen)):
            raise ValueError("index must pick at least one station, and none twice.")
        number = np.full(len(self.x), -1, np.int32)
        number[chosen] = np.arange(len(chosen))

        def kept(cells: Cells) -> Cells:
            rows = number[cells.station] >= 0
            return Cells(number[cells.station][rows], cells.values[rows], cells.weights[rows])

        points, bins = kept(self.points), kept(self.bins)
        return replace(self, x=self.x[chosen], valid=self.valid[chosen], points=points, bins=bins)

    def at_capacity(self) -> Stations:
        """Padded to sizes that similar data shares, so that compiled code is shared too."""
        rows = (len(cells.station) for cells in (self.points, self.bins))
        return self.padded(capacity(len(self.x)), *(n and capacity(n) for n in rows))

    @staticmethod
    def padded_alike(members: Sequence[Stations]) -> list[Stations]:
        """Several sets of stations in arrays of the same shapes, for `stack`."""
        members = _with_same_columns(members, "datasets")
        points = Cells.of_one_width([m.points for m in members])
        bins = Cells.of_one_width([m.bins for m in members])
        rows = (max(len(cells.station) for cells in each) for each in (points, bins))
        sizes = max(len(m.x) for m in members), *rows
        scaled, treated = (any(getattr(m, n) for m in members) for n in ("scale", "treatment"))

        def alike(m: Stations, points: Cells, bins: Cells) -> Stations:
            far = np.full_like(m.resolution, np.inf)
            scale = m.scale or (Scale.of(dtype=m.x.dtype) if scaled else None)
            treatment = m.treatment or (
                Treatment(-far, far, far[0], m.resolution) if treated else None
            )
            return replace(m, points=points, bins=bins, scale=scale, treatment=treatment, given=())

        return [m.padded(*sizes) for m in map(alike, members, points, bins, strict=True)]

    def continuing(self, schema: Schema, known: Array, name: str) -> Stations:
        """The same stations with the columns of the locations `known`, (N, D), of that schema."""
        require_same_values(self.schema.outputs, schema.outputs, name)
        if self.x.shape[1] != known.shape[1]:
            raise ValueError(f"{name} has x of shape {self.x.shape}, not (N, {known.shape[1]}).")
        return replace(self, x=schema.aligned(self.x, self.schema, name, known), schema=schema)

    def padded(self, stations: int, point_rows: int, bin_rows: int) -> Stations:
        """The same observations in arrays of the given lengths."""
        return replace(
            self,
            x=pad_rows(self.x, stations, repeat=True),
            valid=pad_rows(self.valid, stations),
            points=self.points.padded(point_rows),
            bins=self.bins.padded(bin_rows),
        )


def _with_same_columns(members: Sequence[Stations], name: str) -> list[Stations]:
    """The members with the first one's order of columns, and with the levels of all."""
    first, named = members[0], {f"{name}[{i}]": member for i, member in enumerate(members)}
    for label, member in named.items():
        if (member.x.shape[1], member.coordinates) != (first.x.shape[1], first.coordinates):
            raise ValueError(f"{label} has other columns of x or of the values than {name}[0].")
    schema = first.schema.including({n: m.schema for n, m in named.items()}, first.x.shape[1])
    return [member.continuing(schema, first.x, label) for label, member in named.items()]


def _kept_options(members: Sequence[Stations], overridden: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given to any of the members."""
    kept: dict[str, Any] = {"dtype": np.result_type(*(member.x for member in members))}
    for member in members:
        for name, text in member.given:
            value = text or getattr(member, name)
            if name == "resolution":
                value = np.maximum(value, kept.get(name, 0))
            elif name not in overridden and kept.get(name, value) != value:
                raise ValueError(
                    f"The members were given {name}={kept[name]} and {name}={value}. "
                    f"Pass {name}= to join."
                )
            kept[name] = value
    return kept


def _from_lists(x: Any, name: str, entries: list[Any], options: dict[str, Any]) -> Stations:
    rows, schema = host_table(x, "x")
    inputs.require_finite(rows, "x", cure="Remove that station.")
    if len(entries) != len(rows):
        raise ValueError(
            f"{name} has {len(entries)} entries but x has shape {rows.shape}. Pass one per row."
        )
    for i, (_, _, weights) in enumerate(entries):
        if not weights.any():
            raise ValueError(f"{name}[{i}] has no mass. Leave that station out, of x too.")
    rows = np.repeat(rows, [len(weights) for _, _, weights in entries], axis=0)
    low, high, weights = (np.concatenate(parts) for parts in zip(*entries, strict=True))
    return _build(as_counts, schema, rows, low, high, weights, **options)


def _build(
    counted: Callable[[Observations], np.ndarray] | None,
    schema: Schema,
    x: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    weights: np.ndarray,
    /,
    **options: Any,
) -> Stations:
    """From a long table of observations between `low` and `high`, (T, P), which may be equal.

    `counted` turns weights into counts. It is None for a table from `Stations`, which counts rows.
    """
    for name in options.keys() - set(_OPTIONS):
        raise TypeError(f"{name} is no option here. They are {', '.join(_OPTIONS)}.")
    dtype = inputs.require_precision(options.pop("dtype", None))
    inputs.rounded(Table(low, Schema()), "values", dtype, x=False)
    keys = list(x.T)
    for d in categories_of(schema.columns):  # an order that does not depend on the levels' names
        keys[d] = first_rows(keys[d], keys[d])
    order = np.lexsort(keys[::-1])
    new = np.r_[True, (np.diff(x[order], axis=0) != 0).any(axis=1)]
    station = np.empty(len(x), np.int32)
    x, station[order] = x[order][new], np.cumsum(new) - 1
    empty = np.flatnonzero(np.bincount(station, weights) == 0)
    if empty.size:
        raise ValueError(
            f"weights are all 0 at the station x = {x[empty[0]]}, which leaves it empty. "
            "Leave its rows out, or mask them with valid=."
        )
    table = Observations(station, low, high, weights, weights).where(weights > 0)
    if counted:
        counts = counted(table)
        table = table._replace(weights=counts, rows=np.ones(len(counts)))
    reading = read_values(table, x, categories_of(schema.columns), **options)
    resolution, lower, upper, scale, treatment = jax.tree.map(lambda a: np.array(a, dtype), reading)
    points, bins = table.where(table.exact), table.where(~table.exact)
    ends = np.column_stack([bins.low[:, 0], bins.high[:, 0]])
    given = [name for name in _OPTIONS if options.get(name) is not None]
    stations = Stations(
        inputs.rounded(Table(x, schema), "x", dtype),
        np.ones(len(x), bool),
        Cells.of(points.station, points.low.astype(dtype), points.weights),
        Cells.of(bins.station, ends.astype(dtype), bins.weights),
        resolution,
        lower,
        upper,
        schema,
        scale,
        treatment,
        tuple((name, options[name] if name == "scale" else None) for name in given),
    )
    return read_only(stations)
