"""Every method of `GP` against dense NumPy, with each kind of callback."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pandas as pd
import pytest
from oracles import assert_close, compilations, differences, run_python
from scipy import stats
from scipy.spatial.distance import cdist

from fvgp_jax import Vecchia
from fvgp_jax.gp import GP, fvGP
from fvgp_jax.kernels import matern32

X, Y = oracles.problem(20)
NEW = oracles.problem(3, seed=1)[0]
NOISE, H = np.linspace(0.02, 0.1, 20), np.array([1.3, 0.4, 0.7])
OTHER = np.array([0.1, -0.3, 0.5]), 0.2 * np.eye(3) + 0.05


def numpy_kernel(x1, x2, h, obj=None):
    return oracles.matern32(x1, x2, {"variance": h[0], "lengthscale": h[1:3]})


def numpy_mean(x, h, obj=None):
    return np.sin(h[1] * x[:, 0]) + x[:, 1]  # shares a hyperparameter with the kernel


def jax_kernel(x1, x2, h):
    return matern32(x1, x2, {"variance": h[0], "lengthscale": h[1:3]})


def jax_mean(x, h):
    return jnp.sin(h[1] * x[:, 0]) + x[:, 1]


def kernel_slopes(x1, x2, h, obj):
    return differences(lambda h: numpy_kernel(x1, x2, h), h)


KINDS = {
    "compiled": {"gp_kernel_function": jax_kernel, "gp_mean_function": jax_mean, "use_inv": True},
    "numpy": {"gp_kernel_function": numpy_kernel, "gp_mean_function": numpy_mean},
    "traceable": {
        "gp_kernel_function": lambda x1, x2, h, gp: gp.default_kernel(x1, x2, h, gp),
        "gp_mean_function": lambda x, h, gp: jax_mean(x, h)[:, None],
    },
    "normalised": {"normalize_y": True},
}


class Dense:
    """The reference, in the user's units."""

    def __init__(self, kind, h=H):
        self.h, self.default = h, kind == "normalised"
        self.scale = np.ptp(Y) if self.default else 1
        self.K = self.kernel(X, X) + np.diag(NOISE)

    def kernel(self, x1, x2):
        return self.scale**2 * numpy_kernel(x1, x2, self.h)

    def prior_mean(self, x):
        return np.full(len(x), Y.mean()) if self.default else numpy_mean(x, self.h)

    def log_likelihood(self):
        return stats.multivariate_normal.logpdf(Y, self.prior_mean(X), self.K) + 20 * np.log(
            self.scale
        )

    def at(self, x):
        k, kappa, (c, C) = self.kernel(X, x), self.kernel(x, x), OTHER
        mu = self.prior_mean(x) + k.T @ np.linalg.solve(self.K, Y - self.prior_mean(X))
        S, joint = kappa - k.T @ np.linalg.solve(self.K, k), np.block([[self.K, k], [k.T, kappa]])
        inverse, gain = np.linalg.inv(C), S @ np.linalg.inv(S + C)
        return {
            "mu": mu,
            "S": S,
            "v": np.diag(S),
            "k": k,
            "kappa": kappa,
            "joint": joint,
            "prior mean": self.prior_mean(np.r_[X, x]),
            "joint entropy": entropy(joint),
            "kl": (np.trace(inverse @ S) + (c - mu) @ inverse @ (c - mu) - 3) / 2
            + entropy(C)
            - entropy(S),
            "sig": np.linalg.slogdet(np.eye(3) + S / NOISE.mean())[1] / 2,
            "probability": stats.multivariate_normal.pdf(mu, c, S + C),
            "product": np.c_[mu + gain @ (c - mu), S - gain @ S],
        }

    def slope(self, name, direction):
        return differences(lambda t: self.at(NEW + t * np.eye(2)[direction])[name], 0.0)[0]


def entropy(matrix):
    return np.linalg.slogdet(2 * np.pi * np.e * matrix)[1] / 2


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def gp(kind):
    return GP(2, X, Y[:, None], H, variances=NOISE, **KINDS[kind])


def test_likelihood_and_its_derivatives(gp, kind):
    def slope(h):
        return differences(lambda h: -Dense(kind, h).log_likelihood(), h, 1e-3)

    assert_close(gp.log_likelihood(H), Dense(kind).log_likelihood())
    assert gp.neg_log_likelihood(list(H)) == -gp.log_likelihood(H)
    assert_close(gp.neg_log_likelihood_gradient(H), slope(H), 1e-6)
    assert_close(gp.neg_log_likelihood_hessian(H), differences(slope, H, 1e-3), 1e-6)


def test_values(gp, kind):
    reference = Dense(kind)
    at, S = reference.at(NEW), reference.at(NEW)["S"]
    prior, gain = gp.gp_prior(NEW), gp.shannon_information_gain(NEW)
    each, product = gp.shannon_information_gain_vec(NEW), gp.posterior_probability(NEW, *OTHER)
    for got, expected in [
        (gp.posterior_mean(NEW)["f(x)"], at["mu"]),
        (gp.posterior_mean(NEW.ravel())["m(x)"], at["mu"]),
        (gp.posterior_mean_constraint(NEW, 2 * H)["f(x)"], Dense(kind, 2 * H).at(NEW)["mu"]),
        (gp.posterior_covariance(NEW)["S(x)"], S),
        (gp.posterior_covariance(NEW)["v(x)"], at["v"]),
        (gp.posterior_covariance(NEW, variance_only=True)["v(x)"], at["v"]),
        (prior["K"], reference.K),
        (prior["k"], at["k"]),
        (prior["kappa"], at["kappa"]),
        (prior["prior mean"], at["prior mean"]),
        (prior["S(x)"], at["joint"]),
        (gp.prior_covariance, reference.K / reference.scale**2),
        (gp.gp_entropy(NEW), at["joint entropy"]),
        (gp.entropy(S), entropy(S)),
        (gp.gp_kl_div(NEW, *OTHER)["kl-div"], at["kl"]),
        (gp.kl_div(at["mu"], OTHER[0], S, OTHER[1]), at["kl"]),
        (gain["sig"], at["sig"]),
        (gain["prior entropy"], entropy(S)),
        (
            gain["posterior entropy"],
            entropy(np.linalg.inv(np.linalg.inv(S) + np.eye(3) / NOISE.mean())),
        ),
        (gain["mutual information"], entropy(at["kappa"]) - entropy(S)),
        (each["sig(x)"], np.log(1 + at["v"] / NOISE.mean()) / 2),
        (each["prior entropy"], stats.norm(0, at["v"] ** 0.5).entropy()),
        (product["probability"], at["probability"]),
        (np.c_[product["mu"], product["covariance"]], at["product"]),
    ]:
        assert isinstance(got, np.ndarray | float)
        assert_close(got, expected)
    assert gp.posterior_covariance(NEW, variance_only=True)["S"] is None
    np.testing.assert_array_equal(gp.hyperparameters, H)


def test_gradients_in_x(gp, kind):
    reference = Dense(kind)
    prior, divergence = gp.gp_prior_grad(NEW, 1), gp.gp_kl_div_grad(NEW, *OTHER, 1)
    for got, name in [
        (gp.posterior_mean_grad(NEW, 1)["df/dx"], "mu"),
        (gp.posterior_mean_grad(NEW)["df/dx"][:, 1], "mu"),
        (gp.posterior_covariance_grad(NEW, 1)["dS/dx"], "S"),
        (gp.posterior_covariance_grad(NEW)["dv/dx"][:, 1], "v"),
        (prior["dk/dx"], "k"),
        (prior["dS/dx"], "joint"),
        (gp.gp_entropy_grad(NEW, 1), "joint entropy"),
        (divergence["kl-div grad"], "kl"),
        (divergence["gp posterior mean grad"], "mu"),
        (gp.shannon_information_gain_grad(NEW, 1)["sig grad"], "sig"),
        (gp.posterior_probability_grad(NEW, *OTHER, 1)["probability grad"], "probability"),
    ]:
        assert_close(got, reference.slope(name, 1), 1e-6)
    np.testing.assert_allclose(prior["d prior mean/x"], reference.slope("prior mean", 1), atol=1e-8)
    np.testing.assert_allclose(prior["d kappa/dx"], 0, atol=1e-8)


@pytest.mark.parametrize("ram_economy", [True, False])
def test_gradient_callbacks_are_used(ram_economy):
    def doubled(x1, x2, *rest):  # wrong on purpose: only the callback can produce the factor
        return 2 * kernel_slopes(x1, x2, *rest[-2:])[rest[0] if ram_economy else ...]

    gp = GP(
        2, X, Y, H, NOISE, "cpu", numpy_kernel, doubled, numpy_mean,
        lambda x, h, gp: 2 * differences(lambda h: numpy_mean(x, h), h), ram_economy=ram_economy,
    )  # fmt: skip
    expected = differences(lambda h: -Dense("numpy", h).log_likelihood(), H)
    assert_close(gp.neg_log_likelihood_gradient(H), 2 * expected, 1e-6)


def test_host_callbacks_see_whole_inputs_and_fresh_values():
    x, y = oracles.problem(301)
    seen = []

    def kernel(x1, x2, h, gp):
        seen.append(x2)
        assert isinstance(x1, np.ndarray) and x1.dtype == np.float64
        return gp.args["gain"] * numpy_kernel(x1, x2, h)

    gp = GP(2, x, y, H, 0.05, gp_kernel_function=kernel, args={"gain": 1.0})
    for gain in (1.0, 3.0):
        gp.args["gain"] = gain
        params = oracles.PARAMS | {"variance": 1.3 * gain, "mean": y.mean()}
        assert_close(gp.posterior_mean(NEW)["f(x)"], oracles.posterior(params, x, y, NEW)[0])
        assert_close(gp.log_likelihood(H), oracles.log_likelihood(params, x, y))
    assert all(np.array_equal(given, x) for given in seen)


def test_kernel_formulas():
    gp, d = GP(2, X, Y, H), np.array([0, 1, 2])
    r, s = d / 1.5, np.sqrt(1 - (1 / 1.5) ** 2)
    sparse = (1 + 2 / 1.5**2) * s + 3 / 1.5**2 * np.log(1 / 1.5 / (1 + s))
    a, b, phi = X[0], X[1], 1.5**-0.5
    g = np.exp(-cdist(X, NEW, "sqeuclidean") / 0.3) @ H
    line = np.exp(-((X[:, :1] - NEW[:, 0]) ** 2) / 0.3) @ H
    for got, expected in [
        (gp.squared_exponential_kernel(d, 1.5), np.exp(-(r**2) / 2)),
        (gp.squared_exponential_kernel_robust(d, phi=0.7), np.exp(-(d**2) * 0.49)),
        (gp.exponential_kernel(list(d), length=1.5), np.exp(-r)),
        (gp.exponential_kernel_robust(d, phi), np.exp(-r)),
        (gp.matern_kernel_diff1(d, 1.5), (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r)),
        (gp.matern_kernel_diff1_robust(d, phi), gp.matern_kernel_diff1(d, 1.5)),
        (gp.matern_kernel_diff2(d, 1.5), (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r)),
        (gp.matern_kernel_diff2_robust(d, phi), gp.matern_kernel_diff2(d, 1.5)),
        (gp.sparse_kernel(d, 1.5), 2**0.5 / (3 * np.pi**0.5) * np.array([1, sparse, 0])),
        (gp.periodic_kernel(d, 0.8, 3), np.exp(-2 / 0.64 * np.sin(np.pi * d / 3) ** 2)),
        (gp.linear_kernel(2, 5, 1, 3, 4), -5),
        (gp.dot_product_kernel(a, b, 2, np.diag([1, 3])), 2 + a[0] * b[0] + 3 * a[1] * b[1]),
        (gp.polynomial_kernel(a, b, 3), (1 + a @ b) ** 3),
        (gp.default_kernel(X, NEW, np.r_[H, 9], gp), numpy_kernel(X, NEW, H)),
        (gp.non_stat_kernel(X, X[:4], NEW, H, 0.3), np.outer(g, g[:4])),
        (gp.non_stat_kernel(X[:, :1], X[:4, :1], NEW[:, 0], H, 0.3), np.outer(line, line[:4])),
        (gp._get_distance_matrix(X, NEW), cdist(X, NEW)),
        (gp.default_mean_function(NEW, H, gp), np.full(3, Y.mean())),
        (gp.solve([[2, 0], [1, 1]], [2, 3]), [[1], [2]]),
        (gp.solve(np.ones((2, 2)), [2, 2]), [[1], [1]]),
        (gp.slogdet([[0, 2], [3, 0]]), (-1, np.log(6))),
    ]:
        assert not isinstance(got, jax.Array)
        assert_close(got, expected, 1e-12)


def test_updates_overwrite_or_append_and_bad_ones_change_nothing():
    gp = GP(2, pd.DataFrame(X[:5], columns=["a", "b"]), Y[:5], H, NOISE[:5], normalize_y=True)
    gp.update_gp_data(X[5:19], Y[5:19], NOISE[5:19])
    assert gp.point_number == 14
    gp.update_gp_data(pd.DataFrame(X[:5, ::-1], columns=["b", "a"]), Y[:5], NOISE[:5], append=True)
    gp.update_gp_data(X[19], Y[19], NOISE[19], append=True)
    for arguments, message in [
        ((X, np.c_[Y, Y]), "y_data has shape"),
        ((X[:, :1], Y), "input_space_dim is 2"),
        ((X, Y * np.nan), "y_data is NaN"),
        ((X, Y, -NOISE), "variances is negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            gp.update_gp_data(*arguments)
    with pytest.raises(ValueError, match="if and only if"):
        gp.update_gp_data(X, Y, append=True)
    with pytest.raises(ValueError, match="kernel is NaN"):
        gp.hyperparameters = [1, 0, 1]
    assert_close(gp.posterior_mean(NEW)["f(x)"], Dense("normalised").at(NEW)["mu"])
    assert (gp.y_data.min(), gp.y_data.max()) == (0, 1)


@pytest.mark.parametrize("kernel", [None, numpy_kernel])
@pytest.mark.parametrize("options", [{}, {"use_inv": True}, {"normalize_y": True}])
def test_appending_a_few_points_equals_starting_with_them(kernel, options):
    (x, y), noise = oracles.problem(35), np.linspace(0.02, 0.1, 35)
    gp = GP(2, x[:29], y[:29], H, noise[:29], gp_kernel_function=kernel, **options)
    for new in (slice(29, 32), slice(32, 35)):  # the second passes a padded size
        gp.posterior_covariance(NEW)
        gp.update_gp_data(x[new], y[new], noise[new], append=True)
    whole = GP(2, x, y, H, noise, **options)
    assert_close(gp.posterior_mean(NEW)["f(x)"], whole.posterior_mean(NEW)["f(x)"])
    assert_close(gp.posterior_covariance(NEW)["S"], whole.posterior_covariance(NEW)["S"])


def test_appending_refreshes_a_kernel_that_reads_the_data():
    def kernel(x1, x2, h, obj):
        return obj.y_data.var() * numpy_kernel(x1, x2, h)

    gp = GP(2, X[:19], Y[:19], H, NOISE[:19], gp_kernel_function=kernel)
    gp.update_gp_data(X[19], Y[19], NOISE[19], append=True)
    whole = GP(2, X, Y, H * [Y.var(), 1, 1], NOISE)
    assert_close(gp.posterior_mean(NEW)["f(x)"], whole.posterior_mean(NEW)["f(x)"])


def test_refusals():
    gp = GP(2, X, Y, H)
    assert_close(gp.variances, np.full(20, (0.01 * Y.std()) ** 2))
    for call in (
        lambda: GP(X, Y, H),
        lambda: GP(x_data=X, y_data=Y, init_hyperparameters=H),
        lambda: GP(2, X, Y, H, noise_variances=NOISE),
        lambda: gp.update_gp_data(X, Y, noise_variances_new=NOISE),
    ):
        with pytest.raises(TypeError, match=r"input_space_dim.*append=True"):
            call()
    with pytest.raises(TypeError, match="normalise_y"):
        GP(2, X, Y, H, normalise_y=True)
    with pytest.raises(RuntimeError, match="JAX sees only"):
        GP(2, X, Y, H, compute_device="tpu")
    with pytest.raises(ValueError, match="use_inv has no meaning"):
        GP(2, X, Y, H, use_inv=True, solver=Vecchia())
    with pytest.raises(ValueError, match="needs 3"):
        GP(2, X, Y, [1, 1])
    with pytest.raises(ValueError, match=r"x_pred has shape \(2, 3\)"):
        gp.posterior_mean(np.ones((2, 3)))
    with pytest.raises(ValueError, match="direction must be"):
        gp.posterior_mean_grad(NEW, 2)


def test_copies_are_independent_and_pickles_need_no_set_up(tmp_path):
    gp = GP(
        2,
        X,
        Y,
        H,
        NOISE,
        gp_kernel_function=lambda a, b, h, gp: gp.args[0] * numpy_kernel(a, b, h),
        args=[1],
    )
    before, twin = gp.posterior_mean(NEW)["f(x)"], copy.deepcopy(gp)
    twin.args[0] = 5
    assert np.abs(twin.posterior_mean(NEW)["f(x)"] - before).max() > 1e-3
    np.testing.assert_array_equal(gp.posterior_mean(NEW)["f(x)"], before)

    (tmp_path / "gp").write_bytes(pickle.dumps((GP(2, X, Y, H, NOISE), NEW)))
    code = "import pickle, sys, jax; gp, x = pickle.load(open(sys.argv[1], 'rb'))\n"
    code += "print(*gp.posterior_mean(x)['f(x)']); assert not jax.enable_x64.value"
    assert_close(np.array(run_python(code, tmp_path / "gp").split(), float), before, 1e-12)


@pytest.mark.parametrize("kernel", [None, numpy_kernel])
def test_a_growing_data_set_compiles_once_per_capacity(kernel):
    x, y = oracles.problem(72)
    gp = GP(2, x[:33], y[:33], H, gp_kernel_function=kernel)
    gp.posterior_covariance(NEW, variance_only=True)
    with compilations() as compiled:
        for size in range(34, 73):
            gp.update_gp_data(x[:size], y[:size])
            gp.posterior_covariance(NEW, variance_only=True)
    assert compiled == []


def test_multitask_is_a_gp_on_the_long_table():
    values, noise = np.c_[Y, 2 * Y][:10], np.c_[NOISE, NOISE][:10]
    values[3, 0] = noise[3, 0] = np.nan
    rows, kept = np.r_[np.c_[X[:10], np.zeros(10)], np.c_[X[:10], np.ones(10)]], np.arange(20) != 3
    h, at = np.r_[H, 2], np.c_[NEW, [0, 1, 1]]
    params = {
        "variance": 1.3,
        "lengthscale": h[1:],
        "mean": np.nanmean(values),
        "noise_variance": 0,
    }
    expected = oracles.posterior(
        params, rows[kept], values.T.ravel()[kept], at, noise.T.ravel()[kept]
    )[0]
    gp = fvGP(2, 1, 2, X[:10], values, h, variances=noise, args="kept")
    assert_close(gp.posterior_mean(at)["f(x)"], expected)
    gp.update_fvgp_data(X[:10], values, np.tile([[5.0], [6.0]], (10, 1, 1)), noise)
    assert_close(gp.posterior_mean(at + [0, 0, 5])["f(x)"], expected)
    assert gp.args == "kept"
    with pytest.raises(ValueError, match="value_positions must have shape"):
        fvGP(2, 2, 2, X[:10], values, h)
