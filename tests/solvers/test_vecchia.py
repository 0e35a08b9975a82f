import jax
import numpy as np
import oracles
import pytest
from oracles import PARAMS, assert_close, differences, flat
from scipy import linalg, stats
from scipy.spatial.distance import cdist

import fvgp_jax as fv
from fvgp_jax.gp import GP
from fvgp_jax.solvers import neighbors
from fvgp_jax.training import objective
from fvgp_jax.training.retries import Retries

X, Y = oracles.problem(25)
X[7] = X[3]
KNOWN, NEW = np.linspace(0, 0.1, 25), oracles.problem(5, seed=1)[0]
FEW = fv.Model(solver=fv.Vecchia(neighbors=10))


def test_neighbours_are_the_nearest_earlier_points():
    x, valid = oracles.problem(700)[0], np.arange(700) % 9 != 0
    data = fv.prepare(FEW, PARAMS | {"lengthscale": 0.3}, fv.Data(x, 0 * x[:, 0], valid=valid))
    sets = data.plan.sets[: valid.sum()]
    order = sets[:, -1] - 1
    assert sorted(order) == list(np.flatnonzero(valid)) and not data.plan.sets[len(sets) :].any()
    for place, row in enumerate(order):
        nearest = order[:place][cdist(x[[row]], x[order[:place]])[0].argsort()[:10]]
        assert set(sets[place]) - {0} == {*(nearest + 1), row + 1}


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
    with pytest.raises(NotImplementedError, match="Vecchia"):
        fv.sample_function(jax.random.key(0), post)
    with pytest.raises(ValueError, match="covariance matrix of 20,000 points"):
        fv.covariance(post, np.zeros((20_000, 2)))
    with pytest.raises(TypeError, match=r"prepare\(model, params, data\)"):
        jax.jit(lambda p: fv.log_likelihood(FEW, p, data))(PARAMS)
    with pytest.raises(ValueError, match="prepared for 10 neighbours"):
        fv.fit(fv.Model(solver=fv.Vecchia(5)), fv.prepare(FEW, PARAMS, data))
    with pytest.raises(ValueError, match="would need .* memory_limit=") as refusal:
        fv.condition(fv.Model(solver=fv.Vecchia(10, memory_limit=1e4)), PARAMS, data)
    enough = fv.Vecchia(10, memory_limit=float(str(refusal.value).split("=")[-1][:-1]))
    assert_close(
        fv.condition(fv.Model(solver=enough), PARAMS, data).state.weights, post.state.weights
    )
    with pytest.raises(ValueError, match="Vecchia"):
        fv.fit(fv.Model(), fv.Data(np.arange(10**6).reshape(-1, 2), np.zeros(500_000)))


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


def grid(side):
    """Pixels, on which many neighbours are equally near."""
    return np.stack(np.meshgrid(*[np.linspace(0, 1, side)] * 2), axis=-1).reshape(-1, 2)


def test_the_order_of_the_rows_does_not_matter():
    rng, x = np.random.default_rng(0), grid(24)
    x = np.r_[x, x[:24]]
    y, answers = np.sin(9 * x).sum(axis=1) + 0.1 * rng.normal(size=600), []
    for order in (np.arange(600), rng.permutation(600)):
        data = fv.Data(x[order], y[order])
        found = fv.fit(FEW, data, tolerance=1e-9)
        post = fv.condition(FEW, found, data)
        left_out = np.array(fv.leave_one_out(post))[:, np.argsort(order)]
        answers.append([found.log_likelihood, *fv.predict(post, grid(4) * 1.2), *left_out])
    for shuffled, expected in zip(*answers[::-1], strict=True):
        assert_close(shuffled, expected, 1e-5)


def test_repeated_sites_lose_nothing():
    rng, sites = np.random.default_rng(0), oracles.problem(11)[0]
    x, known = sites[rng.integers(11, size=600)], rng.uniform(0.5, 1.5, 600)
    y = np.sin(5 * x[:, 0]) + known**0.5 * rng.normal(size=600)
    data = fv.prepare(FEW, PARAMS, fv.Data(x, y, noise_variance=known))
    assert np.count_nonzero(data.plan.sets[:, -1]) == 11

    def exact(params):
        root = np.linalg.cholesky(oracles.noisy_covariance(params, x, known))
        white = linalg.solve_triangular(root, y - params["mean"], lower=True)
        return stats.norm.logpdf(white).sum() - np.log(root.diagonal()).sum()

    value, slopes = jax.value_and_grad(lambda p: fv.log_likelihood(FEW, p, data))(PARAMS)
    assert_close(np.r_[value, flat(slopes)], np.r_[exact(PARAMS), differences(exact, PARAMS)])
    post = fv.condition(FEW, PARAMS, data)
    mean, covariance = oracles.posterior(PARAMS, x, y, NEW, known)
    assert_close(np.r_[fv.predict(post, NEW)], np.r_[mean, covariance.diagonal()])
    mean, own = oracles.posterior(PARAMS, x[1:], y[1:], x[:1], known[1:])
    assert_close(np.array(fv.leave_one_out(post))[:, 0], [mean[0], own[0, 0] + 0.05 + known[0]])


def excess_variance(model, params, x, new, covariance):
    """How much larger the variances are than the least possible, by a NumPy `covariance`.

    A variance is the true one for the sites used, so this is the squared error's excess too.
    """
    cross = covariance(new, x)
    matrix = covariance(x, x) + params["noise_variance"] * np.eye(len(x))
    least = covariance(new, new).diagonal() - (cross * np.linalg.solve(matrix, cross.T).T).sum(1)
    got = fv.predict(fv.condition(model, params, fv.Data(x, 0 * x[:, 0])), new).variance
    assert (got > least * (1 - 1e-8)).all()
    return np.mean(got / least) - 1


@pytest.mark.parametrize("lengthscale, noise", [(1.0, 1.0), (0.3, 30.0), (0.1, 1.0)])
def test_a_prediction_under_much_noise_averages_enough_points(lengthscale, noise):
    x, new = oracles.problem(2000)[0], oracles.problem(16, seed=1)[0]
    params = PARAMS | {"lengthscale": np.full(2, lengthscale), "noise_variance": noise, "mean": 0.0}
    weights, variance = weights_and_variance(params, x, new)
    matrix, cross = oracles.noisy_covariance(params, x), oracles.matern32(new, x, params)
    error = params["variance"] + (weights * (weights @ matrix - 2 * cross)).sum(axis=1)
    least = params["variance"] - (cross * linalg.solve(matrix, cross.T, assume_a="pos").T).sum(1)
    assert np.mean(error / least) ** 0.5 < 1.05
    assert np.mean(variance / error) ** 0.5 == pytest.approx(1, abs=0.03)


@jax.jit
def weights_and_variance(params, x, new):
    def predicted(y):
        return fv.predict(fv.condition(fv.Model(solver=fv.Vecchia()), params, fv.Data(x, y)), new)

    return jax.jacrev(predicted, has_aux=True)(0 * x[:, 0])


def test_a_weak_signal_is_found_in_any_order_of_the_rows():
    rng, x, new = np.random.default_rng(0), grid(150), grid(9)
    y, answers = np.sin(7 * x).sum(axis=1) + 6 * rng.normal(size=len(x)), []
    for order in (np.arange(len(x)), rng.permutation(len(x))):
        data = fv.Data(x[order], y[order])
        post = fv.condition(FEW, found := fv.fit(FEW, data), data)
        answers.append(fv.predict(post, new))
    errors = answers[0].mean - np.sin(7 * new).sum(axis=1)
    assert errors.std() < 0.4 and np.mean(errors**2 / answers[0].variance) < 1.3
    assert_close(np.array(answers[1]), np.array(answers[0]), 1e-4)
    assert fv.log_likelihood(FEW, found.params, data) == pytest.approx(found.log_likelihood, abs=10)
    longer = fv.predict(fv.append(post, fv.Data([[0.5, 0.5]], [0.0])), new)
    assert abs(longer.std.mean() / answers[1].std.mean() - 1) < 0.05
    # Prepared data may meet any params, so it merges only equal rows.
    assert not fv.prepare(FEW, found.params, data).plan.offsets.any()
    assert fv.prepare(FEW, found, data).plan.offsets.any()


def test_the_class_finds_both_columns_in_much_noise():
    rng, new = np.random.default_rng(1), grid(9)
    x = rng.uniform(size=(8000, 2))
    y = np.sin(5 * x).sum(axis=1) + 2 * rng.normal(size=8000)
    gp = GP(2, x, y, np.ones(3), np.full(8000, 4.0), solver=fv.Vecchia())
    gp.train(np.array([[0.01, 100], [0.01, 10], [0.01, 10]]), method="local")
    assert np.std(gp.posterior_mean(new)["f(x)"] - np.sin(5 * new).sum(axis=1)) < 0.2


def test_a_forecast_finds_the_earlier_days_and_weeks():
    kernel = fv.kernels.Sum(
        level=fv.kernels.matern32, day=fv.kernels.periodic, week=fv.kernels.periodic
    )
    params = {
        "level": {"variance": 1.0, "lengthscale": 0.2},
        "day": {"variance": 3.0, "lengthscale": 0.3, "period": 1.0},
        "week": {"variance": 30.0, "lengthscale": 0.15, "period": 7.0},
        "mean": 0.0,
        "noise_variance": 0.01,
    }

    def covariance(a, b):
        return oracles.matern32(a, b, params["level"]) + sum(
            p["variance"]
            * np.exp(-2 * (np.sin(np.pi * (a - b.T) / p["period"]) / p["lengthscale"]) ** 2)
            for p in (params["day"], params["week"])
        )

    t, model = np.arange(24 * 63)[:, None] / 24, fv.Model(kernel, solver=fv.Vecchia())
    assert excess_variance(model, params, t[:-168], t[-168:], covariance) < 0.05


def test_a_rare_output_borrows_from_a_common_one():
    rng, mixing = np.random.default_rng(0), np.array([[1.0], [0.9]])
    x, new = (np.c_[rng.uniform(size=(n, 2)), np.arange(n) < m] for n, m in ((600, 60), (16, 16)))
    params = PARAMS | {"mixing": mixing, "own_variance": np.full(2, 0.1), "noise_variance": 0.01}
    params |= {"lengthscale": np.full(2, 0.2)}

    def covariance(a, b):
        between = (mixing @ mixing.T + 0.1 * np.eye(2))[
            np.ix_(*(c[:, 2].astype(int) for c in (a, b)))
        ]
        return between * oracles.matern32(a[:, :2], b[:, :2], params)

    model = fv.Model(fv.kernels.Coregional(2), solver=fv.Vecchia())
    assert excess_variance(model, params, x, new, covariance) < 0.1


def test_neighbours_are_near_across_the_date_line_and_a_pole():
    rng, model = (
        np.random.default_rng(0),
        fv.Model(fv.kernels.OnSphere(fv.kernels.matern32, 1, 0), solver=fv.Vecchia(5)),
    )
    x = np.c_[rng.uniform(75, 90, 200), rng.uniform(-180, 180, 200)]
    sets = fv.prepare(model, PARAMS | {"lengthscale": 500.0}, fv.Data(x, x[:, 0])).plan.sets - 1
    north, east = np.radians(x[sets[:, -1]].T)
    cosines = np.outer(np.sin(north), np.sin(north))
    cosines += np.outer(np.cos(north), np.cos(north)) * np.cos(np.subtract.outer(east, east))
    for i in range(5, 200):
        assert set(sets[i, :-1]) == set(sets[np.argsort(-cosines[i, :i])[:5], -1])


@pytest.mark.parametrize("fitted", [False, True])
def test_joint_draws_in_a_gap_follow_the_exact_posterior(fitted):
    x, model = grid(26), fv.Model(solver=fv.Vecchia(20))
    params = PARAMS | {"lengthscale": np.full(2, 0.2), "noise_variance": 0.01}
    root = np.linalg.cholesky(oracles.noisy_covariance(params, x))
    y, gap = root @ np.random.default_rng(0).normal(size=len(x)), np.hypot(*(x - 0.5).T) < 0.22
    data, new = fv.Data(x[~gap], y[~gap]), x[gap][np.r_[: gap.sum(), 0]]
    if fitted:
        found = fv.fit(fv.Model(), data)
        exact, post = (fv.condition(m, found, data) for m in (fv.Model(), model))
        mean, covariance = map(np.asarray, (fv.predict(exact, new).mean, fv.covariance(exact, new)))
    else:
        post = fv.condition(model, params, data)
        mean, covariance = oracles.posterior(params, x[~gap], y[~gap], new)
    assert_close(fv.covariance(post, new), covariance, 0.06)
    draws = np.asarray(fv.sample(jax.random.key(0), post, new, 4000))
    assert_close(draws[:, -1], draws[:, 0])
    # Whitened by the exact posterior, they must be independent: that tests the fine scales too.
    white = np.linalg.solve(np.linalg.cholesky(covariance[:-1, :-1]), (draws - mean).T[:-1])
    spectrum = np.linalg.eigvalsh(white @ white.T / 4000)
    assert np.mean(spectrum - 1 - np.log(spectrum)) / 2 < 0.015  # nats per point; chance adds 0.006


def test_draws_need_no_matrix_of_the_points():
    post, new = fv.condition(FEW, PARAMS, fv.Data(X, Y)), grid(130)  # past the limit of one
    draws = np.asarray(fv.sample(jax.random.key(0), post, new, 50))
    assert fv.sample(jax.random.key(0), post, new[:0], 2).shape == (2, 0)
    mean, covariance = oracles.posterior(PARAMS, X, Y, new[::97])
    assert np.std((draws[:, ::97] - mean) / covariance.diagonal() ** 0.5) == pytest.approx(1, 0.1)
    assert np.diff(draws.reshape(50, 130, 130)).std() < 0.2 * draws.std(axis=0).mean()


def test_summary_says_when_more_neighbours_would_matter():
    rng, x = np.random.default_rng(0), oracles.problem(600)[0]
    y = np.sin(25 * x).sum(axis=1) + 0.05 * rng.normal(size=600)
    for kernel, matters in (fv.kernels.squared_exponential, True), (fv.kernels.exponential, False):
        model = fv.Model(kernel, solver=fv.Vecchia(10))
        report = fv.summary(model, fv.fit(model, fv.Data(x, y)), fv.Data(x, y))
        assert ("Vecchia(neighbors=20) would move" in repr(report)) == matters


def test_conditioning_on_a_fit_repeats_no_search(monkeypatch):
    data = fv.Data(*oracles.problem(600, seed=3))
    found = fv.fit(FEW, data)
    monkeypatch.setattr(neighbors, "_earlier", None)
    assert_close(fv.condition(FEW, found, data).log_likelihood, found.log_likelihood)


def test_retries_are_made_once_or_not_at_all(monkeypatch):
    data, looks, look = fv.Data(*oracles.problem(600)), [], Retries.__call__
    monkeypatch.setattr(Retries, "__call__", lambda *args: looks.append(1) or look(*args))
    fv.fit(FEW, data, retries=0)
    assert not looks
    found = fv.fit(FEW, data)
    assert len(looks) == 1
    best = fv.fit_global(jax.random.key(0), FEW, data, population=4, generations=1)
    assert len(looks) == 2 and best.log_posterior > found.log_posterior - 1e-3


def test_the_cores_share_a_gradient_and_a_sample_starts_the_fit(monkeypatch):
    x, y = oracles.problem(6000)
    x[-500:], model = x[:500], fv.Model(solver=fv.Vecchia(5))
    data = fv.Data(x, y + np.sin(30 * x).sum(axis=1))  # with detail, so that it ends on no cells
    monkeypatch.setattr(objective, "cores", lambda: 3)
    found = fv.fit(model, data)
    prepared = fv.prepare(model, found, data)
    assert len(model.solver.shared_out(prepared.plan, 3)) == 3
    assert_close(fv.condition(model, found, data).log_likelihood, found.log_likelihood)
    monkeypatch.setattr(objective, "cores", lambda: 1)
    assert_close(found.log_posterior, fv.fit(model, prepared, retries=0).log_posterior, 1e-7)
