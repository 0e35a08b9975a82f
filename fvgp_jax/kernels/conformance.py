"""The checks that every kernel should pass, for built-in kernels and yours."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.limits import require_memory
from fvgp_jax.data.inputs import as_table, require_precision
from fvgp_jax.kernels.base import Kernel, with_column_numbers
from fvgp_jax.parameters.trees import Params, as_params


def check_kernel(kernel: Kernel, params: Params, x: Any, *, smooth: bool = True) -> None:
    """Raise an `AssertionError` that names the first property that `kernel` lacks.

    Checks shape, dtype, symmetry, positive semidefiniteness, that each entry depends on its own
    two points alone, and derivatives against differences, also where points coincide.

    Args:
        kernel: `kernel(x1, x2, params) -> (N1, N2)`.
        params: Typical parameters.
        x: Typical inputs, (N, D); a few dozen are enough.
        smooth: Whether to check second derivatives in x at coincident points. False for kernels
            whose draws are not differentiable, such as the exponential.
    """
    x, schema = as_table(x, "x")
    x = np.asarray(x, require_precision(None))
    require_memory(
        10 * x.size * len(x), f"Checking a kernel on {len(x):,} points", "Pass a few dozen."
    )
    kernel = with_column_numbers(kernel, schema.of_width(x.shape[1]))
    x = np.concatenate([x, x[:1]])
    params = as_params(params, x.dtype)
    compiled = jax.jit(kernel)
    matrix = np.asarray(compiled(x, x, params))
    single = jax.tree.map(lambda leaf: leaf.astype(np.float32), (x[:2], x[:3], params))
    block = jax.eval_shape(kernel, *single)
    _require(block.shape == (2, 3), "It must map (N1, D) and (N2, D) to (N1, N2)")
    _require((matrix.dtype, block.dtype) == (np.float64, np.float32), "It must keep the dtype")
    _require(np.isfinite(matrix).all(), "Its values must be finite")
    _require(_close(matrix, matrix.T, 1e-10), "It must be symmetric")
    lowest = np.linalg.eigvalsh(matrix)[0]
    _require(lowest >= -1e-10 * np.abs(matrix).max(), "It must be positive semidefinite")

    def entry(a: Array, b: Array) -> Array:
        return kernel(a[None], b[None], params)[0, 0]

    entries = jax.jit(jax.vmap(jax.vmap(entry, (None, 0)), (0, None)))(x, x)
    _require(_close(entries, matrix, 1e-10), "Each entry must depend on its two points alone")

    rng = np.random.default_rng(0)
    flat, unflatten = ravel_pytree(params)
    weights, way = rng.normal(size=matrix.shape), np.asarray(flat) * rng.normal(size=flat.shape)
    move = x.std(axis=0) * rng.normal(size=x.shape)
    move[-1] = move[0]  # the repeated point stays repeated

    def along(t: Array) -> Array:
        return jnp.vdot(weights, kernel(x + t * move, x + t * move, unflatten(flat + t * way)))

    path = jax.jit(jax.value_and_grad(along))
    slope = (path(1e-7)[0] - path(-1e-7)[0]) / 2e-7
    _require(_close(path(0.0)[1], slope, 1e-5), "Its gradient must match differences")

    if smooth:
        bend = jax.jit(jax.grad(jax.grad(lambda t: entry(x[0] + t * move[0], x[0]))))
        error = np.abs(bend(0.0) - bend(1e-6))
        _require(
            error <= 1e-3 * np.abs(bend(1e-6)) + 1e-8 * np.abs(matrix).max(),
            "Its second derivative must be right where points coincide",
        )


def _close(got: Array, expected: Array, tolerance: float) -> bool:
    return bool(np.abs(np.asarray(got) - expected).max() <= tolerance * np.abs(expected).max())


def _require(holds: Any, rule: str) -> None:
    if not holds:
        raise AssertionError(f"This is not a conforming kernel. {rule}.")
