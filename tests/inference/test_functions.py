import jax
import numpy as np
import oracles
import pytest
from oracles import PARAMS, assert_close, differences

import fvgp_jax as fv
from fvgp_jax import kernels as k
from fvgp_jax.kernels.random_features import random_features

X, Y = oracles.problem(8)
NEW, KEY = oracles.problem(4, seed=1)[0], jax.random.key(0)
BASIC = PARAMS | {"alpha": 0.8, "period": 0.7, "decay": 1.1}


@pytest.mark.parametrize(
    "kernel, params",
    [
        (k.exponential, BASIC),
        (k.oscillator, {"variance": 1.3, "period": np.array([2.0, 5.0]), "quality": 0.8}),
        (k.rational_quadratic, BASIC),
        (k.Anisotropic(k.matern), BASIC | {"smoothness": 0.8, "tilt": 1.2}),
        (k.OnSphere(k.squared_exponential, 0, 1), BASIC | {"lengthscale": 60.0}),
        (
            k.Sum(a=k.quasi_periodic, b=k.Product(c=k.matern52, d=k.linear)),
            {"a": BASIC, "b": {"c": BASIC, "d": BASIC}},
        ),
        (
            k.Coregional(2, k.NonStationary(k.OnColumns(k.squared_exponential, 0), 1)),
            BASIC
            | {"lengthscale": 0.3, "mixing": [[1.0], [-0.5]], "own_variance": [0.2, 0.6]}
            | {"centres": np.zeros((1, 1)), "weights": [1.0], "width": 0.5},
        ),
    ],
)
def test_random_features_average_to_the_kernel(kernel, params):
    x = np.c_[NEW[:, 0], [0, 1, 1, 0]] if isinstance(kernel, k.Coregional) else NEW
    params = jax.tree.map(np.asarray, params, is_leaf=lambda node: isinstance(node, list))
    features = jax.jit(lambda key: random_features(kernel, key, params, x, 100_000))(KEY)
    assert_close(features @ features.T / 100_000, kernel(x, x, params), 0.02)


@pytest.mark.parametrize("options", [{"frequencies": 64}, {"anchors": NEW}])
def test_draws_have_the_posteriors_moments(options):
    post = fv.condition(fv.Model(), PARAMS, fv.Data(X, Y))
    draw = jax.jit(jax.vmap(lambda key: fv.sample_function(key, post, **options)(NEW)))
    values = np.asarray(draw(jax.random.split(KEY, 10_000)))
    mean, covariance = oracles.posterior(PARAMS, X, Y, NEW)
    assert np.abs((values.mean(axis=0) - mean) / np.diag(covariance) ** 0.5).max() < 0.035
    assert_close(np.cov(values.T), covariance, 0.05)


def test_a_draw_is_one_differentiable_function():
    post = fv.condition(fv.Model(kernel=k.squared_exponential), PARAMS, fv.Data(X, Y))
    draw = fv.sample_function(KEY, post)
    assert_close(draw(np.r_[X, NEW])[8:], draw(NEW), 1e-12)
    assert_close(
        jax.jit(jax.grad(lambda x: draw(x)[0]))(NEW[0]), differences(lambda x: draw(x)[0], NEW[0])
    )
    with pytest.raises(NotImplementedError, match="anchors="):
        fv.sample_function(KEY, fv.condition(fv.Model(kernel=k.compact), PARAMS, fv.Data(X, Y)))
