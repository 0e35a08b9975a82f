"""The eager path on a CPU, of tiles and LAPACK, against the compiled one."""

import operator
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
import threadpoolctl
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import PARAMS, assert_close, compilations, differences, flat

import fvgp_jax as fv
from fvgp_jax.gp import GP
from fvgp_jax.inference import problem
from fvgp_jax.inference.gradients import gradient_of
from fvgp_jax.model.prior import Prior
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.solvers import lapack, triangular

MODEL = fv.Model(
    fv.kernels.matern52,
    lambda x, p: p["mean"] * jnp.cos(x[:, 0]),
    lambda x, p: p["noise_variance"] * (1 + x[:, 1]),
    lambda x, p: jnp.sin(p["rate"] * x),
)
LARGEST = 530  # five tiles, and two blocks of rows

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the path of a CPU")


def answers(params, data, more, new):
    post = fv.append(fv.condition(MODEL, params, data), more)
    return {
        "likelihood": fv.log_likelihood(MODEL, params, data),
        "appended": post.log_likelihood,
        "prediction": fv.predict(post, new, with_noise=True),
        "covariance": fv.covariance(post, new[:5]),
        "draws": fv.sample(jax.random.key(0), post, new[:5], 2),
        "left out": [part[:1] for part in fv.leave_one_out(post)],
    }


compiled_answers = jax.jit(answers)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**16), st.sampled_from([1, 2, 97, 128, 129, 256, 300, 513, LARGEST]))
def test_both_paths_agree(seed, size):
    """The compiled one sees the same rows followed by masked ones, so it compiles once."""
    rng, (x, y) = np.random.default_rng(seed), oracles.problem(size + 3, seed)
    params = jax.tree.map(lambda a: np.asarray(a * rng.lognormal()), PARAMS | {"rate": 1.0})
    valid = (rng.uniform(size=size) < rng.choice([0.7, 1])) | (np.arange(size) == 0)
    data = fv.Data(x[3:], y[3:], noise_variance=rng.uniform(0, 0.1, size), valid=valid)
    rest = fv.Data(x[:3], y[:3]), oracles.problem(140, seed + 1)[0]
    expected = compiled_answers(params, data.padded(LARGEST), *rest)
    for name, got in answers(params, data, *rest).items():
        assert_close(flat(got), flat(expected[name]), 1e-9)
    slopes = gradient_of(Prior(MODEL, params), data.padded(LARGEST))
    assert_close(flat(gradient_of(Tiled(MODEL, params), data)), flat(slopes), 1e-9)


@pytest.mark.parametrize("noise, tolerance", [(0.05, 1e-10), (0.0, 1e-3)])
def test_large_tiles_and_many_points_against_numpy(noise, tolerance):
    """Without noise only the floor keeps the matrix regular, so rounding grows 10¹¹ times."""
    (x, y), new = oracles.problem(800, noise=noise), oracles.problem(1100, seed=1)[0]
    params, model = jax.tree.map(np.asarray, PARAMS | {"noise_variance": noise}), fv.Model()
    floor = 1.3e-11 * (noise == 0)
    mean, covariance = oracles.posterior(params, x, y, new, floor)
    got = fv.predict(fv.condition(model, params, fv.Data(x, y)), new)
    assert_close(got.mean, mean, 1e-9)
    np.testing.assert_allclose(got.variance, covariance.diagonal(), rtol=max(tolerance, 1e-9))
    inverse = np.linalg.inv(oracles.noisy_covariance(params, x, floor))
    weights = inverse @ (y - 0.2)
    slope = np.vdot(np.outer(weights, weights) - inverse, oracles.matern32(x, x, params)) / 2.6
    assert_close(gradient_of(Tiled(model, params), fv.Data(x, y))[1][-1], slope, tolerance)


def test_new_sizes_compile_nothing():
    def use(size):
        model, (x, y) = fv.Model(), oracles.problem(size)
        post = fv.condition(model, fv.fit(model, data := fv.Data(x, y)).params, data)
        fv.predict(post, x[:3]), fv.log_likelihood(model, PARAMS, data), fv.leave_one_out(post)
        fv.covariance(fv.append(post, fv.Data(x[:2], y[:2])), x[:3])
        gp = GP(2, x, y, [1, 1, 1])
        gp.train([[0.1, 10]] * 3, method="local", max_iter=2), gp.posterior_covariance(x[:3])

    use(40)
    with compilations() as compiled:
        for size in (33, 100, 300):
            use(size)
    assert compiled == []


def test_eager_calls_as_on_an_accelerator(monkeypatch):
    """There they are compiled, on padded data."""
    monkeypatch.setattr(problem, "on_cpu", lambda _: False)
    (x, y), new = oracles.problem(34), oracles.problem(3, seed=1)[0]
    post = fv.condition(fv.Model(), PARAMS, fv.Data(x[:31], y[:31]))
    assert post.state.weights.shape == (32,)
    post, (mean, covariance) = (
        fv.append(post, fv.Data(x[31:], y[31:])),
        oracles.posterior(PARAMS, x, y, new),
    )
    assert_close(fv.predict(post, new).mean, mean)
    assert_close(fv.covariance(post, new), covariance)
    assert_close(post.log_likelihood, oracles.log_likelihood(PARAMS, x, y))


def test_a_gradient_holds_one_matrix():
    data = fv.Data(*oracles.problem(2000))
    fv.fit(fv.Model(), data, max_steps=1, tolerance=1e9)  # compiles
    tracemalloc.start()
    fv.fit(fv.Model(), data, max_steps=2, tolerance=1e9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 < peak / (8 * 2000**2) < 1.5


def test_the_threads_of_blas_are_left_as_they_were():
    with threadpoolctl.threadpool_limits(2):
        before = threadpoolctl.threadpool_info()
        fv.fit(fv.Model(), fv.Data(*oracles.problem(30)))
        assert threadpoolctl.threadpool_info() == before


@pytest.mark.parametrize("order", "CF")
def test_large_matrices_are_halved_without_a_change(order, monkeypatch):
    """Whole, OpenBLAS would crash on them. Here 20 rows stand for large."""
    monkeypatch.setattr(lapack, "LARGEST_SYMMETRIC", 20)
    monkeypatch.setattr(triangular, "MAX_POINTS", 20)
    less = np.random.default_rng(0).normal(size=(75, 7)).copy(order)
    matrix = oracles.noisy_covariance(PARAMS, oracles.problem(75)[0])
    upper = triangular.cholesky(matrix + less @ less.T, less)
    assert_close(upper, np.linalg.cholesky(matrix).T)
    assert_close(jax.jit(triangular.cholesky)(matrix), upper)
    lapack.invert(upper)
    lapack.square(upper)
    assert_close(upper, np.triu(np.linalg.inv(matrix)))
    assert np.isnan(triangular.cholesky(matrix - np.diag(np.arange(75) == 3) * 9).diagonal()).any()


@pytest.mark.parametrize("when", [operator.is_, lambda a, b: len(a) == len(b)])
def test_a_jitter_in_a_users_kernel_lands_on_the_diagonal_alone(when):
    def kernel(a, b, params):
        return fv.kernels.matern32(a, b, params) + (1e-3 * jnp.eye(len(a)) if when(a, b) else 0)

    model, (x, y), new = fv.Model(kernel), oracles.problem(200), oracles.problem(128, seed=1)[0]
    data, value = fv.Data(x, y), oracles.log_likelihood(PARAMS, x, y, 1e-3)
    post = fv.append(
        fv.condition(model, PARAMS, fv.Data(x[:190], y[:190])), fv.Data(x[190:], y[190:])
    )
    assert_close(fv.predict(post, new).mean, oracles.posterior(PARAMS, x, y, new, 1e-3)[0])
    slopes = differences(lambda p: oracles.log_likelihood(p, x, y, 1e-3), PARAMS)
    for kind in (Tiled, Prior):
        got = gradient_of(kind(model, jax.tree.map(np.asarray, PARAMS)), data)
        assert_close(flat(got), np.r_[value, slopes], 1e-7)


def test_without_jit_and_with_other_layouts():
    x, y = oracles.problem(40)
    with jax.disable_jit():
        assert fv.fit(fv.Model(), fv.Data(x, y), tolerance=1.0).steps > 1
    post = jax.tree.map(
        lambda a: np.array(a, order="F"), fv.condition(fv.Model(), PARAMS, fv.Data(x, y))
    )
    assert_close(fv.covariance(post, x[:4]), oracles.posterior(PARAMS, x, y, x[:4])[1])
