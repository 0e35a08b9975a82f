"""Spreading independent rows of work over several devices."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from fvgp_jax.padding import pad_rows
from fvgp_jax.tracing import PyTree

T = TypeVar("T")
Devices: TypeAlias = tuple[Any, ...] | None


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
    return tuple(devices)


def shard_rows(function: Callable[..., T], devices: Devices, rows: PyTree, *shared: PyTree) -> T:
    """`function(rows, *shared)`, with each device taking an equal part of the leading axis."""
    if devices is None:
        return function(rows, *shared)
    split = PartitionSpec("rows")
    on_devices = jax.shard_map(
        function,
        mesh=Mesh(np.array(devices), ("rows",)),
        in_specs=(split, *[PartitionSpec()] * len(shared)),
        out_specs=split,
        check_vma=False,
    )
    count = len(jax.tree.leaves(rows)[0])
    even = -(-count // len(devices)) * len(devices)
    results = on_devices(jax.tree.map(lambda a: pad_rows(a, even, repeat=True), rows), *shared)
    return jax.tree.map(lambda a: a[:count], results)
