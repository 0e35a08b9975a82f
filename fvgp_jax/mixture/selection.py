"""Choosing among mixtures by how well each predicts a station from the other stations."""

from collections.abc import Sequence

import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.control import map_rows
from fvgp_jax._base.pytrees import stack_trees, take
from fvgp_jax.mixture.components import em_step, log_densities
from fvgp_jax.mixture.joint_em import JointEM, Member
from fvgp_jax.mixture.starts import FIXED_MODES, MOVING_MODES, Start

_SIZES = (1, 3, 6, 10)  # few and far apart, since each costs whole fits and the result blends them
MOST_COMPONENTS = 2 * sum(_SIZES) - 1  # of a blend: each size but the first is started twice
_LEAST_GAIN = 2e-3  # in log score per observation, for which the next size is worth its time
_LEAST_SHARE = 0.1  # of the largest share; a smaller member slows predictions and changes little
_FAILED = -1e3  # the log density that stands for NaN, which gives that member no share


def best_start(em: JointEM, components: int) -> Member:
    """Run both starts for a quarter of the rounds, and finish the one that scores better."""
    if components == 1:
        return em.run(em.begin(1, MOVING_MODES))
    trial = -(-em.rounds // 4)

    def scored(start: Start) -> tuple[Member, Array]:
        member = em.run(em.begin(components, start), end=trial)
        fields = member.left_out()
        return member, on_host(em_step(em.stations, fields, 0 * fields).log_likelihood).sum()

    starts = stack_trees([MOVING_MODES, FIXED_MODES])
    members, scores = map_rows(scored, starts, traced=is_traced(em.stations))
    return em.run(take(members, namespace(scores).nan_to_num(scores, nan=-np.inf).argmax()), trial)


def best_blend(em: JointEM) -> tuple[Sequence[Member], np.ndarray]:
    """Try more components for as long as they help; return the useful mixtures and their shares."""
    stations = em.stations
    weights = np.concatenate([np.ravel(c.weights) for c in (stations.points, stations.bins)])
    seen = weights > 0
    weights = weights[seen]
    members, densities, best = [], [], -np.inf
    for components in _SIZES:
        for start in (MOVING_MODES, FIXED_MODES)[: min(components, 2)]:
            members.append(em.run(em.begin(components, start)))
            log_density = np.asarray(log_densities(stations, members[-1].left_out()))
            densities.append(np.nan_to_num(log_density[seen], nan=_FAILED))
        shares, score = mixing_weights(np.array(densities), weights, np.ones(len(members)))
        if score < best + _LEAST_GAIN:
            break
        best, chosen = score, shares
    useful = np.flatnonzero(chosen > _LEAST_SHARE * chosen.max())
    return [members[i] for i in useful], chosen[useful] / chosen[useful].sum()


def mixing_weights(
    log_densities: np.ndarray,
    counts: np.ndarray,
    start: np.ndarray,
    *,
    steps: int = 200,
    tolerance: float = 0.0,
    floor: float = 0.0,
) -> tuple[np.ndarray, float]:
    """By EM, the weights, (G,), that best blend log densities, (G, T); and the mean log score."""
    top, counts, weights = log_densities.max(axis=0), counts / counts.sum(), start / start.sum()
    densities = np.exp(log_densities - top) + 1e-300  # never 0, as we divide by it
    for _ in range(steps):
        new = np.maximum(weights * (densities @ (counts / (weights @ densities))), floor)
        weights, before = new / new.sum(), weights
        if np.abs(weights - before).sum() < tolerance:
            break
    return weights, counts @ (top + np.log(weights @ densities))
