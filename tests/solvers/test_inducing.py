"""`Inducing` with fewer points than rows, against Titsias's formulas in dense NumPy."""

import jax
import numpy as np
import oracles
import pytest
from oracles import PARAMS, assert_close, differences, flat, matern32
from scipy.stats import multivariate_normal

import fvgp_jax as fv
from fvgp_jax.inference.likelihood import gradient_of
from fvgp_jax.inference.posterior import state_of
from fvgp_jax.model.prior import Prior
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.parameters.varied import Varied
from fvgp_jax.solvers import projection

X, Y = oracles.problem(101)
KNOWN, VALID, NEW = np.linspace(0, 0.1, 101), np.arange(101) % 9 != 0, oracles.problem(4, 1)[0]
DATA = fv.Data(X, np.where(VALID, Y, np.nan), noise_variance=KNOWN, valid=VALID)
MODEL = fv.Model(solver=fv.Inducing(12))


@pytest.fixture
def small_chunks(monkeypatch):
    """Several chunks, of which the last is not full."""
    monkeypatch.setattr(projection, "INDUCING_ROWS", 30)


@pytest.fixture(scope="module")
def data():
    return fv.prepare(MODEL, PARAMS, DATA)


def chosen(data):
    ranks = np.asarray(data.plan.ranks)
    return np.flatnonzero(ranks)[np.argsort(ranks[ranks > 0])]


def dense(params, rows, x=X, new=NEW):
    """Q + D, the bound, and the posterior's mean and covariance at the new points."""
    z, x, residual = x[rows], x[VALID], Y[VALID] - params["mean"]
    noise = KNOWN[VALID] + params["noise_variance"]
    own, cross, to_new = (matern32(a, z, params) for a in (z, x, new))
    low = cross @ np.linalg.solve(own, cross.T)
    trace = ((params["variance"] - low.diagonal()) / noise).sum()
    bound = multivariate_normal.logpdf(residual, cov=low + np.diag(noise)) - trace / 2
    sigma = np.linalg.inv(own + cross.T / noise @ cross)
    mean = params["mean"] + to_new @ sigma @ cross.T @ (residual / noise)
    covariance = matern32(new, new, params) + to_new @ (sigma - np.linalg.inv(own)) @ to_new.T
    return low + np.diag(noise), bound, mean, covariance


@pytest.mark.parametrize("kept", [0, 2**24])
def test_the_eager_bound_and_its_gradient(data, small_chunks, monkeypatch, kept):
    monkeypatch.setattr(projection, "INDUCING_KEPT", kept)

    def expected(params):
        return dense(params, chosen(data))[1]

    got = gradient_of(Tiled(MODEL, jax.tree.map(np.asarray, PARAMS)), jax.device_get(data))
    assert_close(flat(got), np.r_[expected(PARAMS), differences(expected, PARAMS)])
    assert_close(fv.log_likelihood(MODEL, PARAMS, DATA), expected(PARAMS))


def test_both_gradients_reach_features(small_chunks):
    model = fv.Model(features=lambda x, p: x + p["bend"] * x[:, ::-1] ** 2, solver=MODEL.solver)
    params = jax.tree.map(np.asarray, PARAMS | {"bend": 0.3})
    data = fv.prepare(model, params, DATA)

    def expected(params):
        return dense(params, chosen(data), model.features(X, params))[1]

    compiled = jax.jit(jax.value_and_grad(lambda p: fv.log_likelihood(model, p, data)))(params)
    for got in (compiled, gradient_of(Tiled(model, params), jax.device_get(data))):
        assert_close(flat(got), np.r_[expected(params), differences(expected, params)])


def test_the_posterior(data, small_chunks):
    matrix, _, mean, covariance = dense(PARAMS, chosen(data))
    post = fv.condition(MODEL, PARAMS, data)
    assert_close(np.r_[fv.predict(post, NEW)], np.r_[mean, covariance.diagonal()])
    assert_close(fv.covariance(post, NEW), covariance)
    assert_close(np.cov(fv.sample(jax.random.key(0), post, NEW, 20_000).T), covariance, 0.04)
    assert_close(np.r_[fv.predict(post, [[50.0, 50.0]])], [0.2, 1.3])

    inverse = np.linalg.inv(matrix)
    left_out = np.array(fv.leave_one_out(post))[:, VALID]
    assert_close(left_out[0], Y[VALID] - inverse @ (Y[VALID] - 0.2) / inverse.diagonal())
    assert_close(left_out[1], 1 / inverse.diagonal())


def test_conditioning_under_jit_needs_no_preparation(data):
    got = jax.jit(lambda p, d: fv.predict(fv.condition(MODEL, p, d), NEW))(PARAMS, DATA)
    mean, covariance = dense(PARAMS, chosen(data))[2:]
    assert_close(np.r_[got], np.r_[mean, covariance.diagonal()])


def test_draws_of_the_data_have_the_low_rank_covariance(data):
    factor = state_of(Prior(MODEL, PARAMS), data).factor
    root = np.asarray(jax.jit(jax.vmap(factor.colour))(np.eye(101)))[:, VALID]
    assert_close(root.T @ root, dense(PARAMS, chosen(data))[0])


def test_the_slopes_in_the_parameters(data, small_chunks):
    prior, varied = Tiled(MODEL, jax.tree.map(np.asarray, PARAMS)), Varied((2, 1, 1, 1))
    rows, units, host = chosen(data), flat(PARAMS), jax.device_get(data)
    (factor, weights, *_), x = state_of(prior, host), np.asarray(host.filled().x)
    found = factor.sensitivity(prior, varied, x, weights)
    slopes = factor.moments_and_slopes(prior, varied, x, weights, found.kept, NEW)[2]
    expected = differences(lambda p: dense(p, rows)[2], PARAMS).T * units
    assert_close(slopes[:, :5] + slopes[:, 5:], expected, 1e-7)

    inverse = np.linalg.inv(dense(PARAMS, rows)[0])
    changes = differences(lambda p: dense(p, rows)[0], PARAMS) * units[:, None, None]
    moved = changes @ inverse @ (Y[VALID] - 0.2)
    assert_close(found.covariance_information, moved @ inverse @ moved.T / 2, 1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_more_points_raise_the_bound_up_to_the_likelihood(seed):
    x, y = oracles.problem(80, seed)
    x[40:50] = x[:10]
    bounds = [
        fv.log_likelihood(fv.Model(solver=fv.Inducing(count)), PARAMS, fv.Data(x, y))
        for count in (1, 5, 20, 40, 70)
    ]
    assert (np.diff(bounds) > 0).all()
    assert_close(bounds[-1], oracles.log_likelihood(PARAMS, x, y))  # no place was taken twice


def test_the_points_beat_random_ones_and_ignore_units(data):
    rng, rows = np.random.default_rng(0), chosen(data)
    assert len(rows) == 12 and VALID[rows].all()
    others = (rng.choice(np.flatnonzero(VALID), 12, replace=False) for _ in range(30))
    assert dense(PARAMS, rows)[1] > max(dense(PARAMS, other)[1] for other in others)

    units = np.array([1e-4, 1e3])
    params = PARAMS | {"lengthscale": units * PARAMS["lengthscale"], "variance": 1e9}
    moved = fv.prepare(MODEL, params, fv.Data((X + 100) * units, Y, valid=VALID))
    np.testing.assert_array_equal(chosen(moved), rows)


def test_the_order_of_the_rows_does_not_matter():
    rng = np.random.default_rng(0)
    x = rng.integers(70, size=(4500, 2)) / 70  # with repeats, and enough for a search on a sample
    y, valid = np.sin(9 * x).prod(axis=1) + 0.2 * rng.normal(size=4500), rng.random(4500) < 0.95
    results = []
    for rows in (np.lexsort(x.T), rng.permutation(4500)):
        data = fv.Data(x[rows], y[rows], valid=valid[rows])
        found = fv.fit(MODEL, data)
        posts = (fv.condition(MODEL, params, data) for params in (found, found.params))
        results.append(flat((found.params, [fv.predict(post, NEW) for post in posts])))
    assert_close(*results, 1e-6)


def test_fit_finds_a_fine_scale_in_sorted_data_and_covers_it():
    def truth(x):
        return x + 0.3 * np.sin(60 * x)

    rng, x, new = np.random.default_rng(0), np.linspace(0, 3, 6000), np.linspace(0, 3, 301)
    model = fv.Model(fv.kernels.squared_exponential, solver=fv.Inducing(120))
    data = fv.Data(x, truth(x) + 0.5 * rng.normal(size=6000))
    found = fv.fit(model, data)
    got = fv.predict(fv.condition(model, found, data), new)
    assert found.converged and found.params["noise_variance"] == pytest.approx(0.25, rel=0.05)
    assert np.std(got.mean - truth(new)) < 0.08
    assert np.mean(abs(got.mean - truth(new)) < 1.96 * got.std) > 0.88


def test_it_knows_a_scale_that_its_points_cannot_hold(data):
    for length, expected in ((0.5, True), (0.02, False)):
        prior = Prior(MODEL, jax.tree.map(np.asarray, PARAMS | {"lengthscale": length}))
        assert MODEL.solver.resolves(prior, data.plan, data.x, data.valid) is expected


def test_a_posterior_and_its_points_are_saved(data, tmp_path):
    post = fv.condition(MODEL, PARAMS | {"lengthscale": np.array([2.0, 0.2])}, data)
    fv.save(tmp_path / "post", post)
    again = fv.load(tmp_path / "post")
    np.testing.assert_array_equal(chosen(again.data), chosen(data))
    assert_close(np.r_[fv.predict(again, NEW)], np.r_[fv.predict(post, NEW)], 1e-12)


def test_refusals(data):
    for points in (0, 2.5, "ten"):
        with pytest.raises((TypeError, ValueError), match="points"):
            fv.Inducing(points)
    with pytest.raises(TypeError, match="Call data = prepare"):
        jax.grad(lambda p: fv.log_likelihood(MODEL, p, DATA))(PARAMS)
    for solver in (fv.Inducing(13), fv.Vecchia(5)):
        with pytest.raises(ValueError, match="prepare"):
            fv.log_likelihood(fv.Model(solver=solver), PARAMS, data)
    with pytest.raises(ValueError, match="Inducing with 50,000 points"):
        fv.fit(fv.Model(solver=fv.Inducing(50_000)), fv.Data(np.arange(1e5), np.zeros(100_000)))


def test_summary_says_when_more_points_would_change_the_answer():
    data = fv.Data(*oracles.problem(300))
    for points, is_enough in ((6, False), (100, True)):
        model = fv.Model(fv.kernels.squared_exponential, solver=fv.Inducing(points))
        found = fv.fit(model, data)
        advice = fv.summary(model, found, data).advice
        assert advice == "" if is_enough else "Inducing(points=12) would move" in advice
