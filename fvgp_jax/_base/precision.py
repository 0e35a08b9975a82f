"""Matrix products in full precision.

By default a GPU rounds float32 factors to 10 bits, and a TPU to 7. A covariance matrix then stops
being positive definite, or a fit converges to the wrong optimum.
"""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def full_precision[Function: Callable[..., Any]](function: Function) -> Function:
    """For a function that is traced. A custom derivative is traced later, and needs its own."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return call  # type: ignore[return-value]


def jit(function: Any = None, **options: Any) -> Any:
    """`jax.jit` in full precision, whose function gets JAX arrays under `disable_jit` too."""
    if function is None:
        return partial(jit, **options)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]  # NumPy's would get through
            args, kwargs = jax.tree.map(
                lambda a: jnp.asarray(a) if isinstance(a, np.ndarray) else a, (args, kwargs)
            )
        return function(*args, **kwargs)

    # JAX reads the signature at once, and that of a method names a class that is not yet defined.
    vars(call)["__signature__"] = inspect.signature(function, annotation_format=Format.FORWARDREF)
    return jax.jit(full_precision(call), **options)
