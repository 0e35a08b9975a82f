"""Which points each conditional depends on: searches on the host, with SciPy's k-d tree.

Neighbours are numbered from 1; 0 stands for none, as in padding.
"""

import threading
from typing import Any, NamedTuple

import numpy as np

from fvgp_jax._base.threads import imported
from fvgp_jax._base.tuning import SEARCH_THREADED_FROM, SEARCHED_AT_ONCE

_LEVELS = 4  # thinned copies of the data that a prediction also draws neighbours from
_THINNING = 4  # from one to the next, which in a plane doubles the spacing
_MOST_PER_LEVEL = 25  # neighbours from each copy; they only have to surround a gap
_MOST_EXTRA = 30  # nearest points beyond the likelihood's count: noisy data needs many to average


def _tree(points: np.ndarray) -> Any:
    return imported("scipy.spatial").KDTree(points, balanced_tree=False)


def _shuffled(valid: np.ndarray) -> np.ndarray:
    """The valid rows in an order whose every beginning covers the whole region."""
    return np.random.default_rng(0).permutation(np.flatnonzero(valid))


def _nearest(tree: Any, points: np.ndarray, count: int) -> np.ndarray:
    return tree.query(points, count, workers=-1 if len(points) > SEARCH_THREADED_FROM else 1)[
        1
    ].reshape(len(points), count)


def conditioning_sets(points: np.ndarray, valid: np.ndarray, count: int) -> np.ndarray:
    """For each row, its `count` nearest among the rows before it, then itself: (N, count + 1)."""
    order = _shuffled(valid)
    points, sets = points[order], np.zeros((len(valid), count + 1), np.int32)
    sets[order, -1], numbers = order + 1, np.r_[order + 1, 0].astype(np.int32)
    end = len(order)
    while end > 1:
        # Most of the tree precedes the rows of its last third, so a few spare neighbours suffice.
        begin, tree = max(2 * end // 3, 1), _tree(points[:end])
        waiting = tree.indices[tree.indices >= begin]  # in the tree's order, for the cache
        asked = 3 * count // 2 + 4
        while waiting.size:
            short = []
            for rows in np.array_split(waiting, -(-len(waiting) * asked // SEARCHED_AT_ONCE)):
                found = _nearest(tree, points[rows], min(asked, end))
                earlier = found < rows[:, None]
                first = np.argsort(~earlier, axis=1, kind="stable")[:, :count]
                chosen = np.take_along_axis(np.where(earlier, found, -1), first, axis=1)
                sets[order[rows], : chosen.shape[1]] = numbers[chosen]
                short.append(rows[earlier.sum(axis=1) < np.minimum(count, rows)])
            waiting, asked = np.concatenate(short), 2 * asked
        end = begin
    return sets


def _nearest_count(count: int) -> int:
    return count + min(count + 10, _MOST_EXTRA)


def prediction_width(count: int) -> int:
    """How many neighbours `prediction_sets` returns."""
    return _nearest_count(count) + _LEVELS * min(-(-count // 2), _MOST_PER_LEVEL)


class _Index(NamedTuple):
    """For the valid points and each thinned subset: their numbers, and their tree."""

    points: np.ndarray
    valid: np.ndarray
    levels: list[tuple[np.ndarray, Any]]


# A compiled prediction cannot hold a tree, so the latest ones are kept here, newest first.
_indexes: list[_Index] = []
_lock = threading.Lock()
_KEPT_INDEXES, _KEPT_NUMBERS = 64, 2**22  # a mixture has an index for each field


def _index_of(points: np.ndarray, valid: np.ndarray) -> _Index:
    """The index of exactly these points: they are compared in full, as no checksum is certain."""
    with _lock:
        for index in _indexes:
            pairs = (index.points[-1], points[-1]), (index.points, points), (index.valid, valid)
            if all(np.array_equal(*pair) for pair in pairs):
                return index
        order = _shuffled(valid)
        subsets = [order[: -(-len(order) // _THINNING**level)] for level in range(_LEVELS + 1)]
        levels = [(np.r_[rows + 1, 0], _tree(points[rows])) for rows in subsets]
        _indexes.insert(0, _Index(points.copy(), valid.copy(), levels))
        held = np.cumsum([index.points.size for index in _indexes])
        del _indexes[np.clip((held <= _KEPT_NUMBERS).sum(), 1, _KEPT_INDEXES) :]
        return _indexes[0]


def prediction_sets(
    count: int, points: np.ndarray, valid: np.ndarray, new: np.ndarray
) -> np.ndarray:
    """For each new point, its nearest rows and the nearest of ever thinner subsets: (M, width).

    Inside a gap the nearest rows all lie on one side, so we add neighbours from coarser subsets.
    """
    levels = _index_of(points, valid).levels
    thinned = (prediction_width(count) - _nearest_count(count)) // _LEVELS
    sets = np.hstack(
        [
            numbers[_nearest(tree, new, thinned if level else _nearest_count(count))]
            for level, (numbers, tree) in enumerate(levels)
        ]
    )
    sets.sort(axis=1)
    sets[:, 1:] *= np.diff(sets, axis=1) > 0  # each row once
    return sets.astype(np.int32)
