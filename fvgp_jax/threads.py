"""Using the cores well: between XLA and its BLAS library, and while compiling."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

_lock = threading.Lock()
_users = 0
_limit = contextlib.ExitStack()


@functools.cache
def _controller() -> Any:
    import scipy.linalg  # noqa: F401  (loads the BLAS that JAX will use)
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def sharing_cores() -> Iterator[None]:
    """Hold BLAS to half the cores for the length of a training loop.

    Its idle threads spin after every call, on the cores that XLA needs for the next operation.
    The limit is process-wide, so it is lifted when the last of several threads is done.
    """
    global _users
    with _lock:
        if _users == 0:
            allowed = [library["num_threads"] for library in _controller().info()]
            half = max(1, (os.cpu_count() or 1) // 2)
            _limit.enter_context(_controller().limit(limits=min([half, *allowed])))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _limit.close()


def with_these_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for another thread to call with this thread's precision and default device."""
    x64, device = jax.enable_x64.value, jax.default_device.value

    def call(*args: Any) -> Any:
        with jax.enable_x64(x64), jax.default_device(device):
            return function(*args)

    return call


def meanwhile(function: Callable[..., Any], *args: Any) -> Future[Any]:
    """Start a call in a thread of its own.

    Calling a compiled function ahead of need overlaps its compilation with the caller's work.
    """
    pool = ThreadPoolExecutor(1)
    future = pool.submit(with_these_settings(function), *args)
    pool.shutdown(wait=False)
    return future
