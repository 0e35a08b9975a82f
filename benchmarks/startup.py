"""What a new process pays: the import, a first fit, and fits at many sizes.

Medians of three runs, or one if it is long.
"""

import statistics
from functools import partial

import numpy as np

from benchmarks.harness import digits, header, isolated, once, row
from benchmarks.libraries import Problem


def importing():
    import jax  # noqa: F401

    return {"seconds": once(lambda: __import__("fvgp_jax"))[0]}


def fvgp_jax(priors=True):
    import fvgp_jax as fv

    def fit_and_predict(x, y):
        model, data = fv.Model(), fv.Data(x, y)
        found = fv.fit(model, data, priors=priors)
        np.asarray(fv.predict(fv.condition(model, found, data), x[:20] + 0.01))
        return float(found.log_likelihood)

    return fit_and_predict


def gpjax():
    import gpjax as gpx

    def fit_and_predict(x, y):
        data = gpx.Dataset(x, y[:, None])
        kernel = gpx.kernels.Matern32(lengthscale=[1.0] * x.shape[1])
        prior = gpx.gps.Prior(mean_function=gpx.mean_functions.Constant(), kernel=kernel)
        model, losses = gpx.fit_scipy(
            model=prior * gpx.likelihoods.Gaussian(),
            objective=lambda model, data: -gpx.objectives.conjugate_mll(model, data),
            train_data=data,
            verbose=False,
        )
        np.asarray(model.predict(x[:20] + 0.01, data).variance)
        return -float(losses[-1])

    return fit_and_predict


def sklearn():
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    def fit_and_predict(x, y):
        kernel = 1.0 * kernels.Matern(np.ones(x.shape[1]), nu=1.5) + kernels.WhiteKernel(0.1)
        gp = GaussianProcessRegressor(kernel).fit(x, y)
        gp.predict(x[:20] + 0.01, return_std=True)
        return gp.log_marginal_likelihood_value_

    return fit_and_predict


def fits(library, sizes):
    call, problems = library(), [Problem.of(size, 3) for size in sizes]
    seconds, likelihoods = once(lambda: [call(p.x, p.y) for p in problems])
    return {"seconds": seconds, "likelihoods": np.array(likelihoods)}


def median(*args, threads=None):
    runs = [isolated(*args, threads=threads)]
    runs += [isolated(*args, threads=threads) for _ in range(2 * (runs[0]["seconds"] < 8))]
    return runs[0] | {"seconds": statistics.median(run["seconds"] for run in runs)}


def main():
    header("seconds, after the imports", "fvgp_jax", "peer", "its time", "speed-up")
    row("`import fvgp_jax`, after `import jax`", digits(median(importing)["seconds"]), "", "", "")
    twenty = np.linspace(50, 500, 20).astype(int).tolist()
    for name, sizes, peer in (
        ("fit and predict, N = 100", [100], gpjax),
        ("the same", [100], sklearn),
        ("N = 900", [900], sklearn),
        ("N = 2,000", [2000], sklearn),
        ("20 sizes from 50 to 500", twenty, sklearn),
    ):
        ours = median(fits, fvgp_jax, sizes)
        both = (median(fits, peer, sizes, threads=threads) for threads in (1, None))
        theirs = min(both, key=lambda result: result["seconds"])
        plain = isolated(fits, partial(fvgp_jax, priors=False), sizes)  # the peers' objective
        assert (plain["likelihoods"] > theirs["likelihoods"] - 0.01).all()
        mine, its = ours["seconds"], theirs["seconds"]
        row(name, digits(mine), peer.__name__, digits(its), f"{its / mine:.2f}x")


if __name__ == "__main__":
    main()
