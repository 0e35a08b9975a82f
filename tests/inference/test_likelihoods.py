"""Models with a likelihood, against dense variational inference and against the true posterior."""

import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, logsumexp, softmax

import fvgp_jax as fv
from fvgp_jax import likelihoods

PARAMS = {"variance": 1.5, "lengthscale": np.array([0.3]), "mean": 0.2}
OWN = {
    "negative_binomial": {"dispersion": 0.3},
    "student_t": {"scale": 0.4, "degrees_of_freedom": 4},
}
# The distribution of y for f and a size, and the name of that size.
GIVEN = {
    "bernoulli": (lambda f, n: stats.bernoulli(expit(f)), None),
    "binomial": (lambda f, n: stats.binom(n, expit(f)), "trials"),
    "poisson": (lambda f, n: stats.poisson(n * np.exp(f)), "exposure"),
    "negative_binomial": (
        lambda f, n: stats.nbinom(1 / 0.3, 1 / (1 + 0.3 * n * np.exp(f))),
        "exposure",
    ),
    "student_t": (lambda f, n: stats.t(4, f, 0.4), None),
}


def matrix(a, b, params=PARAMS):
    r = 3**0.5 * np.abs(a[:, None] - b[None]) / params["lengthscale"]
    return params["variance"] * (1 + r) * np.exp(-r)


def problem(name, count=40, seed=0, **options):
    rng = np.random.default_rng(seed)
    x, size, (given, called) = rng.uniform(size=count), rng.integers(1, 6, count), GIVEN[name]
    f = 0.2 + np.linalg.cholesky(matrix(x, x) + 1e-9 * np.eye(count)) @ rng.normal(size=count)
    y = given(f, size).rvs(random_state=rng)
    model = fv.Model(likelihood=getattr(likelihoods, name), **options)
    return model, PARAMS | OWN.get(name, {}), fv.Data(x, y, **{called: size} if called else {})


def log_probs(name, data, f):
    """For f of shape (..., N)."""
    given = GIVEN[name][0](f, data.size)
    return (given.logpdf if name == "student_t" else given.logpmf)(data.y)


def dense(name, data, x_new, nugget, matched):
    """Plain damped iterations: the bound, and the mean and the variance at new points.

    The sites are those of variational inference, or if `matched` of expectation propagation.
    """
    x, (z, w) = data.x[:, 0], np.polynomial.hermite_e.hermegauss(40)
    k, w = matrix(x, x) + nugget * np.eye(len(x)), w / w.sum()
    precision, shift = np.ones(len(x)), np.zeros(len(x))
    for _ in range(50):
        covariance = np.linalg.solve(np.eye(len(x)) + k * precision, k)
        mean, std = covariance @ shift, covariance.diagonal() ** 0.5
        f = mean + std * z[:, None]
        values = log_probs(name, data, 0.2 + f)
        wanted = -(w * (z**2 - 1)) @ values / std**2
        target = (w * z) @ values / std + wanted * mean
        if matched:
            tilted = softmax(np.log(w)[:, None] + values + (precision * f / 2 - shift) * f, axis=0)
            centre = (tilted * f).sum(axis=0)
            variance = (tilted * (f - centre) ** 2).sum(axis=0)
            wanted = precision + 1 / variance - 1 / std**2
            target = shift + centre / variance - mean / std**2
        precision, shift = precision + 0.6 * (wanted - precision), shift + 0.6 * (target - shift)
    c, cross = k + np.diag(1 / precision), matrix(x_new, x)
    weights = np.linalg.solve(c, shift / precision)
    kl = weights @ mean - precision @ std**2 + np.linalg.slogdet(c * precision)[1]
    variance = PARAMS["variance"] - (cross * np.linalg.solve(c, cross.T).T).sum(axis=1)
    return (w @ values).sum() - kl / 2, 0.2 + cross @ weights, variance


def assert_as_dense(name, model, params, data, nugget=0):
    x_new, post = np.linspace(-0.2, 1.2, 9), fv.condition(model, params, data)
    matched = not isinstance(model.solver, fv.Inducing)
    assert_allclose(
        fv.predict(post, x_new), dense(name, data, x_new, nugget, matched)[1:], atol=1e-5
    )
    bound = dense(name, data, x_new, nugget, False)[0]
    assert_allclose([post.log_likelihood, fv.log_likelihood(model, params, data)], bound, atol=1e-6)


@pytest.mark.parametrize("name", list(GIVEN)[:4])
def test_equals_dense_iterations(name):
    assert_as_dense(name, *problem(name))


@pytest.mark.parametrize(
    ("solver", "count"), [(None, 20), (fv.StateSpace(), 40), (fv.Inducing(40), 40)], ids=str
)
def test_every_solver_with_noise_on_the_function(solver, count):
    model, params, data = problem("poisson", count, solver=solver, noise=fv.noise.constant)
    assert_as_dense("poisson", model, params | {"noise_variance": 0.1}, data, 0.1)


@pytest.mark.parametrize("name", GIVEN)
def test_is_near_the_true_posterior(name):
    """Importance sampling, from a heavy-tailed density around the approximation."""
    model, params, data = problem(name)
    post, x = fv.condition(model, params, data), data.x[:, 0]
    got, noise = fv.predict(post, x), 1e-7 * np.eye(len(x))
    proposal = stats.multivariate_t(got.mean, fv.covariance(post, x) + noise, df=40, seed=0)
    f = proposal.rvs(40_000)
    logs = stats.multivariate_normal(0.2 + 0 * x, matrix(x, x) + noise).logpdf(f)
    logs += log_probs(name, data, f).sum(axis=1) - proposal.logpdf(f)
    weights = np.exp(logs - logsumexp(logs))
    mean = weights @ f
    std = np.sqrt(weights @ (f - mean) ** 2)
    assert weights @ weights < 1e-3
    assert np.abs((got.mean - mean) / std).max() < 0.1
    assert_allclose(got.std, std, rtol=0.15)
    assert 0 < logsumexp(logs) - np.log(len(f)) - post.log_likelihood < 1


def differences(function, params, step=1e-4):
    def along(name):
        ends = (params | {name: params[name] + sign * step} for sign in (1, -1))
        return np.subtract(*map(function, ends)) / (2 * step)

    return {name: along(name) for name in params}


def with_outliers(data):
    return fv.Data(data.x, data.y + 6 * (np.arange(len(data.y)) % 9 == 0))


def as_floats(params):
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), params)


@pytest.mark.parametrize("solver", [None, fv.Inducing(8)], ids=str)
def test_gradient_equals_differences_where_sites_are_flat(solver):
    model, params, data = problem("student_t", solver=solver)
    data = fv.prepare(model, params := as_floats(params), with_outliers(data))
    value, got = jax.value_and_grad(lambda p: fv.log_likelihood(model, p, data))(params)
    assert_allclose(value, fv.log_likelihood(model, params, data), rtol=1e-9)
    for name, slope in differences(lambda p: fv.log_likelihood(model, p, data), params).items():
        assert_allclose(got[name], slope, rtol=2e-4, atol=1e-4)


def test_predictions_and_second_derivatives_follow_the_sites():
    model, params, data = problem("bernoulli", 12)

    def chance(mean):
        post = fv.condition(model, params | {"mean": mean}, data)
        return sum(fv.predict(post, [0.5]))[0]

    def value(variance):
        return fv.log_likelihood(model, params | {"variance": variance}, data)

    assert_allclose(jax.grad(chance)(0.2), (chance(0.201) - chance(0.199)) / 0.002, rtol=1e-4)
    bend = (value(1.51) - 2 * value(1.5) + value(1.49)) / 1e-4
    assert_allclose(jax.hessian(value)(1.5), bend, rtol=1e-3)


@pytest.mark.parametrize("name", ["negative_binomial", "student_t"])
def test_fit_ends_at_the_optimum_and_the_rest_works(name, tmp_path):
    model, _, data = problem(name)
    found = fv.fit(model, data, priors=False)
    assert found.converged
    assert "noise_variance" not in found.params
    assert_allclose(found.log_likelihood, fv.log_likelihood(model, found.params, data), atol=1e-4)
    for key, value in found.params.items():
        for factor in (0.95, 1.05):
            moved = np.clip(value * factor, found.bounds.low[key], found.bounds.high[key])
            other = fv.log_likelihood(model, found.params | {key: moved}, data)
            assert other < found.log_likelihood + 1e-3
    assert {row.name for row in fv.summary(model, found, data).rows} >= OWN[name].keys()
    post = fv.condition(model, found, data)
    draws, got = fv.sample(jax.random.key(0), post, [0.3, 2], 4000), fv.predict(post, [0.3, 2])
    assert_allclose(draws.std(axis=0), got.std, rtol=0.05)
    fv.save(tmp_path / "post", post)
    for copy in (fv.load(tmp_path / "post"), pickle.loads(pickle.dumps(post))):
        assert_allclose(fv.predict(copy, [0.3, 2]), got, rtol=1e-9)


def test_a_global_search_finds_no_false_optimum_far_away():
    counts = np.random.default_rng(0).poisson(11, 60)
    model, data = fv.Model(likelihood=likelihoods.poisson), fv.Data(np.arange(60), counts)
    found = fv.fit_global(jax.random.key(0), model, data)
    assert_allclose(found.log_posterior, fv.fit(model, data).log_posterior, atol=0.5)


def test_a_ragged_batch_equals_its_members():
    (model, _, first), second = problem("binomial", 24), problem("binomial", 17, seed=1)[2]
    batch = jax.vmap(lambda data: fv.fit(model, data, retries=0))(fv.stack([first, second]))
    alone = [fv.fit(model, data, retries=0).log_posterior for data in (first, second)]
    assert_allclose(batch.log_posterior, alone, atol=1e-3)


def test_sample_params_follows_the_bound():
    model, params, data = problem("poisson", 12)
    fixed, grid = {"variance": 1.5, "lengthscale": 0.3}, np.linspace(-4, 4, 41)
    options = {"fixed": fixed, "priors": False, "chains": 2, "draws": 300, "warmup": 50}
    draws = fv.sample_params(jax.random.key(0), model, data, **options).params["mean"]
    weights = np.exp([fv.log_likelihood(model, params | {"mean": m}, data) for m in grid])
    mean = np.average(grid, weights=weights)
    std = np.average((grid - mean) ** 2, weights=weights) ** 0.5
    assert_allclose([draws.mean(), draws.std()], [mean, std], atol=0.15 * std)


def test_append_and_leave_one_out_equal_conditioning_anew():
    model, params, data = problem("poisson")
    rest, last = (jax.tree.map(lambda a, s=s: a[s], data) for s in (np.s_[:-1], np.s_[-1:]))
    post, shorter = fv.condition(model, params, data), fv.condition(model, params, rest)
    assert_allclose(fv.predict(fv.append(shorter, last), data.x), fv.predict(post, data.x), 1e-6)
    expected = fv.predict_values(shorter, last.x, exposure=last.exposure)
    assert_allclose(np.array(list(fv.leave_one_out(post)))[:, -1:], list(expected), rtol=0.02)
    with pytest.raises(ValueError, match="more has none"):
        fv.append(post, fv.Data([0.5], [1]))


def test_separable_classes_converge():
    x, model = np.linspace(0, 1, 60), fv.Model(likelihood=likelihoods.bernoulli)
    found = fv.fit(model, data := fv.Data(x, x > 0.5))
    chances = fv.predict_values(fv.condition(model, found, data), [0.1, 0.5, 0.9]).mean
    assert found.converged
    assert_allclose(chances, [0, 0.5, 1], atol=0.02)


@pytest.mark.parametrize("name", ["poisson", "negative_binomial"])
@pytest.mark.parametrize("level", [1e-2, 1e7])
def test_rare_events_and_counts_in_the_millions(name, level):
    x, model = np.linspace(0, 1, 300), fv.Model(likelihood=getattr(likelihoods, name))
    f = np.log(level) + np.sin(6 * x) * (level > 1)
    data = fv.Data(x, np.random.default_rng(0).poisson(np.exp(f)))
    found = fv.fit(model, data)
    got = fv.predict(fv.condition(model, found, data), x)
    assert found.converged
    assert np.mean(np.abs(got.mean - f) < 2 * got.std) > 0.9
    assert np.median(got.std) < (1e-3 if level > 1 else 2)


def test_outliers_of_any_size_do_little_in_any_units():
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 100)
    y = np.sin(6 * x) + 0.1 * rng.normal(size=100)
    y[[5, 30, 31, 70, 99]] = [-9999, 4, 4.5, 1e9, -3]
    model, means = fv.Model(likelihood=likelihoods.student_t), []
    for unit, offset in [(1, 0), (1e-6, 1e-2)]:
        data = fv.Data(x, offset + unit * y)
        means.append(
            (fv.predict(fv.condition(model, fv.fit(model, data), data), x).mean - offset) / unit
        )
    assert np.sqrt(np.mean((means[0] - np.sin(6 * x)) ** 2)) < 0.05
    assert_allclose(*means, atol=1e-3)


@pytest.mark.parametrize("height", [10, 50])
def test_a_peak_is_no_run_of_outliers(height):
    x, model = np.linspace(0, 10, 120), fv.Model(likelihood=likelihoods.student_t)
    y = height * np.exp(-8 * (x - 5) ** 2) + 0.3 * np.random.default_rng(0).normal(size=120)
    y[20] = -999
    post = fv.condition(model, fv.fit(model, data := fv.Data(x, y)), data)
    assert_allclose(fv.predict(post, [x[20], 5]).mean, [0, height], atol=1)


def test_no_events_give_one_answer_in_any_unit_of_exposure():
    model, means = fv.Model(likelihood=likelihoods.poisson), []
    for unit in (1e-3, 1e6):
        data = fv.Data(np.arange(60), np.zeros(60), exposure=unit)
        post = fv.condition(model, fv.fit(model, data), data)
        means.append(fv.predict_values(post, [30], exposure=unit).mean[0])
    assert_allclose(*means, rtol=1e-3)
    assert means[0] < 3 / 60


def test_a_function_of_ones_own(tmp_path):
    scale = [1.0]

    def counts(y, f, params, exposure):
        return jax.scipy.stats.poisson.logpmf(y, scale[0] * exposure * jnp.exp(f))

    built_in, params, data = problem("poisson")
    model = replace(built_in, likelihood=counts)
    assert_as_dense("poisson", model, params, data)
    post = fv.condition(model, params, data)
    got = fv.predict_values(post, [0.5], exposure=2)
    expected = replace(got, likelihood=likelihoods.poisson)
    fv.save(tmp_path / "post", post)
    assert fv.load(tmp_path / "post", likelihood=counts).log_likelihood == post.log_likelihood
    scale[0] = 5.0  # which an earlier posterior must not see, and a later one must
    assert_allclose(got.log_prob([[0], [3], [40]]), expected.log_prob([[0], [3], [40]]), rtol=1e-5)
    lower = fv.condition(model, params | {"mean": 0.2 - np.log(5)}, data).log_likelihood
    assert_allclose(lower, post.log_likelihood, rtol=1e-7)
    with pytest.raises(ValueError, match="does not fit the likelihood"):
        fv.load(tmp_path / "post", likelihood=counts)
    for ask in (lambda: got.mean, lambda: got.cdf(1), lambda: got.sample(jax.random.key(0), 1)):
        with pytest.raises(NotImplementedError, match="log p alone"):
            ask()


def test_a_normal_likelihood_of_ones_own_is_regression():
    def normal(y, f, params):
        return jax.scipy.stats.norm.logpdf(y, f, params["noise_variance"] ** 0.5)

    data, options = with_outliers(problem("student_t")[2]), {"priors": False, "retries": 0}
    found = fv.fit(fv.Model(likelihood=normal), data, params={"noise_variance": 1.0}, **options)
    assert_allclose(fv.log_likelihood(fv.Model(), found.params, data), found.log_likelihood, 1e-6)
    assert_allclose(fv.fit(fv.Model(), data, **options).log_likelihood, found.log_likelihood, 1e-4)


def test_single_precision():
    model, params, data = problem("student_t")
    data = with_outliers(data)
    single = fv.Data(data.x, data.y, dtype=jnp.float32)
    got, expected = (fv.predict(fv.condition(model, params, d), [0.2, 0.7]) for d in (single, data))
    assert got.mean.dtype == np.float32
    assert_allclose(got, expected, rtol=0.02, atol=2e-3)
    assert fv.fit(model, single).converged


def test_a_first_search_at_low_rank_leaves_room_for_retries():
    rng, model = np.random.default_rng(0), fv.Model(likelihood=likelihoods.poisson)
    x = np.linspace(0, 1, 1200)
    f = 1 + 3 * x + 0.4 * np.sin(700 * x)
    data = fv.Data(x, rng.poisson(np.exp(f)))
    got = fv.predict(fv.condition(model, fv.fit(model, data), data), x)
    assert np.std(got.mean - f) < 0.2  # 0.28 for the trend alone


def test_many_rows_reach_the_optimum_on_every_solver():
    rng, model = np.random.default_rng(0), fv.Model(likelihood=likelihoods.bernoulli)
    x = rng.uniform(size=1200)
    data = fv.Data(x, rng.logistic(size=1200) < 2 * np.sin(9 * x))
    exact, few = (fv.fit(replace(model, solver=s), data) for s in (None, fv.Inducing(6)))
    start = fv.fit(model, data, params=exact.params, optimizer=None, retries=0, tolerance=1e-7)
    assert_allclose(exact.log_posterior, start.log_posterior, atol=1e-3)
    assert exact.log_likelihood - 10 < few.log_likelihood < exact.log_likelihood


@pytest.mark.parametrize(
    ("name", "y", "sizes", "message"),
    [
        ("poisson", [1, -1, 2], {}, "y is -1 in row 1, but a value of poisson is a count"),
        ("negative_binomial", [1, 2, 2.5], {}, "y is 2.5 in row 2"),
        ("bernoulli", [2, 1, 2], {}, r"y is 2 in row 0 \(and 1 more\).* 0 or 1"),
        ("binomial", [1, 4, 2], {"trials": 3}, "y is 4 in row 1.* at most its trials"),
        ("binomial", [1, 1, 2], {"trials": [3, 2.5, 3]}, "trials is no whole number in row 1"),
        ("binomial", [1, 1, 2], {}, "needs the number of trials"),
        ("poisson", [0, 1, 2], {"exposure": [0, 0, 1]}, "row 1.* 0 without exposure"),
        ("poisson", [0, 1, 2], {"exposure": [1, 1, -1]}, "exposure is negative in row 2"),
        ("poisson", [0, 1, 2], {"trials": 3}, "trials, which poisson does not read"),
        ("none", [0, 1, 2], {"exposure": 3}, "without a likelihood does not read"),
    ],
)
def test_impossible_values_name_their_row(name, y, sizes, message):
    with pytest.raises(ValueError, match=message):
        fv.fit(
            fv.Model(likelihood=getattr(likelihoods, name, None)), fv.Data([0, 1, 2], y, **sizes)
        )


def test_refusals():
    model, params, data = problem("poisson")
    post, stations = fv.condition(model, params, data), fv.Stations.from_samples(data.x, data.y)
    positive = fv.Model(likelihood=lambda y, f, params: jnp.log(y) - (y - f) ** 2)
    for call, message in [
        (lambda: fv.fit(replace(model, solver=fv.Vecchia()), data), "not accurate"),
        (lambda: fv.predict(post, [0.5], with_noise=True), "predict_values"),
        (lambda: fv.predict_values(post, [0.5]), "as exposure="),
        (lambda: fv.information_gain(post, [0.5]), "needs Gaussian noise"),
        (lambda: fv.fit_mixture(stations, model=model), "needs Gaussian noise"),
        (lambda: fv.condition(positive, params, fv.Data([0, 1], [1, -1])), "y in row 1"),
        (lambda: fv.condition(problem("student_t")[0], params, fv.Data([0], [1])), "'scale'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
