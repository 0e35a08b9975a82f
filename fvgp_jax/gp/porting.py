"""Recognise calls in the form of fvGP 4.x, some of which would otherwise lose data."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

PORTING = (
    "This looks like a call written for fvGP 4.x. Two things differ here. The constructor is "
    "GP(input_space_dim, x_data, y_data, init_hyperparameters, variances=, gp_kernel_function=, "
    "gp_mean_function=). And update_gp_data(x_data, y_data, variances) overwrites the data, where "
    "4.x appends: pass append=True to add points."
)
_NAMES_OF_4X = {"noise_variances", "kernel_function", "prior_mean_function", "noise_function"} | {
    *("kernel_function_grad", "prior_mean_function_grad", "noise_function_grad"),
    *("x_new", "y_new", "noise_variances_new", "rank_n_update"),
}


def refusing_4x[Method: Callable[..., Any]](method: Method) -> Method:
    """Explain both differences to a caller who uses the form of fvGP 4.x."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else kwargs.get("input_space_dim")
        no_dimension = method.__name__ == "__init__" and (first is None or np.ndim(first) > 0)
        if no_dimension or _NAMES_OF_4X & kwargs.keys():
            raise TypeError(PORTING)
        return method(self, *args, **kwargs)

    return call  # type: ignore[return-value]
