"""Values as JSON and back. Only the records and functions listed in `records` can come out."""

from typing import Any

import jax
import numpy as np

from fvgp_jax.saving.records import FUNCTIONS, GIVEN_AGAIN, RECORDS

_CONTAINERS = {"list": list, "tuple": tuple}


class _Foreign(TypeError):
    """A value that the format has no form for."""


class Encoder:
    """Turns a value into JSON, and collects its arrays."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype.kind in "biufU":
            self.arrays.append(np.asarray(value))
            return {"array": len(self.arrays) - 1}
        if kind in _CONTAINERS.values():
            return {kind.__name__: [self.encode(item) for item in value]}
        if kind is dict:
            return {"dict": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        for name, function in FUNCTIONS.items():
            if value is function:
                return {"function": name}
        for name, record in RECORDS.items():
            if kind is record.kind:
                fields = record.fields(value).items()
                return {"record": name, "fields": {k: self._field(k, item) for k, item in fields}}
        raise _Foreign(f"A {kind.__name__} cannot be saved. Convert it to arrays, lists or dicts.")

    def _field(self, name: str, value: Any) -> Any:
        count = len(self.arrays)
        try:
            return self.encode(value)
        except _Foreign:
            del self.arrays[count:]
            if name not in GIVEN_AGAIN:
                raise
            leaves = jax.tree.leaves(value) if GIVEN_AGAIN[name] == "params" else None
            return {"own": GIVEN_AGAIN[name], "leaves": self.encode(leaves)}


class Decoder:
    """The inverse of `Encoder`, given the arrays and what the user passes again."""

    def __init__(self, arrays: dict[str, np.ndarray], own: dict[str, Any]) -> None:
        self.arrays, self.own, self.asked = arrays, own, set[str]()

    def decode(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if "array" in node:
            return self.arrays[str(node["array"])]
        if "dict" in node:
            return {self.decode(key): self.decode(item) for key, item in node["dict"]}
        if "function" in node:
            return FUNCTIONS[node["function"]]
        if "record" in node:
            fields = {name: self.decode(item) for name, item in node["fields"].items()}
            return RECORDS[node["record"]].build(**fields)
        if "own" in node:
            return self._given(node["own"], self.decode(node["leaves"]))
        ((kind, items),) = node.items()
        return _CONTAINERS[kind](map(self.decode, items))

    def _given(self, name: str, leaves: list[np.ndarray] | None) -> Any:
        self.asked.add(name)
        if name not in self.own:
            raise TypeError(
                f"This was saved with your own {name}. Pass it again: load(path, {name}=...)."
            )
        given = self.own[name]
        return given if leaves is None else jax.tree.unflatten(jax.tree.structure(given), leaves)
