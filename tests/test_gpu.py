"""What only a GPU can show. All other tests run on it too, when JAX finds one."""

import jax
import numpy as np
import oracles
import pytest
from oracles import PARAMS, assert_close, differences

import fvgp_jax as fv
from fvgp_jax.ggmp import GGMP, hyperparameters
from fvgp_jax.gp import GP

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")

(X, Y), NEW = oracles.problem(60), oracles.problem(4, seed=1)[0]
H, BOX = np.array([1.3, 0.4, 0.7]), np.array([[0.05, 20]] * 3)


def numpy_kernel(x1, x2, h):
    return oracles.matern32(x1, x2, {"variance": h[0], "lengthscale": h[1:]})


def traceable_kernel(x1, x2, h, gp):
    return gp.default_kernel(x1, x2, h)


@pytest.mark.parametrize("kernel", [None, numpy_kernel, traceable_kernel])
def test_the_class(kernel):
    def expected(t=0.0):
        return oracles.posterior(PARAMS | {"mean": Y.mean()}, X, Y, NEW + [[t, 0]])

    gp = GP(2, X[:58], Y[:58], H, 0.05, "gpu", kernel, use_inv=True)
    gp.update_gp_data(X[58:], Y[58:], 0.05, append=True)
    assert gp._posterior().state.weights.device.platform == "gpu"
    assert_close(gp.posterior_mean(NEW)["f(x)"], expected()[0])
    assert_close(gp.posterior_covariance(NEW)["S"], expected()[1])
    assert_close(gp.prior_covariance, oracles.noisy_covariance(PARAMS, X))
    slope = differences(lambda t: expected(t)[0], 0.0)[0]
    assert_close(gp.posterior_mean_grad(NEW, 0)["df/dx"], slope, 1e-7)
    on_cpu = GP(2, X, Y, H, 0.05)
    assert_close(gp.train(BOX, method="local"), on_cpu.train(BOX, method="local"), 1e-3)


def test_a_ggmp():
    def means(**options):
        hps = hyperparameters([0.5] * 2, [[0, 1]] * 2, [[*H, 0]] * 2, [[*BOX, [-5, 5]]] * 2)
        model = GGMP(X, [([0, 1], [1, 1])] * 60, hps_obj=hps, likelihood_terms=2, **options)
        model.initLikelihoods([Y, Y**2], [np.full(60, 0.2)] * 2)
        model.initGPs()
        model.train()
        return model.posterior_mean(NEW)

    assert_close(means(gp_device_ids="auto"), means(), 1e-3)


def test_data_on_the_cpu_stays_there():
    cpu = jax.devices("cpu")[0]
    data = fv.Data(*jax.device_put((X, Y), cpu))
    got = fv.predict(fv.condition(fv.Model(), fv.fit(fv.Model(), data).params, data), NEW)
    assert got.mean.device == cpu


def test_a_float32_mixture_is_close():
    def median(dtype):
        stations = fv.Stations.from_samples(*oracles.problem(300), dtype=dtype)
        return fv.predict_mixture(fv.fit_mixture(stations, 1), NEW).quantile(0.5)

    assert_close(median(np.float32), median(np.float64), 1e-2)
