"""`Inducing` with fewer points than rows, against Titsias's formulas in dense NumPy."""

from dataclasses import replace

import jax
import numpy as np
import oracles
import pandas as pd
import pytest
from oracles import PARAMS, assert_close, differences, flat, matern32
from scipy.stats import multivariate_normal

import fvgp_jax as fv
from fvgp_jax.inference.gradients import gradient_of, gradients_with
from fvgp_jax.inference.posterior import state_of
from fvgp_jax.model.prior import Prior
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.parameters.varied import Varied
from fvgp_jax.solvers import projection
from fvgp_jax.solvers.prepared import Prepared

X, Y = oracles.problem(101)
KNOWN, VALID, NEW = np.linspace(0, 0.1, 101), np.arange(101) % 9 != 0, oracles.problem(4, 1)[0]
DATA = fv.Data(X, np.where(VALID, Y, np.nan), noise_variance=KNOWN, valid=VALID)
MODEL = fv.Model(solver=fv.Inducing(12))
FREE = np.mgrid[0.1:0.9:4j, 0.2:0.8:3j].reshape(2, 12).T + oracles.problem(12, 2)[0] / 10


@pytest.fixture
def small_chunks(monkeypatch):
    """Several chunks, of which the last is not full."""
    monkeypatch.setattr(projection, "INDUCING_ROWS", 30)


@pytest.fixture(scope="module", params=["rows", "free"])
def data(request):
    return planned(MODEL, PARAMS, request.param)


def planned(model, params, where):
    if where == "rows":
        return fv.prepare(model, params, DATA)
    return Prepared.of(DATA, model.solver.plan_with(FREE, len(X)))


def chosen(data):
    """The inducing inputs."""
    ranks = np.asarray(data.plan.ranks)
    rows = np.flatnonzero(ranks)[np.argsort(ranks[ranks > 0])]
    return np.asarray(data.x)[rows] if data.plan.free is None else np.asarray(data.plan.free)


def dense(params, z, x=X, new=NEW):
    """Q + D, the bound, and the posterior's mean and covariance at the new points."""
    x, residual = x[VALID], Y[VALID] - params["mean"]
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
    assert_close(fv.log_likelihood(MODEL, PARAMS, data), expected(PARAMS))


def bent(x, params):
    return x + params["bend"] * x[:, ::-1] ** 2


BENT = (
    fv.Model(features=bent, solver=MODEL.solver),
    jax.tree.map(np.asarray, PARAMS | {"bend": 0.3}),
)


def test_both_gradients_reach_features(small_chunks):
    model, params = BENT
    data = fv.prepare(model, params, DATA)

    def expected(params):
        return dense(params, bent(chosen(data), params), bent(X, params))[1]

    compiled = jax.jit(jax.value_and_grad(lambda p: fv.log_likelihood(model, p, data)))(params)
    for got in (compiled, gradient_of(Tiled(model, params), jax.device_get(data))):
        assert_close(flat(got), np.r_[expected(params), differences(expected, params)])


@pytest.mark.parametrize("kind, features", [(Tiled, None), (Tiled, bent), (Prior, bent)])
def test_the_gradient_in_free_points(small_chunks, kind, features):
    def expected(both):
        params, z = both
        seen = features or (lambda x, _: x)
        return dense(params, seen(z, params), seen(X, params))[1]

    prior, both = kind(replace(MODEL, features=features), BENT[1]), (BENT[1], FREE)
    got = gradients_with(prior, jax.device_get(DATA), FREE)
    assert_close(flat(got), np.r_[expected(both), differences(expected, both)], 1e-7)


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


def test_conditioning_under_jit_needs_no_preparation():
    data = planned(MODEL, PARAMS, "rows")
    got = jax.jit(lambda p, d: fv.predict(fv.condition(MODEL, p, d), NEW))(PARAMS, DATA)
    mean, covariance = dense(PARAMS, chosen(data))[2:]
    assert_close(np.r_[got], np.r_[mean, covariance.diagonal()])


@pytest.mark.parametrize(
    "how", [{"frequencies": 64}, {"anchors": NEW}], ids=["features", "anchors"]
)
def test_function_draws_have_the_moments_of_the_posterior(data, how):
    post, keys = fv.condition(MODEL, PARAMS, data), jax.random.split(jax.random.key(0), 4000)
    draws = np.asarray(
        jax.jit(jax.vmap(lambda key: fv.sample_function(key, post, **how)(NEW)))(keys)
    )
    mean, covariance = dense(PARAMS, chosen(data))[2:]
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    np.testing.assert_allclose(white.mean(axis=1), 0, atol=0.06)
    np.testing.assert_allclose(np.cov(white), np.eye(4), atol=0.1)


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


def test_the_points_beat_random_ones_and_ignore_units():
    rng, data = np.random.default_rng(0), planned(MODEL, PARAMS, "rows")
    assert np.count_nonzero(np.asarray(data.plan.ranks)[VALID]) == 12
    others = (rng.choice(X[VALID], 12, replace=False) for _ in range(30))
    assert dense(PARAMS, chosen(data))[1] > max(dense(PARAMS, other)[1] for other in others)

    units = np.array([1e-4, 1e3])
    params = PARAMS | {"lengthscale": units * PARAMS["lengthscale"], "variance": 1e9}
    moved = fv.prepare(MODEL, params, fv.Data((X + 100) * units, Y, valid=VALID))
    np.testing.assert_array_equal(moved.plan.ranks, data.plan.ranks)


@pytest.fixture(scope="module")
def found():
    return fv.fit(MODEL, DATA)


def test_fit_moves_the_points_and_all_that_follows_uses_them(found, tmp_path):
    held = fv.fit(fv.Model(solver=fv.Inducing(12, steps=0)), DATA)
    assert (
        held.learned is None and found.converged and found.log_likelihood > held.log_likelihood + 1
    )
    z, params = np.asarray(found.learned.inputs), jax.device_get(found.params)
    assert (X.min(axis=0) - 1e-12 <= z).all() and (z <= X.max(axis=0) + 1e-12).all()

    _, bound, mean, _ = dense(params, z)
    fv.save(tmp_path / "fit", found)
    post = fv.condition(MODEL, fv.load(tmp_path / "fit"), jax.tree.map(lambda a: a[::-1], DATA))
    again = fv.log_likelihood(MODEL, params, fv.prepare(MODEL, found, DATA))
    assert_close(np.r_[found.log_likelihood, post.log_likelihood, again], [bound] * 3, 1e-6)
    assert_close(fv.predict(post, NEW).mean, mean)


def test_moved_points_follow_the_units(found):
    units = np.array([1e-4, 1e3])
    moved = fv.fit(MODEL, fv.Data((X + 100) * units, Y, noise_variance=KNOWN, valid=VALID))
    assert_close(np.asarray(moved.learned.inputs) / units - 100, found.learned.inputs, 1e-5)


def test_other_inputs_or_another_count_get_points_of_their_own(found):
    elsewhere = fv.Data(X + 50, Y, noise_variance=KNOWN, valid=VALID)
    got = fv.predict(fv.condition(MODEL, found, elsewhere), X + 50).mean
    assert np.std(got - Y) < 0.6 * np.std(Y)
    finer = fv.condition(fv.Model(solver=fv.Inducing(101)), found, DATA)
    assert finer.log_likelihood > found.log_likelihood


def test_function_draws_allow_for_the_fit(found):
    post, keys = fv.condition(MODEL, found, DATA), jax.random.split(jax.random.key(0), 4000)
    new = np.r_[NEW, [[9.0, 9.0]]]
    draws = jax.jit(jax.vmap(lambda key: fv.sample_function(key, post, anchors=new)(new)))(keys)
    np.testing.assert_allclose(np.var(draws, axis=0), fv.predict(post, new).variance, rtol=0.08)


def test_moved_points_keep_their_levels():
    levels = np.arange(101) % 3
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "kind": np.array(list("uvw"))[levels]})
    data = fv.Data(frame, Y + levels)
    z, x = np.asarray(fv.fit(MODEL, data).learned.inputs), np.asarray(data.x)
    assert np.isin(z[:, 2], x[:, 2]).all() and not np.isin(z[:, 0], x[:, 0]).all()


def test_noise_free_data_has_a_steady_gradient_and_a_fit_that_converges():
    x = np.random.default_rng(0).uniform(size=(400, 1))
    model, data = (
        fv.Model(fv.kernels.matern52, solver=fv.Inducing(40)),
        fv.Data(x, np.sin(4 * x[:, 0])),
    )
    found = fv.fit(model, data)
    assert found.converged and found.params["noise_variance"] < 1e-8
    params, rows = jax.device_get((found.params, fv.prepare(model, found, data)))
    nudged = (params | {"lengthscale": params["lengthscale"] + 1e-11 * i} for i in range(5))
    slopes = [gradient_of(Tiled(model, p), rows)[1] * flat(p) for p in nudged]
    assert np.ptp(slopes, axis=0).max() < 0.2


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
    with pytest.raises(ValueError, match="steps"):
        fv.Inducing(12, steps=-1)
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
        assert advice == "" if is_enough else "Inducing(points=12, steps=50) would move" in advice


def test_summary_sees_detail_that_twice_the_points_could_not_hold():
    rng, model = np.random.default_rng(0), fv.Model(solver=fv.Inducing(10))
    x = rng.uniform(size=(400, 1))
    data = fv.Data(x, np.sin(3 * x[:, 0]) + np.sin(200 * x[:, 0]) / 4 + rng.normal(size=400) / 10)
    assert "hold finer detail" in fv.summary(model, fv.fit(model, data), data).advice


def test_append_keeps_moved_points_until_the_rows_spread_beyond_them():
    rng, model = np.random.default_rng(0), fv.Model(solver=fv.Inducing(12))
    x = rng.uniform(size=(400, 2))
    data = fv.Data(x, np.sin(5 * x).sum(axis=1) + rng.normal(size=400) / 10)
    post = fv.condition(model, fv.fit(model, data), data)
    before, after = (fv.predict(p, x) for p in (post, fv.append(post, fv.Data(x[:1], data.y[:1]))))
    assert np.abs((after.mean - before.mean) / before.std).max() < 0.2
    far = fv.Data(x / 10 + 50, np.full(400, 9.0))
    assert np.abs(fv.predict(fv.append(post, far), far.x).mean - 9).max() < 0.5
