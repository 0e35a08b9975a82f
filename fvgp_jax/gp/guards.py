"""What keeps an object with fvGP's interface whole: across threads, copies and assignments."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ClassVar

import jax

from fvgp_jax._base.pytrees import read_only


class Guarded:
    """An object with a lock, and with attributes that its other state was built on."""

    _SET_ONCE: ClassVar[tuple[str, ...]]
    _lock: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        self._lock = threading.RLock()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._SET_ONCE and vars(self).get(name, value) is not value:
            raise AttributeError(
                f"{name} cannot be changed. Build a new {type(self).__name__} with that value."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        read_only([state.get(name) for name in self._SET_ONCE])  # a copy's arrays are writeable


def in_float64[Method: Callable[..., Any]](method: Method) -> Method:
    """Run a method in float64 on its object's device, whatever the caller's JAX settings."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        with jax.enable_x64(True), jax.default_device(self._device()):
            return method(self, *args, **kwargs)

    return call  # type: ignore[return-value]


def locked[Method: Callable[..., Any]](method: Method) -> Method:
    """Let no other thread read or change the object while a method runs."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return method(self, *args, **kwargs)

    return call  # type: ignore[return-value]


def scoped[Method: Callable[..., Any]](method: Method) -> Method:
    """Both `locked` and `in_float64`."""
    return locked(in_float64(method))
