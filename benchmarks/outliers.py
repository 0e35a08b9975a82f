"""Concrete's strength, after one training value in twenty is moved by 5 to 10 standard deviations.

The errors are on a clean fifth of the rows that is held out. All fits share one process.
"""

import jax
import numpy as np

import fvgp_jax as fv
from benchmarks.harness import arguments, digits, header, load, once, row


def error_and_time(model, data, x_new, y_new):
    seconds, post = once(lambda: fv.condition(model, fv.fit(model, data), data))
    return f"{np.sqrt(np.mean((fv.predict(post, x_new).mean - y_new) ** 2)):.2f}, {digits(seconds)}"


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    options = arguments(__doc__, data=True, seeds=[0, 1, 2])
    x, y = load(options.data, "regression", "concrete")
    robust = fv.Model(likelihood=fv.likelihoods.student_t)
    header("Split", "Clean: RMSE, s", "Outliers, Gaussian", "Outliers, `student_t`")
    for seed in options.seeds:
        rng = np.random.default_rng(seed)
        held, rows = np.split(rng.permutation(len(y)), [len(y) // 5])
        signs = (rng.uniform(size=len(rows)) < 0.05) * rng.choice([-1, 1], len(rows))
        spoiled = fv.Data(x[rows], y[rows] + signs * rng.uniform(5, 10, len(rows)) * y.std())
        fits = (fv.Model(), fv.Data(x[rows], y[rows])), (fv.Model(), spoiled), (robust, spoiled)
        row(seed, *(error_and_time(*fit, x[held], y[held]) for fit in fits))
