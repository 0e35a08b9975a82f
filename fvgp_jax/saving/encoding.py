"""Values as JSON and back. Only the records and functions listed in `records` can come out."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from fvgp_jax.data.data import Data
from fvgp_jax.parameters.trees import is_number_list, path_name
from fvgp_jax.saving import checks
from fvgp_jax.saving.records import FUNCTIONS, GIVEN_AGAIN, RECORDS
from fvgp_jax.solvers.prepared import Prepared

_CONTAINERS = {"list": list, "tuple": tuple}
_KINDS = "biufcUSmM"  # of arrays: all that NumPy writes without pickle or fields


class _Foreign(TypeError):
    """A value that the format has no form for."""


class OwnError(Exception):
    """Carries an error in what the user passed to `load`, which is no damage to the file."""


def _checksum(array: np.ndarray) -> int:
    """Ties an array to the header. The zip's own checksum would not notice two arrays swapped."""
    layout = f"{array.dtype.str}{array.shape}".encode()
    return zlib.crc32(array.tobytes(), zlib.crc32(layout))


class Encoder:
    """Turns a value into JSON, and collects its arrays and what is the user's own."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self._own: list[tuple[str, Any, Any]] = []  # a name, what tells it from others, the value

    def own(self) -> dict[str, Any]:
        """The arguments that `load` needs."""
        found: dict[str, list[Any]] = {}
        for name, _, value in self._own:
            found.setdefault(name, []).append(value)
        return {name: values if len(values) > 1 else values[0] for name, values in found.items()}

    def encode(self, value: Any) -> Any:
        kind = Data if type(value) is Prepared else type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is np.ma.MaskedArray:
            parts = value.data, np.ma.getmaskarray(value), value.fill_value
            return {"masked": [self.encode(np.asarray(part)) for part in parts]}
        is_array = kind in (np.ndarray, np.memmap) or isinstance(value, np.generic | jax.Array)
        if is_array and getattr(value.dtype, "kind", "V") in _KINDS:
            self.arrays.append(array := np.asarray(value))
            node: dict[str, Any] = {"array": len(self.arrays) - 1, "checksum": _checksum(array)}
            return {"scalar": node} if isinstance(value, np.generic) else node
        if kind in _CONTAINERS.values():
            return {kind.__name__: [self.encode(item) for item in value]}
        if kind is dict:
            return {"dict": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        for name, function in FUNCTIONS.items():
            if value is function:
                return {"function": name}
        for name, record in RECORDS.items():
            if kind is record.kind:
                fields = {k: self._field(k, item) for k, item in record.fields(value).items()}
                node = {"record": name, "fields": fields}
                if record.readings and any(own_nodes(node)):
                    node["readings"] = self.encode(checks.digest(record.readings(value)))
                return node
        for name in (name for name, record in RECORDS.items() if isinstance(value, record.kind)):
            raise _Foreign(
                f"A {kind.__name__} cannot be saved, as it is no plain {name}. Pickle it."
            )
        what = f"An array of {value.dtype}" if is_array else f"A {kind.__name__}"
        raise _Foreign(f"{what} cannot be saved. Convert it to arrays of numbers, lists or dicts.")

    def _field(self, field: str, value: Any) -> Any:
        arrays, own = len(self.arrays), len(self._own)
        try:
            return self.encode(value)
        except _Foreign:
            del self.arrays[arrays:], self._own[own:]
            if field not in GIVEN_AGAIN:
                raise
        name, leaves, paths = GIVEN_AGAIN[field], None, None
        mark: Any = id(value) if name in ("args", "gp_init_kwargs") else value
        if name == "params":
            (leaves, mark), paths = jax.tree.flatten(value), _paths(value)
        marks = [other for earlier, other, _ in self._own if earlier == name]
        number = next((i for i, other in enumerate(marks) if _same(other, mark)), len(marks))
        if number == len(marks):
            self._own.append((name, mark, value))
        return {"own": name, "number": number, "leaves": self.encode(leaves), "paths": paths}


def _paths(params: Any) -> list[str]:
    return [
        path_name("params", path) for path, _ in jax.tree.leaves_with_path(params, is_number_list)
    ]


def _same(first: Any, second: Any) -> bool:
    return first is second or (first == second) is True  # a network's == may give an array


def own_nodes(node: Any) -> Iterator[dict[str, Any]]:
    """The places in a header that stand for something of the user's own."""
    if isinstance(node, dict) and "own" in node:
        yield node
    elif isinstance(node, dict | list):
        for part in node.values() if isinstance(node, dict) else node:
            yield from own_nodes(part)


class Decoder:
    """The inverse of `Encoder`, given a reader of the arrays and what the user passes again."""

    def __init__(self, read: Callable[[int], np.ndarray], own: dict[str, Any]) -> None:
        self.read, self.own = read, own
        self.each: dict[str, list[Any]] = {}

    def decode_all(self, node: Any) -> Any:
        """The value of a whole header."""
        counts: dict[str, int] = {}
        for place in own_nodes(node):
            counts[place["own"]] = max(counts.get(place["own"], 0), place["number"] + 1)
        for name in self.own.keys() - counts.keys():
            asks = sorted(counts) or "nothing"
            raise OwnError(TypeError(f"This file needs no {name}=. It asks for {asks}."))
        self.each = {name: self._each(name, count, counts) for name, count in counts.items()}
        return self.decode(node)

    def _each(self, name: str, count: int, counts: dict[str, int]) -> list[Any]:
        """What was passed for each of the `count` different things of that name."""
        given = self.own.get(name)
        listed = count > 1 and isinstance(given, list | tuple)
        if name in self.own and not listed and (count == 1 or callable(given)):
            return [given] * count
        if listed and len(self.own[name]) == count:
            return list(self.own[name])
        form = "..." if count == 1 else f"[{', '.join(['...'] * count)}]"
        message = f"This was saved with your own {name}. Pass it again: load(path, {name}={form})."
        if count > 1:
            message += f" The list has the {count} different ones, in the order they were saved."
        if others := sorted(counts.keys() - self.own.keys() - {name}):
            message += f" It needs {' and '.join(others)} too."
        raise OwnError(TypeError(message))

    def decode(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if "array" in node:
            array = self.read(node["array"])
            if node["checksum"] not in (None, _checksum(array)):
                raise ValueError(f"array {node['array']} is not the one that was saved")
            return array.view()  # so that making it read-only affects no other holder
        if "scalar" in node:
            return self.decode(node["scalar"])[()]
        if "masked" in node:
            values, mask, fill_value = map(self.decode, node["masked"])
            return np.ma.array(values, mask=mask, fill_value=fill_value)
        if "dict" in node:
            return {self.decode(key): self.decode(item) for key, item in node["dict"]}
        if "function" in node:
            return FUNCTIONS[node["function"]]
        if "record" in node:
            return self._record(node)
        if "own" in node:
            return self._given(node)
        ((kind, items),) = node.items()
        return _CONTAINERS[kind](map(self.decode, items))

    def _record(self, node: dict[str, Any]) -> Any:
        record = RECORDS[node["record"]]
        fields = {name: self.decode(item) for name, item in node["fields"].items()}
        names = sorted({place["own"] for place in own_nodes(node)})
        if not names:
            return record.build(**fields)
        readings, likelihood = (self.decode(node.get(key)) for key in ("readings", "likelihood"))
        try:
            value = record.build(**fields)
            if readings is not None and record.readings:
                checks.require_same_readings(readings, record.readings(value))
            if likelihood is not None:
                checks.require_same_likelihood(likelihood, value)
        except Exception as error:
            message = (
                f"The {node['record']} in this file does not fit the {' and '.join(names)} given: "
                f"{error} Pass the same functions that it was saved with."
            )
            raise OwnError(ValueError(message)) from error
        return value

    def _given(self, node: dict[str, Any]) -> Any:
        given, leaves = self.each[node["own"]][node["number"]], self.decode(node["leaves"])
        if leaves is None:
            return given
        paths, saved = _paths(given), node.get("paths")
        if len(paths) != len(leaves) or saved not in (None, paths):
            message = f"params= has the arrays {paths}, but {saved or len(leaves)} were saved."
            raise OwnError(ValueError(message))
        return jax.tree.unflatten(jax.tree.structure(given, is_number_list), leaves)
