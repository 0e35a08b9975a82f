"""Ragged observations in rectangular arrays, at a cost that follows their number."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.padding import pad_rows
from fvgp_jax._base.tuning import CELL_WIDTH

_ROW_COST = 2  # what gathering and summing a row costs, in entries


class Cells(NamedTuple):
    """Weighted observations in rows of equal width, each row from one station.

    A long station takes many rows. Unused entries repeat a real one, with weight 0.
    """

    station: Array  # (R,)
    values: Array  # (R, P, W)
    weights: Array  # (R, W)

    @staticmethod
    def of(station: np.ndarray, values: np.ndarray, weights: np.ndarray) -> Cells:
        """Pack a long table of (T,), (T, P) and (T,). Equal entries are merged.

        The width is the power of two, up to `CELL_WIDTH`, that makes the least work.
        """
        order = np.lexsort((*values.T[::-1], station))
        station, values, weights = station[order], values[order], weights[order]
        new = np.ones(len(station), bool)
        new[1:] = (station[1:] != station[:-1]) | (values[1:] != values[:-1]).any(axis=1)
        station, values = station[new], values[new]
        weights = np.bincount(np.cumsum(new) - 1, weights).astype(values.dtype)

        sizes = np.bincount(station)
        widths = 2 ** np.arange(CELL_WIDTH.bit_length())
        width = min(widths, key=lambda w: (-(-sizes // w)).sum() * (w + _ROW_COST))
        place = np.arange(len(station)) - (np.cumsum(sizes) - sizes)[station]
        starts_row, column = place % width == 0, place % width
        row = np.cumsum(starts_row) - 1
        packed = np.repeat(values[starts_row][:, :, None], width, axis=2)
        packed_weights = np.zeros((len(packed), width), weights.dtype)
        packed[row, :, column], packed_weights[row, column] = values, weights
        return Cells(station[starts_row].astype(np.int32), packed, packed_weights)

    @staticmethod
    def of_one_width(members: Sequence[Cells]) -> list[Cells]:
        """The same observations, with wider rows cut into several of the least width."""
        width = min((m.weights.shape[1] for m in members if len(m.station)), default=1)

        def cut(cells: Cells) -> Cells:
            (rows, p, _), size = cells.values.shape, cells.weights.size // width
            parts = size // max(rows, 1)
            values = cells.values.reshape(rows, p, parts, width).transpose(0, 2, 1, 3)
            weights = cells.weights.reshape(size, width)
            return Cells(cells.station.repeat(parts), values.reshape(size, p, width), weights)

        return [cut(cells) for cells in members]

    def entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The long table that `of` packs, without the unused entries."""
        station, values, weights = map(np.asarray, self)
        row, column = np.nonzero(weights)
        return station[row], values[row, :, column], weights[row, column]

    def padded(self, rows: int) -> Cells:
        """The same observations in `rows` rows."""
        values = pad_rows(self.values, rows, repeat=True)
        return Cells(
            pad_rows(self.station, rows, repeat=True), values, pad_rows(self.weights, rows)
        )

    def total(self, per_row: Array, stations: int) -> Array:
        """Sum (R, ...) over the rows of each station, to (stations, ...)."""
        if isinstance(per_row, np.ndarray):
            totals = np.zeros((stations, *per_row.shape[1:]), per_row.dtype)
            np.add.at(totals, self.station, per_row)
            return totals
        return jax.ops.segment_sum(per_row, self.station, stations)
