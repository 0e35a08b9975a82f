"""Choosing among mixtures by how well each predicts a station from the other stations."""

from collections.abc import Iterator, Sequence

import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace
from fvgp_jax._base.control import map_rows
from fvgp_jax._base.pytrees import stack_trees, take
from fvgp_jax.mixture.joint_em import SIZES, JointEM, Member, Run
from fvgp_jax.mixture.starts import FIXED_MODES, MOVING_MODES, Start, split, starting_fields

MOST_COMPONENTS = 2 * sum(SIZES) - 1  # of a blend: each size but the first is started twice
_STARTS = [MOVING_MODES, FIXED_MODES]
_TRIAL = 12  # rounds, after which two starts are compared
_LEAST_GAIN = 2e-3  # in log score per observation, for which the next size is worth its time
_LEAST_TOTAL_GAIN = 6.0  # nats: a left-out value has still shaped the components, and flatters them
_LEAST_SHARE = 0.1  # of the largest share; a smaller member slows predictions and changes little
_FAILED = -1e3  # the log density that stands for NaN, which gives that member no share


def best_start(em: JointEM, components: int) -> Member:
    """Run both starts for a few rounds, and finish the one that scores better."""
    if components == 1:
        return em.run(_begun(em, 1, MOVING_MODES)).member

    def tried(start: Start) -> Run:
        return em.run(_begun(em, components, start), _TRIAL)

    runs = map_rows(tried, stack_trees(_STARTS), traced=is_traced(em.stations))
    return em.run(take(runs, _winner(runs))).member


def best_blend(em: JointEM) -> tuple[list[Member], np.ndarray]:
    """Try more components for as long as they help; return the useful mixtures and their shares."""
    em = em.for_blend()
    members, chosen, best = [], np.ones(1), -np.inf
    for runs in _growing(em):
        members += [run.member for run in runs]
        shares, score = blended(em, members)
        if score < best + max(_LEAST_GAIN, _LEAST_TOTAL_GAIN / em.moments.count.sum()):
            break
        best, chosen = score, shares
    useful = np.flatnonzero(chosen > _LEAST_SHARE * chosen.max())
    return [members[i] for i in useful], chosen[useful] / chosen[useful].sum()


def _growing(em: JointEM) -> Iterator[list[Run]]:
    """The runs of each size in turn. A small size shows which start suits the data.

    Each larger one begins from that start, and by splitting the best mixture of the size before.
    """
    yield [em.run(_begun(em, 1, MOVING_MODES))]
    yield (runs := [em.run(_begun(em, SIZES[1], start), _TRIAL) for start in _STARTS])
    start = _STARTS[_winner(stack_trees(runs))]
    for size in SIZES[2:]:
        best = runs[_winner(stack_trees(runs))].member
        fields, uncertainty, parents = split(*best.fields(), em.moments.count, size)
        grown = em.begin(fields, uncertainty, best.points[parents])
        yield (runs := [em.run(_begun(em, size, start)), em.run(grown)])


def _begun(em: JointEM, components: int, start: Start) -> Run:
    return em.begin(*starting_fields(em.stations, em.moments, components, start, em.width))


def _winner(runs: Run) -> Array:
    return namespace(runs).nan_to_num(runs.scores.left_out, nan=-np.inf).argmax()


def blended(em: JointEM, members: Sequence[Member]) -> tuple[np.ndarray, float]:
    """The shares in which the members best predict each station, and the mean log score."""
    weights = np.concatenate([np.ravel(c.weights) for c in (em.stations.points, em.stations.bins)])
    densities = np.array([em.left_out(member).log_densities[weights > 0] for member in members])
    densities = np.nan_to_num(densities, nan=_FAILED)
    return mixing_weights(densities, weights[weights > 0], np.ones(len(members)))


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
