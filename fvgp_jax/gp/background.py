"""Training that runs in a thread while the `GP` stays in use."""

import atexit
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from fvgp_jax._base.threads import imported, with_these_settings
from fvgp_jax.optimize.deflation import Found
from fvgp_jax.optimize.space import Space


class Training:
    """What `GP.train_async` returns: a running search for the optima of the likelihood."""

    def __init__(
        self, search: Iterator[list[Found]], space: Space, stop: threading.Event, client: Any
    ) -> None:
        self._space, self._stop, self._client = space, stop, client
        self._optima: list[Found] = []
        self._error: BaseException | None = None
        self._error_seen = False
        imported("optax")  # now, and not while the user's own code may be importing
        self._thread = threading.Thread(
            target=with_these_settings(self._run), args=(search,), daemon=True
        )
        atexit.register(self.cancel_tasks)  # a thread that is inside XLA at exit would crash it
        self._thread.start()

    def _run(self, search: Iterator[list[Found]]) -> None:
        try:
            for optima in search:
                self._optima = optima
        except Exception as error:
            self._error = error  # if nobody asks for it, `cancel_tasks` raises it at exit
        else:
            atexit.unregister(self.cancel_tasks)

    @property
    def running(self) -> bool:
        """Whether the search is still going on."""
        return self._thread.is_alive()

    def best_params(self) -> Any:
        """The core's params at the best optimum so far, or None; raises what stopped the search."""
        optima = self._finite()
        return self._space.params(optima[0].outcome.point) if optima else None

    def _finite(self) -> list[Found]:
        if self._error is not None:
            self._error_seen = True
            atexit.unregister(self.cancel_tasks)
            raise self._error
        return [found for found in self._optima if np.isfinite(found.outcome.loss)]

    def get_latest(self) -> list[dict[str, Any]]:
        """The optima so far, best first. `"x"` is (H,) and `"f(x)"` the negative log-likelihood."""
        return [
            {
                "x": self._space.params(found.outcome.point)["h"],
                "f(x)": float(found.outcome.loss),
                "df/dx": found.gradient[:-1],
                "|df/dx|": float(np.linalg.norm(found.gradient[:-1])),
                "Hessian eigvals": found.eigenvalues,
                "classifier": "minimum" if (found.eigenvalues > 0).all() else "degenerate",
                "radius": float(found.radius),
            }
            for found in self._finite()
        ]

    def get_final(self) -> list[dict[str, Any]]:
        """`get_latest`, once the search has ended."""
        self._thread.join()
        return self.get_latest()

    def cancel_tasks(self) -> None:
        """Stop the search. What it found stays available, and a Dask client stays open.

        If an error ended the search and has not been raised yet, it is now.
        """
        self._stop.set()
        self._thread.join()
        if not self._error_seen:
            self._finite()

    def kill_client(self) -> None:
        """Stop the search and close its Dask client, if it has one."""
        try:
            self.cancel_tasks()
        finally:
            if self._client is not None:
                self._client.close()
