"""Building the GPs of a `GGMP`'s components, and training those that share functions together."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import on_host
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import stack_trees, take
from fvgp_jax._base.threads import sharing_cores, with_these_settings
from fvgp_jax.gp import GP
from fvgp_jax.gp.callbacks import takes
from fvgp_jax.gp.trainer import Options
from fvgp_jax.inference.problem import runs_eagerly
from fvgp_jax.model.prior import is_rowwise
from fvgp_jax.optimize.batched import minimize_batchable
from fvgp_jax.optimize.lbfgs import LBFGS
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.search import Limits, Outcome
from fvgp_jax.training.objective import Steps


@dataclass(frozen=True)
class _GivenArgs:
    """A GGMP callback's extra parameter receives `args`, where a GP's receives the GP."""

    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments[:-1], arguments[-1].args)


def as_gp_callback(function: Callable[..., Any] | None, count: int) -> Any:
    """A component's function of `count` arguments, or of those and `args`, as `GP` wants it."""
    return _GivenArgs(function) if callable(function) and takes(function, count + 1) else function


def gpu_names(gp_device_ids: Any) -> list[str]:
    """The devices for the components in turn; none if JAX has no GPU."""
    auto = isinstance(gp_device_ids, str) and gp_device_ids == "auto"
    numbers = np.atleast_1d([] if gp_device_ids is None or auto else gp_device_ids)
    if not all(str(number).isdigit() for number in numbers):
        raise ValueError(f'gp_device_ids must be GPU numbers or "auto", not {gp_device_ids!r}.')
    if gp_device_ids is None or jax.default_backend() != "gpu":
        return []
    return [f"gpu:{number}" for number in (range(jax.device_count()) if auto else numbers)]


def train_all(
    gps: Sequence[GP],
    bounds: Sequence[Any],
    starts: Sequence[Any],
    parallel: bool,
    **arguments: Any,
) -> None:
    """`train` every GP. In compiled code, those with one model and device go through one vmap."""
    options = Options(**arguments)
    groups: dict[Any, list[int]] = {}
    together = options.own_local_search and (
        options.method == "global" or (options.method, options.pop_size) == ("local", 1)
    )
    for k, gp in enumerate(gps):
        with jax.enable_x64(True), jax.default_device(gp._device()):
            model = gp._reading().model
            compiled = is_rowwise(model) and not runs_eagerly(model, gp.point_number)
        shared = model, len(gp.hyperparameters), gp.compute_device
        groups.setdefault(shared if together and compiled else k, []).append(k)

    def train(group: list[int]) -> None:
        first = gps[group[0]]
        if len(group) == 1:
            first.train(bounds[group[0]], starts[group[0]], **arguments)
            return
        with jax.enable_x64(True), jax.default_device(first._device()), sharing_cores():
            spaces = [gps[k]._space(bounds[k], starts[k]) for k in group]
            losses = [
                gps[k]._warm(s, Steps.THOUSANDS)[0].loss for k, s in zip(group, spaces, strict=True)
            ]
            limits = stack_trees([options.limits(space) for space in spaces])
            evolution = options.evolution() if options.method == "global" else None
            for space in spaces if evolution else ():
                space.require_bounded('The method "global"')
            found = on_host(_search_all(evolution, stack_trees(losses), limits, options.key()))
            for i, k in enumerate(group):
                gps[k]._take(spaces[i].params(take(found, i).point))

    with ThreadPoolExecutor(len(gps)) as pool:
        list((pool.map if parallel else map)(with_these_settings(train), groups.values()))


@jit(static_argnums=0)
def _search_all(evolution: Any, losses: Loss, limits: Limits, key: jax.Array) -> Outcome:
    def search(loss: Loss, limits: Limits) -> Outcome:
        if evolution is None:
            return minimize_batchable(LBFGS(), loss, limits, jax.numpy.zeros_like(limits.lower))
        return evolution(loss, limits, key)

    return jax.vmap(search)(losses, limits)
