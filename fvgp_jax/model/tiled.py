"""`Tiled`: a prior for NumPy arrays of any size, whose compiled parts have a few fixed sizes."""

import functools
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fvgp_jax import means, noise
from fvgp_jax._base.arrays import Array, aligned_zeros, on_host
from fvgp_jax._base.blocks import map_blocks
from fvgp_jax._base.padding import pad_rows
from fvgp_jax._base.precision import jit
from fvgp_jax._base.tuning import (
    CROSS_TILES,
    DIAGONAL_BLOCK,
    FEW_POINTS,
    INDUCING_ROWS,
    INDUCING_STEP,
    INLINE_NUMBERS,
    INLINE_POINTS,
    ROW_BLOCKS,
    SLOPE_TILES,
    SQUARE_TILES,
    for_size,
)
from fvgp_jax.model.prior import OnHost, Prior
from fvgp_jax.model.radial import Radial
from fvgp_jax.parameters.varied import Varied

_IN_NUMPY = (None, means.zero, means.constant, means.linear, noise.constant)  # need no compiling
_METHODS = {"features": Prior.points, "mean": Prior.mean, "noise": Prior.noise}

# XLA keeps to half of AVX-512's width unless it is asked, which costs a kernel two fifths.
_compiled_tile = jit(compiler_options={"xla_cpu_prefer_vector_width": 512})


class Tiled(Prior):
    """JAX computes a tile of the kernel's matrix, or a block of rows, and NumPy joins them."""

    eager = True

    @cached_property
    def _compiled(self) -> Prior:
        return Prior(self.model, self.params)

    def points(self, x: Array) -> Array:
        return self._by_rows("features", x)

    def mean(self, x: Array) -> Array:
        return self._by_rows("mean", x)

    def noise(self, x: Array) -> Array:
        return self._by_rows("noise", x)

    def _by_rows(self, role: str, x: Array) -> Array:
        piece = getattr(self.model, role)
        if id(piece) in map(id, _IN_NUMPY) or isinstance(piece, OnHost):
            return _METHODS[role](self, x)
        blocks = _blocks(x, for_size(ROW_BLOCKS, len(x)))
        return np.concatenate([_rows(role, self._compiled, block) for block in blocks])[: len(x)]

    def covariance(self, points1: Array, points2: Array) -> Array:
        if isinstance(self.model.kernel, OnHost):
            return super().covariance(points1, points2)
        return self.cross(points1, points2)[0]

    def variance(self, points: Array) -> Array:
        if isinstance(self.model.kernel, OnHost):
            return super().variance(points)
        return self.cross(points, points[:1])[1]

    def cross(self, new: Array, points: Array, width: int = 0) -> tuple[Array, Array]:
        if isinstance(self.model.kernel, OnHost):
            return super().cross(new, points)
        size = for_size(SQUARE_TILES, 0)
        if not width and FEW_POINTS < len(new) <= size and len(points) <= size:
            # Here compiling is most of the work, and conditioning has compiled this tile.
            rows, columns = (_blocks(part, size)[0] for part in (new, points))
            pair = (
                _tile(self._compiled, rows, columns, False),
                _tile(self._compiled, rows, rows, True),
            )
            matrix, own = (np.asarray(tile)[: len(new)] for tile in pair)
            return matrix[:, : len(points)], own.diagonal()
        height, width = _wide_tile(width) if width else for_size(CROSS_TILES, len(new))
        columns, strips, variances = _blocks(points, width), [], []
        for start in range(0, len(new), height):
            rows = new[start : start + height]
            padded = pad_rows(rows, height, repeat=True)
            tiles = [_cross_tile(self._compiled, padded, block) for block in columns]
            strips.append(_joined([np.asarray(tile)[:, : len(rows)] for tile, _ in tiles]))
            variances.append(np.asarray(tiles[0][1])[: len(rows)])
        # BLAS solves faster with the points as rows.
        return _joined(strips, axis=1)[: len(points)].T, _joined(variances)

    def cross_and_slopes(
        self, varied: Varied, new: Array, x: Array, weights: Array, own: Array
    ) -> tuple[Array, Array, Array]:
        (height, width), count = for_size(SLOPE_TILES, len(new)), sum(varied.sizes)
        columns = _blocks(x, width)
        weights = pad_rows(weights, len(columns) * width).reshape(-1, width)
        cross = np.empty((len(x), len(new)), x.dtype)  # BLAS solves faster with the points as rows
        variances, slopes = [], []
        for i, (rows, first) in enumerate(
            zip(_blocks(new, height), _blocks(own, height), strict=True)
        ):
            tiles = [
                _sloped_tile(varied, self._compiled, rows, block, weights[j], first * (j == 0))
                for j, block in enumerate(columns)
            ]
            for j, (tile, _) in enumerate(tiles):
                _put(cross[j * width :, i * height :], tile)
            total, *others = (np.array(tile[1]) for tile in tiles)
            total[:, count:-1] += sum(other[:, count:-1] for other in others)
            variances.append(total[:, -1])
            slopes.append(total[:, :-1])
        return cross.T, _joined(variances)[: len(new)], _joined(slopes)[: len(new)]

    def upper_triangle(self, points: Array) -> np.ndarray:
        """The covariance matrix, (N, N), with zeros below the diagonal."""
        matrix = aligned_zeros((len(points), len(points)), points.dtype)
        if radial := Radial.of(self.model, self.params, points):
            np.copyto(matrix, radial.matrix(), where=_upper(len(points)))
            return matrix
        if isinstance(self.model.kernel, OnHost):
            np.copyto(matrix, self.covariance(points, points), where=_upper(len(points)))
            return matrix
        size = for_size(SQUARE_TILES, len(points))
        blocks = _blocks(points, size)
        for i, rows in enumerate(blocks):
            # JAX works on the later tiles of a row while the earlier ones are copied.
            tiles = [_tile(self._compiled, rows, blocks[j], i == j) for j in range(i, len(blocks))]
            for j, tile in enumerate(tiles, i):
                _put(matrix[i * size :, j * size :], tile, _upper_tile(size) if i == j else None)
        return matrix

    def pull_upper_triangle(self, points: Array, weights: np.ndarray) -> tuple[np.ndarray, Array]:
        """The gradient of Σ weights · `upper_triangle`: in the flattened params, and the points."""
        if radial := Radial.of(self.model, self.params, points):
            return radial.pull(weights), 0 * points
        if isinstance(self.model.kernel, OnHost):
            return self.model.kernel.pull((points, points), self.params, weights), 0 * points
        size = for_size(SQUARE_TILES, len(points))
        blocks = _blocks(points, size)
        d_params, d_points = np.zeros((), points.dtype), np.zeros_like(blocks)
        tiles = aligned_zeros((len(blocks), size, size), weights.dtype)
        for i, rows in enumerate(blocks):
            pulls = []
            for j in range(i, len(blocks)):
                tiles[j, len(points) - i * size :] = 0
                _put(tiles[j], weights[i * size :, j * size :])
                pulls.append(_pull_tile(self._compiled, rows, blocks[j], i == j, tiles[j]))
            for j, (d_own, *d_blocks) in enumerate(pulls, i):
                d_params = d_params + np.asarray(d_own)
                for k, d_block in zip((i, j), d_blocks, strict=False):
                    d_points[k] += np.asarray(d_block)
        return d_params, d_points.reshape(-1, points.shape[1])[: len(points)]

    def pull_cross(
        self, new: Array, points: Array, weights: Array, own: Array
    ) -> tuple[np.ndarray, Array, Array]:
        """The gradient of Σ (weights, own) · `cross` in the flattened params and in both inputs."""
        d_new, d_points, kernel = np.zeros_like(new), np.zeros_like(points), self.model.kernel
        if isinstance(kernel, OnHost):
            total = kernel.pull((new, points), self.params, np.asarray(weights))
            for start in range(0, len(new), DIAGONAL_BLOCK):
                part = slice(start, start + DIAGONAL_BLOCK)
                total = total + kernel.pull((new[part],) * 2, self.params, np.diag(own[part]))
            return total, d_new, d_points
        (height, width), d_params = _wide_tile(len(points)), np.zeros((), new.dtype)
        (columns,) = _blocks(points, width)
        for i, rows in enumerate(_blocks(new, height)):
            part = slice(i * height, (i + 1) * height)
            _put(tile := aligned_zeros((width, height), new.dtype), weights[part].T)
            d_own, *d_inputs = _pull_cross_tile(
                self._compiled, rows, columns, tile, pad_rows(own[part], height)
            )
            d_params = d_params + np.asarray(d_own)
            for target, slope in zip((d_new[part], d_points), d_inputs, strict=True):
                target += np.asarray(slope)[: len(target)]
        return d_params, d_new, d_points

    def pull_points(self, x: Array, weights: Array) -> tuple[Array | float, Array]:
        """The gradient of Σ weights · `points` in the flattened params, and in x, (M, D)."""
        if self.model.features is None:
            return 0.0, weights
        return on_host(_pull_points(self._compiled, x, weights))

    def pull_rows(self, x: Array, **weights: Array) -> np.ndarray:
        """The gradient in the flattened params of Σ weights · features, mean and noise."""
        total = np.zeros((), x.dtype)
        if isinstance(self.model.mean, OnHost):
            total = self.model.mean.pull((x,), self.params, np.asarray(weights.pop("mean")))
        size = for_size(ROW_BLOCKS, len(x))
        for i, block in enumerate(_blocks(x, size)):
            own = {role: pad_rows(w[i * size :][:size], size) for role, w in weights.items()}
            total = total + np.asarray(_pull_rows(self._compiled, block, own))
        return total


def _blocks(rows: Array, size: int) -> np.ndarray:
    """(N, F) as (blocks, size, F), where the last row fills the last block."""
    return np.asarray(rows).take(_numbers(-(-len(rows) // size), size), axis=0, mode="clip")


def _wide_tile(width: int) -> tuple[int, int]:
    return INDUCING_ROWS, width + -width % INDUCING_STEP


@functools.lru_cache(maxsize=16)
def _numbers(blocks: int, size: int) -> np.ndarray:
    return np.arange(blocks * size).reshape(blocks, size)


def _joined(parts: list[np.ndarray], axis: int = 0) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def _put(target: np.ndarray, source: Array, where: np.ndarray | None = None) -> None:
    """Copy as much of `source` as fits into the first rows and columns of `target`."""
    part = tuple(map(slice, map(min, target.shape, source.shape, strict=False)))
    np.copyto(target[part], np.asarray(source)[part], where=True if where is None else where[part])


def _upper(size: int) -> np.ndarray:
    return np.tri(size, dtype=bool)[::-1, ::-1]


@functools.cache
def _upper_tile(size: int) -> np.ndarray:
    return _upper(size).copy()


@jit(static_argnums=0)
def _rows(role: str, prior: Prior, x: Array) -> Array:
    return _METHODS[role](prior, x)


@jit
def _pull_rows(prior: Prior, x: Array, weights: dict[str, Array]) -> Array:
    def values(prior: Prior) -> dict[str, Array]:
        return {role: _METHODS[role](prior, x) for role in weights}

    return ravel_pytree(jax.vjp(values, prior)[1](weights))[0]


@jit
def _pull_points(prior: Prior, x: Array, weights: Array) -> tuple[Array, Array]:
    d_prior, d_x = jax.vjp(Prior.points, prior, x)[1](weights)
    return ravel_pytree(d_prior)[0], d_x


@_compiled_tile
def _tile(prior: Prior, rows: Array, columns: Array, on_diagonal: Array) -> Array:
    return prior.block(rows, columns, on_diagonal)


@_compiled_tile
def _cross_tile(prior: Prior, new: Array, points: Array) -> tuple[Array, Array]:
    def column(points: Array) -> Array:
        return prior.covariance(new, points).T

    if len(new) > 1:
        return column(points), prior.variance(new)
    piece = max(min(INLINE_NUMBERS // points.shape[1], INLINE_POINTS), 1)
    return map_blocks(column, points, piece, traced=True), prior.variance(new)


@partial(_compiled_tile, static_argnums=0)
def _sloped_tile(varied: Varied, prior: Prior, *arrays: Array) -> tuple[Array, Array]:
    cross, variance, slopes = prior.cross_and_slopes(varied, *arrays)
    return cross.T, jnp.column_stack([slopes, variance])


@_compiled_tile
def _pull_tile(
    prior: Prior, rows: Array, columns: Array, on_diagonal: Array, weights: Array
) -> tuple[Array, ...]:
    block = partial(Prior.block, on_diagonal=on_diagonal)
    if prior.model.features is None:  # the points do not depend on the params
        pulled = jax.vjp(lambda prior: block(prior, rows, columns), prior)[1](weights)
    else:
        pulled = jax.vjp(block, prior, rows, columns)[1](weights)
    return ravel_pytree(pulled[0])[0], *pulled[1:]


@_compiled_tile
def _pull_cross_tile(
    prior: Prior, new: Array, points: Array, weights: Array, own: Array
) -> tuple[Array, ...]:
    def total(prior: Prior, new: Array, points: Array) -> Array:
        return jnp.sum(weights * prior.covariance(points, new)) + own @ prior.variance(new)

    pulled = jax.grad(total, (0, 1, 2))(prior, new, points)
    return ravel_pytree(pulled[0])[0], *pulled[1:]
