"""The checks that every kernel should pass, for built-in kernels and yours."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.limits import require_memory
from fvgp_jax.data.inputs import as_locations, require_precision
from fvgp_jax.data.levels import without_codes
from fvgp_jax.data.schema import categories_of
from fvgp_jax.kernels.base import Kernel
from fvgp_jax.kernels.categories import for_columns
from fvgp_jax.parameters.trees import Params, as_params

_ROUNDING = 1e-10  # relative: what float64 may lose in a kernel, with room to spare
# Steps of the differences in the first and the second derivative, and the errors that they allow.
_STEP, _SLOPE_ERROR = 1e-7, 1e-5
_SECOND_STEP, _SECOND_ERROR = 1e-6, 1e-3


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
    x, schema = as_locations(x, "x")
    x = np.asarray(x, require_precision(None))
    require_memory(
        10 * x.size * len(x), f"Checking a kernel on {len(x):,} points", "Pass a few dozen."
    )
    kernel = for_columns(kernel, schema.of_width(x.shape[1]))
    x = np.concatenate([x, x[:1]])
    params = as_params(params, x.dtype)
    compiled = jax.jit(kernel)
    matrix = np.asarray(compiled(x, x, params))
    single = jax.tree.map(lambda leaf: leaf.astype(np.float32), (x[:2], x[:3], params))
    block = jax.eval_shape(kernel, *single)
    _require(block.shape == (2, 3), "It must map (N1, D) and (N2, D) to (N1, N2)")
    _require((matrix.dtype, block.dtype) == (np.float64, np.float32), "It must keep the dtype")
    _require(np.isfinite(matrix).all(), "Its values must be finite")
    _require(_close(matrix, matrix.T, _ROUNDING), "It must be symmetric")
    lowest = np.linalg.eigvalsh(matrix)[0]
    _require(lowest >= -_ROUNDING * np.abs(matrix).max(), "It must be positive semidefinite")

    def entry(a: Array, b: Array) -> Array:
        return kernel(a[None], b[None], params)[0, 0]

    entries = jax.jit(jax.vmap(jax.vmap(entry, (None, 0)), (0, None)))(x, x)
    _require(_close(entries, matrix, _ROUNDING), "Each entry must depend on its two points alone")

    rng = np.random.default_rng(0)
    flat, unflatten = ravel_pytree(params)
    weights, params_step = (
        rng.normal(size=matrix.shape),
        np.asarray(flat) * rng.normal(size=flat.shape),
    )
    x_step = without_codes(x, categories_of(schema.columns)).std(axis=0) * rng.normal(size=x.shape)
    x_step[-1] = x_step[0]  # the repeated point stays repeated

    def along(t: Array) -> Array:
        return jnp.vdot(
            weights, kernel(x + t * x_step, x + t * x_step, unflatten(flat + t * params_step))
        )

    path = jax.jit(jax.value_and_grad(along))
    slope = (path(_STEP)[0] - path(-_STEP)[0]) / (2 * _STEP)
    _require(_close(path(0.0)[1], slope, _SLOPE_ERROR), "Its gradient must match differences")

    if smooth:
        second_derivative = jax.jit(jax.grad(jax.grad(lambda t: entry(x[0] + t * x_step[0], x[0]))))
        at, beside = second_derivative(0.0), second_derivative(_SECOND_STEP)
        _require(
            abs(at - beside)
            <= _SECOND_ERROR * abs(beside) + 100 * _ROUNDING * np.abs(matrix).max(),
            "Its second derivative must be right where points coincide",
        )


def _close(got: Array, expected: Array, tolerance: float) -> bool:
    return bool(np.abs(np.asarray(got) - expected).max() <= tolerance * np.abs(expected).max())


def _require(holds: Any, rule: str) -> None:
    if not holds:
        raise AssertionError(f"This is not a conforming kernel. {rule}.")
