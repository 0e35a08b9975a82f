"""What the benchmarks share: fresh processes, timing, data and tables."""

import argparse
import multiprocessing
import os
import resource
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np


def _child(threads, function, args):
    import scipy.linalg  # noqa: F401  (loads the BLAS that is about to be limited)
    from threadpoolctl import threadpool_limits

    warnings.simplefilter("ignore")
    os.environ["JAX_ENABLE_X64"] = "1"
    with threadpool_limits(threads):
        result = function(*args)
    return result | {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6}


def isolated(function, *args, threads=None):
    """The dict that `function(*args)` returns in a new process, with its peak memory added."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_child, threads, function, args).result()


def at_its_best(function, *args, key="later"):
    """A peer's result with one BLAS thread or with all, whichever is faster."""
    return min((isolated(function, *args, threads=t) for t in (1, None)), key=lambda r: r[key])


def once(call):
    """The seconds that `call()` takes, and its result."""
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def timed(call, seconds=1.5, least=2):
    """The time of a first call, the median of later ones, and the result."""
    first, result = once(call)
    later = []
    while len(later) < least or sum(later) < seconds:
        later.append(once(call)[0])
    return {"first": first, "later": statistics.median(later), "result": result}


def require_same(result, expected, name, floor=0.0):
    """Two libraries agree to 1e-4, plus `floor` times the typical entry for those near zero.

    NaN marks a part that `result` does not have.
    """
    got, expected = (
        np.concatenate([np.ravel(part) for part in r]) if isinstance(r, tuple) else np.ravel(r)
        for r in (result, expected)
    )
    assert np.isfinite(expected).all(), f"{name}: the expected result is not finite"
    slack = 1e-4 * np.abs(expected) + floor * np.median(np.abs(expected))
    assert not (np.abs(got - expected) > slack).any(), f"{name} differs: {got} against {expected}"


def arguments(description, *, data=False, **options):
    """Parse the command line: an optional data folder, and list-valued options with defaults."""
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("data", type=Path, help="folder with regression/ and distributions/")
    for name, default in options.items():
        parser.add_argument(f"--{name}", nargs="*", type=type(default[0]), default=default)
    return parser.parse_args()


def load(folder, kind, name):
    """Inputs (N, D) and values (N,) of a gzipped CSV file whose last column holds the values."""
    table = np.loadtxt(folder / kind / f"{name}.csv.gz", delimiter=",", skiprows=1, ndmin=2)
    return table[:, :-1], table[:, -1]


def header(*cells):
    print("\n| " + " | ".join(cells) + " |\n|" + "---|" * len(cells), flush=True)


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def digits(value):
    """Three significant digits, without an exponent."""
    return f"{float(f'{value:.3g}'):,g}"
