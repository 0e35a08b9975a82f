"""Tables of one value per row, whose true distribution is known. Most share a compilation."""

import jax
import numpy as np
import pandas as pd
import pytest
from oracles import assert_close, differences
from scipy import stats

import fvgp_jax as fv
from fvgp_jax.mixture import many_stations

SIZE = 2400
OFFSETS = {"clay": 0.0, "loam": 1.5, "sand": -1.0}


def table(size, seed):
    rng = np.random.default_rng(seed)
    columns = {"t": rng.uniform(size=size), "idle": rng.normal(size=size)}
    return pd.DataFrame(columns | {"soil": rng.choice(list(OFFSETS), size)})


def two_modes(x):
    """Weights, means and standard deviations, (2, N) each."""
    t, offset = x.t.to_numpy(), x.soil.map(OFFSETS).to_numpy(float)
    means = offset + np.sin(5 * t), offset + 3 + 0 * t
    return np.array([[0.9 - 0.7 * t, 0.1 + 0.7 * t], means, [0.2 + 0.3 * t, 0.4 + 0 * t]])


def draw(x, seed):
    rng, (weights, means, stds) = np.random.default_rng(seed), two_modes(x)
    values = np.where(rng.uniform(size=len(x)) < weights[0], *rng.normal(means, stds))
    return values, np.log((weights * stats.norm.pdf(values, means, stds)).sum(axis=0))


X, NEW = table(SIZE, 0), table(4000, 1)
Y, (Y_NEW, TRUE) = draw(X, 2)[0], draw(NEW, 3)


@pytest.fixture(scope="module")
def fitted():
    return fv.fit_mixture(fv.Stations.from_samples(X, Y))


def test_predicts_nearly_as_well_as_the_truth_and_is_calibrated(fitted):
    dist = fv.predict_mixture(fitted, NEW)
    assert np.mean(TRUE - dist.log_prob(Y_NEW)) < 0.03
    assert stats.kstest(np.asarray(dist.cdf(Y_NEW)), "uniform").statistic < 0.025


def test_units_names_and_the_order_of_rows_change_nothing(fitted):
    def recoded(x):
        return x.assign(
            t=1e9 + 3600 * x.t, soil=x.soil.map({"clay": "z", "loam": "y", "sand": "x"})
        )

    order = np.random.default_rng(0).permutation(SIZE)
    other = fv.fit_mixture(fv.Stations.from_samples(recoded(X).iloc[order], 1e-6 * Y[order] - 1e-3))
    got = (fv.predict_mixture(other, recoded(NEW)).cdf(1e-6 * Y_NEW - 1e-3),)
    assert np.std(got[0] - fv.predict_mixture(fitted, NEW).cdf(Y_NEW)) < 0.01


def test_is_continuous_and_differentiable_at_the_training_rows(fitted):
    at = fitted.x[:1]

    def chance(t):
        return fv.predict_mixture(fitted, at + t * np.array([[1.0, 0, 0]])).sf(2.0)[0]

    assert_close(chance(1e-9), chance(0.0), 1e-7)
    assert_close(jax.jit(jax.grad(chance))(0.3), differences(chance, 0.3, 1e-6)[0], 1e-5)


def test_has_no_kink_where_a_warp_bends(fitted):
    knots = np.asarray(fitted.shared.coordinates.knots[0, 1:-1])
    below, at, above = (
        fv.predict_mixture(fitted, NEW[: len(knots)].assign(t=knots + step)).mean
        for step in (-1e-6, 0, 1e-6)
    )
    assert_close((at - below) / 1e-6, (above - at) / 1e-6, 1e-3)


def test_error_bars_grow_beyond_the_data_and_for_an_unseen_level(fitted):
    new = pd.DataFrame({"t": [0.5, 4.0, 0.5], "idle": 0.0, "soil": ["clay", "clay", "peat"]})
    errors = fv.sample_mixtures(jax.random.key(0), fitted, new, 300).mean.std(axis=0)
    assert errors[0] < 0.15 and errors[1] > 0.5
    assert errors[2] > 0.5  # the levels' offsets have a standard deviation of 1


def test_a_refit_carries_on_unless_there_is_a_new_level(fitted, monkeypatch):
    rounds, train = [], many_stations.trained
    monkeypatch.setattr(
        many_stations, "trained", lambda *a: train(*a[:4], lambda: rounds.append(1))
    )
    again = fv.fit_mixture(fv.Stations.from_samples(X, Y + 0.3 * X.t), start=fitted)
    moved = fv.predict_mixture(again, NEW).log_prob(Y_NEW + 0.3 * NEW.t)
    assert np.mean(TRUE - moved) < 0.03 and len(rounds) <= 11
    renamed = fv.Stations.from_samples(X.replace({"soil": {"loam": "peat"}}), Y)
    dist = fv.predict_mixture(fv.fit_mixture(renamed, start=fitted), NEW.replace({"loam": "peat"}))
    assert np.mean(TRUE - dist.log_prob(Y_NEW)) < 0.03


def test_finds_detail_from_day_to_day_and_saves_it(tmp_path):
    rng = np.random.default_rng(0)
    days = rng.normal(size=240)
    x, new = (rows.assign(t=np.floor(240 * rows.t)) for rows in (X, NEW))
    truth, expected = (days[rows.t.astype(int)] + rows.soil.map(OFFSETS) for rows in (x, new))
    fitted = fv.fit_mixture(fv.Stations.from_samples(x, rng.normal(truth, 0.3)))
    dist = fv.predict_mixture(fitted, new)
    assert np.std(dist.mean - expected.to_numpy()) < 0.16  # ten values a day leave 0.1
    assert np.mean(np.abs(dist.cdf(rng.normal(expected, 0.3)) - 0.5) < 0.45) == pytest.approx(
        0.9, abs=0.025
    )
    fv.save(tmp_path / "fit.npz", fitted)
    assert_close(fv.predict_mixture(fv.load(tmp_path / "fit.npz"), new).mean, dist.mean)


def test_follows_growth_that_is_fast_early_and_slow_later():
    rng = np.random.default_rng(0)

    def head(age):
        return 57.3 - 11.5 * np.exp(-age / 0.4) - 10.8 * np.exp(-age / 6)

    age, grid = 21 * rng.uniform(size=500) ** 2, np.r_[1 / 12, 0.25, 0.5, 1:21]
    fitted = fv.fit_mixture(fv.Stations.from_samples(age, rng.normal(head(age), 1.5)))
    dist = fv.predict_mixture(fitted, grid)
    assert np.abs(dist.quantile(0.5) - head(grid)).max() < 0.8
    assert np.abs(dist.quantile(0.996) - head(grid) - 2.652 * 1.5).max() < 1.5


def test_many_stations_of_vectors_in_tilted_clusters():
    rng = np.random.default_rng(0)

    def vectors(t):
        along, across = rng.normal(0, 3, len(t)), rng.normal(rng.choice([-1.3, 1.3], len(t)), 0.2)
        return np.column_stack([along + across + 2 * t, along - across])

    t, new = rng.uniform(size=(2, SIZE))
    dist = fv.predict_mixture(fv.fit_mixture(fv.Stations.from_samples(t, vectors(t))), new)
    entropy = stats.norm(0, [3, 0.2]).entropy().sum() + 2 * np.log(2)
    assert -dist.log_prob(vectors(new)).mean() < entropy + 0.08


def test_a_model_of_ones_own_gets_a_gp_for_each_field(monkeypatch):
    monkeypatch.setattr(many_stations, "trained", None)
    stations = fv.Stations.from_samples(X.t[:320], Y[:320])
    assert fv.fit_mixture(stations, 1, model=fv.Model(), rounds=1).gps.centre.shape == (1, 3)


@pytest.mark.parametrize("spread", [0, 1])
def test_what_stations_have_of_their_own_shows_there_and_widens_the_rest(spread):
    rng = np.random.default_rng(0)
    x, new = rng.uniform(size=(2, 400, 2))

    def values(x):
        return rng.normal(np.sin(5 * x[:, :1]) + spread * rng.normal(size=(400, 1)), 0.3, (400, 16))

    seen, unseen = np.hsplit(values(x), 2)
    fitted = fv.fit_mixture(fv.Stations.from_groups(x, seen))
    at, beside = (fv.predict_mixture(fitted, x + step).log_prob(unseen.T) for step in (0, 1e-9))
    assert -at.mean() < stats.norm(0, 0.3 * np.sqrt(1 + spread / 8)).entropy() + 0.1
    assert (np.abs(at - beside).max() < 1e-5) == (spread == 0)
    assert_close(jax.jit(fv.predict_mixture)(fitted, x).log_prob(unseen.T), at)
    elsewhere = fv.predict_mixture(fitted, new).log_prob(values(new).T)
    assert -elsewhere.mean() < stats.norm(0, np.hypot(0.3, spread)).entropy() + 0.08


@pytest.mark.parametrize("spread", [0, 1])
def test_levels_with_few_rows_each_are_not_overfitted(spread):
    rng = np.random.default_rng(0)
    effects, levels = spread * rng.normal(size=600), rng.integers(600, size=2 * SIZE)
    levels[:600] = np.arange(600)
    x = pd.DataFrame({"t": rng.normal(size=2 * SIZE), "school": pd.Categorical(levels)})
    noisy = rng.normal(effects[levels])
    (seen, unseen), y = np.split(levels, 2), x.t.to_numpy() + noisy
    fitted = fv.fit_mixture(fv.Stations.from_samples(x[:SIZE], y[:SIZE]))
    variance = spread / (1 + spread * np.bincount(seen))
    mean = variance * np.bincount(seen, noisy[:SIZE])
    best = stats.norm.logpdf(noisy[SIZE:], mean[unseen], np.sqrt(1 + variance[unseen]))
    assert np.mean(best - fv.predict_mixture(fitted, x[SIZE:]).log_prob(y[SIZE:])) < 0.03
