"""Log-likelihood and its gradient: Matérn-3/2 with one length scale per dimension, float64."""

import resource

import numpy as np

from benchmarks.harness import (
    arguments,
    at_its_best,
    digits,
    header,
    isolated,
    require_same,
    row,
    timed,
)
from benchmarks.libraries import Problem
from benchmarks.libraries.ours import Jitted
from benchmarks.libraries.peers import PEERS, Lapack


def measure(library, size, dimension):
    return timed(library(Problem.of(size, dimension)).gradient(), least=5 if size < 2000 else 2)


def peak_arrays(size, dimension):
    """How far one gradient raises the peak memory of the process, in N×N arrays."""
    Jitted(Problem.of(1000, dimension)).gradient()()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    Jitted(Problem.of(size, dimension)).gradient()()
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return {"arrays": growth * 1024 / (8 * size**2)}


def main():
    args = arguments(__doc__, sizes=[200, 1000, 4000], dimensions=[3], peers=list(PEERS))
    header("N", "D", "fvgp_jax, ms", *args.peers, "speed-up", "potrf + potri", "first call, s")
    for size in args.sizes:
        for dimension in args.dimensions:
            ours = isolated(measure, Jitted, size, dimension)
            theirs = [at_its_best(measure, PEERS[name], size, dimension) for name in args.peers]
            for name, peer in zip(args.peers, theirs, strict=True):
                require_same(peer["result"], ours["result"], name)
            floor = at_its_best(measure, Lapack, size, dimension)["later"]
            times = [digits(1e3 * r["later"]) for r in (ours, *theirs)]
            gain = min((r["later"] for r in theirs), default=np.nan) / ours["later"]
            row(size, dimension, *times, f"{gain:.1f}x", digits(1e3 * floor), digits(ours["first"]))
    header("N", "D", "peak memory, N×N arrays")
    for dimension in (3, 30):
        row(4000, dimension, f"{isolated(peak_arrays, 4000, dimension)['arrays']:.1f}")


if __name__ == "__main__":
    main()
