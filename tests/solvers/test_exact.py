import re

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import PARAMS, assert_close, differences, flat
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import fvgp_jax as fv

X, Y = oracles.problem()
MODEL = fv.Model()


@pytest.mark.parametrize("size", [25, 100, 170, 930])  # one to four strips
def test_value_and_gradient_match_sklearn(size):
    x, y = oracles.problem(size)
    kernel = 1.3 * sk.Matern(PARAMS["lengthscale"], nu=1.5) + sk.WhiteKernel(0.05)
    oracle = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(x, y - 0.2)
    expected, log_slopes = oracle.log_marginal_likelihood(kernel.theta, eval_gradient=True)
    call = jax.jit(jax.value_and_grad(lambda p: fv.log_likelihood(MODEL, p, fv.Data(x, y))))
    value, slopes = call(PARAMS)
    assert_close(value, expected)
    got = np.r_[slopes["variance"], slopes["lengthscale"], slopes["noise_variance"]]
    np.testing.assert_allclose(got, log_slopes / np.exp(kernel.theta), rtol=1e-8)
    assert_close(slopes["mean"], oracle.alpha_.sum())


def test_derivatives_in_the_data_in_both_modes():
    x = np.r_[X[:6], X[:1]]  # with a repeated input
    at = (PARAMS, x, Y[:7], np.linspace(0.01, 0.1, 7))

    def ours(args):
        params, x, y, known = args
        return fv.log_likelihood(MODEL, params, fv.Data(x, y, noise_variance=known))

    expected = differences(lambda args: oracles.log_likelihood(*args), at, 1e-5)
    for mode in (jax.grad, jax.jacfwd):
        assert_close(flat(jax.jit(mode(ours))(at)), expected, 1e-7)


@pytest.mark.parametrize("size", [12, 90, 420])  # one strip, two, and one factorisation of three
def test_hessian(size):
    x, y = oracles.problem(size)
    x[1] = x[0]

    def value(t):
        params = {"variance": t[0], "lengthscale": t[1:3], "noise_variance": t[3], "mean": t[4]}
        return fv.log_likelihood(MODEL, params, fv.Data(x, y, valid=np.arange(size) != 5))

    at = jnp.array([1.3, 0.4, 0.7, 0.05, 0.2])
    assert_close(jax.jit(jax.hessian(value))(at), differences(jax.jit(jax.grad(value)), at), 1e-7)


def test_values_that_the_kernel_closes_over():
    def value(scale, column):
        def kernel(x1, x2, params):
            return fv.kernels.matern32(
                x1[:, column, None] * scale, x2[:, column, None] * scale, params
            )

        params = PARAMS | {"lengthscale": 1.0}
        return fv.log_likelihood(fv.Model(kernel=kernel), params, fv.Data(X, Y))

    def expected(scale, column):
        return oracles.log_likelihood(PARAMS | {"lengthscale": 1 / scale}, X[:, [column]], Y)

    slopes = jax.vmap(jax.grad(jax.jit(value)))(jnp.array([2.0, 3.0]), jnp.array([0, 1]))
    assert_close(slopes, [differences(lambda s, c=c: expected(s, c), c + 2.0)[0] for c in (0, 1)])
    bend = differences(lambda s: differences(lambda t: expected(t, 0), s, 1e-2)[0], 2.0, 1e-2)[0]
    assert_close(jax.jit(jax.hessian(value))(2.0, 0), bend, 1e-6)


def test_a_mask_gives_the_shorter_data_whatever_it_hides():
    valid = np.arange(25) % 4 != 0
    x, y = np.where(valid[:, None], X, np.inf), np.where(valid, Y, np.nan)
    masked = fv.Data(x, y, noise_variance=np.where(valid, 0.01, -1), valid=valid)
    short = fv.Data(X[valid], Y[valid], noise_variance=0.01)
    call = jax.jit(jax.value_and_grad(lambda p, d: fv.log_likelihood(MODEL, p, d)))
    assert_close(flat(call(PARAMS, masked)), flat(call(PARAMS, short)), 1e-12)
    model = fv.Model(kernel=fv.kernels.quasi_periodic, mean=fv.means.linear)
    assert_close(flat(fv.init_params(model, masked)), flat(fv.init_params(model, short)), 1e-12)


def test_means_noise_functions_and_features():
    model = fv.Model(
        mean=fv.means.linear,
        noise=lambda x, p: (p["noise_variance"] * (1 + x[:, 0]))[:, None],
        features=lambda x, p: jnp.sin(p["rate"] * x),
    )
    params = PARAMS | {"slope": [1, -2], "rate": 2}
    got = fv.log_likelihood(model, params, fv.Data(X, Y, noise_variance=0.02))
    known = 0.02 + 0.05 * X[:, 0]
    assert_close(got, oracles.log_likelihood(PARAMS, np.sin(2 * X), Y - X @ [1, -2], known))


FAILURES = [
    ({"noise_variance": -0.01}, "noise is negative"),
    ({"variance": -1e-3}, "variance is negative"),
    ({"lengthscale": np.zeros(2)}, "NaN or infinite"),
    ({"mean": np.nan}, r"params\['mean'\] is nan"),
]


def test_failure_is_data_under_a_transform():
    batch = jax.tree.map(lambda *a: np.array(a), PARAMS, *(PARAMS | bad for bad, _ in FAILURES))
    call = jax.value_and_grad(lambda p: fv.log_likelihood(MODEL, p, fv.Data(X, Y)))
    values, slopes = jax.jit(jax.vmap(call))(batch)
    assert_close(values[0], oracles.log_likelihood(PARAMS, X, Y))
    np.testing.assert_array_equal(values[1:], -np.inf)
    np.testing.assert_array_equal(flat(jax.tree.map(lambda a: a[1:], slopes)), 0)


@pytest.mark.parametrize("function", [fv.log_likelihood, fv.condition])
@pytest.mark.parametrize("bad, message", FAILURES)
def test_failure_is_an_exception_outside_one(function, bad, message):
    with pytest.raises(ValueError, match=message):
        function(MODEL, PARAMS | bad, fv.Data(X, Y))


@pytest.mark.parametrize(
    "model, params, error, message",
    [
        (
            MODEL,
            {"variance": 1.0, "mean": 0, "noise_variance": 1},
            ValueError,
            "reads 'lengthscale'",
        ),
        (MODEL, np.ones(4), TypeError, "params is not a dict"),
        (fv.Model(kernel=lambda a, b, p: a[:, 0]), PARAMS, ValueError, "kernel returned shape"),
        (fv.Model(mean=lambda x, p: x), PARAMS, ValueError, "mean returned shape"),
        (fv.Model(mean=lambda x, p: Y), PARAMS, ValueError, "mean gives a row other values"),
        (fv.Model(mean=lambda x, p: np.sin(x)), PARAMS, TypeError, "written in jax.numpy"),
        (fv.Model(kernel=fv.kernels.distance), 1.0, TypeError, "params is not a dict"),
        (
            fv.Model(kernel=lambda a, b, p: 1 + fv.kernels.distance(a, b)),
            PARAMS,
            np.linalg.LinAlgError,
            "not positive",
        ),
        (fv.Model(solver=fv.Exact(max_points=24)), PARAMS, ValueError, "stops at 24"),
    ],
)
def test_faulty_models_are_named(model, params, error, message):
    with pytest.raises(error, match=message):
        fv.log_likelihood(model, params, fv.Data(X, Y))


def test_gradient_memory_does_not_grow_with_the_dimension():
    size = 2000
    data = fv.Data(*oracles.problem(size, dimension=100))
    call = jax.jit(jax.grad(lambda p, d: fv.log_likelihood(MODEL, p, d)))
    compiled = call.lower(PARAMS | {"lengthscale": np.ones(100)}, data).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 6 * 8 * size**2


def test_float32_keeps_its_digits_on_an_accelerator():
    """There, products are rounded to fewer bits unless they ask for full precision."""
    x, y = oracles.problem(400)
    single = fv.Data(x, y, dtype=np.float32)

    def slope(data, new):
        post = fv.condition(MODEL, fv.fit(MODEL, data).params, data)
        return jax.grad(lambda new: fv.covariance(post, new).sum())(new)

    program = jax.jit(slope).lower(single, single.x[:9]).as_text()
    products = re.findall(r"dot_general .*: \(tensor<\d+x\d+x\w+>, tensor<\d+x\d+x", program)
    assert len(products) > 5 and all("HIGHEST" in product for product in products)
    found = jax.device_get(fv.fit(MODEL, single).params)
    best = fv.fit(MODEL, fv.Data(x, y)).log_likelihood
    assert oracles.log_likelihood(jax.tree.map(np.float64, found), x, y) > best - 0.5
