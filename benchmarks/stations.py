"""Held-out stations of the distribution-valued sets, and fvGP's GGMP on them."""

import contextlib
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp
from scipy.stats import norm

from benchmarks.harness import once

SETS = ["us_births", "i94_traffic", "us_tmax", "nyc_arr_delay", "jfk_wind_dir"]


class Split(NamedTuple):
    """Station locations, (N, D), and one array of values per station."""

    x: np.ndarray
    samples: list
    x_test: np.ndarray
    test_samples: list

    def mean_over_stations(self, score):
        """`score(i, values)` gives one number per value of the i-th held-out station."""
        return float(np.mean([np.mean(score(i, y)) for i, y in enumerate(self.test_samples)]))

    def mean_score(self, method):
        """The same for a method of a predicted `Mixture`, which takes values (T, M)."""
        longest = max(map(len, self.test_samples))
        scores = np.asarray(
            method(np.transpose([np.resize(y, longest) for y in self.test_samples]))
        )
        return self.mean_over_stations(lambda i, y: scores[: len(y), i])

    def log_loss(self, weights, means, variances):
        """The mean negative log density under Gaussian mixtures, each argument (M, K)."""
        return -self.mean_over_stations(
            lambda i, y: logsumexp(
                norm.logpdf(y[:, None], means[i], variances[i] ** 0.5), b=weights[i], axis=1
            )
        )


def split(folder, name, seed=0):
    """Hold out a fifth of the stations. Both inputs are the first two columns."""
    table = np.loadtxt(folder / "distributions" / f"{name}.csv.gz", delimiter=",", skiprows=1)
    x, station = np.unique(table[:, :2], axis=0, return_inverse=True)
    values = table[:, 2:] if table.shape[1] > 3 else table[:, 2]
    test, train = np.split(np.random.default_rng(seed).permutation(len(x)), [len(x) // 5])
    samples = [values[station == i] for i in range(len(x))]
    return Split(x[train], [samples[i] for i in train], x[test], [samples[i] for i in test])


def ggmp_workflow(module, data, components=5, fitted_start=False):
    """The documented workflow, on 120-bin histograms; `module` is fvGP's `ggmp` or ours."""
    histograms = [np.histogram(y, 120, density=True) for y in data.samples]
    pairs = [((edges[1:] + edges[:-1]) / 2, density) for density, edges in histograms]
    pooled, span = np.concatenate(data.samples), np.ptp(data.x, axis=0)
    start = np.r_[pooled.var(), span / 3, pooled.mean()]
    low = np.r_[1e-4 * pooled.var(), span / 100, pooled.min()]
    high = np.r_[1e2 * pooled.var(), span * 10, pooled.max()]
    weights = np.full(components, 1 / components)
    hps = module.hyperparameters(
        weights,
        np.tile([0.001, 1.0], (components, 1)),
        [start.copy() for _ in weights],
        [np.c_[low, high] for _ in weights],
    )
    model = module.GGMP(data.x, pairs, hps_obj=hps, likelihood_terms=components)
    if fitted_start:
        fits = [module.fit_gmm_fixed_weights(y, components, weights) for y in data.samples]
        means, variances = np.transpose(fits, (1, 2, 0))
        model.initLikelihoods(list(means), list(variances**0.5), weights)
    else:
        model.initLikelihoods()
    model.initGPs()
    model.train()
    return model


def ggmp_prediction(model, x):
    """Weights, means and variances, each (M, K), by the documented predictive formula."""
    means = [gp.posterior_mean(x)["m(x)"] for gp in model.gps]
    variances = [
        gp.posterior_covariance(x, variance_only=True)["v(x)"] + likelihood.variance.mean()
        for gp, likelihood in zip(model.gps, model.likelihoods, strict=True)
    ]
    weights = np.array([likelihood.weight for likelihood in model.likelihoods])
    return (
        np.tile(weights / weights.sum(), (len(x), 1)),
        np.transpose(means),
        np.transpose(variances),
    )


def fvgp(data, fitted_start):
    from fvgp import ggmp

    with contextlib.redirect_stdout(None):
        seconds, model = once(lambda: ggmp_workflow(ggmp, data, fitted_start=fitted_start))
    return {"later": seconds, "mixture": ggmp_prediction(model, data.x_test)}
