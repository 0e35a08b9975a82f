"""Progress bars for long work."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from fvgp_jax._base.threads import imported

_open: list[Any] = []


@contextlib.contextmanager
def progress(total: int | None, label: str, *, shown: bool = True) -> Iterator[Any]:
    """A bar with an `update` method, which appears after two seconds.

    Only on a terminal or in a notebook, and only for the outermost work of the main thread.
    """
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if (
        not (shown and watched)
        or _open
        or threading.current_thread() is not threading.main_thread()
    ):
        yield SimpleNamespace(update=lambda count=1: None)
        return
    with imported("tqdm").tqdm(total=total, desc=label, delay=2, leave=False) as bar:
        _open.append(bar)
        try:
            yield bar
        finally:
            _open.pop()
