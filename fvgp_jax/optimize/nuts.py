"""Chains of blackjax's NUTS with window adaptation, for a density that is roughly standard normal.

Warm-up and sampling share one compiled step, and run in short bursts so that Ctrl-C works.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, on_host
from fvgp_jax._base.control import select
from fvgp_jax._base.devices import Devices, shard_rows
from fvgp_jax._base.precision import jit
from fvgp_jax._base.progress import progress
from fvgp_jax._base.threads import imported, sharing_cores
from fvgp_jax._base.tuning import NUTS_BURST
from fvgp_jax.data.inputs import GENERATOR, require_count

_FIRST_STEP_SIZE = 0.5  # about right for a standard normal
_LAPLACE_DRAWS = (
    30.0  # what the Laplace approximation counts as: a window is too short to replace it
)
_MAX_DOUBLINGS = (
    8  # of a trajectory; blackjax's 10 would spend 1,024 gradients on a draw on a ridge
)
_AT_MODE = 1e-6  # a start this close to the mode is not moved closer


@dataclass(frozen=True)
class Plan:
    """How much to sample, and where."""

    chains: int
    draws: int
    warmup: int
    target_acceptance: float = 0.8
    devices: Devices = None

    def __post_init__(self) -> None:
        for name, least in (("chains", 1), ("draws", 8), ("warmup", 20)):
            require_count(getattr(self, name), name, least)
        if not 0 < self.target_acceptance < 1:
            raise ValueError(
                f"target_acceptance must be between 0 and 1, not {self.target_acceptance}."
            )


class _Chain(NamedTuple):
    state: Any
    step_size: Any
    mass: Any


class _Stage(NamedTuple):
    """What one step does besides moving."""

    number: Array
    warming: Array
    collecting: Array  # positions count towards the next mass matrix
    window_ends: Array


def _adapters(target: Array | float = Plan.target_acceptance) -> tuple[Any, Any]:
    """blackjax's (init, update, final) for the step size, and for a dense mass matrix."""
    mass_matrix = imported("blackjax.adaptation.mass_matrix")
    step_size = imported("blackjax.adaptation.step_size")
    dense = mass_matrix.mass_matrix_adaptation(False, _LAPLACE_DRAWS)
    return step_size.dual_averaging_adaptation(target), dense


def run(key: Array, density: Any, plan: Plan) -> tuple[Array, Array]:
    """Positions, (chains, draws, n), and which steps diverged, (chains, draws).

    `density` is a pytree that maps a position, (n,), to its log density; its `centre` is (n,).
    """
    chains, draws, warmup, devices = plan.chains, plan.draws, plan.warmup, plan.devices
    stages = _schedule(warmup, -(-(warmup + draws) // NUTS_BURST) * NUTS_BURST)
    keys = jax.random.key_data(jax.random.split(key, chains))
    state = _each_chain(_start, devices, (keys,), density)

    def advance(state: _Chain, stages: _Stage) -> Any:
        shared = density, stages, plan.target_acceptance
        return _each_chain(_advance, devices, (keys, state), *shared)

    if is_traced(state):
        _, history = advance(state, stages)
        return jax.tree.map(lambda a: a[:, warmup : warmup + draws], history)
    bursts = []
    with sharing_cores(), progress(len(stages.number), "sampling") as bar:
        for burst in zip(*(part.reshape(-1, NUTS_BURST) for part in stages), strict=True):
            state, steps = on_host(advance(on_host(state), _Stage(*burst)))
            bursts.append(steps)
            bar.update(NUTS_BURST)
    return jax.tree.map(
        lambda *parts: np.concatenate(parts, axis=1)[:, warmup : warmup + draws], *bursts
    )


@jit(static_argnums=(0, 1))
def _each_chain(function: Any, devices: Devices, chains: Any, *shared: Any) -> Any:
    """One after another on each device: under vmap, all would wait for the deepest tree."""

    def in_turn(chains: Any, *shared: Any) -> Any:
        return jax.lax.map(
            lambda c: function(jax.random.wrap_key_data(c[0], impl=GENERATOR), *c[1:], *shared),
            chains,
        )

    return shard_rows(in_turn, devices, chains, *shared)


def _schedule(warmup: int, total: int) -> _Stage:
    build_schedule = imported("blackjax.adaptation.staged_adaptation").build_schedule
    # Stan's windows, with shorter buffers: the chains start in the bulk, with a fair mass matrix.
    with jax.ensure_compile_time_eval():
        windows = np.asarray(build_schedule(warmup, warmup // 10, warmup // 5, warmup // 5), bool)
    collecting, window_ends = np.pad(windows, ((0, total - warmup), (0, 0))).T
    return _Stage(np.arange(total), np.arange(total) < warmup, collecting, window_ends)


def _start(key: Array, density: Any) -> _Chain:
    blackjax = imported("blackjax")
    (start_step_size, _, _), (start_mass, _, _) = _adapters()
    position = jax.random.normal(key, density.centre.shape, density.centre.dtype)

    # Halve the distance to the mode until the density is finite, as it is known to be there.
    def nearer(state: Any) -> Any:
        return blackjax.nuts.init(state.position / 2, density)

    def unusable(state: Any) -> Array:
        return ~jnp.isfinite(state.logdensity) & (jnp.abs(state.position).max() > _AT_MODE)

    unseen = blackjax.mcmc.hmc.HMCState(
        2 * position, -jnp.inf * jnp.ones_like(position[0]), position
    )
    state = jax.lax.while_loop(unusable, nearer, unseen)
    chain = _Chain(state, start_step_size(_FIRST_STEP_SIZE), start_mass(len(position)))
    return jax.tree.map(
        lambda a: jnp.asarray(a, position.dtype if jnp.result_type(a).kind == "f" else np.int32),
        chain,
    )


def _advance(
    key: Array, chain: _Chain, density: Any, stages: _Stage, target: Array
) -> tuple[_Chain, Any]:
    blackjax = imported("blackjax")
    (start_step_size, tune_step_size, final_step_size), (_, collect, new_mass) = _adapters(target)

    def step(chain: _Chain, stage: _Stage) -> tuple[_Chain, tuple[Array, Array]]:
        state, tuning, mass = chain
        step_size = jnp.exp(
            jnp.where(stage.warming, tuning.log_step_size, tuning.log_step_size_avg)
        )
        state, info = blackjax.nuts.build_kernel()(
            jax.random.fold_in(key, stage.number),
            state,
            density,
            step_size,
            mass.inverse_mass_matrix,
            _MAX_DOUBLINGS,
        )
        tuning = select(stage.warming, tune_step_size(tuning, info.acceptance_rate), tuning)
        mass = select(stage.collecting, collect(mass, state.position), mass)
        restarted = start_step_size(final_step_size(tuning)), new_mass(mass)
        new = _Chain(state, *select(stage.window_ends, restarted, (tuning, mass)))
        new = jax.tree.map(lambda a, old: a.astype(old.dtype), new, chain)
        return new, (state.position, info.is_divergent)

    with jax.numpy_rank_promotion("allow"):
        return jax.lax.scan(step, chain, stages)
