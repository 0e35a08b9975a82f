"""`fvGP`: several outputs as one GP on inputs extended by the output's position."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fvgp_jax.data import inputs
from fvgp_jax.data.data import Data
from fvgp_jax.data.tables import Table
from fvgp_jax.gp.guards import scoped
from fvgp_jax.gp.porting import refusing_4x
from fvgp_jax.gp.single_task import GP


class fvGP(GP):
    """A multi-task GP: a `GP` on the rows [point, position], task 0 first.

    Its methods take `x_pred` with D + O columns.

    Args:
        input_space_dim, output_space_dim, output_number: D, O and T.
        points: (N, D).
        values: (N, T), with NaN where a task was not measured.
        init_hyperparameters: (H,). The default kernel reads a variance and D + O length scales.
        value_positions: Each task's place in the output space, (N, T, O). If O is 1 it may be
            left out, and is the task's number.
        variances: (N, T).
        more, options: The remaining arguments of `GP`.
    """

    @refusing_4x
    def __init__(
        self,
        input_space_dim: int,
        output_space_dim: int,
        output_number: int,
        points: Any,
        values: Any,
        init_hyperparameters: Any,
        value_positions: Any = None,
        variances: Any = None,
        *more: Any,
        **options: Any,
    ) -> None:
        self.input_space_dim = inputs.require_count(input_space_dim, "input_space_dim")
        self.output_dim = inputs.require_count(output_space_dim, "output_space_dim")
        self.output_num = inputs.require_count(output_number, "output_number")
        with jax.enable_x64(True):
            x, y, noise = self._long_table(points, values, value_positions, variances)
        super().__init__(x.values.shape[1], x, y, init_hyperparameters, noise, *more, **options)

    def _long_table(
        self, points: Any, values: Any, positions: Any, variances: Any, old: Data | None = None
    ) -> tuple[Table, Any, Any]:
        inputs.require_same_order(points=points, values=values, variances=variances)
        points = inputs.as_numeric_locations(points, "points")
        values = inputs.as_table(values, "values")
        x, y = points.values, values.values
        shape = (len(x), self.output_num, self.output_dim)
        if x.shape[1] != self.input_space_dim or y.shape != shape[:2]:
            raise ValueError(
                f"points has shape {x.shape} and values has shape {y.shape}. "
                f"Pass (N, {self.input_space_dim}) and (N, {self.output_num})."
            )
        data = jax.device_get(Data.from_outputs(points, values, noise_variance=variances))
        if (
            old is not None
            and positions is None
            and not np.isin(old.x[:, -1], range(shape[1])).all()
        ):
            raise ValueError("The earlier data had value_positions of its own. Pass them again.")
        if old is not None and old.schema.outputs:
            if positions is None and self.output_dim == 1:
                data = data.renumbered(old.schema.outputs, "values")
            data = data.unchecked(schema=replace(data.schema, outputs=old.schema.outputs))
        rows = data.x
        if positions is not None or self.output_dim > 1:
            positions = np.asarray(inputs.as_floats(positions, "value_positions"))
            if positions.shape != shape:
                raise ValueError(f"value_positions must have shape {shape}, not {positions.shape}.")
            rows = np.column_stack([rows[:, :-1], np.concatenate(positions.swapaxes(0, 1))])
        noise = None if variances is None else data.noise_variance[data.valid]
        return Table(rows[data.valid], data.schema), data.y[data.valid], noise

    @scoped
    def update_fvgp_data(
        self,
        points: Any,
        values: Any,
        value_positions: Any = None,
        variances: Any = None,
        *,
        append: bool = False,
    ) -> None:
        """Overwrite the data, or with `append=True` add to it. Shapes are as in the constructor."""
        table = self._long_table(points, values, value_positions, variances, self._observed.data)
        self.update_gp_data(*table, append=append)
