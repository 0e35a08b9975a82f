"""Choosing among mixtures by how well each predicts a station from the other stations."""

from collections.abc import Callable, Sequence

import numpy as np

from fvgp_jax.mixture.components import em_step, log_densities
from fvgp_jax.mixture.joint_em import Member
from fvgp_jax.mixture.starts import MOVING, RESTING, Start
from fvgp_jax.mixture.stations import Stations
from fvgp_jax.tracing import Array, is_traced, map_rows, namespace, on_host, stack_trees, take

Trainer = Callable[[int, Start], Member]

_SIZES = (1, 3, 6, 10)
_WORTHWHILE = 2e-3  # in log score per observation


def best_start(train: Trainer, components: int, stations: Stations) -> Member:
    """The better of the mixtures that the two starts lead to."""
    if components == 1:
        return train(1, MOVING)

    def scored(start: Start) -> tuple[Member, Array]:
        member = train(components, start)
        fields = member.left_out()
        log_likelihood = on_host(em_step(stations, fields, 0 * fields)[2])
        return member, log_likelihood.sum()

    members, scores = map_rows(scored, stack_trees([MOVING, RESTING]), traced=is_traced(stations))
    return take(members, namespace(scores).nan_to_num(scores, nan=-np.inf).argmax())


def best_blend(train: Trainer, stations: Stations) -> tuple[Sequence[Member], np.ndarray]:
    """Try more components for as long as they help; return the useful mixtures and their shares."""
    weights = np.concatenate([np.ravel(c.weights) for c in (stations.points, stations.bins)])
    seen = weights > 0
    weights = weights[seen] / weights.sum()
    members, densities, best = [], [], -np.inf
    for components in _SIZES:
        for start in (MOVING, RESTING)[: min(components, 2)]:
            members.append(train(components, start))
            log_density = np.asarray(log_densities(stations, members[-1].left_out()))
            densities.append(np.nan_to_num(log_density[seen], nan=-1e3))
        shares, score = _stack(np.array(densities), weights)
        if score < best + _WORTHWHILE:
            break
        best, chosen = score, shares
    useful = np.flatnonzero(chosen > 0.1 * chosen.max())
    return [members[i] for i in useful], chosen[useful] / chosen[useful].sum()


def _stack(log_densities: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """The shares of the members, (G,), whose blend scores best on (G, T), and that score."""
    top = log_densities.max(axis=0)
    densities = np.exp(log_densities - top)
    shares = np.full(len(densities), 1 / len(densities))
    for _ in range(200):
        shares = shares * (densities @ (weights / (shares @ densities)))
    return shares, weights @ (top + np.log(shares @ densities))
