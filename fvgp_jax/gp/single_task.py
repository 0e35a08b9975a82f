"""`GP`: the parts put together, with the building blocks that users' kernels call."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax.data.inputs import as_floats
from fvgp_jax.gp.measures import Measuring
from fvgp_jax.gp.state import default_kernel
from fvgp_jax.gp.trainer import Trainable
from fvgp_jax.kernels import distance, formulas


def _method(formula: Callable[..., Array]) -> Any:
    """A formula that takes lists and integers too, under the argument names that it has."""

    def floats(value: Any) -> Array:
        return (
            value
            if hasattr(value, "aval")
            else as_floats(value, f"An argument of {formula.__name__}")
        )

    @functools.wraps(formula)
    def call(*args: Any, **kwargs: Any) -> Array:
        return formula(*map(floats, args), **{name: floats(v) for name, v in kwargs.items()})[()]

    return staticmethod(call)


class GP(Measuring, Trainable):
    """A single-task Gaussian process with fvGP's interface: NumPy in and out, always float64.

    Args:
        input_space_dim: D.
        x_data: Positions, (N, D).
        y_data: Values, (N,) or (N, 1).
        init_hyperparameters: (H,). The default kernel reads a variance and D length scales.
        variances: Noise variances, (N,) or (N, 1). Left out, all points share one level, which
            starts at (0.01 std y)² and which training learns.
        compute_device: "cpu", "gpu", "gpu:1" and so on, or a JAX device.
        gp_kernel_function: `f(x1, x2, hyperparameters, gp) -> (N1, N2)`. Without the last
            argument, and written in `jax.numpy`, it is compiled, which is several times faster.
        gp_kernel_function_grad: With `ram_economy`, `f(x1, x2, direction, hyperparameters, gp)
            -> (N1, N2)`; else `f(x1, x2, hyperparameters, gp) -> (H, N1, N2)`.
        gp_mean_function: `f(x, hyperparameters, gp) -> (N,)`. The default is the mean of y.
        gp_mean_function_grad: `f(x, hyperparameters, gp) -> (H, N)`.
        normalize_y: Work on y scaled to [0, 1]. Predictions come back in the given units.
        use_inv: Keep the inverse of the Cholesky factor, for faster posterior variances.
        ram_economy: Which form `gp_kernel_function_grad` has. Memory is economical either way.
        args: Anything; callbacks read it as `gp.args`.
        solver: `Exact()` by default. For large data `Vecchia()` or `Inducing()`, and with the
            default kernel of one input, `StateSpace()`.

    A subclass may override `default_kernel` and `default_mean_function`.
    """

    squared_exponential_kernel = _method(formulas.squared_exponential)
    squared_exponential_kernel_robust = _method(formulas.squared_exponential_robust)
    exponential_kernel = _method(formulas.exponential)
    exponential_kernel_robust = _method(formulas.exponential_robust)
    matern_kernel_diff1 = _method(formulas.matern32)
    matern_kernel_diff1_robust = _method(formulas.matern32_robust)
    matern_kernel_diff2 = _method(formulas.matern52)
    matern_kernel_diff2_robust = _method(formulas.matern52_robust)
    sparse_kernel = _method(formulas.sparse)
    periodic_kernel = _method(formulas.periodic)
    linear_kernel = _method(formulas.linear)
    dot_product_kernel = _method(formulas.dot_product)
    polynomial_kernel = _method(formulas.polynomial)
    non_stat_kernel = _method(formulas.non_stationary)
    get_distance_matrix = _get_distance_matrix = _method(distance)

    @staticmethod
    def default_kernel(x1: Any, x2: Any, hyperparameters: Any, obj: Any = None) -> Array:
        """Matérn-3/2 with a variance and D length scales: (U, D) and (V, D) to (U, V)."""
        return _method(default_kernel)(x1, x2, hyperparameters)

    def default_mean_function(self, x: Any, hyperparameters: Any, gp_obj: Any = None) -> np.ndarray:
        """The mean of `y_data` at each of the points x, (N,)."""
        return np.full(len(x), self.y_data.mean())

    @staticmethod
    def slogdet(A: Any) -> tuple[float, float]:
        """The sign and the log of the absolute value of the determinant of A, (n, n)."""
        sign, value = np.linalg.slogdet(np.asarray(as_floats(A, "A")))
        return float(sign), float(value)

    @staticmethod
    def solve(A: Any, b: Any) -> np.ndarray:
        """A⁻¹ b as (n, m), or (n, 1) for a vector b; least squares if A, (n, n), is singular."""
        A, b = np.asarray(as_floats(A, "A")), np.asarray(as_floats(b, "b"))
        b = b.reshape(len(b), -1)
        if A.shape != (len(b), len(b)):
            raise ValueError(
                f"A has shape {A.shape} and b has {len(b)} rows. Pass (n, n) and (n,)."
            )
        singular = np.linalg.matrix_rank(
            A / np.abs(A).max(axis=1, keepdims=True).clip(1e-300)
        ) < len(A)
        return np.linalg.lstsq(A, b)[0] if singular else np.linalg.solve(A, b)
