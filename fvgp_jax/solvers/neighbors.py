"""Near points, by SciPy's k-d tree on the host. No result depends on the order of the rows.

Rows are numbered from 1; 0 stands for none, as in padding. `gaps`, (E,), is the distance between
two levels in each column that holds codes, and 0 in each column of numbers.
"""

import itertools
import threading
from functools import cached_property
from typing import Any

import numpy as np

from fvgp_jax._base.threads import imported
from fvgp_jax._base.tuning import SEARCH_THREADED_FROM, SEARCHED_AT_ONCE
from fvgp_jax.data.levels import first_rows
from fvgp_jax.solvers.metric import Metric, View

_EXACT_CATEGORIES = 3  # up to so many, every subset of the categories has a tree
_TIE_BREAK = 1e-6  # of the least gap: the length of the axis along which equal points are spread
_ONE_SIDED = 0.5  # neighbours are, if their centre is off by this share of their mean distance
_REACH = 2.5  # of the probes, times the nearest points' distance: it gives the least variance
_PROBED_UP_TO = 4  # dimensions; in more, all points lie at an edge and probes are too few
NESTED, GROWTH = 8, 3  # cells around a point; each holds about so many of the next smaller ones
_NARROW = 0.01  # of the widest dimension: one below this is not probed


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


def _nearest(tree: Any, points: np.ndarray, count: int) -> np.ndarray:
    workers = -1 if len(points) > SEARCH_THREADED_FROM else 1
    return tree.query(points, count, workers=workers)[1].reshape(len(points), count)


def _sorted_rows(points: np.ndarray, valid: np.ndarray, coded: Any = False) -> np.ndarray:
    """The valid rows by their values. Codes count last, since they change with a level's name."""
    rows, columns = (
        np.flatnonzero(valid),
        np.argsort(coded | np.zeros(points.shape[1], bool), stable=True),
    )
    return rows[np.lexsort(points[rows].T[columns[::-1]])]


def repeat_offsets(points: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """For each row of points, (N, F), how many rows earlier the same point first appears: (N,)."""
    rows, offsets = _sorted_rows(points, valid), np.zeros(len(valid), np.int32)
    is_new = np.r_[True, (points[rows[1:]] != points[rows[:-1]]).any(axis=1)][: len(rows)]
    offsets[rows] = rows - rows[is_new][is_new.cumsum() - 1]
    return offsets


def _once_each(sets: np.ndarray) -> np.ndarray:
    """With 0 in place of each number that stands earlier in its row too."""
    order = np.argsort(sets, axis=1, kind="stable")
    ranked, result = np.take_along_axis(sets, order, 1), np.empty_like(sets)
    np.put_along_axis(result, order, ranked * (np.diff(ranked, axis=1, prepend=0) > 0), 1)
    return result


def _first(count: int, sets: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The first `count` wanted entries of each row, followed by zeros."""
    order = np.argsort(~wanted, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(sets * wanted, order, 1)


def _earlier(places: np.ndarray, gaps: np.ndarray, count: int) -> np.ndarray:
    """For each of the places, (N, E), the numbers of its nearest among those before it."""
    sets, end = np.zeros((len(places), count), np.int32), len(places)
    while end > 1:
        # Most of the tree precedes the rows of its last third, so a few spare neighbours suffice.
        begin, tree = max(2 * end // 3, 1), _tree(places[:end], gaps)
        waiting = tree.indices[tree.indices >= begin]  # in the tree's order, for the cache
        asked = 3 * count // 2 + 4
        while waiting.size:
            short = []
            for rows in np.array_split(waiting, -(-len(waiting) * asked // SEARCHED_AT_ONCE)):
                found = _nearest(tree, places[rows], min(asked, end))
                earlier = found < rows[:, None]
                sets[rows, : found.shape[1]] = _first(count, found + 1, earlier)
                short.append(rows[(earlier.sum(axis=1) < np.minimum(count, rows)) & (asked < end)])
            waiting, asked = np.concatenate(short), 2 * asked
        end = begin
    return sets


def _probes(count: int, dimension: int) -> np.ndarray:
    """Steps, (count, dimension), in evenly spread directions, from 1 to `_REACH` long."""
    # Multiples of irrational numbers, as Hopf's coordinates of the sphere in four dimensions.
    places = (np.arange(count)[None] * (np.sqrt([[1.25], [2.0], [3.0]]) + 0.5) + 0.1) % 1
    turns, sizes = 2 * np.pi * places[:2], np.sqrt(np.stack([1 - places[2], places[2]]))
    steps = np.stack([sizes * np.cos(turns), sizes * np.sin(turns)], 1).reshape(4, -1)[:dimension]
    return (steps / np.linalg.norm(steps, axis=0) * np.geomspace(1, _REACH, count)).T


class _Index:
    """The valid points in one view, in a fixed random order: every beginning covers the region."""

    def __init__(
        self, points: np.ndarray, valid: np.ndarray, coded: np.ndarray, view: View
    ) -> None:
        self.key = [part.copy() for part in (points, valid, coded, *view)]  # XLA reuses its buffers
        self.view = View(*self.key[3:])
        rows = np.random.default_rng(0).permutation(_sorted_rows(points, valid, coded))
        self.numbers = np.r_[rows + 1, 0].astype(np.int32)
        self.origin, self.gaps = points[rows[:1]].sum(axis=0), view.gaps()
        self.places = view.places(points[rows], self.origin)

    @cached_property
    def tree(self) -> Any:
        return _tree(self.places, self.gaps)

    @cached_property
    def wide(self) -> np.ndarray:
        extent = np.ptp(self.places, axis=0) * (self.gaps == 0)
        return np.flatnonzero(extent > _NARROW * extent.max())

    def earlier(self, count: int) -> np.ndarray:
        """For each point in order, the rows of its nearest predecessors: (points, count)."""
        return self.numbers[_earlier(self.places, self.gaps, count) - 1]

    @cached_property
    def centres(self) -> np.ndarray:
        """For each point, the row in the middle of each of the ever larger cells that hold it.

        Every beginning of the order covers the region, so shorter ones are the cells' seeds.
        """
        count, cell, found = len(self.places), np.arange(len(self.places)), []
        numbers = self.places[:, self.gaps == 0].T
        for _ in range(NESTED):
            seeds, count = self.places[:count], -(-count // GROWTH)
            cell = _nearest(_tree(seeds[:count], self.gaps), seeds, 1)[cell, 0]
            sizes, apart = np.bincount(cell).clip(1), np.zeros(len(cell))
            for column in numbers:
                apart += (column - (np.bincount(cell, column) / sizes)[cell]) ** 2
            least, first = np.full(count, np.inf), np.full(count, len(cell))
            np.minimum.at(least, cell, apart)
            tied = np.flatnonzero(apart <= least[cell] * (1 + _TIE_BREAK))
            np.minimum.at(first, cell[tied], tied)
            found.append(self.numbers[first[cell]])
        return np.array(found)

    def around(self, new: np.ndarray, nearest: int, count: int) -> np.ndarray:
        """For each new point, the rows of `count` near ones, of which the first are the nearest.

        Inside a gap the nearest all lie on one side. So there the others are those nearest to
        probes in all directions, which find the rim of the gap and what lies behind it.
        """
        places, wide = self.view.places(new, self.origin), self.wide
        found = _nearest(self.tree, places, count)
        sets = self.numbers[found]
        if not 0 < len(wide) <= _PROBED_UP_TO or len(self.places) <= count or nearest >= count:
            return sets
        steps = (
            self.places[found[:, :nearest, None] % len(self.places), wide] - places[:, None, wide]
        )
        distances = np.linalg.norm(steps, axis=2)
        centre = steps.mean(axis=1)
        inside = np.linalg.norm(centre, axis=1) > _ONE_SIDED * distances.mean(axis=1)
        inside &= np.isfinite(distances).all(axis=1)
        probes = np.repeat(places[inside, None], count - nearest, axis=1)
        reach = np.copysign(distances[inside, -1:], centre[inside])  # a mirror image gets the same
        probes[..., wide] += reach[:, None] * _probes(count - nearest, len(wide))
        met = self.numbers[_nearest(self.tree, probes.reshape(-1, places.shape[1]), 1)]
        own, spare = np.split(sets[inside], [nearest], axis=1)
        offered = _once_each(np.hstack([own, met.reshape(spare.shape), spare]))
        sets[inside] = _first(count, offered, offered > 0)
        return sets


# A compiled prediction cannot hold a tree, so the latest ones are kept here, newest first.
_indexes: list[_Index] = []
_lock = threading.Lock()
_KEPT_INDEXES, _KEPT_NUMBERS = 64, 2**23  # a mixture has an index for each field


def _indexes_of(points: np.ndarray, valid: np.ndarray, metric: Metric) -> list[_Index]:
    """For each view, the index of exactly these points: no checksum would be certain."""
    coded: Any = metric.coded.any(axis=0)  # so that all views have the points in one order

    def index_of(view: View) -> _Index:
        for index in _indexes:
            pairs = zip(index.key[::-1], (points, valid, coded, *view)[::-1], strict=True)
            if all(np.array_equal(*pair) for pair in pairs):
                _indexes.remove(index)
                break
        else:
            index = _Index(points, valid, coded, view)
        _indexes.insert(0, index)
        return index

    with _lock:
        found = [index_of(View(*view)) for view in zip(*metric, strict=True)]
        held = np.cumsum([index.key[0].size + index.places.size for index in _indexes])
        del _indexes[max(min((held <= _KEPT_NUMBERS).sum(), _KEPT_INDEXES), len(found)) :]
    return found


def _joined(sets: list[np.ndarray]) -> np.ndarray:
    return sets[0] if len(sets) == 1 else _once_each(np.hstack(sets))


@np.errstate(all="ignore")
def conditioning_sets(
    count: int, points: np.ndarray, valid: np.ndarray, *metric: Any
) -> np.ndarray:
    """The valid rows in order, each after its `count` nearest predecessors in every view.

    That is (N, V count + 1), and ends with a row of zeros for each masked row.
    """
    sets = np.zeros((len(valid), len(metric[0]) * count + 1), np.int32)
    if size := np.count_nonzero(valid):
        indexes = _indexes_of(points, valid, Metric(*metric))
        sets[:size, :-1] = _joined([index.earlier(count) for index in indexes])
        sets[:size, -1] = indexes[0].numbers[:-1]
    return sets


@np.errstate(all="ignore")
def prediction_sets(
    nearest: int, count: int, new: np.ndarray, points: np.ndarray, valid: np.ndarray, *metric: Any
) -> np.ndarray:
    """For each new point, (M, F), `count` valid rows around it in every view: (M, V count)."""
    if not valid.any():
        return np.zeros((len(new), len(metric[0]) * count), np.int32)
    indexes = _indexes_of(points, valid, Metric(*metric))
    return _joined([index.around(new, nearest, count) for index in indexes])


@np.errstate(all="ignore")
def cell_centres(
    levels: np.ndarray, points: np.ndarray, valid: np.ndarray, *metric: Any
) -> np.ndarray:
    """For each row, the centres of its nested cells, (1 + `NESTED`, N); itself if it is masked.

    The smallest cells hold equal points; and so do all, if no further `levels` are asked for.
    """
    offsets, rows = repeat_offsets(points, valid), np.arange(len(valid), dtype=np.int32)
    centres = np.tile(rows + 1, (1 + NESTED, 1))
    if valid.any() and levels.any():
        (index,) = _indexes_of(points, valid & (offsets == 0), Metric(*metric).finest())
        centres[1:, index.numbers[:-1] - 1] = index.centres
    return centres[:, rows - offsets]
