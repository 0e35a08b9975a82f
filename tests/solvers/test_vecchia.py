import jax
import numpy as np
import oracles
import pytest
from oracles import PARAMS, assert_close, differences, flat
from scipy import stats
from scipy.spatial.distance import cdist

import fvgp_jax as fv
from fvgp_jax.solvers.neighbors import conditioning_sets

X, Y = oracles.problem(25)
X[7] = X[3]
KNOWN, NEW = np.linspace(0, 0.1, 25), oracles.problem(5, seed=1)[0]
FEW = fv.Model(solver=fv.Vecchia(neighbors=10))


def test_neighbours_are_the_nearest_earlier_points():
    x, valid = oracles.problem(700)[0], np.arange(700) % 9 != 0
    sets = conditioning_sets(x, valid, 6)
    order = np.random.default_rng(0).permutation(np.flatnonzero(valid))
    for place, row in enumerate(order):
        nearest = order[:place][cdist(x[[row]], x[order[:place]])[0].argsort()[:6]]
        assert set(sets[row]) - {0} == {*(nearest + 1), row + 1} and sets[row, -1] == row + 1
    assert not sets[~valid].any()


@pytest.mark.parametrize("devices", [None, jax.devices()])
def test_with_all_neighbours_it_is_exact(devices):
    model, valid = fv.Model(solver=fv.Vecchia(24, devices)), np.arange(25) != 11
    data = fv.prepare(
        model, PARAMS, fv.Data(X, np.where(valid, Y, np.nan), noise_variance=KNOWN, valid=valid)
    )
    kept = X[valid], Y[valid]

    def exact(params):
        return oracles.log_likelihood(params, *kept, KNOWN[valid])

    value, slopes = jax.jit(jax.value_and_grad(lambda p: fv.log_likelihood(model, p, data)))(PARAMS)
    assert_close(value, exact(PARAMS))
    assert_close(flat(slopes), differences(exact, PARAMS))
    mean, covariance = oracles.posterior(PARAMS, *kept, NEW, KNOWN[valid])
    assert_close(
        np.r_[fv.predict(fv.condition(model, PARAMS, data), NEW)], np.r_[mean, np.diag(covariance)]
    )


def test_is_the_product_of_its_conditionals_with_their_derivatives():
    x, y = oracles.problem(600)  # more than one chunk
    data = fv.prepare(FEW, PARAMS, fv.Data(x, y))

    def reference(params):
        total = 0
        for *others, own in data.plan.sets - 1:
            others = [i for i in others if i >= 0]
            mean, variance = oracles.posterior(params, x[others], y[others], x[[own]])
            total += stats.norm.logpdf(
                y[own], mean[0], (variance[0, 0] + params["noise_variance"]) ** 0.5
            )
        return total

    call = jax.jit(jax.value_and_grad(lambda p: fv.log_likelihood(FEW, p, data)))
    assert_close(call(PARAMS)[0], reference(PARAMS))
    assert_close(flat(call(PARAMS)[1]), differences(lambda p: call(p)[0], PARAMS))
    failed = call(PARAMS | {"noise_variance": -1.0})
    assert failed[0] == -np.inf and not flat(failed[1]).any()


def test_fits_like_the_exact_solver_when_one_input_barely_matters():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(700, 2)) * [1, 1000]
    y = np.sin(40 * x[:, 0]) + x[:, 1] / 3000 + 0.1 * rng.normal(size=700)
    data, errors = fv.Data(x[:600], y[:600]), []
    for model in (FEW, fv.Model()):
        post = fv.condition(model, fv.fit(model, data).params, data)
        errors.append(np.std(fv.predict(post, x[600:]).mean - y[600:]))
    assert errors[0] < 1.04 * errors[1]


def test_predictions_across_a_gap_are_honest_and_differentiable():
    x = oracles.problem(1200)[0]
    params = PARAMS | {"lengthscale": np.full(2, 0.2), "noise_variance": 0.01}
    y = np.random.default_rng(0).multivariate_normal(
        np.zeros(1200), oracles.noisy_covariance(params, x), method="cholesky"
    )
    gap = np.hypot(*(x - 0.5).T) < 0.25
    post = fv.condition(fv.Model(solver=fv.Vecchia(20)), params, fv.Data(x[~gap], y[~gap]))
    mean, covariance = oracles.posterior(params, x[~gap], y[~gap], x[gap])
    got, best = fv.predict(post, x[gap]), np.diag(covariance)
    assert (got.variance >= best - 1e-10).all() and np.mean(got.variance / best) < 1.1
    assert np.mean((got.mean - mean) ** 2 / best) < 0.1
    at = x[gap][0]
    slope = jax.jit(jax.grad(lambda x: fv.predict(post, x).mean[0]))(at)
    assert_close(slope, differences(lambda x: fv.predict(post, x).mean[0], at, 1e-6), 1e-6)


def test_mixtures_and_chains_run_on_it():
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 120)
    values = rng.normal(np.sin(6 * x)[:, None] + rng.choice([-2, 2], (120, 10)), 0.3)
    stations = fv.Stations.from_groups(x, values)
    dist, exact = (
        fv.predict_mixture(fv.fit_mixture(stations, 2, model=m), NEW[:, 0]) for m in (FEW, None)
    )
    np.testing.assert_allclose(
        np.sort(dist.component_means), np.sin(6 * NEW[:, :1]) + [-2, 2], atol=0.12
    )
    np.testing.assert_allclose(
        dist.component_variances**0.5, exact.component_variances**0.5, rtol=0.15
    )

    fixed = {name: value for name, value in PARAMS.items() if name != "mean"}
    draws = fv.sample_params(jax.random.key(0), FEW, fv.Data(X, Y), fixed=fixed).params["mean"]
    weights = np.linalg.inv(oracles.noisy_covariance(PARAMS, X)).sum(axis=0)
    assert draws.std() == pytest.approx(weights.sum() ** -0.5, rel=0.15)


def test_refusals():
    data = fv.Data(X, Y)
    post = fv.condition(FEW, PARAMS, data)
    for call in (
        lambda: fv.covariance(post, NEW),
        lambda: fv.sample(jax.random.key(0), post, NEW, 1),
        lambda: fv.sample_function(jax.random.key(0), post),
    ):
        with pytest.raises(NotImplementedError, match="Vecchia"):
            call()
    with pytest.raises(TypeError, match=r"prepare\(model, params, data\)"):
        jax.jit(lambda p: fv.log_likelihood(FEW, p, data))(PARAMS)
    with pytest.raises(ValueError, match="prepared for 10 neighbours"):
        fv.fit(fv.Model(solver=fv.Vecchia(5)), fv.prepare(FEW, PARAMS, data))
    with pytest.raises(ValueError, match="Vecchia"):
        fv.fit(fv.Model(), fv.Data(np.arange(10**6), np.zeros(10**6)))


def test_a_prediction_does_not_depend_on_an_earlier_one():
    x = oracles.problem(2001)[0]
    y, new = np.sin(5 * x).sum(axis=1), oracles.problem(50, seed=1)[0]
    first, mirrored = (
        fv.predict(fv.condition(FEW, PARAMS, fv.Data(x * signs, y)), new * signs).mean
        for signs in ([[1, 1]], [[1, -1]])
    )
    assert_close(mirrored, first)
    assert np.std(first - np.sin(5 * new).sum(axis=1)) < 0.02


def test_nan_in_one_member_of_a_batch_spoils_no_other():
    def mean(x, new):
        return fv.predict(fv.condition(FEW, PARAMS, fv.Data(x, Y)), new).mean

    x, new = np.array([X, X, X]), np.array([NEW, NEW, NEW])
    x[2, 4, 0] = new[1, 2, 1] = np.nan
    got, expected = jax.jit(jax.vmap(mean))(x, new), np.tile(mean(X, NEW), (3, 1))
    expected[1, 2] = expected[2] = np.nan
    np.testing.assert_allclose(got, expected, rtol=1e-10)
