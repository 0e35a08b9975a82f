"""`Conditioned`: a model with its solver's state, which cannot go stale."""

import contextlib
import dataclasses
import operator
from typing import Any, NamedTuple, Self, dataclass_transform

import jax
import numpy as np
from jax.tree_util import GetAttrKey

from fvgp_jax._base.arrays import Array, is_traced
from fvgp_jax._base.pytrees import as_numpy_state, brief_repr, from_numpy_state, read_only
from fvgp_jax.model.model import Model


class _Memo(NamedTuple):
    """The fields as they were last seen, and what followed from them."""

    leaves: list[Array]
    structure: Any
    snapshot: Any = None
    state: Any = None
    sources: Any = None  # the arrays that the state was made from, if they may not be `leaves`
    successor: Any = None  # if the fields were edited, the object that answers for this one


_NEVER_SEEN = _Memo([], jax.tree.structure(None))


class Conditioned:
    """The base of a frozen dataclass whose fields determine a factorisation.

    Its arrays refuse edits, but the dicts of `params` cannot, since they must stay plain dicts.
    So the factorisation is no field: it is kept beside the very arrays that it was made from, and
    is made anew when they are others, as after an edit, `dataclasses.replace`, a copy or a pickle.
    """

    _arrays: tuple[str, ...]  # the names of the fields that are not static

    def conditioned_anew(self) -> Self:
        """An equal object that holds the state for its present fields."""
        raise NotImplementedError

    def _flat(self) -> tuple[list[Array], Any]:
        return jax.tree.flatten([getattr(self, name) for name in self._arrays])

    def holding(self, snapshot: Model, state: Any, sources: Any = None) -> Self:
        """This object, told what follows from its present fields, or from the arrays `sources`."""
        leaves, structure = self._flat()
        vars(self)["_memo"] = _Memo(read_only(leaves), structure, snapshot, state, sources)
        return self

    def current(self, *, by_value: bool = True) -> Self:
        """This object, or an equal one if its own state is missing or out of date.

        `by_value` also finds a leaf that was changed while the object was a list of leaves.
        """
        memo, (leaves, structure) = vars(self).get("_memo", _NEVER_SEEN), self._flat()
        holds = memo.structure == structure and all(
            map(operator.is_, leaves, memo.leaves, strict=True)
        )
        if holds and by_value and memo.sources and not is_traced(leaves, memo.sources):
            holds = len(leaves) == len(memo.sources) and all(
                map(_equal, leaves, memo.sources, strict=True)
            )
            memo = vars(self)["_memo"] = memo._replace(sources=None) if holds else memo
        if not holds:
            # Inside a user's jit, concrete fields are still factorised now, and only once.
            with contextlib.nullcontext() if is_traced(leaves) else jax.core.eval_context():
                successor = self.conditioned_anew()
            memo = vars(self)["_memo"] = _Memo(read_only(leaves), structure, successor=successor)
        return self if memo.successor is None else memo.successor

    def parts(self) -> tuple[Self, Model, Any]:
        """The `current` object, its `snapshot` and its `state`."""
        now = self.current()
        return now, vars(now)["_memo"].snapshot, vars(now)["_memo"].state

    @property
    def snapshot(self) -> Model:
        """The model as its functions were when the data was factorised."""
        return self.parts()[1]

    @property
    def state(self) -> Any:
        """The solver's factorisation."""
        return self.parts()[2]

    __getstate__, __setstate__ = as_numpy_state, from_numpy_state


def _equal(first: Array, second: Array) -> bool:
    return first is second or np.array_equal(first, second, equal_nan=True)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def conditioned_pytree[C: Conditioned](cls: type[C]) -> type[C]:
    """`pytree` for a `Conditioned`: its state passes through JAX's transforms with its fields."""
    if "__repr__" not in vars(cls):
        cls.__repr__ = brief_repr  # type: ignore[method-assign, assignment]
    fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[arg-type]
    static = [field.name for field in fields if field.metadata.get("static")]
    cls._arrays = tuple(field.name for field in fields if field.name not in static)
    keys = [GetAttrKey(name) for name in (*cls._arrays, "state", "_sources")]

    def flatten(self: C) -> tuple[list[Any], tuple[Any, ...]]:
        own = vars(self.current(by_value=False))  # it may hold shapes or gradients, not values
        memo = own["_memo"]
        children = [*(own[name] for name in cls._arrays), memo.state, memo.sources or memo.leaves]
        return children, (*(own[name] for name in static), memo.snapshot)

    def flatten_with_keys(self: C) -> tuple[list[Any], tuple[Any, ...]]:
        children, rest = flatten(self)
        return list(zip(keys, children, strict=True)), rest

    def unflatten(rest: tuple[Any, ...], children: Any) -> C:
        self, (*arrays, state, sources) = object.__new__(cls), children
        vars(self).update(zip((*static, *cls._arrays), (*rest[:-1], *arrays), strict=True))
        return self.holding(rest[-1], state, sources)

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls
