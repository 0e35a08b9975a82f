"""BLAS and LAPACK in place, on upper triangles in C order, which are Fortran's lower ones.

SciPy's Python wrappers copy any block of a matrix and hold the interpreter's lock. So these call
the same routines through the pointers that SciPy exports for Cython.
"""

import ctypes
import functools
from typing import Any

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

from fvgp_jax._base.tuning import INVERTED_WHOLE

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

# From about 15,500 rows, OpenBLAS's threaded syrk overruns a buffer and crashes, and with it potrf
# and lauum. So a larger triangle than this is halved, which costs no time.
LARGEST_SYMMETRIC = 6000


@functools.cache
def _routine(name: str, dtype: np.dtype) -> Any:
    exported = vars(cython_blas)["__pyx_capi__"] | vars(cython_lapack)["__pyx_capi__"]
    capsule = exported[{"float32": "s", "float64": "d"}[dtype.name] + name]
    return ctypes.CFUNCTYPE(None)(_capsule_pointer(capsule, _capsule_name(capsule)))


def _call(name: str, dtype: np.dtype, *args: Any) -> None:
    """Each array stands for its address and its leading dimension, or a vector's increment."""
    pointers: list[Any] = []
    for arg in args:
        if type(arg) is np.ndarray:
            if arg.dtype != dtype or (arg.shape[-1] > 1 and arg.strides[-1] != dtype.itemsize):
                raise ValueError(f"{name} needs contiguous rows of {dtype}.")
            pointers.append(ctypes.c_void_p(arg.ctypes.data))
            arg = max(arg.strides[0] // dtype.itemsize, arg.shape[1]) if arg.ndim == 2 else 1
        if type(arg) is float:
            arg = ctypes.byref((ctypes.c_double if dtype == np.float64 else ctypes.c_float)(arg))
        pointers.append(ctypes.byref(ctypes.c_int64(arg)) if type(arg) is int else arg)
    _routine(name, dtype)(*pointers)


def _halves(upper: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A, B and C of [[A, B], [0, C]], cut at a cache line."""
    half = len(upper) // 16 * 8
    return upper[:half, :half], upper[:half, half:], upper[half:, half:]


def factorize(upper: np.ndarray) -> None:
    """A symmetric matrix's triangle becomes U with UᵀU = matrix; NaN if there is none."""
    if len(upper) > LARGEST_SYMMETRIC:
        first, corner, last = _halves(upper)
        factorize(first)
        solve(first, corner.T)
        add_gram(last, corner.T, -1.0)
        factorize(last)
        return
    failed = ctypes.c_int64(0)
    _call("potrf", upper.dtype, b"L", len(upper), upper, ctypes.byref(failed))
    if failed.value:
        np.fill_diagonal(upper, np.nan)


def _apply(name: str, upper: np.ndarray, rows: np.ndarray, transposed: bool, scale: float) -> None:
    if rows.shape[-1] != len(upper):
        raise ValueError(f"Rows of shape {rows.shape} do not fit a triangle of {len(upper)}.")
    by_columns = rows.strides[1] != rows.itemsize
    side, stored = (b"R", rows.T) if by_columns else (b"L", rows)
    options = side, b"L", b"T" if transposed != by_columns else b"N", b"N"
    _call(name, upper.dtype, *options, *stored.shape[::-1], scale, upper, stored)


def solve(upper: np.ndarray, rows: np.ndarray, *, transposed: bool = False) -> None:
    """rows, (M, N), become rows U⁻¹, or rows U⁻ᵀ."""
    _apply("trsm", upper, rows, transposed, 1.0)


def multiply(upper: np.ndarray, rows: np.ndarray) -> None:
    """rows, (M, N), become rows U."""
    _apply("trmm", upper, rows, False, 1.0)


def invert(upper: np.ndarray) -> None:
    """U becomes U⁻¹, by halves: [[A, B], [0, C]]⁻¹ = [[A⁻¹, -A⁻¹ B C⁻¹], [0, C⁻¹]]."""
    if len(upper) <= INVERTED_WHOLE:
        _call("trtri", upper.dtype, b"L", b"N", len(upper), upper, 0)
        return
    first, corner, last = _halves(upper)
    invert(first)
    invert(last)
    multiply(last, corner)
    _apply("trmm", first, corner.T, True, -1.0)


def square(upper: np.ndarray) -> None:
    """U becomes the triangle of U Uᵀ."""
    if len(upper) <= LARGEST_SYMMETRIC:
        _call("lauum", upper.dtype, b"L", len(upper), upper, 0)
        return
    first, corner, last = _halves(upper)
    square(first)
    add_gram(first, corner, 1.0)
    _apply("trmm", last, corner, True, 1.0)
    square(last)


def add_gram(upper: np.ndarray, rows: np.ndarray, scale: float) -> None:
    """A symmetric matrix's triangle, (M, M), gains scale rows rowsᵀ, for rows (M, K) or (M,)."""
    if len(rows) != len(upper):
        raise ValueError(f"Rows of shape {rows.shape} do not fit a triangle of {len(upper)}.")
    if rows.ndim == 1:
        _call("syr", upper.dtype, b"L", len(upper), scale, rows, upper)
        return
    by_columns = rows.strides[1] != rows.itemsize
    flags, stored = ((b"N", b"T"), np.transpose) if by_columns else ((b"T", b"N"), np.asarray)
    if len(upper) <= LARGEST_SYMMETRIC:
        _call("syrk", upper.dtype, b"L", flags[0], *rows.shape, scale, stored(rows), 1.0, upper)
        return
    first, corner, last = _halves(upper)
    above, below = rows[: len(first)], rows[len(first) :]
    add_gram(first, above, scale)
    add_gram(last, below, scale)
    sizes, factors = (len(below), *above.shape), (stored(below), stored(above))
    _call("gemm", upper.dtype, *flags, *sizes, scale, *factors, 1.0, corner)
