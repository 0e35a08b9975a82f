"""Variances that allow for what was fitted."""

import pickle

import jax
import numpy as np
import oracles
import pytest
from oracles import PARAMS, assert_close, differences, flat

import fvgp_jax as fv

X, Y = oracles.problem(40)
NEW = 2 * oracles.problem(5, seed=1)[0]
DATA, MODEL, TREND = fv.Data(X, Y), fv.Model(), fv.Model(mean=fv.means.linear)
KERNEL = {name: PARAMS[name] for name in ("variance", "lengthscale", "noise_variance")}


def universal_kriging(x, y):
    """The mean and the covariance at `NEW` for a flat prior on a linear trend."""
    basis, new = np.c_[np.ones(len(x)), x], np.c_[np.ones(len(NEW)), NEW]
    system = np.block([[oracles.noisy_covariance(PARAMS, x), basis], [basis.T, np.zeros((3, 3))]])
    sides = np.c_[oracles.matern32(NEW, x, PARAMS), new]
    weights = np.linalg.solve(system, sides.T).T
    return weights[:, : len(x)] @ y, oracles.matern32(NEW, NEW, PARAMS) - weights @ sides.T


@pytest.fixture(scope="module")
def trend():
    return fv.fit(TREND, DATA, fixed=KERNEL, priors=False, tolerance=1e-12)


@pytest.fixture(scope="module")
def found():
    return fv.fit(MODEL, DATA, tolerance=1e-10)


def test_a_fitted_trend_gives_universal_kriging(trend):
    post, (mean, covariance) = fv.condition(TREND, trend, DATA), universal_kriging(X, Y)
    assert_close(np.r_[fv.predict(post, NEW)], np.r_[mean, covariance.diagonal()], 1e-5)
    assert_close(fv.covariance(post, NEW), covariance, 1e-5)
    known = fv.predict(fv.condition(TREND, trend.params, DATA), NEW).variance
    assert_close(known, oracles.posterior(PARAMS, X, Y, NEW)[1].diagonal())


def test_later_data_shows_how_far_off_the_trend_is():
    first, rest = (jax.tree.map(lambda a, s=s: a[s], DATA) for s in (slice(33), slice(33, 40)))
    early = fv.fit(TREND, first, fixed=KERNEL, priors=False)
    got = fv.predict(fv.append(fv.condition(TREND, early, first), rest), NEW)
    mean, covariance = universal_kriging(X, Y)
    assert_close(got.variance, covariance.diagonal() + (got.mean - mean) ** 2, 1e-5)


def test_the_kernels_parameters_count_twice_by_their_average_information():
    """With a fixed variance and noise, so that the overall scale is all but known."""
    fixed = {"mean": 0.2, "variance": 1.3, "noise_variance": 0.05}
    found = fv.fit(MODEL, DATA, fixed=fixed, priors=False)
    lengths, post = np.asarray(found.params["lengthscale"]), fv.condition(MODEL, found, DATA)

    def at(logs):
        return fixed | {"lengthscale": lengths * np.exp(logs)}

    matrix, zero = oracles.noisy_covariance(at(0), X), np.zeros(2)
    weights = np.linalg.solve(matrix, Y - 0.2)
    moves = differences(lambda u: oracles.noisy_covariance(at(u), X) @ weights, zero)
    slopes = differences(lambda u: oracles.posterior(at(u), X, Y, NEW)[0], zero)
    precision = moves @ np.linalg.solve(matrix, moves.T) / 2 + np.eye(2) / 9
    inflation = post.state.allowance.inflation
    expected = inflation * oracles.posterior(at(0), X, Y, NEW)[1]
    expected += 2 * slopes.T @ np.linalg.solve(precision, slopes)
    assert 1 < inflation < np.exp(2 * 3 / 40)  # which it would be if both set the scale
    assert_close(fv.covariance(post, NEW), expected, 1e-7)


def test_every_answer_agrees(found):
    post = fv.condition(MODEL, found, DATA)
    got, covariance = fv.predict(post, NEW), np.asarray(fv.covariance(post, NEW))
    assert (got.variance > 1.05 * fv.predict(fv.condition(MODEL, found.params, DATA), NEW)[1]).all()
    assert_close(covariance.diagonal(), got.variance)
    many = np.tile(NEW, (60, 1))
    for points in (NEW[:1], many):
        assert_close(np.array(fv.predict(post, points))[:, 0], np.array(got)[:, 0])
    keys = jax.random.split(jax.random.key(0), 3000)
    functions = jax.jit(jax.vmap(lambda key: fv.sample_function(key, post, frequencies=64)(NEW)))
    for draws in (fv.sample(keys[0], post, NEW, 3000), functions(keys)):
        white = np.linalg.solve(
            np.linalg.cholesky(covariance), np.asarray(draws - got.mean[None]).T
        )
        assert_close(white @ white.T / 3000, np.eye(5), 0.12)


def test_transforms_masks_and_files_keep_it(found, tmp_path):
    post = fv.condition(MODEL, found, DATA)
    expected = np.r_[fv.predict(post, NEW, with_noise=True)]

    def forecast(found, data):
        return fv.predict(fv.condition(MODEL, found, data), NEW, with_noise=True)

    fits = jax.tree.map(lambda a: np.stack([a, a]), found)
    batch = jax.jit(jax.vmap(forecast))(fits, fv.stack([DATA.padded(45), DATA]))
    assert_close(np.hstack(batch), np.stack([expected] * 2))
    fv.save(tmp_path / "both.npz", [post, found])
    loaded, fit = fv.load(tmp_path / "both.npz")
    for again in (loaded, fv.condition(MODEL, fit, DATA), pickle.loads(pickle.dumps(post))):
        assert_close(np.r_[fv.predict(again, NEW, with_noise=True)], expected)
    with pytest.raises(ValueError, match="is a batch"):
        fv.condition(MODEL, fits, DATA)
    with pytest.raises(ValueError, match="other shapes"):
        fv.condition(MODEL, found._replace(params=PARAMS | {"lengthscale": 0.3}), DATA)


def test_a_term_leaves_the_mean_out():
    model = fv.Model(fv.kernels.Sum(all=fv.kernels.matern32), fv.means.zero)
    post = fv.condition(model, fv.fit(model, DATA), DATA)
    assert_close(flat(fv.predict_term(post, NEW, "all")), flat(fv.predict(post, NEW)))


def test_a_networks_weights_count_as_known():
    model = fv.Model(
        mean=lambda x, p: p["offset"] + (x @ p["net"]["w"] + p["net"]["b"][None])[:, 0]
    )
    params = {"offset": 1.0, "net": {"w": np.ones((2, 1)), "b": np.ones(1)}}
    found = fv.fit(model, DATA, params=params)
    sizes = jax.tree.unflatten(
        jax.tree.structure(found.params), [a.shape[1] for a in found.prior_spread]
    )
    assert sizes["net"] == {"w": 0, "b": 0} and sizes["offset"] == 1


def test_bands_along_a_fitted_line_cover_it():
    x, errors, stds = np.linspace(0, 10, 40), [], []
    for seed in range(100):
        data = fv.Data(x, 2 + x / 2 + 0.5 * np.random.default_rng(seed).normal(size=40))
        got = fv.predict(fv.condition(TREND, fv.fit(TREND, data), data), [20.0])
        errors, stds = [*errors, got.mean[0] - 12], [*stds, got.std[0]]
    assert np.median(stds) == pytest.approx(0.41, rel=0.1)
    assert 0.92 <= np.mean(np.abs(errors) < 1.96 * np.array(stds)) <= 0.98


@pytest.mark.parametrize(("size", "widest"), [(11, 6), (30, 1.5)])
def test_bands_of_a_plane_in_ten_columns_cover_and_are_not_vague(size, widest):
    """Eleven points leave nothing to estimate the noise from."""
    rng, errors, stds = np.random.default_rng(0), [], []
    for _ in range(20):
        x = rng.normal(size=(size + 50, 10))
        y = x[:, 0] + 0.3 * rng.normal(size=len(x))
        data = fv.Data(x[:size], y[:size])
        got = fv.predict(fv.condition(TREND, fv.fit(TREND, data), data), x[size:], with_noise=True)
        errors, stds = [*errors, np.abs(got.mean - y[size:])], [*stds, got.std]
    assert np.mean(np.array(errors) < 1.96 * np.array(stds)) > 0.93
    assert np.median(np.linalg.norm(stds, axis=1) / np.linalg.norm(errors, axis=1)) < widest


def test_a_column_that_varies_only_by_rounding_is_constant():
    level = np.where(np.arange(len(Y)) % 2, 0.1 + 0.2, 0.3)
    answers = []
    for column in (level, 0 * level + 0.3):
        data = fv.Data(np.c_[X, column], Y)
        post = fv.condition(MODEL, fv.fit(MODEL, data), data)
        answers.append(np.r_[fv.predict(post, np.c_[NEW, np.full(len(NEW), 0.3000001)])])
    assert_close(*answers, 1e-2)


def test_bands_from_ten_points_cover():
    rng, inside = np.random.default_rng(0), []
    for _ in range(100):
        x = rng.uniform(size=(40, 3))
        matrix = oracles.noisy_covariance(PARAMS | {"lengthscale": 0.6}, x)
        y = np.linalg.cholesky(matrix) @ rng.normal(size=40)
        data = fv.Data(x[:10], y[:10])
        got = fv.predict(fv.condition(MODEL, fv.fit(MODEL, data), data), x[10:], with_noise=True)
        inside.append(np.abs(got.mean - y[10:]) < 1.96 * got.std)
    assert 0.92 < np.mean(inside) < 0.98


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_the_units_of_the_values_do_not_matter(found, scale):
    data = fv.Data(X, scale * Y)
    got = fv.predict(fv.condition(MODEL, fv.fit(MODEL, data, tolerance=1e-10), data), NEW).std
    assert_close(got / scale, fv.predict(fv.condition(MODEL, found, DATA), NEW).std, 1e-5)


def test_another_order_of_named_columns_is_refused():
    data, swapped = (fv.Data({name: X[:, "ab".index(name)] for name in o}, Y) for o in ("ab", "ba"))
    optima = fv.find_optima(jax.random.key(0), MODEL, data, walkers=2, rounds=1)
    for found in (fv.fit(MODEL, data), optima[0]):
        fv.condition(MODEL, found, data)
        with pytest.raises(ValueError, match="the fit had them in another"):
            fv.condition(MODEL, found, swapped)


@pytest.mark.parametrize("size", [10, 30])
def test_bands_cover_a_process_with_a_trend(size):
    """Inside the data and beyond it, with a length scale of a tenth of its span."""
    rng, inside = np.random.default_rng(size), []
    truth = {"variance": 1.0, "lengthscale": 0.1, "noise_variance": 1e-9}
    for _ in range(150):
        x = np.r_[rng.uniform(size=size + 20), rng.uniform(1, 2, 20)][:, None]
        f = np.linalg.cholesky(oracles.noisy_covariance(truth, x)) @ rng.normal(size=len(x))
        f += 3 * rng.normal() * x[:, 0]
        data = fv.Data(x[:size], f[:size] + 0.3 * rng.normal(size=size))
        got = fv.predict(fv.condition(TREND, fv.fit(TREND, data), data), x[size:])
        inside.append(np.reshape(np.abs(got.mean - f[size:]) < 1.96 * got.std, (2, 20)))
    assert np.mean(inside, axis=(0, 2)) == pytest.approx([0.95, 0.95], abs=0.03)
