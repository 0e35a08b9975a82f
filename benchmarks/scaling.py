"""How a later call's time, and the memory that the work adds, grow with ten times the input."""

import resource

import numpy as np

from benchmarks.harness import digits, header, isolated, row, timed
from benchmarks.libraries import Problem
from benchmarks.libraries.ours import Functions, Jitted


def points(size):
    return Jitted(Problem.of(size, 3)).gradient()


def prediction_points(size):
    problem = Problem.of(300, 3)
    return Functions(problem).predict(problem.points(size))


def batch_members(size):
    import fvgp_jax as fv

    x, y = Problem.of(32 * size, 2)[:2]
    datasets = list(map(fv.Data, np.split(x, size), np.split(y, size), strict=True))
    return lambda: np.asarray(fv.fit_many(fv.Model(), datasets).log_likelihood)


def stations(size):
    import fvgp_jax as fv

    rng = np.random.default_rng(0)
    x = rng.uniform(size=(size, 2))
    second_mode = rng.uniform(size=(size, 30)) < x[:, :1]
    values = rng.normal(np.where(second_mode, 3, np.sin(6 * x[:, 1:])), 0.4)
    given, model = fv.Stations.from_groups(x, list(values)), fv.Model(solver=fv.Vecchia(10))

    def call():
        fitted = fv.fit_mixture(given, 2, model=model)
        chance = fv.predict_mixture(fitted, [[0.3, 0.5], [0.8, 0.5]]).sf(2.0)
        np.testing.assert_allclose(chance, [0.3, 0.8], atol=0.03)

    return call


def measure(job, size):
    import fvgp_jax  # noqa: F401

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return timed(job(size), seconds=1, least=1) | {"before": before, "result": None}


def main():
    header("ten times the", "from", "seconds", "added GB", "time grows", "the method's order")
    for job, size, order in (
        (points, 500, 1000),
        (prediction_points, 100_000, 10),
        (batch_members, 5000, 10),
        (stations, 2000, 10),
    ):
        small, large = runs = [isolated(measure, job, count) for count in (size, 10 * size)]
        row(
            job.__name__.replace("_", " "),
            f"{size:,}",
            " to ".join(digits(run["later"]) for run in runs),
            " to ".join(f"{run['peak_gb'] - run['before']:.2f}" for run in runs),
            f"{large['later'] / small['later']:.1f}x",
            f"{order:,}x",
        )


if __name__ == "__main__":
    main()
