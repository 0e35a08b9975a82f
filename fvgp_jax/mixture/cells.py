"""Ragged observations in rectangular arrays, at a cost that follows their number."""

from typing import NamedTuple

import jax
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.padding import pad_rows
from fvgp_jax._base.tuning import CELL_WIDTH


class Cells(NamedTuple):
    """Weighted observations in rows of equal width, each row from one station.

    A long station takes many rows. Unused entries repeat a real one, with weight 0.
    """

    station: Array  # (R,)
    values: Array  # (R, P, W)
    weights: Array  # (R, W)

    @staticmethod
    def of(station: np.ndarray, values: np.ndarray, weights: np.ndarray) -> Cells:
        """Pack a long table of (T,), (T, P) and (T,). Equal entries are merged."""
        order = np.lexsort((*values.T[::-1], station))
        station, values, weights = station[order], values[order], weights[order]
        new = np.ones(len(station), bool)
        new[1:] = (station[1:] != station[:-1]) | (values[1:] != values[:-1]).any(axis=1)
        station, values = station[new], values[new]
        weights = np.bincount(np.cumsum(new) - 1, weights).astype(values.dtype)

        sizes = np.bincount(station)
        place = np.arange(len(station)) - (np.cumsum(sizes) - sizes)[station]
        starts_row, column = place % CELL_WIDTH == 0, place % CELL_WIDTH
        row = np.cumsum(starts_row) - 1
        packed = np.repeat(values[starts_row][:, :, None], CELL_WIDTH, axis=2)
        packed_weights = np.zeros((len(packed), CELL_WIDTH), weights.dtype)
        packed[row, :, column], packed_weights[row, column] = values, weights
        return Cells(station[starts_row].astype(np.int32), packed, packed_weights)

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
