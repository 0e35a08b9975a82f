"""Spreading independent rows of work over several devices."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from fvgp_jax._base.arrays import PyTree
from fvgp_jax._base.padding import pad_rows

type Devices = tuple[Any, ...] | None


def as_devices(devices: Sequence[Any] | None) -> Devices:
    """A checked, hashable `devices` argument."""
    if devices is None:
        return None
    if (
        not isinstance(devices, Sequence)
        or not devices
        or not all(isinstance(d, jax.Device) for d in devices)
    ):
        raise TypeError(
            f"devices must be a list of JAX devices, as jax.devices(), not {devices!r}."
        )
    if len(set(devices)) < len(devices):
        raise ValueError(f"devices names a device twice: {devices!r}.")
    require_in_mesh(devices)
    return tuple(devices)


def require_in_mesh(devices: Sequence[Any] | None) -> None:
    """Inside `jax.set_mesh`, JAX compiles for that mesh alone, so refuse any other devices."""
    mesh = jax.sharding.get_abstract_mesh()
    if devices is None or mesh.empty or mesh.manual_axes:
        return
    same = mesh.size == len(devices)
    with contextlib.suppress(ValueError):  # under jit, only the size of the mesh is known
        same = set(jax.sharding.get_mesh().devices.flat) == set(devices)
    if not same:
        raise ValueError(
            f"devices is {list(devices)}, but jax.set_mesh has set a mesh of {mesh.size} other "
            "devices. Pass all of those, or make this call outside it."
        )


def shard_rows[T](
    function: Callable[..., T], devices: Sequence[Any] | None, rows: PyTree, *shared: PyTree
) -> T:
    """`function(rows, *shared)`, with each device taking an equal part of the leading axis."""
    context = jax.sharding.get_abstract_mesh()
    if devices is None or context.manual_axes:  # an outer call has shared out the devices already
        return function(rows, *shared)
    mesh: Any = Mesh(np.array(devices), ("rows",)) if context.empty else context
    split, whole = PartitionSpec(mesh.axis_names), PartitionSpec()
    on_devices = jax.shard_map(
        function,
        mesh=mesh if context.empty else None,
        in_specs=(split, *[whole] * len(shared)),
        out_specs=split,
        check_vma=False,
    )
    count = len(jax.tree.leaves(rows)[0])
    even = -(-count // len(devices)) * len(devices)

    def on_rows(rows: PyTree, *shared: PyTree) -> T:
        results = on_devices(jax.tree.map(lambda a: pad_rows(a, even, repeat=True), rows), *shared)
        return jax.tree.map(lambda a: a[:count], results)

    if context.explicit_axes:  # the code around this one is not written for sharded types
        return jax.sharding.auto_axes(on_rows, out_sharding=whole)(rows, *shared)
    return on_rows(rows, *shared)
