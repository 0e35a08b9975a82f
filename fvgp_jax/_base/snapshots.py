"""Snapshots of users' functions, which may read globals and attributes that change.

JAX reads such values whenever it traces a function, which it does again for each new size and
never for an old one. A snapshot is equal to another only if both compute the same, so compiled
code is never stale; and it goes on computing that, so old and new values never mix.
"""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from fvgp_jax._base.arrays import Array, PyTree, is_traced, on_host
from fvgp_jax._base.placement import replicated
from fvgp_jax._base.precision import full_precision, jit

_JITTED: Any = type(jax.jit(abs))


def is_built_in(piece: Any) -> bool:
    """Whether a piece of a model is absent or ours, and so reads nothing but its arguments."""
    module = getattr(piece, "__module__", None) or ""
    written_in = getattr(piece, "__globals__", {}).get("__name__", module)  # of a user's wrapper
    return piece is None or all(name.startswith("fvgp_jax.") for name in (module, written_in))


def snapshot(function: Any, *args: PyTree, **named: PyTree) -> Any:
    """A `Snapshot` of `function(*inputs, params, **named)`, given inputs of one row or one number.

    A built-in function needs none, and one that cannot take single rows can have none.
    """
    if is_built_in(function):
        return function
    example = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (args, named))
    try:
        return Snapshot.of(function, example)
    except Exception:  # a real fault recurs, with its message, when the function is used
        return function


@dataclass(frozen=True)
class Snapshot:
    """A function, with the program that it ran for one row of each input when it was read."""

    identity: Hashable
    digest: bytes
    function: Callable[..., Array] = field(compare=False)
    example: tuple[PyTree, ...] = field(compare=False, repr=False)
    program: Any = field(compare=False, repr=False)
    constants: list[Array] = field(compare=False, repr=False)

    @staticmethod
    @full_precision
    def of(function: Callable[..., Array], example: tuple[PyTree, ...]) -> Snapshot:
        # A new lambda, because JAX would answer for the function itself from its cache.
        traced = jax.make_jaxpr(
            lambda args, named: jax.numpy.asarray(_uncached(function)(*args, **named))
        )(*example)
        digest = hashlib.blake2b()
        _describe(traced, digest.update)
        constants = [c if isinstance(c, jax.Array) else np.array(c) for c in traced.consts]
        owner, code = getattr(function, "__self__", None), getattr(function, "__func__", function)
        identity = id(owner), id(code)  # each look-up of a method makes a new object
        return Snapshot(identity, digest.digest(), function, example, traced.jaxpr, constants)

    @property
    def defaults(self) -> Any:
        """The function's own, if it has any."""
        return self.function.defaults  # type: ignore[attr-defined]

    def __call__(self, *args: PyTree, **named: PyTree) -> Array:
        if snapshot(self.function, *self.example[0], **self.example[1]) == self:
            return _uncached(self.function)(*args, **named)  # on whole inputs, which is faster
        *inputs, params = args

        def on_rows(*rows: Array) -> Array:
            leaves = jax.tree.leaves((rows, params, named))
            return jax.core.eval_jaxpr(self.program, self.constants, *leaves)[0]

        return _row_by_row(on_rows, inputs) if inputs and inputs[0].ndim else on_rows(*inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        made_with = jax.__version__, jax.enable_x64.value
        return _unpickled, (self.function, self.example, self.digest, *made_with)


def _row_by_row(function: Callable[..., Array], inputs: Sequence[Array]) -> Array:
    """A function of one row of each input, for all their rows: (N1, ...) as two axes."""
    for i in reversed(range(len(inputs))):
        function = jax.vmap(function, [0 if j == i else None for j in range(len(inputs))])
    values = function(*(x[:, None] for x in inputs))
    return values.reshape(len(inputs[0]), -1) if inputs else values


def few_rows(x: Array) -> Array:
    """The first, the middle and the last row of x, (N, D)."""
    return on_host(replicated(x))[np.array([0, len(x) // 2, len(x) - 1])]


def looks_across_rows(function: Any, inputs: Sequence[Array], params: PyTree) -> bool:
    """Whether its values on a few rows are seen to differ from those on each row alone.

    Padding, blocks and solvers that pick neighbours would all change such a function's values.
    """
    if is_traced(inputs, params) or is_traced(both := _both_ways(function, inputs, params)):
        return False
    if len(both[0]) not in (len(inputs[0]), 1):  # it holds values for certain rows
        return True
    whole, alone = np.broadcast_arrays(*on_host(both))
    if not (seen := np.isfinite(whole)).any():
        return False
    size = np.abs(whole[seen]).max()
    # A kernel may add a jitter to the diagonal, and a network may round differently in a batch.
    slack = 1e-2 * (size if len(inputs) == 2 else np.ptp(whole[seen]) + 1e-3 * size)
    return not (np.abs(alone - whole)[seen] <= slack).all()


@jit(static_argnums=0)
def _both_ways(function: Any, inputs: Sequence[Array], params: PyTree) -> tuple[Array, Array]:
    def of(*rows: Array) -> Array:
        return jax.numpy.asarray(function(*rows, params))

    whole = of(*inputs)
    return whole.reshape(len(whole) if whole.ndim else 1, -1), _row_by_row(of, inputs)


def _uncached(function: Any) -> Any:
    """Without a `jax.jit` of its own, which would keep the values that it first read."""
    return function.__wrapped__ if type(function) is _JITTED else function


def _unpickled(function: Any, example: Any, digest: bytes, version: str, x64: bool) -> Snapshot:
    with jax.enable_x64(x64):
        again = Snapshot.of(function, example)
    if version == jax.__version__ and again.digest != digest:
        raise ValueError(
            f"{getattr(function, '__name__', function)} no longer computes what it did when this "
            "object was made. Restore the values that it reads, or make the object again."
        )
    return again


def _describe(node: Any, write: Callable[[bytes], Any]) -> None:
    """Write out a traced program with all of its numbers, which its printed form leaves out."""
    if isinstance(node, Jaxpr | ClosedJaxpr):
        program = node if isinstance(node, Jaxpr) else node.jaxpr
        numbers: dict[Any, int] = {}

        def operands(variables: Any) -> list[Any]:
            return [
                np.asarray(v.val) if isinstance(v, Literal) else numbers.setdefault(v, len(numbers))
                for v in variables
            ]

        parts = [list(getattr(node, "consts", ())), operands([*program.constvars, *program.invars])]
        for step in program.eqns:
            # Where a step runs changes nothing that it computes.
            settings = [
                v for k, v in step.params.items() if "sharding" not in k and "mesh" not in k
            ]
            parts += [[step.primitive.name, *settings]]
            parts += [operands(step.invars), operands(step.outvars)]
        _describe([*parts, operands(program.outvars)], write)
    elif isinstance(node, list | tuple):
        write(b"(")
        for part in node:
            _describe(part, write)
        write(b")")
    elif isinstance(node, Tracer):
        write(b"%d" % id(node))
    elif isinstance(node, jax.Array) and jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            _describe(jax.random.key_data(node), write)
    elif hasattr(node, "shape") and hasattr(node, "__array__") and not isinstance(node, type):
        write(f"{node.shape}{node.dtype}".encode() + np.asarray(node).tobytes())
    elif " at 0x" not in (
        text := f"{node!r},"
    ):  # such as a rule for derivatives, new in each trace
        write(text.encode())
