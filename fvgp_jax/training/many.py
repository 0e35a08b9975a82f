"""`fit_many`: a large batch of data sets, in chunks of members of like size."""

import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fvgp_jax.data import Data, require_alike, stack
from fvgp_jax.devices import Devices, as_devices, shard_rows
from fvgp_jax.model import Model
from fvgp_jax.padding import capacity
from fvgp_jax.parameters import as_params
from fvgp_jax.progress import progress
from fvgp_jax.solvers.likelihood import check_problem, prepared
from fvgp_jax.threads import sharing_cores
from fvgp_jax.tracing import PyTree, on_host, placed_like, take
from fvgp_jax.training.defaults import init_params, resolve
from fvgp_jax.training.local import fit
from fvgp_jax.training.objective import Fit
from fvgp_jax.training.overrides import as_bounds
from fvgp_jax.training.workers import map_unordered

_WORK_PER_CHUNK = (
    2**21
)  # in matrix entries: about a second, so that progress shows and Ctrl-C works


def fit_many(
    model: Model,
    datasets: Sequence[Data],
    *,
    devices: Sequence[Any] | None = None,
    client: Any = None,
    max_memory: float = 1e9,
    **options: Any,
) -> Fit:
    """`fit` each of B data sets. Every field of the result has the leading axis B, in their order.

    Sizes may differ. A member that fails has `converged` False, and spoils no other.

    Args:
        devices: JAX devices to shard each chunk over.
        client: A Dask client whose workers take the chunks.
        max_memory: Bytes of working memory that a chunk may need. A chunk has at least one member.
        options: Those of `fit`, the same for every member.
    """
    datasets = require_alike(datasets)
    check_problem(model, max(datasets, key=lambda data: len(data.y)))
    if devices is not None and client is not None:
        raise ValueError("Pass devices or client, not both: workers use their own default device.")
    overrides = [options.get(name) for name in ("params", "bounds", "fixed")]
    resolve(model, datasets[0], *overrides)  # what is wrong with them can be named only here
    if model.solver is not None:
        datasets = [prepared(model, init_params(model, d, overrides[0]), d) for d in datasets]

    dtype = datasets[0].x.dtype
    options["params"], options["bounds"] = as_params(overrides[0], dtype), as_bounds(overrides[1])
    is_numbers = {"params": True, "bounds": True, "fixed": isinstance(overrides[2], dict)}
    is_numbers["starts"] = isinstance(options.get("starts"), list | tuple)
    numbers = {name: options.pop(name) for name in list(options) if is_numbers.get(name)}
    settings = tuple((k, tuple(v) if isinstance(v, list | set) else v) for k, v in options.items())
    job = _Job(model, settings, as_devices(devices))

    chunks, sizes = zip(
        *_chunks(np.array([len(data.y) for data in datasets]), max_memory), strict=True
    )
    tasks = [
        (on_host([datasets[i] for i in chunk]), size, on_host(numbers))
        for chunk, size in zip(chunks, sizes, strict=True)
    ]
    threads = 1 if devices or jax.default_backend() != "cpu" else os.cpu_count()
    fits = {}
    with sharing_cores(), progress(len(datasets), "fitting") as bar:
        for i, found in map_unordered(job, tasks, client, threading.Event(), threads):
            fits[i] = found
            bar.update(len(set(chunks[i])))
    whole = jax.tree.map(lambda *parts: np.concatenate(parts), *(fits[i] for i in sorted(fits)))
    return placed_like(
        take(whole, np.unique(np.concatenate(chunks), return_index=True)[1]), datasets[0]
    )


def _chunks(sizes: np.ndarray, max_memory: float) -> Iterator[tuple[np.ndarray, int]]:
    """Member numbers and their padded size, largest first. Chunks of one size are equally long."""
    capacities = np.array([capacity(size) for size in sizes.tolist()])
    for group in np.unique(capacities)[::-1]:
        members = np.flatnonzero(capacities == group)
        rows = int(-(-sizes[members].max() // 8) * 8)
        most = max(1, int(min(_WORK_PER_CHUNK, max_memory / 64) // rows**2))
        count = max(-(-len(members) // most), 1 + (len(members) > 64))  # work for a second core
        for chunk in np.resize(members, (count, -(-len(members) // count))):
            yield chunk, rows


@dataclass(frozen=True)
class _Job:
    model: Model
    settings: tuple[tuple[str, Any], ...]
    devices: Devices

    def __call__(self, members: list[Data], size: int, numbers: PyTree, stop: Any = None) -> Fit:
        batch = stack([data.padded(size) for data in members])
        return on_host(_fit_batch(self, batch.unchecked(columns=None), numbers))


@jax.jit(static_argnums=0)
def _fit_batch(job: _Job, batch: Data, numbers: PyTree) -> Fit:
    def fit_part(part: Data, numbers: PyTree) -> Fit:
        return jax.vmap(lambda data: fit(job.model, data, **numbers, **dict(job.settings)))(part)

    return shard_rows(fit_part, job.devices, batch, numbers)
