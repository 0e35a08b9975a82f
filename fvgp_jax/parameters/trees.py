"""Trees of parameter values: converted, checked, merged and named."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree
from fvgp_jax.data.inputs import as_floats
from fvgp_jax.data.tables import is_time

type Params = PyTree


def merged(base: Params, extra: Params) -> Params:
    """`base` with the entries that `extra` names replaced, at any depth of dicts."""
    if isinstance(base, dict) and isinstance(extra, dict):
        return base | {name: merged(base.get(name), value) for name, value in extra.items()}
    return base if extra is None else extra


def nested(tree: PyTree, is_path: Callable[[str], bool]) -> PyTree:
    """A dict whose keys such as "trend.variance" become nested dicts, where `is_path` says so."""
    if type(tree) is not dict:
        return tree
    result: PyTree = {}
    for name, branch in tree.items():
        dotted = isinstance(name, str) and "." in name and is_path(name)
        for key in reversed(name.split(".")) if dotted else [name]:
            branch = {key: branch}
        result = merged(result, branch)
    return result


def path_name(root: str, path: tuple[Any, ...]) -> str:
    """A leaf's name as the user would write it: `params['trend']['variance']`."""
    return root + jax.tree_util.keystr(path)


def is_number_list(node: Any) -> bool:
    """Whether a node is a list or a tuple of numbers, times or durations."""
    is_list = type(node) in (list, tuple) and len(node) > 0
    return is_list and all(isinstance(entry, Real) or is_time(entry) for entry in node)


def as_params(
    params: Params, dtype: Any, name: str = "params", read: Callable[[Any, str], Array] = as_floats
) -> Params:
    """Parameters as float arrays. A list of numbers is one array; float32 arrays stay float32.

    `read(leaf, its name)` converts what is no array or float yet.
    """
    if "params" in getattr(params, "_fields", ()) and hasattr(params, "log_likelihood"):
        raise TypeError(f"{name} is a whole {type(params).__name__}. Pass its .params.")

    def convert(path: tuple[Any, ...], leaf: Any) -> Array:
        if isinstance(leaf, jax.Array | np.ndarray) and leaf.dtype == jnp.float32:
            return as_floats(leaf, name, np.float32)
        if isinstance(leaf, jax.Array | np.ndarray | float):
            return as_floats(leaf, name, dtype)
        return as_floats(read(leaf, path_name(name, path)), name, dtype)

    return jax.tree.map_with_path(convert, params, is_leaf=is_number_list)


def require_finite_params(params: Params, name: str = "params") -> None:
    """Refuse concrete parameters that are NaN or infinite."""
    for path, leaf in jax.tree.leaves_with_path(params):
        if not isinstance(leaf, jax.core.Tracer) and not np.isfinite(leaf).all():
            raise ValueError(f"{path_name(name, path)} is {leaf}. Pass finite values.")
