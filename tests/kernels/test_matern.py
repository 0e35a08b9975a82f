"""The Matérn kernel of any smoothness, against SciPy's Bessel function."""

import jax
import numpy as np
import oracles
import pytest
from oracles import assert_close, differences
from scipy.special import gammaln, kve
from sklearn.gaussian_process.kernels import Matern

import fvgp_jax as fv
from fvgp_jax import kernels as k
from fvgp_jax.kernels import profiles

RNG = np.random.default_rng(0)
ORDERS = [0.01, 0.5, 1 - 1e-9, 1.0, 2.0, 99.0, *np.exp(RNG.uniform(np.log(0.02), np.log(60), 30))]
X = oracles.problem(30)[0]


def bessel(r, order, lowered=0):
    """The correlation; with `lowered`, the same with K of a lower order."""
    z = np.sqrt(2 * order) * r
    scaled = np.log(kve(order - lowered, z))
    return 2 * np.exp(order * np.log(z / 2) + scaled - z - gammaln(order))


def test_values_and_slopes_match_scipy():
    compiled = jax.jit(jax.vmap(jax.value_and_grad(profiles.matern, (0, 1)), (0, None)))
    for order in ORDERS:
        r = np.geomspace(1e-9 if order < 20 else 0.02, 12, 500)  # where SciPy does not overflow
        value, (in_square, in_order) = compiled(r**2, order)
        np.testing.assert_allclose(value, bessel(r, order), rtol=1e-11)
        np.testing.assert_allclose(profiles.matern(r**2, order), bessel(r, order), rtol=1e-11)
        expected = -bessel(r, order, lowered=1) * np.sqrt(order / 2) / r
        np.testing.assert_allclose(in_square, expected, rtol=1e-11)
        near = [bessel(r, order * (1 + 1e-3 * i)) for i in (-2, -1, 1, 2)]
        expected = np.dot([1, -8, 8, -1], near) / (12e-3 * order)
        np.testing.assert_allclose(in_order, expected, rtol=0, atol=1e-9)


def test_second_derivatives_match_differences():
    hessian = jax.jit(jax.hessian(lambda at: profiles.matern(at[0], at[1])))
    for at in np.array([[0.3, 0.4], [1.2, 1.0], [0.5, 2.0], [2.0, 7.3]]):
        slopes = lambda at: differences(lambda a: bessel(a[0] ** 0.5, a[1]), at, 1e-3)  # noqa: E731
        assert_close(hessian(at), differences(slopes, at, 1e-3), 1e-6)


@pytest.mark.parametrize(
    "order, kernel", [(0.5, k.exponential), (1.5, k.matern32), (2.5, k.matern52)]
)
def test_half_integers_give_the_closed_forms(order, kernel):
    params = oracles.PARAMS | {"smoothness": order}
    assert_close(k.matern(X, X, params), kernel(X, X, params), 1e-12)


def test_the_ends_of_the_range_of_distances():
    compiled = jax.jit(jax.value_and_grad(profiles.matern, (0, 1)))
    for order in (0.05, 1.0, 1.5, 4.0):
        slope = -order / (2 * order - 2) if order > 1 else 0  # a cusp gets 0
        assert oracles.flat(compiled(0.0, order)) == pytest.approx([1, slope, 0], rel=1e-12)
        assert compiled(1e-30, order)[0] == 1
        assert not oracles.flat(compiled(1e300, order)).any()
    assert np.isnan(compiled(np.nan, 1.5)[0])
    r = np.linspace(0.01, 6, 50)
    single = jax.jit(profiles.matern)(np.float32(r**2), np.float32(0.8))
    assert single.dtype == np.float32
    assert_close(single, bessel(r, 0.8), 1e-5)


@pytest.mark.parametrize("order", [0.0, -1.0, 101.0, np.nan, np.ones(2)])
def test_a_smoothness_out_of_range_is_refused(order):
    with pytest.raises(ValueError, match="smoothness must be one number above 0"):
        k.matern(X, X, oracles.PARAMS | {"smoothness": order})
    if np.ndim(order) == 0:
        assert np.isnan(jax.jit(profiles.matern)(np.array([0.0, 1.0, 1e9]), order)).all()


def test_fit_finds_the_smoothness():
    x = np.sort(RNG.uniform(0, 10, 300))[:, None]
    for order in (0.3, 1.0, 2.7):
        y = np.linalg.cholesky(Matern(nu=order)(x) + 1e-8 * np.eye(300)) @ RNG.normal(size=300)
        found = fv.fit(fv.Model(k.matern), fv.Data(x, y))
        assert found.converged
        assert found.params["smoothness"] == pytest.approx(order, rel=0.25)
