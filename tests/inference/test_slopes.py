import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import fvgp_jax as fv
from fvgp_jax import kernels as k
from fvgp_jax._base.arrays import on_host
from fvgp_jax.inference.gradients import gradient_of
from fvgp_jax.inference.problem import check_problem, posed
from fvgp_jax.model.radial import Radial
from fvgp_jax.numpyro import GaussianProcess

RNG = np.random.default_rng(0)
X, NEW = RNG.uniform(size=(6, 2)), RNG.uniform(size=(3, 2))
Y = np.sin(3 * X[:, 0]) + X[:, 1] ** 2
SLOPES = np.column_stack([3 * np.cos(3 * X[:, 0]), 2 * X[:, 1]])
SLOPES[[1, 4, 4], [0, 0, 1]], Y[2] = np.nan, np.nan
KNOWN = RNG.uniform(0, 0.02, X.shape)
DATA = fv.Data(X, Y, slopes=SLOPES, slope_noise_variance=KNOWN)
MODEL = fv.Model(k.matern52)


def params_for(width):
    return {
        "mean": -0.2,
        "variance": 0.8,
        "lengthscale": np.linspace(0.4, 0.7, width),
        "noise_variance": 1e-3,
        "slope_noise_variance": np.linspace(0.01, 0.03, width),
    }


PARAMS = params_for(2)


def hartmann(x):
    rates = [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14], [3, 3.5, 1.7, 10, 17, 8]]
    rates = np.array([*rates, [17, 8, 0.05, 10, 0.1, 14]])
    centres = [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
    apart = x[:, None] - 1e-4 * np.array(centres)
    bumps = [1, 1.2, 3, 3.2] * np.exp(-np.sum(rates * apart**2, axis=2))
    return -bumps.sum(axis=1), np.sum(2 * bumps[..., None] * rates * apart, axis=1)


def analytic(name, params):
    """The covariance of [value, slopes] at each point, from k, -k'/r and -(-k'/r)'/r."""

    def covariance(a, b):
        rates = np.broadcast_to(params["lengthscale"], a.shape[1]) ** -2.0
        apart = a[:, None] - b[None]
        r, pull = np.sqrt(apart**2 @ rates), apart * rates
        if name == "squared_exponential":
            value = first = second = np.exp(-(r**2) / 2)
        elif name == "matern32":
            decay = np.exp(-(3**0.5) * r)
            value, first = (1 + 3**0.5 * r) * decay, 3 * decay
            second = 27**0.5 * decay / np.where(r > 0, r, 1)
        else:
            decay = np.exp(-(5**0.5) * r)
            value = (1 + 5**0.5 * r + 5 * r**2 / 3) * decay
            first, second = 5 / 3 * (1 + 5**0.5 * r) * decay, 25 / 3 * decay
        blocks = np.empty((len(a), len(b), len(rates) + 1, len(rates) + 1))
        blocks[..., 0, 0], blocks[..., 0, 1:] = value, first[..., None] * pull
        blocks[..., 1:, 0] = -blocks[..., 0, 1:]
        blocks[..., 1:, 1:] = first[..., None, None] * np.diag(rates)
        blocks[..., 1:, 1:] -= np.einsum("ij,ijd,ije->ijde", second, pull, pull)
        return params["variance"] * blocks.swapaxes(1, 2).reshape(len(a) * (len(rates) + 1), -1)

    return covariance


def differenced(function, x, step=1e-4):
    """[value, slopes] at each point of a function whose first axis runs along the points."""
    moves = step * np.eye(x.shape[1])
    slopes = [(function(x + move) - function(x - move)) / (2 * step) for move in moves]
    both = np.stack([function(x), *slopes], axis=1)
    return both.reshape(-1, *both.shape[2:])


class Dense:
    """The Gaussian of the observed values and slopes."""

    def __init__(self, covariance, params, x=X, y=Y, slopes=SLOPES, known=KNOWN, mean=None):
        self.covariance, self.x = covariance, x
        self.mean = lambda x: differenced(mean or (lambda x: 0 * x[:, 0] + params["mean"]), x)
        observed = np.column_stack([y, slopes]).ravel()
        self.seen = ~np.isnan(observed)
        noise = [
            0 * x[:, 0] + params["noise_variance"],
            0 * x + known + params["slope_noise_variance"],
        ]
        matrix = covariance(x, x) + np.diag(np.column_stack(noise).ravel())
        self.matrix = matrix[np.ix_(self.seen, self.seen)]
        self.residual = (observed - self.mean(x))[self.seen]
        self.log_likelihood = multivariate_normal.logpdf(self.residual, cov=self.matrix)

    def joint(self, new):
        cross = self.covariance(new, self.x)[:, self.seen]
        gain = np.linalg.solve(self.matrix, cross.T).T
        return self.mean(new) + gain @ self.residual, self.covariance(new, new) - gain @ cross.T

    def require_same(self, post, new, tolerance):
        mean, covariance = self.joint(new)
        expected = np.reshape([mean, covariance.diagonal()], (2, len(new), -1))
        assert_allclose(post.log_likelihood, self.log_likelihood, tolerance)
        assert_allclose(fv.predict(post, new), expected[..., 0], tolerance, tolerance / 100)
        assert_allclose(fv.predict_slopes(post, new), expected[..., 1:], tolerance, tolerance / 100)


def dense(params=PARAMS, **data):
    return Dense(analytic("matern52", params), params, **data)


@pytest.fixture(scope="module")
def post():
    return fv.condition(MODEL, PARAMS, DATA)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("squared_exponential", k.squared_exponential),
        ("matern52", k.matern52),
        ("matern32", k.OnColumns(k.matern32, range(6))),  # by autodiff, not in closed form
    ],
)
def test_hartmann_matches_the_analytic_formulas(name, kernel):
    points, params = np.random.default_rng(1).uniform(size=(60, 6)), params_for(6)
    x, (y, slopes) = points[:40], hartmann(points[:40])
    post = fv.condition(fv.Model(kernel), params, fv.Data(x, y, slopes=slopes))
    Dense(analytic(name, params), params, x, y, slopes, 0).require_same(post, points[38:], 1e-8)


def test_missing_slopes_and_values_are_left_out(post):
    dense().require_same(post, NEW, 1e-8)
    assert_allclose(fv.covariance(post, NEW), dense().joint(NEW)[1][::3, ::3], 1e-8)


def test_slopes_are_predicted_without_observed_ones():
    own = {name: value for name, value in PARAMS.items() if name != "slope_noise_variance"}
    post = fv.condition(MODEL, own, fv.Data(X, Y, valid=np.isfinite(Y)))
    dense(slopes=np.nan * X).require_same(post, NEW, 1e-8)


def require_gradient(gradient, params, oracle):
    for name, value in params.items():
        step = 1e-4 * value * np.random.default_rng(0).normal(size=np.shape(value))
        up, down = (oracle(params | {name: value + s}).log_likelihood for s in (step, -step))
        assert_allclose(np.sum(gradient[name] * step), (up - down) / 2, 1e-5)


def test_the_compiled_gradient_matches_differences_of_the_oracle():
    gradient = jax.jit(jax.grad(lambda p, data: fv.log_likelihood(MODEL, p, data)))(PARAMS, DATA)
    require_gradient(gradient, PARAMS, dense)


@pytest.mark.parametrize(
    ("name", "lengths"),
    [("squared_exponential", 0.5), ("matern32", [0.4, 0.7]), ("matern52", [0.4, 0.7])],
)
def test_the_closed_form_gradient_matches_them_at_repeated_points(name, lengths):
    rows = {"x": np.vstack([X, X, X + 0.1]), "y": np.tile(Y, 3), "slopes": np.tile(SLOPES, (3, 1))}
    params, data = on_host(PARAMS | {"lengthscale": np.array(lengths)}), fv.Data(**rows)
    prior, table = posed(check_problem(fv.Model(getattr(k, name)), data), params, data)
    assert prior.eager and Radial.of(prior.model, params, table.x)
    gradient = ravel_pytree(params)[1](gradient_of(prior, table)[1])
    require_gradient(gradient, params, lambda p: Dense(analytic(name, p), p, known=0, **rows))


def test_features_a_mean_and_an_own_kernel_match_differences():
    def features(x, params):
        return jnp.column_stack([jnp.tanh(x[:, 0] + params["mix"] * x[:, 1]), x**2])

    def own(x1, x2, params):
        return jnp.exp(-jnp.sum((x1[:, None] - x2[None]) ** 2, axis=2))

    def covariance(a, b):
        def plain(a, b):
            a, b = (np.column_stack([np.tanh(x[:, 0] + x[:, 1] / 2), x**2]) for x in (a, b))
            cycle = np.exp(-2 * np.sin(np.pi * (a[:, 1:2] - b[:, 1]) / 3) ** 2)
            return np.exp(-np.sum((a[:, None] - b) ** 2, axis=2)) * cycle

        return differenced(lambda a: differenced(lambda b: plain(a, b).T, b).T, a)

    kernel = k.Product(own=own, cycle=k.OnColumns(k.periodic, 1))
    cycle = {"variance": 1.0, "lengthscale": 1.0, "period": 3.0}
    params = PARAMS | {"own": {}, "cycle": cycle, "mix": 0.5, "slope": np.array([1.0, -2.0])}
    post = fv.condition(fv.Model(kernel, fv.means.linear, features=features), params, DATA)
    Dense(covariance, params, mean=lambda x: x @ [1, -2] - 0.2).require_same(post, NEW, 1e-4)


def test_leave_one_out_keeps_the_slopes(post):
    got = fv.leave_one_out(post)
    mean, covariance = dense(y=np.where(np.arange(6) == 3, np.nan, Y)).joint(X[3:4])
    assert_allclose([got.mean[3], got.variance[3]], [mean[0], covariance[0, 0] + 1e-3], 1e-8)
    assert np.isnan(got.mean).tolist() == np.isnan(Y).tolist()


def test_append_matches_columns_by_name():
    def part(rows, x_order, slope_order):
        x, slopes, known = (pd.DataFrame(a[rows], columns=["a", "b"]) for a in (X, SLOPES, KNOWN))
        return fv.Data(x[x_order], Y[rows], slopes=slopes[slope_order], slope_noise_variance=known)

    first = fv.condition(MODEL, PARAMS, part(slice(3), ["a", "b"], ["b", "a"]))
    both = fv.append(first, part(slice(3, None), ["b", "a"], ["a", "b"]))
    dense().require_same(both, NEW, 1e-8)
    with pytest.raises(ValueError, match="has slopes, but more has none"):
        fv.append(first, fv.Data(NEW, np.ones(3)))


def test_a_batch_masks_what_an_eager_call_drops():
    short = fv.Data(X[:4], Y[:4], slopes=SLOPES[:4])
    got = jax.jit(jax.vmap(lambda d: fv.log_likelihood(MODEL, PARAMS, d)))(fv.stack([DATA, short]))
    expected = dense(), dense(x=X[:4], y=Y[:4], slopes=SLOPES[:4], known=0)
    assert_allclose(got, [each.log_likelihood for each in expected], 1e-8)


def test_function_draws_follow_exact_slopes():
    model = fv.Model(k.squared_exponential, noise=None)
    post = fv.condition(model, PARAMS, fv.Data(X, Y, slopes=SLOPES))
    draw = fv.sample_function(jax.random.key(0), post, frequencies=64)
    observed = np.column_stack([Y, SLOPES]).ravel()
    seen = ~np.isnan(observed)
    assert_allclose(differenced(draw, X)[seen], observed[seen], atol=1e-3)


def test_a_posterior_is_saved_with_its_slopes(post, tmp_path):
    fv.save(tmp_path / "post.npz", post)
    dense().require_same(fv.load(tmp_path / "post.npz"), NEW, 1e-8)


def test_a_fit_learns_the_noise_of_slopes_in_any_units():
    rng = np.random.default_rng(2)
    x, noise = rng.uniform(size=(60, 2)), np.array([0.3, 0.05])
    y = np.sin(3 * x[:, 0]) + x[:, 1] ** 2 + 0.01 * rng.normal(size=60)
    slopes = np.column_stack([3 * np.cos(3 * x[:, 0]), 2 * x[:, 1]]) + noise * rng.normal(
        size=x.shape
    )
    y[:5], answers = np.nan, []
    for of_x, of_y in (np.ones(2), 1.0), (np.array([1e4, 1e-3]), 50.0):
        data = fv.Data(x * of_x, y * of_y, slopes=slopes * of_y / of_x)
        found = fv.fit(MODEL, data)
        post = fv.condition(MODEL, found, data)
        got = fv.predict_slopes(post, NEW * of_x)
        learned = np.sqrt(found.params["slope_noise_variance"])
        answers.append(np.vstack([learned, got.mean, got.std]) * of_x / of_y)
    assert_allclose(answers[0][0], noise, 0.3)
    assert_allclose(*answers, 1e-4)
    plain = fv.predict_slopes(fv.condition(MODEL, found.params, data), NEW * of_x)
    assert (got.variance > plain.variance).all()
    assert_allclose(found.log_likelihood, post.log_likelihood, 1e-8)
    rows = {row.name: row for row in fv.summary(MODEL, found, data).rows}
    assert (
        0 < rows["slope_noise_variance[1]"].standard_error < rows["slope_noise_variance[1]"].value
    )


def test_defaults_suit_slopes():
    data = fv.Data(X, np.nan * Y, slopes=np.column_stack([X[:, 0], np.nan * Y]))
    bounds = fv.default_bounds(fv.Model(k.matern), data)
    assert np.isfinite(np.hstack(jax.tree.leaves(bounds))).all()
    assert bounds["smoothness"].low > 1
    noise = bounds["slope_noise_variance"]
    assert (noise.low < noise.high).tolist() == [True, False]


def test_a_long_series_keeps_the_exact_solver():
    x = np.arange(1501.0)
    data = fv.Data(x, np.sin(x), slopes=np.where(x % 100, np.nan, np.cos(x)))
    assert fv.condition(MODEL, params_for(1), data).snapshot.solver is None


def test_a_category_has_no_slope():
    x = {"t": X[:, 0], "kind": list("aabbab")}
    with pytest.raises(ValueError, match="column 'kind' is a category"):
        fv.Data(x, Y, slopes=SLOPES)
    model = fv.Model(
        k.Product(a=k.OnColumns(k.matern52, "t"), b=k.OnColumns(k.exponential, "kind"))
    )
    data = fv.Data(x, Y, slopes={"t": SLOPES[:, 0]})
    post = fv.condition(model, fv.init_params(model, data), data)
    assert np.isnan(fv.predict_slopes(post, x).mean).tolist() == [[False, True]] * 6


def with_root(profile, root):
    return lambda a, b, params: profile(root(jnp.sum((a[:, None] - b[None]) ** 2, axis=2)))


@pytest.mark.parametrize(
    "kernel",
    [
        with_root(lambda r: (1 + r) * jnp.exp(-r), jnp.sqrt),
        with_root(lambda r: (1 + r) * jnp.exp(-r), lambda s: jnp.sqrt(jnp.maximum(s, 1e-30))),
        with_root(lambda r: jnp.exp(-r), lambda s: jnp.sqrt(s + 1e-12)),
        with_root(lambda s: jnp.exp(-s) + 1e-4 * (s == 0), lambda s: s),
    ],
    ids=["plain root", "guarded root", "rounded cusp", "white noise"],
)
def test_an_own_kernel_without_slopes_is_refused(kernel):
    with pytest.raises(ValueError, match="kernel has no slopes"):
        fv.log_likelihood(fv.Model(kernel), PARAMS, DATA)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (fv.Model(k.exponential), "exponential is too rough"),
        (fv.Model(k.matern52 + k.OnColumns(k.compact, 1)), "column 1 .* compact is too rough"),
        (fv.Model(k.matern), "smoothness of 1, which is too rough"),
        (fv.Model(k.Coregional(2)), "output numbers"),
        (fv.Model(solver=fv.Vecchia()), "need the exact solver"),
        (fv.Model(solver=fv.Inducing(4)), "need the exact solver"),
    ],
)
def test_models_without_slopes_are_refused(model, message):
    with pytest.raises(ValueError, match=message):
        fv.log_likelihood(model, PARAMS | {"smoothness": 1.0}, DATA)


def test_a_transform_turns_a_refusal_into_a_failure():
    model = fv.Model(k.Sum(a=k.matern52, b=k.OnColumns(k.exponential, 1)))
    params = PARAMS | {"a": params_for(2), "b": params_for(1)}
    likelihood = jax.jit(
        lambda slopes: fv.log_likelihood(model, params, DATA.unchecked(slopes=slopes))
    )
    assert likelihood(SLOPES) == -np.inf
    assert np.isfinite(likelihood(SLOPES * [1, np.nan]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fv.Data(X, Y, slopes=SLOPES[:, 0]), "slopes has shape"),
        (lambda: fv.Data(X, Y, slopes=np.inf + SLOPES), "slopes is infinite in row 0"),
        (lambda: fv.Data(X, Y, slopes=np.nan * X), "y is NaN or infinite in row 2"),
        (lambda: fv.Data(X, Y, slope_noise_variance=0.1), "Pass slopes= too"),
        (lambda: fv.Data(X, Y, slopes=SLOPES, slope_noise_variance=-1), "is negative"),
        (lambda: fv.Data({"a": X[:, 0]}, Y, slopes={"b": X[:, 0]}), r"has the columns \['b'\]"),
        (lambda: GaussianProcess(MODEL, PARAMS, DATA), "numpyro.factor"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
