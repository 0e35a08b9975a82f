"""A step of an eager `fit` beside LAPACK's factorisation and inverse alone; and its peak memory."""

import resource

from benchmarks.harness import arguments, at_its_best, digits, header, isolated, row, timed
from benchmarks.libraries import Problem
from benchmarks.libraries.peers import Lapack


def step(size):
    import fvgp_jax as fv

    def steps(size):
        problem = Problem.of(size, 3)
        data, most = fv.Data(problem.x, problem.y), 1000 if size <= 2000 else 3
        return lambda: int(fv.fit(fv.Model(), data, max_steps=most).steps)

    steps(min(size, 1000))()  # compiles
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    fits = timed(steps(size), least=1)
    growth = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    return {"later": fits["later"] / fits["result"], "arrays": growth / (8 * size**2)}


def floor(size):
    return timed(Lapack(Problem.of(size, 3)).gradient())


def main():
    header("N", "a step, ms", "potrf + potri", "ratio", "added memory, N×N arrays")
    for size in arguments(__doc__, sizes=[100, 300, 1000, 2000, 4000, 8000]).sizes:
        ours, lapack = isolated(step, size), at_its_best(floor, size)["later"]
        memory = f"{ours['arrays']:.2f}" if size > 1000 else ""
        ratio = f"{ours['later'] / lapack:.2f}"
        row(size, digits(1e3 * ours["later"]), digits(1e3 * lapack), ratio, memory)


if __name__ == "__main__":
    main()
