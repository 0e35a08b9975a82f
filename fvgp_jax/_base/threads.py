"""Threads: sharing the cores with BLAS, importing safely, and work beside the caller's."""

import contextlib
import contextvars
import functools
import importlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# JAX would import these three in the middle of a first call, in whichever thread runs that.
import jax.experimental.multihost_utils
import jax.scipy.linalg
import scipy.linalg  # noqa: F401
import threadpoolctl

from fvgp_jax._base.tuning import THREADED_FROM

# The settings of JAX that belong to one thread, and that a result or an error may depend on.
_SETTINGS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_device,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.numpy_rank_promotion,
    jax.numpy_dtype_promotion,
    jax.debug_nans,
    jax.debug_infs,
)

_importing = threading.RLock()
_lock = threading.Lock()
_own = threading.local()
_requests: list[tuple[int, float]] = []
_allowed: list[int] = []


def imported(name: str) -> Any:
    """A module that is too slow to import before it is needed.

    One thread at a time: two that import parts of one package can deadlock, or see it half done.
    """
    with _importing:
        return importlib.import_module(name)


def cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _blas_libraries() -> list[Any]:
    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


@contextlib.contextmanager
def _limited(rank: int, count: float) -> Iterator[None]:
    """Hold BLAS to so many threads, unless a request of a lower rank is open too.

    The limit is process-wide, so it is lifted when the last of several threads is done. It never
    allows more than the user did.
    """

    def apply() -> None:
        limit = min(_requests)[1] if _requests else math.inf
        for library, allowed in zip(_blas_libraries(), _allowed, strict=True):
            library.set_num_threads(min(allowed, limit))

    with _lock:
        if not _requests:
            _allowed[:] = [library.get_num_threads() for library in _blas_libraries()]
        _requests.append((rank, count))
        apply()
    try:
        yield
    finally:
        with _lock:
            _requests.remove((rank, count))
            apply()


def sharing_cores() -> contextlib.AbstractContextManager[None]:
    """Hold BLAS to half the cores for the length of a training loop.

    Its idle threads spin after every call, on the cores that XLA needs for the next operation.
    """
    return _limited(1, max(1, cores() // 2))


def threads_for(multiplications: float) -> contextlib.AbstractContextManager[None]:
    """One thread for a small call of BLAS or LAPACK, and all for a large one."""
    return _limited(0, 1 if multiplications < THREADED_FROM else math.inf)


def with_these_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for other threads to call with this one's settings of JAX and of NumPy."""
    values, context = [setting.value for setting in _SETTINGS], contextvars.copy_context()

    def call(*args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for setting, value in zip(_SETTINGS, values, strict=True):
                stack.enter_context(setting(value))
            return context.copy().run(function, *args)

    return call


def map_on_cores(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    """`map`, with a thread for each core and one for BLAS. The function must import nothing."""
    # The workers are kept, since a new thread's first use of memory is slow. Each calling thread
    # has its own, so that a worker that calls this too never waits for itself.
    if not hasattr(_own, "workers"):
        _own.workers = ThreadPoolExecutor(cores())
    each = _own.workers.map if len(items) > 1 else map
    with threads_for(0):
        yield from each(with_these_settings(function), items)


@contextlib.contextmanager
def in_background(*calls: Callable[[], Any]) -> Iterator[None]:
    """Run the calls in threads of their own. The block ends when they have, and raises their error.

    Calling a compiled function ahead of need overlaps its compilation with the block's work. The
    calls must import nothing, since the block may run a user's function that does.
    """
    with ThreadPoolExecutor(len(calls) or 1) as pool:
        futures = [pool.submit(with_these_settings(call)) for call in calls]
        yield
    for future in futures:
        future.result()
