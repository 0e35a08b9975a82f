"""Chains that alternate two of blackjax's kernels, each of which leaves the density as it is.

An independence step proposes a draw of a Student-t. It needs one value and no gradient, and crosses
the whole density at once. NUTS copes with shapes that the Student-t misses, and runs the more often
the more of those proposals are refused. Warm-up fits the Student-t to the draws of all chains.

All steps share one compiled program, which runs in short bursts so that Ctrl-C works.
"""

import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.control import select
from fvgp_jax._base.devices import Devices, shard_rows
from fvgp_jax._base.precision import full_precision, jit
from fvgp_jax._base.progress import progress
from fvgp_jax._base.pytrees import take
from fvgp_jax._base.threads import imported, sharing_cores
from fvgp_jax.data.inputs import GENERATOR, require_count
from fvgp_jax.optimize.workers import map_unordered

_BURST = 10  # draws per compiled call; the chains pool what they have learned after each
_DEGREES = 6  # of freedom of the Student-t: a sampler sticks where its proposals are too rare
_STRETCHES = 1, 1, 1, 1, 4, 12  # of a proposal along one axis, all equally likely
# A draw takes as many independence steps as should give this many moves, within these limits.
_MOVES, _PROPOSALS = 3, (4, 20)
_ALWAYS_NUTS = 0.2  # at this rate of their acceptance or less, every draw also takes a trajectory
_FIRST_STEP_SIZE = 0.5  # about right for a standard normal
_MAX_DOUBLINGS = 8  # of a trajectory; blackjax's 10 would spend 1,024 gradients on a ridge


@dataclass(frozen=True)
class Plan:
    """How much to sample, and where."""

    chains: int
    draws: int
    warmup: int
    target_acceptance: float = 0.95
    devices: Devices = None
    threads: int = 1  # that share the chains in an eager call

    def __post_init__(self) -> None:
        for name, least in (("chains", 1), ("draws", 8), ("warmup", 20)):
            require_count(getattr(self, name), name, least)
        if not 0 < self.target_acceptance < 1:
            raise ValueError(
                f"target_acceptance must be between 0 and 1, not {self.target_acceptance}."
            )


class Frame(NamedTuple):
    """A guess at the density's mean, (P,), and at a root of its covariance, (P, n).

    Chains move in the n coordinates in which that is standard normal. There, each row of `axes`,
    (n, n), is the direction in which one entry alone changes.
    """

    centre: Array
    root: Array
    axes: Array

    def place(self, positions: Array) -> Array:
        """From those coordinates to the density's own: (..., n) to (..., P)."""
        moves = positions @ self.root.T
        return moves + namespace(moves).broadcast_to(self.centre, moves.shape)


class _Proposal(NamedTuple):
    """A standard Student-t, stretched at random along one of some unit vectors, (n, n).

    Data often leaves one parameter a long flat tail, such as a length scale that switches its
    column off. A round proposal would seldom enter that tail, and as seldom lead out of it.
    """

    axes: Array

    def draw(self, key: Array) -> Array:
        (size, _), dtype, (first, second) = self.axes.shape, self.axes.dtype, jax.random.split(key)
        normal = jax.random.normal(first, (size + _DEGREES,), dtype)
        position = normal[:size] / jnp.mean(normal[size:] ** 2) ** 0.5
        choice = jax.random.randint(second, (), 0, size * len(_STRETCHES))
        axis, stretch = self.axes[choice % size], jnp.array(_STRETCHES, dtype)[choice // size]
        return position + (stretch - 1) * (axis @ position) * axis

    def log_density(self, position: Array) -> Array:
        """Up to a constant."""
        stretch = np.array(_STRETCHES, position.dtype)[:, None]
        squares = position @ position - (1 - stretch**-2) * (self.axes @ position)[None] ** 2
        each = -(len(position) + _DEGREES) / 2 * jnp.log1p(squares / _DEGREES)
        return jax.nn.logsumexp(each - np.log(stretch))


class _Chain(NamedTuple):
    key: Array
    position: Array
    log_density: Array
    tuning: Any  # of the step size


class _Draw(NamedTuple):
    position: Array
    acceptance: Array  # of its independence steps
    diverged: Array


class _Ensemble(NamedTuple):
    """The chains, stacked, and what they share."""

    chains: _Chain
    frame: Frame
    acceptance: Array  # of recent independence steps


@full_precision
def run(key: Array, density: Any, frame: Frame, plan: Plan) -> tuple[Array, Array]:
    """Draws, (chains, draws, P), and which of them diverged, (chains, draws).

    `density` is a pytree that maps a point, (P,), to its log density.
    """
    warming, kept = (-(-count // _BURST) for count in (plan.warmup, plan.draws))
    chains = _start(key, np.zeros(frame.root.shape[1], frame.root.dtype), plan.chains)
    ensemble = on_host(_Ensemble(chains, frame, np.full((), _ALWAYS_NUTS, frame.centre.dtype)))
    traced, numbers = is_traced(density, ensemble), np.arange(warming + kept, dtype=np.int32)

    def burst(ensemble: _Ensemble, number: Any) -> tuple[_Ensemble, _Draw]:
        _, frame, acceptance = ensemble
        shared = density, frame, acceptance, number < warming, plan.target_acceptance
        if traced or plan.threads == 1:
            chains, draws = on_host(_in_turn(plan.devices, ensemble.chains, *shared))
        else:  # the first burst compiles, which one thread should do
            chains, draws = _in_threads(plan.threads if number else 1, ensemble.chains, *shared)
        ensemble = ensemble._replace(chains=chains)
        if traced or number < warming:
            ensemble = select(number < warming, _adapted(ensemble, draws, number), ensemble)
        return ensemble, draws

    if traced:
        ensemble, history = jax.lax.scan(burst, ensemble, numbers)
    else:
        bursts = []
        with sharing_cores(), progress(_BURST * len(numbers), "sampling") as bar:
            for number in numbers:
                ensemble, draws = burst(ensemble, number)
                bursts.append(draws)
                bar.update(_BURST)
        history = jax.tree.map(lambda *parts: np.stack(parts), *bursts)
    positions, _, diverged = (
        a[warming:].swapaxes(0, 1).reshape(plan.chains, -1, *a.shape[3:])[:, : plan.draws]
        for a in history
    )
    return ensemble.frame.place(positions), diverged


def _adapted(ensemble: _Ensemble, draws: _Draw, number: Array) -> _Ensemble:
    """With the frame moved towards the moments of a burst, whose draws are (chains, burst, n)."""
    chains, frame, acceptance = ensemble
    xp, size = namespace(draws), frame.root.shape[1]
    positions = draws.position.reshape(-1, size)
    # The old frame counts as a few draws for each dimension and a third of all so far, so that the
    # first guess and the way from the start are soon forgotten.
    count = len(positions)
    weight = count / (count + 10 + 2 * size + number * count / 3)
    weight = weight.astype(positions.dtype)
    shift = weight * positions.mean(axis=0)
    old, new = np.eye(size, dtype=shift.dtype), positions.T @ positions / count
    root = xp.linalg.cholesky(old + weight * (new - old) - xp.outer(shift, shift))
    chains = chains._replace(position=xp.linalg.solve(root, (chains.position - shift[None]).T).T)
    acceptance = acceptance + weight * (draws.acceptance.mean() - acceptance)
    frame = Frame(frame.place(shift), frame.root @ root, xp.linalg.solve(root, frame.axes.T).T)
    return _Ensemble(chains, frame, acceptance)


def _step_size_rule(target: Array | float = Plan.target_acceptance) -> Any:
    """blackjax's (init, update, final)."""
    return imported("blackjax.adaptation.step_size").dual_averaging_adaptation(target)


@jit(static_argnums=2)
def _start(key: Array, centre: Array, count: int) -> _Chain:
    """Chains of no density, which take the first proposal that has one, and so start apart."""

    def chain(key: Array) -> _Chain:
        tuning = _step_size_rule()[0](jnp.asarray(_FIRST_STEP_SIZE, centre.dtype))
        tuning = jax.tree.map(lambda a: jnp.asarray(a, centre.dtype), tuning)
        return _Chain(jax.random.key_data(key), centre, jnp.full((), -np.inf, centre.dtype), tuning)

    return jax.vmap(chain)(jax.random.split(key, count))


def _in_threads(threads: int, chains: _Chain, *shared: Any) -> tuple[_Chain, _Draw]:
    """`_in_turn`, with each chain as a task for so many threads."""

    def advance(i: int, stop: threading.Event) -> tuple[_Chain, _Draw]:
        return on_host(_in_turn(None, take(chains, slice(i, i + 1)), *shared))

    tasks = [(i,) for i in range(len(chains.key))]
    done = dict(map_unordered(advance, tasks, None, threading.Event(), threads))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *(done[i] for (i,) in tasks))


@jit(static_argnums=0)
def _in_turn(devices: Devices, chains: _Chain, *shared: Any) -> tuple[_Chain, _Draw]:
    """A burst of one chain after another on each device: under vmap, all would wait for one."""

    def on_device(chains: _Chain, *shared: Any) -> tuple[_Chain, _Draw]:
        return jax.lax.map(lambda chain: _burst(chain, *shared), chains)

    with jax.numpy_rank_promotion("allow"):
        return shard_rows(on_device, devices, chains, *shared)


def _burst(
    chain: _Chain, density: Any, frame: Frame, acceptance: Array, warming: Array, target: Array
) -> tuple[_Chain, _Draw]:
    def standard(position: Array) -> Array:
        return density(frame.place(position)).astype(position.dtype)

    proposal = _Proposal(frame.axes / jnp.linalg.norm(frame.axes, axis=1, keepdims=True))
    # To leave the density as it is, the choice of steps must not depend on where the chain is.
    tries = jnp.clip(_MOVES / acceptance, *_PROPOSALS).astype(np.int32)
    count = jnp.clip(_BURST * (_ALWAYS_NUTS / acceptance) ** 2, 1, _BURST).astype(np.int32)

    def draw(chain: _Chain, with_nuts: Array) -> tuple[_Chain, _Draw]:
        key = jax.random.wrap_key_data(jnp.asarray(chain.key), impl=GENERATOR)
        key, first, second = jax.random.split(key, 3)
        chain, accepted = _independence_steps(first, chain, standard, proposal, tries)
        # A loop of one pass or none: under vmap, a `cond` would always run both of its branches.
        chain, diverged = jax.lax.fori_loop(
            np.int32(0),
            with_nuts.astype(np.int32),
            lambda _, last: _trajectory(second, last[0], standard, warming, target),
            (chain, False),
        )
        chain = chain._replace(key=jax.random.key_data(key))
        return chain, _Draw(chain.position, accepted, diverged)

    return jax.lax.scan(draw, chain, np.arange(_BURST, dtype=np.int32) * count % _BURST < count)


def _independence_steps(
    key: Array, chain: _Chain, density: Any, proposal: _Proposal, count: Array
) -> tuple[_Chain, Array]:
    """The chain after so many, and their mean chance of acceptance."""
    walk = imported("blackjax.mcmc.random_walk")

    def step(i: Array, last: tuple[Any, Array]) -> tuple[Any, Array]:
        state, info = walk.build_irmh()(
            jax.random.fold_in(key, i),
            last[0],
            density,
            proposal.draw,
            lambda _, to: proposal.log_density(to.position),
        )
        return state, last[1] + info.acceptance_rate / count

    first = walk.RWState(chain.position, chain.log_density), jnp.zeros_like(chain.log_density)
    state, acceptance = jax.lax.fori_loop(np.int32(0), count, step, first)
    return chain._replace(position=state.position, log_density=state.logdensity), acceptance


def _trajectory(
    key: Array, chain: _Chain, density: Any, warming: Array, target: Array
) -> tuple[_Chain, Array]:
    """The chain after one step of NUTS, and whether that diverged."""
    mcmc, (_, position, log_density, tuning) = imported("blackjax.mcmc"), chain
    step_size = jnp.exp(jnp.where(warming, tuning.log_step_size, tuning.log_step_size_avg))
    state = mcmc.hmc.HMCState(position, log_density, jnp.zeros_like(position))
    state, info = mcmc.nuts.build_kernel(_leapfrog)(
        key, state, density, step_size, jnp.ones_like(position), _MAX_DOUBLINGS
    )
    tuned = _step_size_rule(target)[1](tuning, info.acceptance_rate)
    tuning = select(warming, jax.tree.map(lambda a: a.astype(position.dtype), tuned), tuning)
    return _Chain(chain.key, state.position, state.logdensity, tuning), info.is_divergent


def _leapfrog(density: Any, kinetic_energy: Any) -> Any:
    """blackjax's integrator, for a state whose gradient may be missing, and is then 0.

    A step of no length finds it. Any other call of the gradient would compile it a second time,
    which takes as long as thousands of evaluations.
    """
    verlet = imported("blackjax.mcmc.integrators").velocity_verlet(density, kinetic_energy)

    def step(state: Any, size: Array) -> Any:
        known = state.logdensity_grad.any().astype(np.int32)
        return jax.lax.fori_loop(known, np.int32(2), lambda i, s: verlet(s, size * (i > 0)), state)

    return step
