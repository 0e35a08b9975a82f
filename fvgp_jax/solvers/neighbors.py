"""Which points each conditional depends on: searches on the host, with SciPy's k-d tree.

Neighbours are numbered from 1; 0 stands for none, as in padding.
"""

import collections
import threading
from typing import Any

import numpy as np

_LEVELS = 4  # thinned copies of the data that a prediction also draws neighbours from
_THINNING = 4


def _tree(points: np.ndarray) -> Any:
    from scipy.spatial import KDTree

    return KDTree(points, balanced_tree=False)


def _shuffled(valid: np.ndarray) -> np.ndarray:
    """The valid rows in an order whose every beginning covers the whole region."""
    return np.random.default_rng(0).permutation(np.flatnonzero(valid))


def _nearest(tree: Any, points: np.ndarray, count: int) -> np.ndarray:
    return tree.query(points, count, workers=-1 if len(points) > 500 else 1)[1].reshape(
        len(points), count
    )


def conditioning_sets(points: np.ndarray, valid: np.ndarray, count: int) -> np.ndarray:
    """For each row, its `count` nearest among the rows before it, then itself: (N, count + 1)."""
    order = _shuffled(valid)
    points, sets = points[order], np.zeros((len(valid), count + 1), np.int32)
    sets[order, -1], numbers = order + 1, np.r_[order + 1, 0].astype(np.int32)
    end = len(order)
    while end > 1:
        # Most of the tree precedes the rows of its last third, so a few spare neighbours suffice.
        begin, tree = max(2 * end // 3, 1), _tree(points[:end])
        waiting, asked = (
            tree.indices[tree.indices >= begin],
            3 * count // 2 + 4,
        )  # in the tree's order
        while waiting.size:
            short = []
            for rows in np.array_split(waiting, -(-len(waiting) * asked // 2**22)):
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
    return count + min(count + 10, 30)  # noisy data needs many to average over


def prediction_width(count: int) -> int:
    """How many neighbours `prediction_sets` returns."""
    return _nearest_count(count) + _LEVELS * min(-(-count // 2), 25)


_trees: collections.OrderedDict[bytes, Any] = collections.OrderedDict()
_lock = threading.Lock()


def prediction_sets(
    count: int, name: np.ndarray, points: np.ndarray, valid: np.ndarray, new: np.ndarray
) -> np.ndarray:
    """For each new point, its nearest rows and the nearest of ever thinner subsets: (M, width).

    Inside a gap the nearest rows all lie on one edge; the thinned ones surround it. `name`
    identifies the points, whose trees are kept for the next call.
    """
    with _lock:
        if name.tobytes() not in _trees:
            order = _shuffled(valid)
            subsets = [order[: -(-len(order) // _THINNING**level)] for level in range(_LEVELS + 1)]
            _trees[name.tobytes()] = [(np.r_[rows + 1, 0], _tree(points[rows])) for rows in subsets]
            while len(_trees) > 1 and len(_trees) * len(points) > 2**20 or len(_trees) > 64:
                _trees.popitem(last=False)
        levels = _trees[name.tobytes()]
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
