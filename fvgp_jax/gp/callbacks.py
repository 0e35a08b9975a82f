"""The classes' kernels and means: `function(*inputs, hyperparameters)`, compiled or on the host.

Both kinds take NumPy inputs, one (n, D) array per axis of the result, and pad the result to a
given shape, so that what comes after is compiled for few sizes.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.closures import call_host
from fvgp_jax._base.padding import pad_rows

Inputs = tuple[np.ndarray, ...]
Shape = tuple[int, ...]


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
    """A pure function that JAX can trace. As a piece of a `Model`, it reads `params["h"]`."""

    name: str
    function: Callable[..., Array]

    def __call__(self, *args: Any) -> Array:
        *inputs, params = args
        return _shaped(self.name, self.function(*inputs, params["h"]), inputs)

    def value(self, inputs: Inputs, h: Array, shape: Shape) -> Array:
        """The result, padded to `shape`."""
        return _value(self, _padded(inputs, shape), h)

    def slope(self, inputs: Inputs, moves: Sequence[Any], h: Array, shape: Shape) -> Array:
        """Its derivative as the rows of each input move along a vector, (D,)."""
        return _slope(self, _padded(inputs, shape), tuple(moves), h)

    def diagonal(self, x: np.ndarray, h: Array, size: int, move: Array = None) -> Array:
        """A kernel's k(x, x), (size,), or its derivative as the points move."""
        return _diagonal(self, pad_rows(x, size, repeat=True), h, move)


def _padded(inputs: Inputs, shape: Shape) -> Inputs:
    return tuple(pad_rows(x, size, repeat=True) for x, size in zip(inputs, shape, strict=True))


@partial(jax.jit, static_argnums=0)
def _value(piece: Compiled, inputs: Inputs, h: Array) -> Array:
    return jnp.asarray(piece(*inputs, {"h": h}), h.dtype)


@partial(jax.jit, static_argnums=0)
def _slope(piece: Compiled, inputs: Inputs, moves: Inputs, h: Array) -> Array:
    def moved(t: Array) -> Array:
        return _value(piece, tuple(x + t * m[None] for x, m in zip(inputs, moves, strict=True)), h)

    return jax.jacfwd(moved)(0.0)


@partial(jax.jit, static_argnums=0)
def _diagonal(piece: Compiled, x: Array, h: Array, move: Array) -> Array:
    if move is None:
        return jax.vmap(lambda row: _value(piece, (row, row), h)[0, 0])(x[:, None])
    return jax.vmap(lambda row: _slope(piece, (row, row), (move, move), h)[0, 0])(x[:, None])


@dataclass(frozen=True, eq=False)
class OnHost:
    """The adapter for any other function: called anew each time, on whole NumPy inputs.

    Its derivatives come from `gradient` if there is one, else from autodiff if it traces, else
    from differences. `gradient(*inputs, h)` yields the derivative in each hyperparameter in turn.
    """

    name: str
    function: Callable[..., Array]
    gradient: Callable[..., Any] | None = None

    def _call(self, inputs: Sequence[Array], h: Array) -> Array:
        # Copies, so that a function which writes to its arguments changes nothing of ours.
        args = (a.copy() if isinstance(a, np.ndarray) else a for a in (*inputs, h))
        return _shaped(self.name, self.function(*args), inputs)

    def value(self, inputs: Inputs, h: Array, shape: Shape) -> Array:
        """The result, padded to `shape`."""
        return _zero_padded(self._call(inputs, np.asarray(h)), shape)

    def slope(self, inputs: Inputs, moves: Sequence[Any], h: Array, shape: Shape) -> Array:
        """Its derivative as the rows of each input move along a vector, (D,)."""

        def moved(t: Array) -> Array:
            pairs = zip(inputs, moves, strict=True)
            return self._call([x + t * m[None] if m.any() else x for x, m in pairs], np.asarray(h))

        if traces(moved, 0.0):
            return _zero_padded(jax.jvp(moved, (0.0,), (1.0,))[1], shape)
        # Moves have the length of the data's spread. The step is one that x + step holds exactly.
        reach = max(np.abs(move).max() for move in moves)
        step = 2.0 ** np.round(np.log2(1e-6 * reach)) / reach
        return _zero_padded(central_difference(moved, step), shape)

    def diagonal(self, x: np.ndarray, h: Array, size: int, move: Array = None) -> Array:
        """A kernel's k(x, x), (size,), or its derivative as the points move."""
        parts = []
        for rows in np.split(x, range(64, len(x), 64)):
            pair, shape = (rows, rows), (len(rows), len(rows))
            block = (
                self.value(pair, h, shape)
                if move is None
                else self.slope(pair, (move, move), h, shape)
            )
            parts.append(block.diagonal())
        return pad_rows(np.concatenate(parts), size)

    def pull(
        self, inputs: Inputs, h: np.ndarray, weights: np.ndarray, autodiff: bool
    ) -> np.ndarray:
        """The gradient of Σ weights · result in the hyperparameters, (H,)."""
        if self.gradient is not None:
            given = self.gradient(*inputs, h.copy())
            shaped = (_shaped(f"{self.name}_grad", slope, inputs) for slope in given)
            return self._contracted(shaped, weights, len(h))
        if autodiff:
            return np.asarray(jax.grad(lambda h: jnp.vdot(weights, self._call(inputs, h)))(h))
        slopes = partial_differences(partial(self._call, inputs), h, 1e-4)
        return self._contracted(slopes, weights, len(h))

    def _contracted(self, slopes: Any, weights: np.ndarray, count: int) -> np.ndarray:
        gradient = np.array([np.vdot(weights, slope) for slope in slopes])
        if len(gradient) != count:
            raise ValueError(f"{self.name}_grad gave {len(gradient)} derivatives, not {count}.")
        return gradient

    def differentiable(self, inputs: Inputs, h: np.ndarray) -> bool:
        """Whether autodiff is the source of its gradient in the hyperparameters."""
        return self.gradient is None and traces(partial(self._call, inputs), h)

    def traceable(self, inputs: Inputs, example: np.ndarray) -> Callable[[Array], Array]:
        """The result as a function of the hyperparameters that works under jit and grad."""
        if self.differentiable(inputs, example):
            return partial(self._call, inputs)
        result = jax.ShapeDtypeStruct(tuple(len(x) for x in inputs), np.float64)

        @jax.custom_vjp
        def function(h: Array) -> Array:
            return call_host(partial(self._call, inputs), result, h)

        def backward(h: Array, weights: Array) -> tuple[Array]:
            pull = partial(self.pull, inputs, autodiff=False)
            return (call_host(pull, jax.ShapeDtypeStruct(h.shape, h.dtype), h, weights),)

        function.defvjp(lambda h: (function(h), h), backward)
        return function


def central_difference(function: Callable[[float], Array], step: float) -> np.ndarray:
    """The derivative at 0, to fourth order in the step."""
    near, far = (np.subtract(function(t), function(-t)) for t in (step, 2 * step))
    return (8 * near - far) / (12 * step)


def partial_differences(
    function: Callable[[Array], Array], h: np.ndarray, step: float
) -> Iterator[Array]:
    """The derivative in each entry of h in turn, with a step relative to that entry."""

    def moved(way: np.ndarray, t: float) -> Array:
        return function(h + t * way)

    for way, size in zip(np.eye(len(h)), np.where(h == 0, 0.1, np.abs(h)), strict=True):
        yield central_difference(partial(moved, way), step * size)


def _zero_padded(value: Array, shape: Shape) -> np.ndarray:
    padded = np.zeros(shape)
    padded[tuple(map(slice, value.shape))] = value
    return padded
