"""Counts in time and classes in the plane, beside GPBoost: held-out log loss, time and memory.

The data are simulated from a Matérn-3/2 process, which both libraries assume. Each run is a new
process, so compilation counts. Needs `gpboost`.
"""

import numpy as np
from scipy import stats
from scipy.special import logsumexp

from benchmarks.harness import arguments, digits, header, isolated, once, row

HELD_OUT = 5000


def field(x, length, rng, waves=3000):
    """A draw of a Matérn-3/2 process of variance 1, from its spectrum, which is Student's t."""
    frequencies = rng.normal(size=(waves, x.shape[1])) / np.sqrt(rng.chisquare(3, (waves, 1)) / 3)
    phases = rng.uniform(0, 2 * np.pi, waves)
    parts = (np.cos(rows @ frequencies.T / length + phases) for rows in np.array_split(x, 100))
    return np.concatenate([part.sum(axis=1) for part in parts]) * (2 / waves) ** 0.5


def problem(name):
    """The likelihood's name, then x and y to train on, and those that are held out."""
    rng = np.random.default_rng(0)
    if name == "counts":
        x = rng.uniform(size=(100_000 + HELD_OUT, 1))
        y = rng.poisson(np.exp(1 + field(x, 0.002, rng)))
    else:
        x = rng.uniform(size=(50_000 + HELD_OUT, 2))
        f = 2 * field(x, {"smooth": 0.2, "detailed": 0.05}[name], rng)
        y = rng.logistic(size=len(x)) < f
    kind, y = "poisson" if name == "counts" else "bernoulli", y.astype(float)
    return kind, x[HELD_OUT:], y[HELD_OUT:], x[:HELD_OUT], y[:HELD_OUT]


def ours(kind, x, y, x_new, points):
    import fvgp_jax as fv

    solver = fv.Inducing(points) if x.shape[1] > 1 else None
    model, data = fv.Model(likelihood=getattr(fv.likelihoods, kind), solver=solver), fv.Data(x, y)
    found = fv.fit(model, data, tolerance=5e-7 * len(y))  # no looser than GPBoost's default
    return map(np.asarray, fv.predict(fv.condition(model, found, data), x_new))


def gpboost(kind, x, y, x_new, points):
    """In one dimension the points' own order and a Cholesky factor are its fastest settings.

    In two it simulates the variances. The default of 1,000 draws would take longer than the fit.
    """
    import gpboost

    series = {
        "vecchia_ordering": "none",
        "matrix_inversion_method": "cholesky",
        "num_neighbors": 10,
    }
    order = np.argsort(x[:, 0])
    model = gpboost.GPModel(
        gp_coords=x[order],
        cov_function="matern",
        cov_fct_shape=1.5,
        likelihood={"bernoulli": "bernoulli_logit"}.get(kind, kind),
        gp_approx="vecchia",
        **series if x.shape[1] == 1 else {},
    )
    model.fit(y=y[order], X=np.ones((len(y), 1)))
    model.set_prediction_data(nsim_var_pred=50)
    found = model.predict(
        gp_coords_pred=x_new,
        X_pred=np.ones((len(x_new), 1)),
        predict_var=True,
        predict_response=False,
    )
    return found["mu"], found["var"]


def scores(library, name, points):
    kind, x, y, x_new, y_new = problem(name)
    seconds, (mean, variance) = once(lambda: tuple(library(kind, x, y, x_new, points)))
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    f, y_new = mean[:, None] + variance[:, None] ** 0.5 * nodes, y_new[:, None]
    logs = (
        stats.poisson.logpmf(y_new, np.exp(f))
        if kind == "poisson"
        else -np.logaddexp(0, (1 - 2 * y_new) * f)
    )
    return {"loss": -logsumexp(logs, 1, weights / weights.sum()).mean(), "seconds": seconds}


if __name__ == "__main__":
    options = arguments(
        __doc__,
        problems=["counts", "smooth", "detailed"],
        libraries=["ours", "gpboost"],
        points=[200, 500],
    )
    header("Problem", "Library", "Log loss", "Seconds", "GB")
    for name in options.problems:
        for library in options.libraries:
            for points in options.points if library == "ours" and name != "counts" else [0]:
                got = isolated(scores, globals()[library], name, points)
                label = f"{library}, {points} points" if points else library
                row(name, label, f"{got['loss']:.4f}", *map(digits, list(got.values())[1:]))
