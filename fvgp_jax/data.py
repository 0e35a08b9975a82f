"""Observations: `Data`, and `stack` for batches of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import jax
from jax.tree_util import GetAttrKey

from fvgp_jax import inputs
from fvgp_jax.padding import capacity, pad_rows
from fvgp_jax.tracing import (
    Array,
    PyTree,
    as_numpy_state,
    brief_repr,
    following,
    is_traced,
    namespace,
    stack_trees,
)

_LEAVES = ("x", "y", "noise_variance", "valid", "neighbors")
_leaves_of = attrgetter(*_LEAVES)


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, init=False)
class Data:
    """Observations y at locations x. A pytree.

    Args:
        x: Locations, (N, D) or (N,). Times are read as Unix seconds.
        y: Values, (N,) or (N, 1).
        noise_variance: Known noise variance (not standard deviation), (N,) or one number.
            The model's own noise adds to it.
        valid: (N,) booleans. Rows marked False may hold anything, NaN included, and have
            no effect on any result.
        dtype: `jnp.float32` to compute in single precision. The default is float64.
    """

    x: Array
    y: Array
    noise_variance: Array
    valid: Array
    neighbors: Array  # set by `prepare`; else None
    columns: inputs.Columns

    def __init__(
        self, x: Any, y: Any, *, noise_variance: Any = None, valid: Any = None, dtype: Any = None
    ) -> None:
        dtype = inputs.require_precision(dtype)
        inputs.require_same_order(x=x, y=y, noise_variance=noise_variance, valid=valid)
        columns = inputs.column_names(x)
        x = inputs.as_inputs(x, "x", dtype)
        y = inputs.as_per_point(y, "y", x, dtype)
        noise = 0.0 if noise_variance is None else noise_variance
        noise = inputs.as_per_point(noise, "noise_variance", x, dtype, scalar=True)
        valid = inputs.as_mask(valid, x)
        inputs.require_finite(x, "x", valid, "Remove it, or mark it False in valid=.")
        inputs.require_finite(y, "y", valid)
        inputs.require_non_negative(noise, "noise_variance", valid)
        vars(self).update(
            x=x, y=y, noise_variance=noise, valid=valid, neighbors=None, columns=columns
        )

    @staticmethod
    def from_outputs(x: Any, y: Any, *, noise_variance: Any = None, dtype: Any = None) -> "Data":
        """Several outputs as one long table, for `kernels.Coregional`.

        x is (N, D), and y is (N, T) with NaN where an output was not measured. `noise_variance`
        broadcasts to y. The result has N T rows [x, output number], output 0 first.
        """
        inputs.require_same_order(x=x, y=y)
        x, y = inputs.as_inputs(x, "x"), inputs.as_inputs(y, "y")
        if len(x) != len(y):
            raise ValueError(f"y has shape {y.shape} but x has shape {x.shape}. Pass (N, T).")
        xp = namespace(x, y, noise_variance)
        noise = inputs.as_floats(0 if noise_variance is None else noise_variance, "noise_variance")
        if noise.shape not in ((), y.shape[1:], y.shape):
            raise ValueError(f"noise_variance has shape {noise.shape} but y has shape {y.shape}.")
        output = xp.repeat(xp.arange(y.shape[1]), len(x))
        rows, values = xp.column_stack([xp.tile(x, (y.shape[1], 1)), output]), y.T.ravel()
        noise = xp.broadcast_to(noise, y.shape).T.ravel()
        return Data(rows, values, noise_variance=noise, valid=~xp.isnan(values), dtype=dtype)

    __getstate__, __repr__ = as_numpy_state, brief_repr

    def tree_flatten(self) -> tuple[tuple[Array, ...], inputs.Columns]:
        return _leaves_of(self), self.columns

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Array]], inputs.Columns]:
        return [(GetAttrKey(name), getattr(self, name)) for name in _LEAVES], self.columns

    @classmethod
    def tree_unflatten(cls, columns: inputs.Columns, leaves: Sequence[Array]) -> "Data":
        # JAX rebuilds pytrees from batched arrays and placeholders, which the checks would refuse.
        data = object.__new__(cls)
        vars(data).update(zip(_LEAVES, leaves, strict=True), columns=columns)
        return data

    def unchecked(self, **changes: Any) -> "Data":
        """A copy with some fields replaced, without conversion or checks."""
        fields = vars(self) | changes
        return self.tree_unflatten(fields["columns"], [fields[name] for name in _LEAVES])

    def padded(self, size: int) -> "Data":
        """The same observations, followed by masked rows up to `size`."""
        return jax.tree.map(lambda leaf: pad_rows(leaf, size), self)

    def filled(self) -> "Data":
        """The same observations with harmless values in the masked rows: x repeats a valid row."""
        xp = namespace(self)
        valid = self.valid
        return self.unchecked(
            x=xp.where(valid[:, None], self.x, xp.asarray(self.x)[xp.argmax(valid)]),
            y=xp.where(valid, self.y, 0),
            noise_variance=xp.where(valid, self.noise_variance, 0),
        )

    def with_column_order(self, columns: inputs.Columns, name: str) -> "Data":
        """The same observations with named columns of x in the given order."""
        order = inputs.column_order(self.columns, columns, name)
        return self.unchecked(
            x=self.x if isinstance(order, slice) else self.x[:, order], columns=columns
        )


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


def at_capacity(data: Data, *context: PyTree) -> Data:
    """The data as compiled code receives it: padded and on its device, unless under a transform."""
    data = data.unchecked(columns=None)
    if is_traced(data, context):
        return data
    return following(data.padded(capacity(len(data.y))), data)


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
    return [d.with_column_order(first.columns, f"datasets[{i}]") for i, d in enumerate(datasets)]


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
