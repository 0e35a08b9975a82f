"""`Conditioned`: a model with its solver's state, which cannot go stale."""

import contextlib
import dataclasses
import operator
from typing import Any, NamedTuple, Self, TypeVar, dataclass_transform

import jax
from jax.tree_util import GetAttrKey

from fvgp_jax.model import Model
from fvgp_jax.tracing import (
    Array,
    as_numpy_state,
    brief_repr,
    from_numpy_state,
    is_traced,
    read_only,
)


class _Memo(NamedTuple):
    """The fields as they were last seen, and what followed from them."""

    leaves: list[Array]
    structure: Any
    snapshot: Any = None
    state: Any = None
    successor: Any = None  # if the fields were edited, the object that answers for this one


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

    def holding(self, snapshot: Model, state: Any) -> Self:
        """This object, told what follows from its present fields."""
        leaves, structure = self._flat()
        vars(self)["_memo"] = _Memo(read_only(leaves), structure, snapshot, state)
        return self

    def current(self) -> Self:
        """This object, or an equal one if its own state is missing or out of date."""
        memo, (leaves, structure) = vars(self).get("_memo"), self._flat()
        if (
            not memo
            or memo.structure != structure
            or any(map(operator.is_not, leaves, memo.leaves))
        ):
            # Inside a user's jit, concrete fields are still factorised now, and only once.
            with contextlib.nullcontext() if is_traced(leaves) else jax.core.eval_context():
                successor = self.conditioned_anew()
            memo = vars(self)["_memo"] = _Memo(read_only(leaves), structure, successor=successor)
        return self if memo.successor is None else memo.successor

    @property
    def snapshot(self) -> Model:
        """The model as its functions were when the data was factorised."""
        return vars(self.current())["_memo"].snapshot

    @property
    def state(self) -> Any:
        """The solver's factorisation."""
        return vars(self.current())["_memo"].state

    __getstate__, __setstate__ = as_numpy_state, from_numpy_state


C = TypeVar("C", bound=Conditioned)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def conditioned_pytree(cls: type[C]) -> type[C]:
    """`pytree` for a `Conditioned`: its state passes through JAX's transforms with its fields."""
    cls.__repr__ = brief_repr  # type: ignore[method-assign, assignment]
    fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[arg-type]
    static = [field.name for field in fields if field.metadata.get("static")]
    cls._arrays = tuple(field.name for field in fields if field.name not in static)
    keys = [GetAttrKey(name) for name in (*cls._arrays, "state")]

    def flatten(self: C) -> tuple[list[Any], tuple[Any, ...]]:
        own = vars(self.current())
        children = [*(own[name] for name in cls._arrays), own["_memo"].state]
        return children, (*(own[name] for name in static), own["_memo"].snapshot)

    def flatten_with_keys(self: C) -> tuple[list[Any], tuple[Any, ...]]:
        children, rest = flatten(self)
        return list(zip(keys, children, strict=True)), rest

    def unflatten(rest: tuple[Any, ...], children: Any) -> C:
        self, (*arrays, state) = object.__new__(cls), children
        vars(self).update(zip((*static, *cls._arrays), (*rest[:-1], *arrays), strict=True))
        return self.holding(rest[-1], state)

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls
