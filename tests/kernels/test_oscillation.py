import jax
import numpy as np
import pytest
from oracles import assert_close, differences, flat
from scipy.linalg import expm

import fvgp_jax as fv
from fvgp_jax.kernels import matern32, oscillator
from fvgp_jax.kernels.markov import wave

LAGS = np.array([0, 1e-6, 0.03, 0.4, 1.7, 9, 4000])[:, None]


def released(params):
    """The position of an oscillator that starts at rest, from its equation of motion."""
    drift = 2 * np.pi / params["period"] * np.array([[0, 1], [-1, -1 / params["quality"]]])
    return params["variance"] * np.array([expm(drift * lag)[0, 0] for lag in LAGS])


@jax.jit
def with_slopes(params):
    def column(params):
        return oscillator(LAGS, LAGS[:1], params)[:, 0]

    return column(params), jax.jacfwd(column)(params)


@pytest.mark.parametrize("quality", [0.1, 0.499, 0.5, 0.5 + 1e-12, 0.6, 30.0])
def test_it_solves_the_equation_of_motion_at_any_damping(quality):
    params = {"period": 2.5, "quality": quality, "variance": 1.7}
    values, slopes = with_slopes(params)
    assert_close(values, released(params), 1e-13)
    assert_close(flat(slopes), differences(released, params).ravel())


def test_critical_damping_is_matern32():
    params = {"variance": 1.7, "period": 2.5, "quality": 0.5, "lengthscale": 3**0.5 * 1.25 / np.pi}
    assert_close(oscillator(LAGS, LAGS, params), matern32(LAGS, LAGS, params), 1e-13)


def test_a_fit_finds_the_period_and_the_quality():
    rng, true = np.random.default_rng(0), {"variance": 4.0, "period": 3e4, "quality": 10.0}
    x = 1.7e9 + rng.uniform(0, 1e6, (200, 1))
    y = rng.multivariate_normal(np.zeros(200), oscillator(x, x, true) + 0.1 * np.eye(200))
    found = fv.fit(fv.Model(oscillator), fv.Data(x, y)).params
    assert abs(found["period"][0] / 3e4 - 1) < 0.05 and 4 < found["quality"][0] < 25


def test_the_wave_is_exact_to_rounding():
    angle = np.r_[np.linspace(-7, 7, 1001), np.pi]
    assert_close(flat(wave(angle)), np.r_[np.cos(angle) - 1, np.sin(angle)], 2e-15)
    np.testing.assert_allclose(wave(np.array(1e-9)), (-5e-19, 1e-9), rtol=1e-15)
