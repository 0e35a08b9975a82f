"""The distribution of a new value, against sums over a fine grid of f with SciPy's families."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import expit, logsumexp

import fvgp_jax as fv

PARAMS = {"dispersion": np.array(0.3), "scale": np.array(0.05), "degrees_of_freedom": np.array(3.0)}
# The distribution of y given f; and rows of a mean, a standard deviation, a size and a value.
CASES = {
    "bernoulli": (
        lambda f, n: stats.bernoulli(expit(f)),
        [(0.3, 1, 1, 1), (-9, 4, 1, 0), (3, 1e-3, 1, 0)],
    ),
    "binomial": (
        lambda f, n: stats.binom(n, expit(f)),
        [(0.3, 1, 7, 2), (-1, 0.5, 1e5, 3e4), (2, 3, 4, 4)],
    ),
    "poisson": (
        lambda f, n: stats.poisson(n * np.exp(f)),
        [(0, 1, 2, 0), (14, 0.01, 1, 1.21e6), (1, 0.1, 1, 30)],
    ),
    "negative_binomial": (
        lambda f, n: stats.nbinom(1 / 0.3, 1 / (1 + 0.3 * n * np.exp(f))),
        [(0, 1, 2, 0), (14, 0.01, 1, 1.21e6), (1, 0.3, 1, 30)],
    ),
    "student_t": (
        lambda f, n: stats.t(3, f, 0.05),
        [(0, 2, 1, 1), (5, 1e-3, 1, 4.9), (0, 0.2, 1, 30)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_equals_sums_over_the_function(name):
    family, rows = CASES[name]
    mean, std, size, y = np.array(rows, float).T
    values = fv.Values(getattr(fv.likelihoods, name), PARAMS, mean, std**2, size)
    z = np.linspace(-9, 9, 9001)[:, None]
    given, weights = family(mean + std * z, size), stats.norm.pdf(z) / stats.norm.pdf(z).sum()

    def cdf(y):
        return (weights * given.cdf(y)).sum(axis=0)

    logs = (given.logpdf if name == "student_t" else given.logpmf)(y)
    assert_allclose(values.log_prob(y), logsumexp(logs, axis=0, b=weights), atol=1e-5)
    assert_allclose(values.cdf(y), cdf(y), atol=1e-5)
    average = (weights * given.mean()).sum(axis=0)
    variance = (weights * (given.var() + (given.mean() - average) ** 2)).sum(axis=0)
    assert_allclose(list(values), [average, variance], rtol=1e-4, atol=1e-12)
    draws, step = values.sample(jax.random.key(0), 20_000), 1e-9 if name == "student_t" else 1
    for level, end in zip([0.05, 0.95], map(np.asarray, values.interval(0.9)), strict=True):
        assert (cdf(end - step) < level + 1e-5).all() and (cdf(end) > level - 1e-5).all()
        assert_allclose((draws <= end[None]).mean(axis=0), cdf(end), atol=0.01)


def test_values_that_cannot_be():
    values = fv.Values(fv.likelihoods.binomial, {}, np.zeros(1), np.ones(1), np.full(1, 3.0))
    y = np.array([-1, 2.5, 4, np.inf, np.nan])[:, None]
    assert_array_equal(values.log_prob(y)[:, 0], [-np.inf] * 4 + [np.nan])
    assert_allclose(values.cdf(y)[:, 0], [0, values.cdf(2)[0], 1, 1, np.nan])
    assert_array_equal(values.quantile([[0], [1]])[:, 0], [0, 3])
    with pytest.raises(ValueError, match="between 0 and 1"):
        values.quantile(95)


def test_gaussian_noise():
    params = {"variance": 1, "lengthscale": 0.3, "mean": 0, "noise_variance": 0.1}
    post = fv.condition(fv.Model(), params, fv.Data([0, 0.5, 1], [1, 0, 2]))
    mean, variance = fv.predict(post, [0.2, 3], with_noise=True, noise_variance=0.2)
    values, normal = (
        fv.predict_values(post, [0.2, 3], noise_variance=0.2),
        stats.norm(mean, variance**0.5),
    )
    assert_allclose(list(values), [mean, variance])
    assert_allclose(values.log_prob([1, 2]), normal.logpdf([1, 2]))
    assert_allclose(values.log_prob(pd.DataFrame({"y": [1, 2]})), normal.logpdf([1, 2]))
    assert_allclose(fv.Prediction(mean, variance).log_prob([1, 2]), normal.logpdf([1, 2]))
    assert_allclose(values.cdf(1), normal.cdf(1))
    assert_allclose(values.quantile(0.1), normal.ppf(0.1))
    assert_allclose(values.sample(jax.random.key(0), 10_000).var(axis=0), variance, rtol=0.05)
    with pytest.raises(ValueError, match="pass a column"):
        values.cdf([1, 2, 3])


def test_derivatives():
    def answers(mean):
        values = fv.Values(fv.likelihoods.student_t, PARAMS, mean, np.ones(1), np.ones(1))
        return values.quantile(0.8)[0], values.cdf(0.5)[0], -values.log_prob(0.5)[0]

    expected = np.subtract(*(answers(np.array([step])) for step in (1e-3, -1e-3))) / 2e-3
    assert_allclose(np.ravel(jax.jacrev(answers)(np.zeros(1))), expected, rtol=1e-3)
