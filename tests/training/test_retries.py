"""A default fit finds the signal, wherever its first search ends."""

import jax
import numpy as np
import problems
import pytest

import fvgp_jax as fv
from fvgp_jax.kernels import Coregional, Sum, periodic, squared_exponential

MODEL = fv.Model()


def noisy(values, std, seed=0):
    return values + std * np.random.default_rng(seed).normal(size=np.shape(values))


def wave(t, period):
    return np.sin(2 * np.pi * t / period)


@pytest.mark.parametrize("solver", [None, fv.Vecchia()])
@pytest.mark.parametrize("last", [479.0, 1e7])
def test_twenty_days_of_a_daily_cycle(solver, last):
    t, model = np.r_[np.arange(479.0), last], fv.Model(solver=solver)
    data = fv.Data(t, noisy(5 * wave(t, 24), 0.5))
    got = fv.predict(fv.condition(model, fv.fit(model, data), data), t)
    assert np.std(got.mean - 5 * wave(t, 24)) < 0.3 and 0.2 < got.std.mean() < 0.4


@pytest.mark.parametrize(("size", "used", "rate"), [(40, 1, 12), (100, 2, 9)])
def test_a_wave_among_idle_columns(size, used, rate):
    for seed in range(10):
        x = np.random.default_rng(seed).uniform(size=(size + 100, 10))
        f = np.sin(rate * x[:, :used].sum(axis=1))
        data = fv.Data(x[:size], noisy(f[:size], 0.1, seed))
        got = fv.predict(fv.condition(MODEL, fv.fit(MODEL, data).params, data), x[size:])
        assert np.std(got.mean - f[size:]) < 0.25


def test_a_batch_retries_as_lone_fits_do():
    t = np.arange(120.0)
    members = [fv.Data(t, noisy(wave(t, period), 0.1)) for period in (7, 90, 8)]
    lone = np.array([fv.fit(MODEL, data).log_posterior for data in members])
    first = np.array([fv.fit(MODEL, data, retries=0).log_posterior for data in members])
    assert (lone - first > 50).tolist() == [True, False, True]
    np.testing.assert_allclose(fv.fit_many(MODEL, members).log_posterior, lone, atol=1e-3)


@pytest.mark.parametrize("bounds", [None, {"a.period": (20, 30), "b.period": (150, 200)}])
def test_a_day_beside_a_week(bounds):
    t = np.arange(0.0, 672, 2)
    data = fv.Data(t, noisy(wave(t, 168) + wave(t, 24) / 2, 0.1))
    found = fv.fit(fv.Model(Sum(a=periodic, b=periodic)), data, bounds=bounds).params
    assert sorted(found[term]["period"][0] for term in "ab") == pytest.approx([24, 168], rel=0.01)


def test_a_week_under_stronger_waves():
    t = np.arange(365.0)
    data = fv.Data(t, noisy(3 * np.sin(t / 17) + 2 * np.sin(t / 7.1) + wave(t, 7) / 2, 0.1))
    found = fv.fit(fv.Model(Sum(trend=squared_exponential, week=periodic)), data)
    assert found.params["week"]["period"][0] == pytest.approx(7, rel=0.01)


def test_a_period_through_a_wrapper_whose_outputs_cancel():
    t = np.arange(40.0)
    data = fv.Data.from_outputs(t, noisy(np.c_[wave(t, 7), 5 - wave(t, 7)], 0.1))
    model = fv.Model(Coregional(2, periodic), fv.means.PerOutput(2), fv.noise.PerOutput(2))
    assert fv.init_params(model, data)["period"][0] == pytest.approx(7, rel=0.03)


def test_uneven_sampling_shows_a_period_shorter_than_its_gaps():
    t = np.random.default_rng(0).uniform(0, 1000, 100)
    found = fv.fit(fv.Model(periodic), fv.Data(t, noisy(wave(t, 3.7), 0.2)))
    assert found.params["period"][0] == pytest.approx(3.7, rel=1e-3)


@pytest.mark.parametrize("priors", [True, False])
def test_a_warm_start_from_six_points_is_as_good_as_a_fresh_one(priors):
    for seed in range(20):
        x = np.random.default_rng(seed).uniform(0, 10, 60)
        data = fv.Data(x, noisy(np.sin(x), 0.3, seed))
        early = fv.fit(MODEL, jax.tree.map(lambda a: a[:6], data), priors=priors)
        warm = fv.fit(MODEL, data, params=early.params, priors=priors)
        assert warm.log_posterior > fv.fit(MODEL, data, priors=priors).log_posterior - 0.01


def test_ordinary_problems_end_as_high_as_from_the_truth():
    missed = []
    for seed in range(3 * len(problems.KINDS)):
        kind, model, data, truth = problems.problem(seed)
        found, best = fv.fit(model, data), fv.fit(model, data, params=truth, retries=0)
        missed += [(seed, kind)] * bool(found.log_posterior < best.log_posterior - 2)
    assert not missed


def test_white_noise_is_not_taken_for_a_cycle():
    for seed in range(20):
        y = np.random.default_rng(seed).normal(size=60)
        found = fv.fit(fv.Model(periodic), fv.Data(np.arange(60), y))
        assert found.params["noise_variance"] > 0.6 * y.var()
