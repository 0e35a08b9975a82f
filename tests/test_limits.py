"""A call that would exhaust the memory is refused at once, with advice that it can follow."""

import functools
import re

import jax
import numpy as np
import oracles
import pytest
from oracles import PARAMS, assert_close, compilations

import fvgp_jax as fv
from fvgp_jax.ggmp import GGMP, hyperparameters
from fvgp_jax.gp import GP

X, Y = oracles.problem(12)
MANY, VALUES = oracles.problem(60_000)
KEY, MODEL, DATA, H = jax.random.key(0), fv.Model(), fv.Data(X, Y), np.ones(3)
LARGE = fv.Data(MANY[:15_001], VALUES[:15_001])
NETWORK = {"model": fv.Model(mean=lambda x, p: p["w"][0]), "params": {"w": np.ones(50_000)}}
DIST = fv.Mixture(np.ones((99, 1)), np.zeros((99, 1)), np.ones((99, 1)))


def ggmp(size, **options):
    hps = hyperparameters([1], [[0, 1]], [[1, 1, 1, 0]], [[[0, 1]] * 4])
    model = GGMP(MANY[:size], [([0, 1], [1, 1])] * size, hps_obj=hps, likelihood_terms=1, **options)
    return model.initLikelihoods([VALUES[:size]])


CALLS = [
    (lambda post, gp: fv.covariance(post, MANY), "predict gives the variances"),
    (lambda post, gp: fv.information_gain(post, MANY), "15,000 points"),
    (lambda post, gp: fv.sample(KEY, post, MANY, 1), "sample_function.* predict"),
    (lambda post, gp: fv.sample(KEY, post, X, 10**9), "fewer at a time"),
    (lambda post, gp: fv.sample_function(KEY, post, anchors=MANY), "anchors: use fewer"),
    (lambda post, gp: fv.sample_function(KEY, post, frequencies=10**8), "Use fewer"),
    (lambda post, gp: fv.append(post, fv.Data(MANY, VALUES)), "Vecchia"),
    (lambda post, gp: gp.posterior_covariance(MANY), "variance_only=True"),
    (lambda post, gp: gp.posterior_covariance_grad(MANY, 0), "without a direction"),
    (lambda post, gp: gp.shannon_information_gain(MANY), "shannon_information_gain_vec"),
    (lambda post, gp: gp.gp_entropy(MANY), "60,012 points"),
    (lambda post, gp: gp.update_gp_data(MANY, VALUES), r"solver=Exact\(max_points=60000"),
    (lambda *_: fv.fit(MODEL, fv.Data(MANY[:30_001], VALUES[:30_001])), "stops at 30,000"),
    (lambda *_: jax.jit(fv.fit, static_argnums=0)(MODEL, LARGE), "stops at 15,000"),
    (lambda *_: fv.sample_params(KEY, MODEL, LARGE), "stops at 15,000"),
    (lambda *_: fv.fit_many(MODEL, [LARGE]), "stops at 15,000"),
    (lambda *_: ggmp(14_000), "gp_init_kwargs"),
    (
        lambda *_: fv.fit_mixture(
            fv.Stations.from_samples(MANY[:14_000], VALUES[:14_000]), 1, model=MODEL
        ),
        "Vecchia",
    ),
    (lambda *_: fv.fit_mixture(fv.Stations.from_samples(X, Y), 10**6), "components"),
    (lambda *_: fv.fit(fv.Model(solver=fv.Vecchia(20_000)), fv.Data(MANY, VALUES)), "fewer neigh"),
    (lambda *_: fv.fit(MODEL, DATA, starts=10**9), "Use fewer"),
    (lambda *_: fv.fit_global(KEY, MODEL, DATA, population=10**9), "a smaller one"),
    (lambda *_: fv.find_optima(KEY, MODEL, DATA, walkers=10**8), "fewer walkers"),
    (lambda *_: fv.sample_params(KEY, MODEL, DATA, draws=10**9), "Make fewer"),
    (lambda *_: fv.sample_params(KEY, data=DATA, **NETWORK), "freeze some"),
    (lambda *_: fv.kernels.check_kernel(fv.kernels.matern32, PARAMS, MANY), "a few dozen"),
    (lambda *_: DIST.sample(KEY, 10**8), "fewer at a time"),
    (lambda *_: DIST.cdf(np.broadcast_to(0.0, (2 * 10**7, 1))), "fewer"),
]


@pytest.mark.parametrize("call, advice", CALLS)
def test_refused_before_any_work(call, advice):
    post, gp = fv.condition(MODEL, PARAMS, DATA), GP(2, X, Y, H)
    with compilations() as compiled, pytest.raises(ValueError, match=advice):
        call(post, gp)
    assert not [name for name in compiled if re.search("cov|draw|gradient|condition|sample", name)]


def test_the_advice_can_be_followed():
    with pytest.raises(ValueError, match=r"Exact\(max_points=12\)"):
        GP(2, X, Y, H, solver=fv.Exact(11))
    assert GP(2, X, Y, H, solver=fv.Exact(12)).point_number == 12
    assert GP(2, X, Y, H).posterior_covariance(MANY, variance_only=True)["v(x)"].shape == (60_000,)
    with pytest.raises(ValueError, match="gp_init_kwargs") as refusal:
        ggmp(12_000)
    enough = fv.Exact(int(re.search(r"max_points=(\d+)", str(refusal.value))[1]))
    assert ggmp(12_000, gp_init_kwargs={"solver": enough})[0].dim == 12_000
    assert GP(2, MANY, VALUES, H, solver=fv.Vecchia()).point_number == 60_000
    assert ggmp(14_000, gp_init_kwargs={"solver": fv.Vecchia()})[0].dim == 14_000


def working_memory(function, *args):
    sizes = jax.jit(function).lower(*args).compile().memory_analysis()
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes


def test_memory_grows_no_faster_than_the_job():
    post = fv.condition(MODEL, PARAMS, DATA)
    assert working_memory(fv.covariance, post, MANY[:15_000]) < 2.1 * 8 * 15_000**2
    wide = fv.Data(*oracles.problem(200, dimension=2000))
    condition = functools.partial(fv.condition, fv.Model(solver=fv.Vecchia()))
    assert working_memory(condition, PARAMS | {"lengthscale": 9.0}, wide) < 1e8
    blend = fv.Mixture(np.full((10**5, 10), 0.1), *np.ones((2, 10**5, 10)), lower=0.0)
    assert working_memory(fv.Mixture.crps, blend, np.ones(10**5)) < 2e8


def test_a_covariance_too_large_to_pad_is_right():
    got = fv.covariance(fv.condition(MODEL, PARAMS, DATA), MANY[:4001])
    assert_close(got[-3:, -3:], oracles.posterior(PARAMS, X, Y, MANY[3998:4001])[1])


def test_a_kernel_whose_gradient_is_too_large_is_refused_below_the_limit_on_points():
    model = fv.Model(fv.kernels.Sum(**dict.fromkeys("abc", fv.kernels.matern52)), solver=fv.Exact())
    refusal = pytest.raises(ValueError, match="gradient of this model would need .*Vecchia")
    with jax.default_device(jax.devices("cpu")[0]), refusal:  # a GPU plans less memory
        fv.sample_params(KEY, model, fv.Data(MANY[:15_000, 0], VALUES[:15_000]))
