import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import assert_close
from sklearn.gaussian_process import kernels as sk

import fvgp_jax as fv
from fvgp_jax import kernels as k
from fvgp_jax.kernels.base import BaseKernel

RNG = np.random.default_rng(0)
X1, X2, SCALES = RNG.normal(size=(7, 3)), RNG.normal(size=(4, 3)), np.array([0.5, 1.0, 2.0])
BASIC = {"variance": 1.7, "lengthscale": SCALES}
ROUGH = {"exponential", "compact"}
ALL = {name: kernel for name, kernel in vars(k).items() if isinstance(kernel, BaseKernel)} | {
    "cubic": k.Polynomial(3),
    "anisotropic": k.Anisotropic(k.matern52),
    "on_sphere": k.OnSphere(k.matern52, 2, 0),
    "non_stationary": k.NonStationary(k.matern52, bumps=3),
    "composed": k.Sum(
        a=k.OnColumns(k.matern32, [0, 2]), b=k.Product(c=k.linear, d=k.squared_exponential)
    ),
}


@pytest.mark.parametrize("name", sorted(ALL))
def test_conforms(name):
    x, y = oracles.problem(60, dimension=4)
    params = jax.device_get(fv.init_params(fv.Model(kernel=ALL[name]), fv.Data(x, y)))
    if "weights" in params:
        params["weights"] = np.array([0.5, -0.3, 1.0])
    if "tilt" in params:
        params["tilt"] = np.linspace(-1, 1, 6)
    k.check_kernel(ALL[name], params, x, smooth=name not in ROUGH)


def guarded_matern(x1, x2, params):
    r = k.distance(x1, x2)
    return (1 + r) * jnp.exp(-r)


@pytest.mark.parametrize(
    "kernel, rule",
    [
        (lambda a, b, p: k.formulas.periodic(k.distance(a, b), 1.0, 0.5), "positive semidefinite"),
        (lambda a, b, p: jnp.exp(-k.squared_distance(a, 2 * b)), "symmetric"),
        (lambda a, b, p: (a - a.mean(0)[None]) @ (b - b.mean(0)[None]).T, "two points alone"),
        (lambda a, b, p: jnp.exp(-jnp.sqrt(k.squared_distance(a, b))), "gradient"),
        (guarded_matern, "second derivative"),
    ],
)
def test_the_conformance_suite_catches_known_faults(kernel, rule):
    with pytest.raises(AssertionError, match=rule):
        k.check_kernel(kernel, {"unused": 1.0}, oracles.problem(40)[0])


@pytest.mark.parametrize(
    "kernel, oracle",
    [
        (k.squared_exponential, sk.RBF()),
        (k.exponential, sk.Matern(nu=0.5)),
        (k.matern32, sk.Matern(nu=1.5)),
        (k.matern52, sk.Matern(nu=2.5)),
        (k.rational_quadratic, sk.RationalQuadratic(alpha=2.5)),
        (k.linear, sk.DotProduct()),
        (k.Polynomial(3), sk.DotProduct() ** 3),
    ],
)
@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_values_match_sklearn(kernel, oracle, array):
    got = kernel(array(X1), array(X2), BASIC | {"alpha": 2.5})
    assert_close(got, 1.7 * oracle(X1 / SCALES, X2 / SCALES), 1e-12)


def test_periodic_kernels_are_products_over_columns():
    period = np.array([1.1, 2.3, 0.7])
    columns = [sk.ExpSineSquared(SCALES[d], period[d])(X1[:, [d]], X2[:, [d]]) for d in range(3)]
    params = BASIC | {"period": period, "decay": 3.0}
    expected = 1.7 * np.prod(columns, axis=0)
    assert_close(k.periodic(X1, X2, params), expected, 1e-12)
    assert_close(k.quasi_periodic(X1, X2, params), expected * sk.RBF(3.0)(X1, X2), 1e-12)


def test_compact_support_and_its_formula():
    r = np.array([0.3, 0.9])
    s = np.sqrt(1 - r**2)
    inner = (1 + 2 * r**2) * s + 3 * r**2 * np.log(r / (1 + s))
    x = 2 * np.r_[0, r, 1, 5][:, None]
    got = k.compact(x[:1], x, {"variance": 1.0, "lengthscale": 2.0})[0]
    np.testing.assert_allclose(got, [1, *inner, 0, 0], rtol=1e-10)


def test_composition_and_amplitude():
    kernel = k.Sum(a=k.OnColumns(k.matern32, 1), b=k.Product(c=k.linear, d=k.exponential))
    params = {"a": {"variance": 2.0, "lengthscale": 1.0}, "b": {"c": BASIC, "d": BASIC}}
    product = 1.7**2 * (sk.DotProduct() * sk.Matern(nu=0.5))(X1 / SCALES, X2 / SCALES)
    assert_close(kernel(X1, X2, params), 2 * sk.Matern()(X1[:, [1]], X2[:, [1]]) + product, 1e-12)
    assert hash(k.Sum(a=k.OnColumns(k.linear, [1]))) == hash(k.Sum(a=k.OnColumns(k.linear, 1)))
    assert k.Sum(a=k.linear) == k.Sum(a=k.Polynomial(1)) != k.Product(a=k.linear)

    bumps = BASIC | {"centres": X2[:2], "weights": np.array([0.5, -2.0]), "width": 1.5}
    g1, g2 = (1 + sk.RBF(1.5 / 2**0.5)(x, X2[:2]) @ bumps["weights"] for x in (X1, X2))
    expected = np.outer(g1, g2) * oracles.matern32(X1, X2, BASIC)
    assert_close(k.NonStationary(bumps=2)(X1, X2, bumps), expected, 1e-12)


@pytest.mark.parametrize(
    "kernel, expected", [(k.matern32, 3), (k.matern52, 5 / 3), (k.squared_exponential, 1)]
)
def test_mixed_derivative_where_points_coincide(kernel, expected):
    def entry(a, b):
        return kernel(a.reshape(1, 1), b.reshape(1, 1), {"variance": 1.0, "lengthscale": 1.0})[0, 0]

    mixed = jax.jit(jax.grad(jax.grad(entry, 0), 1))(jnp.array(0.3), jnp.array(0.3))
    assert mixed == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("dimension", [3, 40])
def test_distances_survive_an_offset(dimension):
    x = RNG.integers(0, 1024, (6, dimension)) / 1024
    expected = ((x[:, None] - x) ** 2).sum(axis=2) / 0.09
    assert_close(k.squared_distance(jnp.asarray(x + 2**31), x + 2**31, 0.3), expected, 1e-14)


def test_misfitting_shapes_are_refused():
    with pytest.raises(ValueError, match=r"lengthscale has shape \(2,\)"):
        k.matern32(X1, X2, BASIC | {"lengthscale": np.ones(2)})
    with pytest.raises(ValueError, match="do not all exist"):
        k.OnColumns(k.matern32, 3)(X1, X2, BASIC)
