"""The algebra of a Gaussian whose covariance is projected on M points.

With K_uu = UᵀU and A = K_fu U⁻¹, the values are A v + noise for a standard normal v, (M,). Rows
enter by their precisions, a chunk at a time. If the points are rows, those follow as an ordinary
Gaussian given the others, so their noise may be 0, and with M = N all is as in the exact solver.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax._base.threads import map_on_cores
from fvgp_jax._base.tuning import INDUCING_KEPT, INDUCING_ROWS
from fvgp_jax.model.prior import Prior, is_rowwise
from fvgp_jax.solvers import lapack
from fvgp_jax.solvers.gaussian import floored_noise
from fvgp_jax.solvers.protocol import Sites
from fvgp_jax.solvers.triangular import cholesky, inverse, unwhiten, whiten, with_diagonal


def put(values: Array, index: Array, entries: Array) -> Array:
    """`values[index] = entries`. A NumPy array is overwritten."""
    if namespace(values, index, entries) is jnp:
        return jnp.asarray(values).at[index].set(entries)
    values[index] = entries
    return values


class Layout(NamedTuple):
    """Where the inducing points are: at rows, or at free inputs.

    Attributes:
        ranks: Each row's place among them, (N,), counted from 1; 0 for the others.
        numbers, used: The row in each of the M places, and whether there is one.
        free: The inputs, (M, D), if no row has a place.
    """

    ranks: Array
    numbers: Array
    used: Array
    free: Array | None

    @staticmethod
    def of(ranks: Array, most: int, free: Array | None = None) -> Layout:
        xp, places = namespace(ranks), min(most, len(ranks))
        numbers = put(xp.full(places + 1, -1), ranks, xp.arange(len(ranks)))[1:]
        return Layout(ranks, xp.maximum(numbers, 0), numbers >= 0, free)

    def inputs(self, x: Array) -> Array:
        """Those of the inducing points, (M, D), from those of all rows."""
        return x[self.numbers] if self.free is None else self.free

    def sites(self, prior: Prior, of_rows: Sites) -> Sites:
        """Those of the inducing points, from those of the rows `numbers`."""
        points = of_rows.points if self.free is None else prior.points(self.free)
        return Sites(points, namespace(self, of_rows).where(self.used, of_rows.noise, np.inf))

    def gathered(self, values: Array) -> Array:
        """Those of the inducing rows: (N, K) to (K, M)."""
        return namespace(self, values).where(self.used[None], values[self.numbers].T, 0)

    def scattered(self, own: Array, others: Array | float = 0) -> Array:
        """`own`, (K, M), in the inducing rows, and `others` in the rest: (N, K)."""
        return namespace(own).where(self.ranks[:, None] > 0, own.T[self.ranks - 1], others)


class Chunks(NamedTuple):
    """A loop over so many rows: compiled, or for an eager prior in Python.

    A function gets row numbers, and booleans that are False where those only fill its chunk.
    """

    size: int
    eager: bool
    threaded: bool

    @staticmethod
    def of(prior: Prior, size: int) -> Chunks:
        return Chunks(size, prior.eager, is_rowwise(prior.model))

    @property
    def total(self) -> int:
        return -(-self.size // INDUCING_ROWS)

    @property
    def height(self) -> int:
        return -(-self.size // self.total)

    def rows(self, chunk: Array | int) -> tuple[Array, Array]:
        xp = np if self.eager else jnp
        numbers = chunk * self.height + xp.arange(self.height)
        return xp.minimum(numbers, self.size - 1), numbers < self.size

    def _on_host[T](
        self, function: Callable[..., T], count: int, *more: Callable[[], T]
    ) -> Iterator[T]:
        calls = list(more)
        calls += (functools.partial(function, *self.rows(i)) for i in range(count))
        return map_on_cores(operator.call, calls) if self.threaded else (call() for call in calls)

    def remembering[T](
        self, width: int, room: int = INDUCING_KEPT
    ) -> Callable[[Callable[..., T]], Callable[..., T]]:
        """A decorator that keeps eager results of so many numbers a row, if there is room."""

        def decorate(function: Callable[..., T]) -> Callable[..., T]:
            once = functools.cache(lambda chunk: function(*self.rows(chunk)))
            has_room = self.eager and self.size * width <= room
            return (lambda numbers, _: once(numbers[0] // self.height)) if has_room else function

        return decorate

    def joined(self, function: Callable[[Array, Array], Array]) -> Array:
        """The function's values for each row, (size, ...)."""
        if self.eager:
            values = np.stack(list(self._on_host(function, self.total)))
        else:
            values = jax.lax.map(lambda i: function(*self.rows(i)), jnp.arange(self.total))
        return values.reshape(-1, *values.shape[2:])[: self.size]

    def summed[T](
        self, function: Callable[[Array, Array], T], first: Any = None, *more: Callable[[], T]
    ) -> T:
        """The sum of the function over all chunks, or those of the `first` rows; and of `more`."""
        count = self.total if first is None else -(-first // self.height)
        if self.eager:
            return functools.reduce(_added, self._on_host(function, int(count), *more))
        of_chunk = jax.jit(lambda i: function(*self.rows(i)))  # so that it is traced once

        def step(total: T, i: Array) -> tuple[T, None]:
            if first is None:
                return _added(total, of_chunk(i)), None
            return jax.lax.cond(i < count, lambda: _added(total, of_chunk(i)), lambda: total), None

        numbers = jnp.arange(self.total)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_chunk, numbers[0]))
        return functools.reduce(
            _added, map(operator.call, more), jax.lax.scan(step, zeros, numbers)[0]
        )


def _added[T](first: T, second: T) -> T:
    return jax.tree.map(lambda a, b: a + b, first, second)


def precision_of(variance: Array, noise: Array, counts: Array) -> Array:
    """1 / noise for the rows that count and were observed, and 0 for the rest; all (N,)."""
    xp, counts = namespace(variance, noise, counts), counts & (noise != np.inf)
    return xp.where(counts, 1 / floored_noise(variance, xp.where(counts, noise, 1)), 0)


class Basis(NamedTuple):
    """The inducing points alone.

    Attributes:
        upper: U, where the diagonal of K_uu has the floor of the noise. Unused places are as in I.
        whitening: U⁻¹, with zeros in the unused places.
        used, observed: Which places hold a point, and which a row with its value, (M,).
        noise: What the floor leaves of the noise of those rows, (M,); elsewhere 1.
    """

    upper: Array
    whitening: Array
    used: Array
    observed: Array
    noise: Array

    @staticmethod
    def of(matrix: Array, variance: Array, noise: Array, *, free: bool) -> Basis:
        """A place whose noise is infinite is unused, unless the points are `free`."""
        xp, observed = namespace(matrix), noise != np.inf
        floor, used = floored_noise(variance, xp.zeros_like(variance)), observed | free
        noise = xp.where(observed, floored_noise(variance, xp.where(observed, noise, 0)) - floor, 1)
        matrix = xp.where(used[:, None] & used[None], matrix, 0)
        upper = cholesky(with_diagonal(matrix, xp.where(used, variance + floor, 1)))
        return Basis(upper, inverse(upper) * used[None], used, observed, noise)

    def whitened(self, cross: Array) -> Array:
        """A, from K_fu. A product is twice as fast as a solve, and with pivots as accurate."""
        if namespace(cross, self) is jnp:
            return cross @ self.whitening
        lapack.multiply(np.asarray(self.whitening), white := np.array(cross, order="F"))
        return white

    def weights(self, mean: Array) -> Array:
        """Those of the kernel at the inducing points, which give the same function as v = mean."""
        return mean @ self.whitening.T


def gram_of(white: Array, precision: Array) -> Array:
    """Aᵀ P A."""
    if isinstance(white, np.ndarray):  # which sees that the product is symmetric
        scaled = precision[:, None] ** 0.5 * white
        return scaled.T @ scaled
    return (precision[:, None] * white).T @ white


class Projection(NamedTuple):
    """Factors, each (M, M). Vectors are rows, (M,) or (K, M).

    Attributes:
        root: R, where RᵀR = I + Aᵀ P A is the precision of v given the other rows.
        loadings: G = Uᵀ R⁻¹, with zeros in the places that were not observed.
        last: The factor of G Gᵀ + noise, the covariance of the inducing rows given the others.
    """

    root: Array
    loadings: Array
    last: Array

    @staticmethod
    def of(basis: Basis, gram: Array) -> Projection:
        """From Aᵀ P A of the other rows."""
        xp = namespace(gram)
        root = cholesky(gram + xp.eye(len(gram), dtype=gram.dtype))
        loadings = whiten(root, basis.upper.T) * basis.observed[:, None]
        return Projection(root, loadings, cholesky(loadings @ loadings.T + xp.diag(basis.noise)))

    def regress(self, projected: Array, own: Array) -> tuple[Array, Array]:
        """For values y, from yᵀ P A and their `own` in the inducing rows: the posterior mean of v,
        and C⁻¹ y in those rows. A prior mean of v adds to the first argument.
        """
        white = whiten(self.root, projected)
        solved = unwhiten(self.last, whiten(self.last, own - white @ self.loadings.T))
        return unwhiten(self.root, white + solved @ self.loadings), solved

    def covariance(self, rows: Array) -> Array:
        """rows Σ rowsᵀ, where Σ is the posterior covariance of v."""
        before = whiten(self.root, rows)
        learned = whiten(self.last, before @ self.loadings.T)
        return before @ before.T - learned @ learned.T

    def explained(self) -> Array:
        """I - Σ. The data lower the variance at a point by a (I - Σ) aᵀ."""
        identity = namespace(self).eye(len(self.root), dtype=self.root.dtype)
        return identity - self.covariance(identity)

    def log_det(self) -> Array:
        """log det C, less the sum of the other rows' log noise."""
        return 2 * namespace(self).log(self.root.diagonal() * self.last.diagonal()).sum()
