import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pandas as pd
import pytest
from oracles import PARAMS, assert_close, compilations, differences

import fvgp_jax as fv

X, Y = oracles.problem()
NEW = oracles.problem(9, seed=1)[0]
MODEL = fv.Model()
UNIT = {"variance": 1.0, "lengthscale": 1.0}
PLAIN = fv.Model(kernel=fv.kernels.squared_exponential, mean=fv.means.zero, noise=None)


@pytest.fixture(scope="module")
def post():
    return fv.condition(MODEL, PARAMS, fv.Data(X, Y, noise_variance=0.01))


def test_matches_dense_numpy(post):
    mean, covariance = oracles.posterior(PARAMS, X, Y, NEW, 0.01)
    assert_close(fv.predict(post, NEW).mean, mean)
    assert_close(fv.predict(post, NEW).variance, np.diag(covariance))
    assert_close(fv.covariance(post, NEW), covariance)
    assert_close(post.log_likelihood, oracles.log_likelihood(PARAMS, X, Y, 0.01))
    noisy = fv.predict(post, NEW, with_noise=True, noise_variance=0.3)
    assert_close(noisy.variance, np.diag(covariance) + 0.05 + 0.3)


def test_many_points_go_in_blocks(post):
    x = oracles.problem(5000, seed=2)[0]
    expected = oracles.posterior(PARAMS, X, Y, x[-5:], 0.01)[0]
    for predict in (fv.predict, jax.jit(fv.predict)):
        assert_close(predict(post, x).mean[-5:], expected)
    slope = jax.jit(jax.grad(lambda x: fv.predict(post, x).variance.sum()))
    memory = slope.lower(np.zeros((200_000, 2))).compile().memory_analysis().temp_size_in_bytes
    assert memory < 8 * 200_000 * len(X) / 2
    assert fv.predict(post, np.zeros((0, 2))).mean.shape == (0,)


def test_gradient_at_a_training_point(post):
    got = jax.jit(jax.grad(lambda x: fv.predict(post, x).mean[0]))(X[3])
    expected = differences(
        lambda x: oracles.posterior(PARAMS, X, Y, x[None], 0.01)[0][0], X[3], 1e-7
    )
    assert_close(got, expected, 1e-6)


def test_variance_and_the_slope_of_its_root_survive_rounding():
    x = np.linspace(0, 1, 50)
    post = fv.condition(PLAIN, UNIT, fv.Data(x, np.sin(x), noise_variance=1e-12))
    assert (fv.predict(post, x).variance >= 0).all()
    assert np.isfinite(jax.jit(jax.grad(lambda x: fv.predict(post, x).std.sum()))(x)).all()


def test_repeated_inputs():
    post = fv.condition(PLAIN, UNIT, fv.Data([1, 1, 1, 1], [1, 2, 3, 4], noise_variance=0.1))
    np.testing.assert_allclose(np.ravel(fv.predict(post, 1)), [2.439024, 0.024390], atol=1e-6)
    assert post.jitter < 1e-18
    for x in ([1, 1, 1, 1], [30, 30 + 1e-8, 30, 30]):
        post = fv.condition(PLAIN, UNIT, fv.Data(x, [1, 2, 3, 4]))
        assert post.jitter == pytest.approx(1e-11)
        assert fv.predict(post, x[0]).mean == pytest.approx(2.5, abs=1e-3)


def test_one_point_and_the_noise_far_away():
    post = fv.condition(PLAIN, UNIT, fv.Data([0], [2], noise_variance=0.1))
    np.testing.assert_allclose(np.ravel(fv.predict(post, 0)), [1.818182, 0.090909], atol=1e-6)
    assert fv.predict(post, 100, noise_variance=0.25).variance == pytest.approx(1.25)
    with pytest.raises(ValueError, match="noise_variance="):
        fv.predict(post, 100, with_noise=True)


def test_shapes_of_new_points(post):
    assert_close(fv.predict(post, NEW[0]).mean, fv.predict(post, NEW).mean[:1])
    for shape in ((5, 1), (5, 3), (4,)):
        with pytest.raises(ValueError, match=r"x_new has shape .* shape \(25, 2\)"):
            fv.predict(post, np.ones(shape))
    with pytest.raises(ValueError, match="x_new is NaN or infinite in row 1"):
        fv.predict(post, [[0, 0], [0, np.nan]])


def test_columns_are_matched_by_name():
    post = fv.condition(MODEL, PARAMS, fv.Data(pd.DataFrame(X, columns=["a", "b"]), Y))
    swapped = pd.DataFrame(NEW[:, ::-1], columns=["b", "a"])
    assert_close(fv.predict(post, swapped).mean, oracles.posterior(PARAMS, X, Y, NEW)[0])
    with pytest.raises(ValueError, match="has the columns"):
        fv.predict(post, swapped.rename(columns={"a": "c"}))


def test_nearby_sizes_and_new_values_compile_nothing():
    def use(size, variance):
        model = fv.Model(kernel=fv.kernels.Sum(a=fv.kernels.matern32))
        data = fv.Data(*oracles.problem(size))
        found = fv.fit(model, data, params={"a": {"variance": variance}})
        fv.predict(fv.condition(model, found.params, data), data.x)

    use(20, 1.0)
    with compilations() as compiled:
        for size in range(21, 26):
            use(size, size // 10)
    assert compiled == []


def test_float32_stays_finite_and_close():
    x = np.linspace(0, 1, 200)
    with jax.enable_x64(False):
        data = fv.Data(x, np.sin(x), noise_variance=1e-8, dtype=jnp.float32)
        mean = fv.predict(fv.condition(PLAIN, UNIT, data), x).mean
    assert mean.dtype == np.float32
    assert_close(mean, np.sin(x), 5e-3)


def test_a_few_points_and_many_agree_with_numpy_on_large_data():
    (x, y), new = oracles.problem(950), oracles.problem(20, seed=1)[0]
    post, (mean, matrix) = (
        fv.condition(fv.Model(), PARAMS, fv.Data(x, y)),
        oracles.posterior(PARAMS, x, y, new),
    )
    for count in (3, 20):
        got = fv.predict(post, new[:count])
        assert_close(got.mean, mean[:count])
        assert_close(got.variance, matrix.diagonal()[:count])
