"""Observations: `Data`, and `stack` for batches of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, ClassVar

import jax
import numpy as np
from jax.tree_util import GetAttrKey

from fvgp_jax._base.arrays import Array, PyTree, is_eager, is_traced, namespace, on_host
from fvgp_jax._base.padding import capacity, pad_rows
from fvgp_jax._base.placement import replicated, to_device_of
from fvgp_jax._base.pytrees import (
    brief_repr,
    from_numpy_state,
    read_only,
    stack_trees,
)
from fvgp_jax.data import inputs
from fvgp_jax.data.schema import NUMBER, Schema, positions
from fvgp_jax.data.slopes import SLOPES, as_slopes, require_values
from fvgp_jax.data.tables import Table, is_named_column, read

SIZES = "trials", "exposure"  # the fields that say how large a count could be
_FAR = 10  # a duration so many times any number in x shows that those are not seconds


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, init=False)
class Data:
    """Observations y at locations x. A pytree, whose arrays are read-only.

    Args:
        x: Locations, (N, D) or (N,): an array, a data frame or a dict of columns. Times are held
            as Unix seconds, and the levels of text and categories as codes.
        y: Values, (N,) or (N, 1).
        noise_variance: Known noise variance (not standard deviation), (N,) or one number.
            The model's own noise adds to it.
        valid: (N,) booleans. Rows marked False may hold anything, NaN included, and have
            no effect on any result.
        trials: For the `binomial` likelihood: out of how many each count is, (N,) or one number.
        exposure: For counts: the time, area or number at risk that multiplies each rate, likewise.
        slopes: The derivatives of y along the columns of x, (N, D), with NaN where one was not
            observed. Named columns are matched, and may be left out. A row that has a slope may
            have NaN for y.
        slope_noise_variance: Their known noise variance: (N, D), (D,) or one number. The model's
            own, `params["slope_noise_variance"]`, adds to it.
        dtype: `jnp.float32` to compute in single precision. The default is float64.
    """

    x: Array
    y: Array
    noise_variance: Array
    valid: Array
    schema: Schema
    trials: Array | None = None
    exposure: Array | None = None
    slopes: Array | None = None
    slope_noise_variance: Array | None = None
    _leaves: ClassVar[tuple[str, ...]] = ("x", "y", "noise_variance", "valid", *SIZES, *SLOPES)

    def __init__(
        self,
        x: Any,
        y: Any,
        *,
        noise_variance: Any = None,
        valid: Any = None,
        trials: Any = None,
        exposure: Any = None,
        slopes: Any = None,
        slope_noise_variance: Any = None,
        dtype: Any = None,
    ) -> None:
        dtype, sizes = inputs.require_precision(dtype), {"trials": trials, "exposure": exposure}
        inputs.require_same_order(x=x, y=y, noise_variance=noise_variance, valid=valid, **sizes)
        inputs.require_same_order(
            x=x, y=y, slopes=slopes, slope_noise_variance=slope_noise_variance
        )
        table = inputs.as_locations(x, "x")
        valid = inputs.as_mask(valid, table.values)
        x = inputs.rounded(table, "x", dtype, valid)
        values = inputs.as_per_point(y, "y", x, None)[:, None]
        y = inputs.rounded(Table(values, Schema()), "y", dtype, valid, x=False)[:, 0]
        noise = 0.0 if noise_variance is None else noise_variance
        noise = inputs.as_per_point(noise, "noise_variance", x, dtype, scalar=True)
        inputs.require_finite(x, "x", valid, "Remove it, or mark it False in valid=.")
        sloped = as_slopes(slopes, slope_noise_variance, x, table.schema, valid)
        require_values(y, sloped["slopes"], valid)
        inputs.require_non_negative(noise, "noise_variance", valid)
        arrays = read_only({"x": x, "y": y, "noise_variance": noise, "valid": valid})
        sizes = {name: inputs.as_sizes(size, name, x, valid) for name, size in sizes.items()}
        vars(self).update(arrays | read_only(sizes | sloped), schema=table.schema)

    @staticmethod
    def of_arrays(schema: Schema, **arrays: Any) -> Data:
        """From its fields, without conversion or checks. Those left out are None."""
        return Data.tree_unflatten(schema, [arrays.get(name) for name in Data._leaves])

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of the columns of x; None if it had none."""
        return self.schema.names

    @staticmethod
    def from_outputs(x: Any, y: Any, *, noise_variance: Any = None, dtype: Any = None) -> Data:
        """Several outputs as one long table, for `kernels.Coregional`.

        x is (N, D), and y is (N, T) with NaN where an output was not measured. `noise_variance`
        broadcasts to y. The result has N T rows [x, output number], output 0 first.
        Predictions at points without that last column are (M, T).
        """
        inputs.require_same_order(x=x, y=y, noise_variance=noise_variance)
        y = {y.name: y} if is_named_column(y) else y
        table, (y, outputs) = inputs.as_locations(x, "x"), inputs.as_table(y, "y")
        x = inputs.rounded(table, "x", inputs.require_precision(dtype))
        schema = Schema(table.schema.columns, outputs.labels or tuple(range(y.shape[1])))
        if len(x) != len(y):
            raise ValueError(f"y has shape {y.shape} but x has shape {x.shape}. Pass (N, T).")
        given = 0 if noise_variance is None else noise_variance
        noise = inputs.as_per_output(given, "noise_variance", schema.outputs)
        xp = namespace(x, y, noise)
        if noise.shape not in ((), y.shape[1:], y.shape):
            raise ValueError(f"noise_variance has shape {noise.shape} but y has shape {y.shape}.")
        output = xp.repeat(xp.arange(y.shape[1], dtype=x.dtype), len(x))
        rows, values = xp.column_stack([xp.tile(x, (y.shape[1], 1)), output]), y.T.ravel()
        noise = xp.broadcast_to(noise, y.shape).T.ravel()
        located = Table(rows, Schema(schema.columns))
        data = Data(located, values, noise_variance=noise, valid=~xp.isnan(values), dtype=dtype)
        return data.unchecked(schema=schema)

    __setstate__, __repr__ = from_numpy_state, brief_repr

    def __getstate__(self) -> dict[str, Any]:
        return vars(on_host(self))  # as for any pytree of ours: NumPy keeps the precision

    def tree_flatten(self) -> tuple[tuple[Array, ...], Schema]:
        return attrgetter(*self._leaves)(self), self.schema

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Array]], Schema]:
        return [(GetAttrKey(name), getattr(self, name)) for name in self._leaves], self.schema

    @classmethod
    def tree_unflatten(cls, schema: Schema, leaves: Sequence[PyTree]) -> Data:
        # JAX rebuilds pytrees from batched arrays and placeholders, which the checks would refuse.
        data = object.__new__(cls)
        vars(data).update(zip(cls._leaves, leaves, strict=True), schema=schema)
        return data

    def unchecked(self, **changes: Any) -> Data:
        """A copy with some fields replaced, without conversion or checks."""
        fields = vars(self) | changes
        return self.tree_unflatten(fields["schema"], [fields[name] for name in self._leaves])

    def plain(self) -> Data:
        """The observations alone, without what a solver prepared for them."""
        return self

    def padded(self, size: int) -> Data:
        """The same observations, followed by masked rows up to `size`."""
        return jax.tree.map(lambda leaf: pad_rows(leaf, size), self)

    def filled(self) -> Data:
        """The same observations with harmless values in the masked rows: x repeats a valid row."""
        xp, valid = namespace(self), self.valid
        if xp is np and valid.all():
            return self
        return self.unchecked(
            x=xp.where(valid[:, None], self.x, xp.asarray(self.x)[xp.argmax(valid)]),
            y=xp.where(valid, self.y, 0),
            noise_variance=xp.where(valid, self.noise_variance, 0),
            **{name: xp.where(valid, size, 1) for name, size in self.sizes.items()},
        )

    @property
    def sizes(self) -> dict[str, Array]:
        """Those of `trials` and `exposure` that were given."""
        return {name: size for name in SIZES if (size := getattr(self, name)) is not None}

    @property
    def size(self) -> Array:
        """Whichever of those was given, (N,); else ones."""
        return next(iter(self.sizes.values()), namespace(self.y).ones_like(self.y))

    def parameter(self, value: Any, name: str) -> Array:
        """A parameter as floats. A series with the names of the columns comes in their order."""
        array, schema = read(value, name)
        if not schema.columns:
            labels = read(value, name, self.x.shape[-1]).schema.labels
            if self.columns and set(labels) == set(self.columns):
                array = array[np.array(positions(self.columns, labels, name))]
        elif all(column.kind == NUMBER for column in self.schema.columns) and not is_traced(self):
            is_times = any(column.kind != NUMBER for column in schema.columns)
            if is_times and array.min() > _FAR * np.nanmax(np.abs(self.x)):
                raise ValueError(
                    f"{name} is a time or a duration, of {array.min():.3g} seconds, but x holds "
                    "far smaller numbers. Give it in the units of x, or give x as times."
                )
        return array

    def unlabelled(self) -> Data:
        """The same observations without their schema, which compiled code must not depend on."""
        return self.unchecked(schema=Schema())

    def including(self, others: Mapping[str, Data]) -> Data:
        """The same observations, whose schema also names the levels of these arguments."""
        schemas = {name: other.schema for name, other in others.items()}
        return self.unchecked(schema=self.schema.including(schemas, self.x.shape[1]))

    def continuing(self, other: Data, name: str) -> Data:
        """The same observations with the columns and the output numbers of `other`."""
        x = other.schema.aligned(self.x, self.schema, name, other.x)
        order = other.schema.order(self.schema, name, x.shape[1])
        sloped = {n: getattr(self, n)[:, order] for n in SLOPES if self.slopes is not None}
        renumbered = self.unchecked(x=x, **sloped).renumbered(other.schema.outputs, name)
        return renumbered.unchecked(schema=other.schema)

    def renumbered(self, outputs: tuple[Any, ...], name: str) -> Data:
        """The same observations, with each output numbered by its place among these labels."""
        own, x = self.schema.outputs, self.x
        if not own or not outputs or own == outputs:
            return self
        xp, numbers = namespace(x), positions(own, outputs, name, len(outputs), of_data=False)
        x = xp.column_stack([x[:, :-1], xp.asarray(numbers, x.dtype)[x[:, -1].astype(int)]])
        return self.unchecked(x=x, schema=replace(self.schema, outputs=outputs))


def require_single(data: Data) -> Data:
    """Refuse anything but one data set whose precision is available."""
    if not isinstance(data, Data):
        raise TypeError(f"data must be a Data(x, y), not a {type(data).__name__}.")
    if data.x.ndim != 2:
        raise ValueError(
            f"data is a batch, with x of shape {data.x.shape}. Map over it, as in "
            "jax.vmap(lambda d: fit(model, d))(data)."
        )
    inputs.require_precision(data.x.dtype)
    return data


def at_capacity(data: Data) -> Data:
    """The data as compiled code receives it: padded and on its device, unless under a transform."""
    data = data.unlabelled()
    if not is_eager():
        return replicated(data)
    return to_device_of(data.padded(capacity(len(data.y))), data)


def require_same_fields(named: Mapping[str, Data]) -> None:
    """Refuse data sets that are to be joined, if only some of them have an optional field."""
    for field in Data._leaves:
        has = {getattr(data, field) is not None: name for name, data in named.items()}
        if len(has) > 1:
            raise ValueError(f"{has[True]} has {field}, but {has[False]} has none. Give both some.")


def require_alike(datasets: Sequence[Data]) -> list[Data]:
    """Members of one batch, with their columns in one order."""
    datasets = [require_single(data) for data in datasets]
    if not datasets:
        raise ValueError("datasets is empty. Pass at least one Data.")
    first = datasets[0]
    for i, data in enumerate(datasets):
        if data.x.shape[1] != first.x.shape[1] or data.x.dtype != first.x.dtype:
            raise ValueError(
                f"datasets[{i}] has x of {data.x.dtype} {data.x.shape} but datasets[0] has "
                f"{first.x.dtype} {first.x.shape}. Only N may differ."
            )
    require_same_fields({f"datasets[{i}]": data for i, data in enumerate(datasets)})
    labelled = next((data for data in datasets if data.columns), first)
    members = {f"datasets[{i}]": data for i, data in enumerate(datasets)}
    labelled = labelled.including(members)
    return [data.continuing(labelled, name) for name, data in members.items()]


def stack(datasets: Sequence[Any]) -> Any:
    """One `Data`, or one `Stations`, whose arrays have a leading batch axis, for `jax.vmap`.

    Shorter members are padded with masked rows: x is (B, N, D) for the largest N.
    """
    datasets = list(datasets)
    if datasets and hasattr(datasets[0], "padded_alike"):
        return stack_trees(datasets[0].padded_alike(datasets))
    datasets = require_alike(datasets)
    size = max(len(data.y) for data in datasets)
    return stack_trees([data.padded(size) for data in datasets])
