import jax
import numpy as np
import oracles
import pytest
from oracles import PARAMS, assert_close, differences
from scipy import stats

import fvgp_jax as fv

X, Y = oracles.problem()
NEW = oracles.problem(4, seed=1)[0]
MODEL = fv.Model()
MEAN, COVARIANCE = oracles.posterior(PARAMS, X, Y, NEW)


@pytest.fixture(scope="module")
def post():
    return fv.condition(MODEL, PARAMS, fv.Data(X, Y))


def test_draws_have_the_posteriors_moments(post):
    draws = np.asarray(fv.sample(jax.random.key(0), post, NEW, 100_000))
    assert np.abs((draws.mean(axis=0) - MEAN) / stats.sem(draws)).max() < 3.5
    assert_close(np.cov(draws.T), COVARIANCE, 0.02)


def test_draws_at_repeated_points_and_at_exact_data():
    model = fv.Model(kernel=fv.kernels.squared_exponential, noise=None)
    post = fv.condition(model, PARAMS, fv.Data(X, np.sin(X[:, 0])))
    draws = fv.sample(jax.random.key(0), post, np.r_[X, [[3, 3], [3, 3]]], 5)
    np.testing.assert_allclose(draws[:, :25], np.tile(np.sin(X[:, 0]), (5, 1)), atol=1e-4)
    np.testing.assert_allclose(draws[:, -1], draws[:, -2], atol=1e-4)
    assert draws[:, -1].std() > 0.1


def test_leave_one_out_equals_refits(post):
    refits = [
        oracles.posterior(PARAMS, np.delete(X, i, 0), np.delete(Y, i), X[[i]]) for i in range(25)
    ]
    got = fv.leave_one_out(post)
    assert_close(got.mean, np.ravel([mean for mean, _ in refits]))
    assert_close(got.variance, np.ravel([variance for _, variance in refits]) + 0.05)


@pytest.mark.parametrize("append", [fv.append, jax.jit(fv.append)])
def test_appending_equals_conditioning_on_everything(post, append):
    x, y = oracles.problem(12, seed=3)
    valid = np.arange(12) != 7
    for part in (slice(0, 6), slice(6, 12)):  # the second outgrows the padding
        post = append(post, fv.Data(x[part], np.where(valid, y, np.nan)[part], valid=valid[part]))
    x, y = np.r_[X, x[valid]], np.r_[Y, y[valid]]
    mean, covariance = oracles.posterior(PARAMS, x, y, NEW)
    assert_close(np.r_[fv.predict(post, NEW)], np.r_[mean, np.diag(covariance)])
    assert_close(post.log_likelihood, oracles.log_likelihood(PARAMS, x, y))
    assert np.flatnonzero(np.isnan(fv.leave_one_out(post).mean)).tolist() == [32]
    with pytest.raises(ValueError, match="Only the number of rows"):
        fv.append(post, fv.Data([1], [1]))


def test_information_measures(post):
    other = NEW[:, 0], np.eye(4) + 0.3
    assert_close(fv.entropy(COVARIANCE), stats.multivariate_normal(cov=COVARIANCE).entropy())
    expected_log_density = (
        stats.multivariate_normal(*other).logpdf(MEAN)
        - np.trace(np.linalg.solve(other[1], COVARIANCE)) / 2
    )
    assert_close(
        fv.kl_divergence(MEAN, COVARIANCE, *other), -expected_log_density - fv.entropy(COVARIANCE)
    )
    both = fv.overlap(MEAN, COVARIANCE, *other)
    precisions = np.linalg.inv([COVARIANCE, other[1]])
    assert_close(both.density, stats.multivariate_normal.pdf(MEAN, other[0], COVARIANCE + other[1]))
    assert_close(both.covariance, np.linalg.inv(precisions.sum(axis=0)))
    assert_close(both.mean, both.covariance @ (precisions[0] @ MEAN + precisions[1] @ other[0]))

    def gain(x):
        return np.linalg.slogdet(np.eye(4) + oracles.posterior(PARAMS, X, Y, x)[1] / 0.05)[1] / 2

    value, slope = jax.jit(jax.value_and_grad(lambda x: fv.information_gain(post, x)))(NEW)
    assert_close(value, gain(NEW))
    assert_close(slope.ravel(), differences(gain, NEW), 1e-6)


def test_singular_and_indefinite_covariances():
    assert fv.entropy(np.ones((3, 3))) == -np.inf
    assert fv.kl_divergence([0, 0], np.eye(2), [0, 0], np.ones((2, 2))) == np.inf
    assert np.isfinite(fv.entropy(np.diag([1e-30, 1e30])))
    with pytest.raises(ValueError, match="indefinite"):
        fv.entropy([[1, 2], [2, 1]])


def test_predictions_averaged_over_draws():
    draws = [PARAMS | {"mean": mean, "variance": 1 + mean} for mean in (0.0, 1.0, 5.0, 2.0)]
    samples = jax.tree.map(lambda *a: np.reshape(a, (2, 2, *np.shape(a[0]))), *draws)
    means, covariances = zip(*(oracles.posterior(p, X, Y, NEW) for p in draws), strict=True)
    got = fv.predict_averaged(MODEL, samples, fv.Data(X, Y), NEW)
    assert_close(got.mean, np.mean(means, axis=0))
    assert_close(got.variance, np.diag(np.mean(covariances, axis=0)) + np.var(means, axis=0))


def test_correlated_outputs_fill_each_others_gaps():
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, 35)
    truth = np.sin(14 * x)[:, None] * [1, -300] + [5, 1000]
    y = truth + rng.normal(size=(35, 2)) * [0.05, 15]
    y[10:25, 0] = np.nan
    data = fv.Data.from_outputs(x, y)
    model = fv.Model(fv.kernels.Coregional(2), fv.means.PerOutput(2), fv.noise.PerOutput(2))
    post = fv.condition(model, fv.fit(model, data).params, data)
    np.testing.assert_allclose(fv.predict(post, data.x[10:25]).mean, truth[10:25, 0], atol=0.15)
    unknown = np.array([[0.5, 2], [0.5, 0.5]])
    assert np.isnan(jax.jit(fv.predict)(post, unknown).mean).all()
    with pytest.raises(ValueError, match="output numbers"):
        fv.fit(model, fv.Data(X, Y))
