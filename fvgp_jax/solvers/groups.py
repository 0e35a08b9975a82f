"""Terms of a kernel whose columns take few distinct values: soil types, stations, days.

Such a term has one *effect* for each group of rows, so its covariance has low rank. It ties rows
together however far apart they are, which no few neighbours can follow.
"""

from dataclasses import field, replace

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.padding import capacity
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax._base.tuning import MOST_EFFECTS
from fvgp_jax.kernels.base import Kernel
from fvgp_jax.kernels.composed import OnColumns, Product, Sum
from fvgp_jax.kernels.spatial import OnSphere
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior
from fvgp_jax.parameters.trees import Params
from fvgp_jax.solvers.neighbors import repeat_offsets
from fvgp_jax.solvers.protocol import Sites
from fvgp_jax.solvers.selection import noise_free

Columns = tuple[int, ...]


@pytree
class Groups:
    """T ways to group the rows. They are right for any model, since they follow from x alone.

    Attributes:
        columns: For each way, those in which the rows of a group are equal.
        sizes: For each way, the number of its groups, padded. There are M in all.
        width: The number of columns of x.
        numbers: Each row's groups, (N, T), from 0 to M - 1.
    """

    columns: tuple[Columns, ...] = field(metadata=STATIC)
    sizes: tuple[int, ...] = field(metadata=STATIC)
    width: int = field(metadata=STATIC)
    numbers: Array

    @staticmethod
    def of(model: Model, x: np.ndarray, valid: np.ndarray) -> Groups | None:
        """The ways with the fewest groups, up to `MOST_EFFECTS` in all."""
        rows, found = np.arange(len(x)), []
        for columns in partial_views(model, x.shape[1]):
            offsets = repeat_offsets(x[:, columns], valid)
            is_first = valid & (offsets == 0)
            if 2 * is_first.sum() <= valid.sum():
                numbers = (is_first.cumsum() - 1).clip(0)[rows - offsets]
                found.append((columns, capacity(int(is_first.sum())), numbers))
        found.sort(key=lambda way: way[1])
        ends = np.cumsum([way[1] for way in found])
        count = int(np.sum(ends <= MOST_EFFECTS))
        if not count:
            return None
        ways, sizes, numbers = zip(*found[:count], strict=True)
        starts = ends[:count] - sizes
        return Groups(ways, sizes, x.shape[1], (np.column_stack(numbers) + starts).astype(np.int32))

    def split(self, prior: Prior, term: Prior | None = None) -> list[Prior]:
        """The prior, or one term of it, as a sum: of a part for each way, and lastly the rest."""
        views, whole = _views(prior.model, self.width), term or prior
        kernel = whole.model.kernel

        def part(names: list[str]) -> Prior:
            own = kernel if names else _nothing
            if names and type(kernel) is Sum:
                terms = {name: k for name, k in kernel.terms if name in names}
                own = Sum(**terms) if terms else _nothing
            return Prior(replace(whole.model, kernel=own), whole.params)

        names = [[name for name in views if views[name] == way] for way in self.columns]
        return [*map(part, names), part([n for n in views if views[n] not in self.columns])]

    def parts(self, values: Array) -> list[jax.Array]:
        """Values for all groups, (M, ...), as those of each way."""
        return jnp.split(values, np.cumsum(self.sizes)[:-1])

    def sites(self, sites: Sites) -> list[Sites]:
        """For each way, a point of each group, without noise; masked if none is observed."""
        rows = jnp.where(sites.valid, jnp.arange(len(self.numbers)), -1)[:, None]
        rows = jnp.full(sum(self.sizes), -1).at[self.numbers].max(rows)
        noise = noise_free(rows >= 0, sites.noise.dtype)
        return list(map(Sites, *map(self.parts, (sites.points[rows.clip(0)], noise)), strict=True))

    def spread(self, effects: Array) -> Array:
        """Z effects: the sum of each row's, from (M,) to (N,)."""
        return jnp.asarray(effects)[self.numbers].sum(axis=1)

    def totals(self, values: Array) -> Array:
        """Zᵀ values: the sum in each group, from (N,) to (M,)."""
        return jax.ops.segment_sum(
            values.repeat(len(self.sizes)), self.numbers.ravel(), sum(self.sizes)
        )


def partial_views(model: Model, width: int) -> list[Columns]:
    """The sets of columns that the kernel's terms read, other than all of them."""
    return sorted({columns for columns in _views(model, width).values() if len(columns) < width})


def _views(model: Model, width: int) -> dict[str, Columns]:
    """For each term of the kernel, the columns of x that it reads."""

    def read(kernel: Kernel) -> set[int]:
        if model.features is None:
            if type(kernel) is OnColumns:
                return {int(column) % width for column in kernel.columns}
            if type(kernel) is OnSphere:
                return {int(kernel.longitude) % width, int(kernel.latitude) % width}
            if type(kernel) is Sum or type(kernel) is Product:
                return set().union(*(read(part) for _, part in kernel.terms))
        return set(range(width))

    terms = model.kernel.terms if type(model.kernel) is Sum else [("", model.kernel)]
    return {name: tuple(sorted(read(kernel))) for name, kernel in terms}


def _nothing(x1: Array, x2: Array, params: Params) -> Array:
    return jnp.zeros((len(x1), len(x2)), x1.dtype)
