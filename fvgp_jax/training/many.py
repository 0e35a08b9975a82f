"""`fit_many`: a large batch of data sets, in chunks of members of like size."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import PyTree, on_host
from fvgp_jax._base.devices import Devices, as_devices, shard_rows
from fvgp_jax._base.padding import capacity
from fvgp_jax._base.placement import on_cpu, placed_like
from fvgp_jax._base.precision import jit
from fvgp_jax._base.progress import progress
from fvgp_jax._base.pytrees import take
from fvgp_jax._base.snapshots import snapshot
from fvgp_jax._base.threads import cores, sharing_cores
from fvgp_jax._base.tuning import CHUNK_ENTRIES, ONE_CHUNK_UP_TO
from fvgp_jax.data.data import Data, require_alike, stack
from fvgp_jax.inference.problem import check_problem, prepared, read_params
from fvgp_jax.model.model import Model
from fvgp_jax.model.slopes import SlopeModel
from fvgp_jax.optimize.workers import map_unordered
from fvgp_jax.parameters.hints import starts_of
from fvgp_jax.parameters.trees import Params, as_params, merged
from fvgp_jax.solvers.exact import solver_of
from fvgp_jax.solvers.prepared import plan_of
from fvgp_jax.training.defaults import init_params, resolve
from fvgp_jax.training.local import fit
from fvgp_jax.training.objective import Fit
from fvgp_jax.training.overrides import as_bounds
from fvgp_jax.training.priors import LogPrior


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

    Named columns are matched to the first data set's, whose order the parameters have.
    Sizes may differ. A member that fails has `converged` False, and spoils no other.

    Args:
        devices: JAX devices to shard each chunk over.
        client: A Dask client whose workers take the chunks.
        max_memory: Bytes of working memory for all the chunks that are fitted at once; with
            `client`, for each. One member, or one for each device, is fitted whatever it needs.
        options: Those of `fit`, the same for every member.
    """
    datasets = require_alike(datasets)
    model = check_problem(model, max(datasets, key=lambda data: len(data.y)), compiled=True)
    if devices is not None and client is not None:
        raise ValueError("Pass devices or client, not both: workers use their own default device.")
    if not max_memory > 0:
        raise ValueError(f"max_memory must be a number of bytes above zero, not {max_memory!r}.")
    dtype, starts = datasets[0].x.dtype, options.get("starts")
    numbers = {
        "params": read_params(model, options.pop("params", None), datasets[0]),
        "bounds": as_bounds(options.pop("bounds", None), datasets[0]),
    }
    if isinstance(starts, list | tuple):
        numbers["starts"] = [
            read_params(model, s, datasets[0], "starts") for s in options.pop("starts")
        ]
    if isinstance(options.get("priors"), Mapping):
        numbers["priors"] = dict(options.pop("priors"))
    # What is wrong with the overrides can be named only here, outside the transform.
    for start in reversed(numbers.get("starts") or [None]):
        params = merged(numbers["params"], start)
        overrides = numbers["bounds"], options.get("fixed"), (options | numbers).get("priors", True)
        parameters = resolve(model, datasets[0], params, *overrides)
    if isinstance(options.get("fixed"), dict):
        numbers["fixed"] = read_params(model, options.pop("fixed"), datasets[0])
    first = on_host(as_params(starts_of(parameters), dtype))
    model = model.snapshot(first, datasets[0].x)
    log_prior = options.pop("log_prior", None)
    if model.solver is not None:
        datasets = [prepared(model, on_host(init_params(model, d, params)), d) for d in datasets]
    settings = tuple((k, tuple(v) if isinstance(v, list | set) else v) for k, v in options.items())
    job = _Job(model, log_prior, settings, as_devices(devices))

    lengths = np.array([len(data.y) for data in datasets])
    one_stream = devices or client or not on_cpu(datasets[0])
    fitting = max_memory / _memory(model, int(lengths.max()))
    threads = 1 if one_stream else int(np.clip(fitting, 1, cores()))
    kinds: dict[Any, list[int]] = {}  # only members whose plans are built alike can be stacked
    for i, data in enumerate(datasets):
        kinds.setdefault(jax.tree.structure(plan_of(data)), []).append(i)
    room = max_memory / threads, len(devices or [None])
    chunks, sizes = zip(
        *(
            (members[chunk], size)
            for members in map(np.array, kinds.values())
            for chunk, size in _chunks(model, lengths[members], *room)
        ),
        strict=True,
    )
    tasks = [
        (on_host([datasets[i] for i in chunk]), size, on_host(numbers), first)
        for chunk, size in zip(chunks, sizes, strict=True)
    ]
    fits = {}
    with sharing_cores(), progress(len(datasets), "fitting") as bar:
        for i, found in map_unordered(job, tasks, client, threading.Event(), threads):
            fits[i] = found
            bar.update(len(set(chunks[i])))
    whole = jax.tree.map(lambda *parts: np.concatenate(parts), *(fits[i] for i in sorted(fits)))
    names = np.tile(datasets[0].schema.checksums(datasets[0].x.shape[1]), (len(whole.steps), 1))
    whole = whole._replace(column_checksums=names)
    return placed_like(
        take(whole, np.unique(np.concatenate(chunks), return_index=True)[1]), datasets[0]
    )


def _memory(model: Model, rows: int) -> float:
    """The bytes that one member needs: under vmap, XLA keeps more than for a lone gradient."""
    rows *= model.width + 1 if isinstance(model, SlopeModel) else 1
    return 1.6 * solver_of(model).memory(rows)[0]


def _chunks(
    model: Model, sizes: np.ndarray, max_memory: float, devices: int
) -> Iterator[tuple[np.ndarray, int]]:
    """Member numbers and their padded size, largest first. Chunks of one size are equally long."""
    capacities = np.array([capacity(size) for size in sizes.tolist()])
    waiting = np.argsort(-capacities, kind="stable")
    while waiting.size:
        alike = (capacities[waiting] == capacities[waiting[0]]).sum()
        # Smaller members fill the devices that would stand idle.
        members, waiting = np.split(waiting, [-(-alike // devices) * devices])
        rows = int(-(-sizes[members].max() // 8) * 8)
        most = min(CHUNK_ENTRIES * devices // rows**2, max_memory / _memory(model, rows))
        most = max(int(most) // devices, 1) * devices
        count = max(-(-len(members) // most), 1 + (len(members) > ONE_CHUNK_UP_TO))
        for chunk in np.resize(members, (count, -(-len(members) // count))):
            yield chunk, rows


@dataclass(frozen=True)
class _Job:
    model: Model
    log_prior: LogPrior | None
    settings: tuple[tuple[str, Any], ...]
    devices: Devices

    def __call__(
        self, members: list[Data], size: int, numbers: PyTree, example: Params, stop: Any = None
    ) -> Fit:
        batch = stack([data.padded(size) for data in members])
        job = replace(self, log_prior=snapshot(self.log_prior, example))
        return on_host(_fit_batch(job, batch.unlabelled(), numbers))


@jit(static_argnums=0)
def _fit_batch(job: _Job, batch: Data, numbers: PyTree) -> Fit:
    def fit_part(part: Data, numbers: PyTree) -> Fit:
        options = numbers | dict(job.settings, log_prior=job.log_prior)
        return jax.vmap(lambda data: fit(job.model, data, **options))(part)

    return shard_rows(fit_part, job.devices, batch, numbers)
