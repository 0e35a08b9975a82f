import jax
import numpy as np
import pytest
import scoringrules
from oracles import assert_close, differences
from scipy import integrate, stats

import fvgp_jax as fv

W = np.array([[0.2, 0.5, 0.3], [0.9, 0.1, 0.0]])
MEANS = np.array([[-2.0, 0.5, 4.0], [1.0, 3.0, 0.0]])
STDS = np.array([[0.5, 1.0, 3.0], [0.05, 2.0, 1.0]])
FREE = fv.Mixture(W, MEANS, STDS**2)
CLIPPED = fv.Mixture(W, MEANS, STDS**2, lower=0.0, upper=5.0)
Y = np.array([[-1.0], [0.7], [4.5]])


def mix(function, y):
    return (W * function(np.asarray(y)[..., None], MEANS, STDS)).sum(axis=-1)


def test_matches_scipy():
    assert_close(FREE.log_prob(Y), np.log(mix(stats.norm.pdf, Y)), 1e-12)
    assert_close(FREE.cdf(Y), mix(stats.norm.cdf, Y), 1e-12)
    np.testing.assert_allclose(FREE.sf(60), mix(stats.norm.sf, 60), rtol=1e-10)
    assert_close(FREE.mean, (W * MEANS).sum(axis=1), 1e-12)
    assert_close(FREE.variance, (W * (STDS**2 + MEANS**2)).sum(axis=1) - FREE.mean**2, 1e-12)
    y = np.array([0.7, 4.5])
    assert_close(FREE.crps(y), scoringrules.crps_mixnorm(y, MEANS, STDS, W), 1e-10)
    np.testing.assert_array_equal(FREE.cdf([[-np.inf], [np.inf]]), [[0, 0], [1, 1]])


def test_quantiles_are_accurate_in_the_tails_and_differentiable():
    q = np.array([[1e-200], [1e-9], [0.3]])
    np.testing.assert_allclose(mix(stats.norm.cdf, FREE.quantile(q)), q * [1, 1], rtol=1e-9)
    np.testing.assert_allclose(mix(stats.norm.sf, FREE.quantile(1 - 2.0**-40)), 2.0**-40, rtol=1e-9)
    np.testing.assert_array_equal(FREE.quantile([0, 1]), [-np.inf, np.inf])

    def upper(means):
        return fv.Mixture(W, means, STDS**2).quantile(0.8).sum()

    assert_close(jax.jit(jax.grad(upper))(MEANS).ravel(), differences(upper, MEANS), 1e-7)
    with pytest.raises(ValueError, match="between 0 and 1"):
        FREE.quantile(95)
    with pytest.raises(ValueError, match=r"shape \(5,\)"):
        FREE.cdf(np.ones(5))


def test_limits_hold_the_mass_beyond_them():
    assert_close(np.exp(CLIPPED.log_prob(0)), mix(stats.norm.cdf, 0), 1e-12)
    assert_close(np.exp(CLIPPED.log_prob(5)), mix(stats.norm.sf, 5), 1e-12)
    assert (CLIPPED.log_prob(-1e-9) == -np.inf).all() and (CLIPPED.cdf(-1e-9) == 0).all()
    assert CLIPPED.quantile(0.1)[0] == 0 and CLIPPED.quantile(0.999)[0] == 5

    def integral(f, a=0, b=5):
        return integrate.quad_vec(f, a, b, epsabs=1e-12, points=[1.0])[0]

    mean = integral(lambda t: mix(stats.norm.sf, t))
    assert_close(CLIPPED.mean, mean)
    assert_close(CLIPPED.variance, integral(lambda t: 2 * t * mix(stats.norm.sf, t)) - mean**2)
    below = integral(lambda t: mix(stats.norm.cdf, t) ** 2, 0, 2)
    assert_close(CLIPPED.crps(2), below + integral(lambda t: mix(stats.norm.sf, t) ** 2, 2), 1e-7)


def test_draws_follow_the_distribution():
    draws = np.asarray(FREE.sample(jax.random.key(0), 4000))
    assert draws.shape == (4000, 2)
    assert stats.kstest(mix(stats.norm.cdf, draws).ravel(), "uniform").pvalue > 0.01
    np.testing.assert_array_equal(CLIPPED.sample(jax.random.key(0), 4000), draws.clip(0, 5))


def test_vector_mixture_matches_scipy():
    rng = np.random.default_rng(0)
    means, roots = rng.normal(size=(2, 3, 2)), rng.normal(size=(2, 3, 2, 2))
    covariances = roots @ roots.mT + 0.1 * np.eye(2)
    dist, y = fv.VectorMixture(W, means, covariances), rng.normal(size=(4, 1, 2))
    densities = [
        sum(
            W[m, k] * stats.multivariate_normal.pdf(y, means[m, k], covariances[m, k])
            for k in range(3)
        )
        for m in range(2)
    ]
    assert_close(dist.log_prob(y), np.log(densities).T, 1e-10)
    draws = np.asarray(dist.sample(jax.random.key(0), 40_000))[:, 0]
    assert np.abs((dist.mean[0] - draws.mean(axis=0)) / stats.sem(draws)).max() < 3
    assert_close(dist.covariance[0], np.cov(draws.T), 0.03)
    assert dist.marginal(1).cdf(0.3)[0] == pytest.approx((draws[:, 1] < 0.3).mean(), abs=0.01)


def test_many_locations_are_worked_in_blocks_with_the_same_result():
    rng = np.random.default_rng(0)
    parts = rng.dirichlet(np.ones(10), 500), rng.normal(size=(500, 10)), rng.uniform(size=(500, 10))
    dist, y = fv.Mixture(*parts, lower=-1.0), rng.normal(size=(3, 500))
    assert_close(dist.crps(y)[:, -4:], dist[-4:].crps(y[:, -4:]), 1e-12)
    terms = stats.norm.cdf(y[:, :1, None] + 9, parts[1] + 9, parts[2] ** 0.5)
    assert_close(dist.cdf(y[:, :1]), (terms * parts[0]).sum(axis=2) * (y[:, :1] >= -1))
