"""Which points each conditional depends on: searches on the host, with SciPy's k-d tree.

Neighbours are numbered from 1; 0 stands for none, as in padding. `gaps`, (F,), is the distance
between two levels in each column that holds codes, and 0 in each column of numbers.
"""

import itertools
import threading
from typing import Any, NamedTuple

import numpy as np

from fvgp_jax._base.threads import imported
from fvgp_jax._base.tuning import SEARCH_THREADED_FROM, SEARCHED_AT_ONCE
from fvgp_jax.data.levels import first_rows

_LEVELS = 4  # thinned copies of the data that a prediction also draws neighbours from
_THINNING = 4  # from one to the next, which in a plane doubles the spacing
_MOST_PER_LEVEL = 25  # neighbours from each copy; they only have to surround a gap
_MOST_EXTRA = 30  # nearest points beyond the likelihood's count: noisy data needs many to average
_EXACT_CATEGORIES = 3  # up to so many, every subset of the categories has a tree
_TIE_BREAK = 1e-6  # of the least gap: the length of the axis along which equal points are spread


def _tree(points: np.ndarray, gaps: np.ndarray | None = None) -> Any:
    if gaps is not None and gaps.any():
        return _LevelTrees(points, gaps)
    return imported("scipy.spatial").KDTree(points, balanced_tree=False)


class _LevelTrees:
    """A k-d tree's `query` for points with codes, whatever the number of levels.

    A near point shares its levels with the query in some subset of the categories, and among the
    points that share those it is near in the numbers. So each subset has a tree in which unequal
    levels lie far apart, and the true distance picks among what the trees find. Beyond the
    categories with the widest gaps, the subsets only grow by one at a time, which is approximate.
    """

    def __init__(self, points: np.ndarray, gaps: np.ndarray) -> None:
        self.points, self.gaps = points, gaps.copy()  # XLA takes its buffer back after a call
        self.coded = np.argsort(-gaps, kind="stable")[: np.count_nonzero(gaps)]
        self.far = 2 * np.linalg.norm(np.ptp(points[:, gaps == 0], axis=0)) + 2 * gaps.max()
        count, exact = len(self.coded), min(len(self.coded), _EXACT_CATEGORIES)
        self.subsets = [
            list(s) for n in range(exact) for s in itertools.combinations(range(exact), n)
        ]
        self.subsets += [list(range(n)) for n in range(exact, count + 1)]
        # A k-d tree cannot split equal points, which categories make common.
        ties = np.linspace(0, _TIE_BREAK * gaps[self.coded[-1]], len(points))
        self.trees = [_tree(part) for part in self._embedded(points, ties)]
        self.indices = self.trees[-1].indices

    def _embedded(self, points: np.ndarray, ties: np.ndarray) -> list[np.ndarray]:
        rows = np.column_stack([first_rows(points[:, d], self.points[:, d]) for d in self.coded])
        numbers = points[:, self.gaps == 0]
        return [np.column_stack([numbers, ties, self.far * rows[:, s]]) for s in self.subsets]

    def query(self, new: np.ndarray, count: int, workers: int) -> tuple[np.ndarray, np.ndarray]:
        """The distances and the rows of the nearest points, both (M, count); N stands for none."""
        parts = zip(self.trees, self._embedded(new, np.zeros(len(new))), strict=True)
        found = [tree.query(part, count, workers=workers)[1] for tree, part in parts]
        rows = np.sort(np.column_stack(found), axis=1)
        spare = (rows == len(self.points)) | (np.diff(rows, axis=1, prepend=-1) == 0)
        squares = np.where(spare, np.inf, 0)
        for known, own, gap in zip(self.points.T, new.T, self.gaps, strict=True):
            apart = known.take(rows, mode="clip") - own[:, None]
            squares += (apart != 0) * gap**2 if gap else apart**2
        best = np.argsort(squares, axis=1, kind="stable")[:, :count]
        rows = np.where(spare, len(self.points), rows)
        return np.take_along_axis(squares, best, 1) ** 0.5, np.take_along_axis(rows, best, 1)


def _shuffled(valid: np.ndarray) -> np.ndarray:
    """The valid rows in an order whose every beginning covers the whole region."""
    return np.random.default_rng(0).permutation(np.flatnonzero(valid))


def _nearest(tree: Any, points: np.ndarray, count: int) -> np.ndarray:
    return tree.query(points, count, workers=-1 if len(points) > SEARCH_THREADED_FROM else 1)[
        1
    ].reshape(len(points), count)


def conditioning_sets(
    points: np.ndarray, valid: np.ndarray, count: int, gaps: np.ndarray | None = None
) -> np.ndarray:
    """For each row, its `count` nearest among the rows before it, then itself: (N, count + 1)."""
    order = _shuffled(valid)
    points, sets = points[order], np.zeros((len(valid), count + 1), np.int32)
    sets[order, -1], numbers = order + 1, np.r_[order + 1, 0].astype(np.int32)
    end = len(order)
    while end > 1:
        # Most of the tree precedes the rows of its last third, so a few spare neighbours suffice.
        begin, tree = max(2 * end // 3, 1), _tree(points[:end], gaps)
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
    gaps: np.ndarray
    levels: list[tuple[np.ndarray, Any]]


# A compiled prediction cannot hold a tree, so the latest ones are kept here, newest first.
_indexes: list[_Index] = []
_lock = threading.Lock()
_KEPT_INDEXES, _KEPT_NUMBERS = 64, 2**22  # a mixture has an index for each field


def _index_of(points: np.ndarray, valid: np.ndarray, gaps: np.ndarray) -> _Index:
    """The index of exactly these points: they are compared in full, as no checksum is certain."""
    with _lock:
        for index in _indexes:
            pairs = (index.points[-1], points[-1]), (index.points, points), (index.valid, valid)
            if all(np.array_equal(*pair) for pair in ((index.gaps, gaps), *pairs)):
                return index
        order = _shuffled(valid)
        subsets = [order[: -(-len(order) // _THINNING**level)] for level in range(_LEVELS + 1)]
        levels = [(np.r_[rows + 1, 0], _tree(points[rows], gaps)) for rows in subsets]
        _indexes.insert(0, _Index(points.copy(), valid.copy(), gaps.copy(), levels))
        held = np.cumsum([index.points.size for index in _indexes])
        del _indexes[np.clip((held <= _KEPT_NUMBERS).sum(), 1, _KEPT_INDEXES) :]
        return _indexes[0]


def prediction_sets(
    count: int, points: np.ndarray, valid: np.ndarray, new: np.ndarray, gaps: np.ndarray
) -> np.ndarray:
    """For each new point, its nearest rows and the nearest of ever thinner subsets: (M, width).

    Inside a gap the nearest rows all lie on one side, so we add neighbours from coarser subsets.
    """
    levels = _index_of(points, valid, gaps).levels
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
