"""The classes' kernels and means, `function(*inputs, hyperparameters)`, as pieces of a `Model`.

Its params are `{"h": hyperparameters, "noise_variance": the one level}`.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, on_host
from fvgp_jax._base.closures import call_host
from fvgp_jax._base.tuning import DIAGONAL_BLOCK
from fvgp_jax.model.prior import OnHost
from fvgp_jax.parameters.trees import Params

_STEP_IN_H = 1e-4  # relative: rounding and the fourth order's error are both about 1e-12


def takes(function: Callable[..., Any], count: int) -> bool:
    """Whether `function` can be called with `count` positional arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def traces(function: Callable[..., Any], *args: Any) -> bool:
    """Whether JAX can trace `function` in all of `args`."""
    try:
        jax.eval_shape(lambda *traced: function(*traced), *args)  # a new function is never cached
    except Exception:  # NumPy code fails on tracers in many ways; a real fault recurs on the host
        return False
    return True


def _shaped(name: str, value: Array, inputs: Sequence[Array]) -> Array:
    expected = tuple(len(x) for x in inputs)
    if np.shape(value) != expected and (len(inputs) == 2 or np.shape(value) != (*expected, 1)):
        raise ValueError(f"{name} returned shape {np.shape(value)}. It must return {expected}.")
    return value.reshape(expected) if hasattr(value, "reshape") else np.reshape(value, expected)


@dataclass(frozen=True)
class Compiled:
    """A pure function that JAX can trace. It is compiled."""

    name: str
    function: Callable[..., Array]

    def __call__(self, *args: Any) -> Array:
        *inputs, params = args
        return _shaped(self.name, self.function(*inputs, params["h"]), inputs)


@dataclass(frozen=True, eq=False)
class Callback(OnHost):
    """The adapter for any other function: called anew each time, on whole NumPy inputs.

    Its gradient comes from `gradient` if there is one, else from autodiff if it traces, else
    from differences. `gradient(*inputs, h)` yields the derivative in each hyperparameter in turn.
    """

    name: str
    function: Callable[..., Array]
    gradient: Callable[..., Any] | None = None
    _traces: list[bool] = field(default_factory=list, init=False)

    def _call(self, *args: Array) -> Array:
        # Copies, so that a function which writes to its arguments changes nothing of ours.
        copies = {id(a): a.copy() if isinstance(a, np.ndarray) else a for a in args}
        return _shaped(self.name, self.function(*(copies[id(a)] for a in args)), args[:-1])

    def __call__(self, *args: Any) -> Array:
        *inputs, h = *args[:-1], args[-1]["h"]
        if not is_traced(inputs, h):
            return np.asarray(self._call(*on_host((*inputs, h))))
        if self.gradient is None and traces(self._call, *inputs, h):
            return self._call(*inputs, h)
        result = jax.ShapeDtypeStruct(tuple(len(x) for x in inputs), h.dtype)

        @jax.custom_vjp
        def function(inputs: list[Array], h: Array) -> Array:
            return call_host(self._call, result, *inputs, h)

        def backward(at: tuple[list[Array], Array], weights: Array) -> tuple[None, Array]:
            slope = jax.ShapeDtypeStruct(h.shape, h.dtype)
            return None, call_host(self._pull_without_jax, slope, weights, *at[0], at[1])

        function.defvjp(lambda *at: (function(*at), at), backward)
        return function(inputs, h)

    def diagonal(self, x: Array, params: Params) -> Array:
        if is_traced(x, params):
            return jax.vmap(lambda row: self(row, row, params)[0, 0])(x[:, None])
        blocks = np.split(x, range(DIAGONAL_BLOCK, len(x), DIAGONAL_BLOCK))
        return np.concatenate([self(rows, rows, params).diagonal() for rows in blocks])

    def pull(self, inputs: Sequence[Array], params: Params, weights: np.ndarray) -> np.ndarray:
        h, call = params["h"], partial(self._call, *inputs)
        if not self._traces:  # asked once: failing to trace takes longer than a small gradient
            self._traces.append(self.gradient is None and traces(call, h))
        if self._traces[0]:
            return np.r_[jax.grad(lambda h: jnp.vdot(weights, call(h)))(h), 0]
        return np.r_[self._pull_without_jax(weights, *inputs, h), 0]

    def _pull_without_jax(self, weights: Array, *args: Array) -> np.ndarray:
        *inputs, h = args
        if self.gradient is None:
            slopes = partial_differences(partial(self._call, *inputs), h, _STEP_IN_H)
        else:
            given = self.gradient(*(a.copy() for a in args))
            slopes = (_shaped(f"{self.name}_grad", slope, inputs) for slope in given)
        gradient = np.array([np.vdot(weights, slope) for slope in slopes])
        if len(gradient) != len(h):
            raise ValueError(f"{self.name}_grad gave {len(gradient)} derivatives, not {len(h)}.")
        return gradient


def central_difference(function: Callable[[float], Array], step: float) -> np.ndarray:
    """The derivative at 0, to fourth order in the step."""
    near, far = (np.subtract(function(t), function(-t)) for t in (step, 2 * step))
    return (8 * near - far) / (12 * step)


def partial_differences(
    function: Callable[[Array], Array], h: Array, step: float
) -> Iterator[Array]:
    """The derivative in each entry of h in turn, with a step relative to that entry."""

    def moved(way: np.ndarray, t: float) -> Array:
        return function(h + t * way)

    for way, size in zip(np.eye(len(h)), np.where(h == 0, 0.1, np.abs(h)), strict=True):
        yield central_difference(partial(moved, way), step * size)
