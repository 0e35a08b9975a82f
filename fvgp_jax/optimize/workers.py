"""Run independent tasks in local threads, or on the workers of a Dask cluster."""

import functools
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, ThreadPoolExecutor, wait
from typing import Any

import jax

from fvgp_jax._base.threads import imported, with_these_settings


def map_unordered(
    function: Callable[..., Any],
    tasks: Sequence[tuple[Any, ...]],
    client: Any,
    stop: threading.Event,
    threads: int | None,
) -> Iterator[tuple[int, Any]]:
    """Yield `(i, function(*tasks[i]))` as each is done, until all are or `stop` is set.

    A local task also receives `stop=`, and should raise `CancelledError` soon after it is set.
    Dask reruns the tasks of a worker that dies: each carries all that it needs.
    """
    if client is None:
        pool = ThreadPoolExecutor(threads)
        call = with_these_settings(functools.partial(function, stop=stop))
    else:
        cloudpickle = imported("cloudpickle")
        pool = client.get_executor(pure=False)
        # JAX arrays would come back in the worker's default precision, so they travel inside
        # bytes that are opened only once the precision is set.
        call = functools.partial(_on_worker, jax.enable_x64.value, cloudpickle.dumps(function))
    pending = {pool.submit(call, *task): i for i, task in enumerate(tasks)}
    try:
        while pending and not stop.is_set():
            for future in wait(pending, 0.1, FIRST_COMPLETED).done:
                yield pending.pop(future), future.result()
    except CancelledError:
        if not stop.is_set():
            raise
    except BaseException:
        stop.set()
        raise
    finally:
        for future in pending:
            future.cancel()
        pool.shutdown(wait=client is None)


def _on_worker(x64: bool, function: bytes, *args: Any) -> Any:
    with jax.enable_x64(x64):
        return jax.device_get(_opened(function)(*args))


@functools.lru_cache(maxsize=4)
def _opened(function: bytes) -> Callable[..., Any]:
    """Once per worker: a kernel that is unpickled anew is a new function, and would recompile."""
    return pickle.loads(function)
