"""The summary, the plots and the scikit-learn estimator of a mixture. They share one fit."""

import io
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from oracles import assert_close
from scipy import stats
from sklearn.utils.estimator_checks import check_estimator

import fvgp_jax as fv
import fvgp_jax.sklearn
from fvgp_jax import plot
from fvgp_jax.mixture import report
from fvgp_jax.mixture.scales import Scale
from fvgp_jax.sklearn import DistributionRegressor

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "idle": RNG.choice([0.0, 1.0, 2.0], 4000),
        "kind": RNG.choice(["calm", "wild"], 4000),
        "dose": RNG.choice(np.linspace(0, 1, 5), 4000),
    }
)
WEIGHTS = np.r_[0, 1, RNG.integers(1, 3, 3998)]


def truth(x):
    """The dose moves the distribution, and the kind only widens it."""
    return stats.norm(4 * x["dose"], np.where(x["kind"] == "wild", 1.2, 0.4))


Y = np.r_[1e6, -999, truth(X[2:]).rvs(random_state=0).round(2)]  # one without weight, and a stray
NEW = pd.DataFrame({"dose": [0.3, 0.6, 0.9], "kind": ["wild", "calm", "calm"], "idle": 0.5})


@pytest.fixture(scope="module")
def estimator():
    with jax.enable_x64(False):
        return DistributionRegressor(1).fit(X, Y, WEIGHTS)


@pytest.fixture
def ax():
    return Figure().subplots()


def test_estimator_gives_the_true_distribution(estimator):
    true, y = truth(NEW), np.array([1.0, 2.0, 4.0])
    with jax.enable_x64(False):
        mean, std = pickle.loads(pickle.dumps(estimator)).predict(NEW, return_std=True)
        quantiles = estimator.predict_quantiles(NEW, [0.1, 0.5, 0.8])
        median = estimator.predict_quantiles(NEW, 0.5)
        score = estimator.score(NEW, y, sample_weight=[3, 1, 0])
        below = estimator.predict_distribution(NEW).cdf(y)
    np.testing.assert_allclose([mean, std], [true.mean(), true.std()], atol=0.1)
    np.testing.assert_allclose(quantiles.T, true.ppf([[0.1], [0.5], [0.8]]), atol=0.15)
    assert_close(median, quantiles[:, 1])
    assert_close(score, stats.norm(mean, std).logpdf(y) @ [0.75, 0.25, 0])
    assert_close(below, stats.norm(mean, std).cdf(y), 1e-4)
    assert list(estimator.feature_names_in_) == list(X)
    with pytest.raises(ValueError, match="levels has shape"):
        estimator.predict_quantiles(NEW, [[0.5]])
    with pytest.raises(ValueError, match="sample_weight"):
        DistributionRegressor().fit(X, Y, -WEIGHTS)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_estimator_follows_the_conventions(monkeypatch):
    """With least squares as the engine: the checks fit a hundred times, in many shapes."""

    def fit(stations, *_, **__):
        count, mean, _ = stations.moments()
        root = count[:, None] ** 0.5
        return np.linalg.lstsq(root * stations.x, root * mean)[0]

    def predict(slopes, x):
        means = x.values @ slopes
        return fv.Mixture(np.ones_like(means), means, np.ones_like(means))

    monkeypatch.setattr(fvgp_jax.sklearn, "fit_mixture", fit)
    monkeypatch.setattr(fvgp_jax.sklearn, "predict_mixture", predict)
    with jax.enable_x64(False):
        check_estimator(DistributionRegressor())


def test_small_weights_keep_their_proportions(monkeypatch):
    monkeypatch.setattr(fvgp_jax.sklearn, "fit_mixture", lambda stations, *_, **__: stations)
    x, weights = np.array([[3.0], [1], [2], [3], [0]]), np.array([0.1, 0.4, 0, 0.1, 0.4])
    stations = DistributionRegressor().fit(x, Y[2:7], weights).fit_
    assert_close(stations.moments().count, np.array([0.4, 0.4, 0.2]) / (weights @ weights))


def test_summary_ranks_the_inputs_by_their_true_influence(estimator):
    found, levels = fv.summary(estimator.fit_), (np.arange(50)[:, None] + 0.5) / 50
    apart = np.mean(np.abs(Y[3:] - Y[2:-1]))
    assert [name for name, _ in found.inputs] == ["dose", "kind", "idle"]
    for name, change in found.inputs:
        swapped = X.assign(**{name: np.roll(X[name], 1)})
        expected = np.abs(truth(swapped).ppf(levels) - truth(X).ppf(levels)).mean() / apart
        assert change == pytest.approx(expected, rel=0.15, abs=0.02)
    (component,) = found.components
    assert component == pytest.approx((1, 2, 0.8 * 1.349), rel=0.05)
    assert found.assumptions == [
        "Values: real numbers; 1 stray value set aside.",
        "Each value is taken as spread over a step of 0.01.",
    ]
    assert "30 stations" in str(found) and "\ndose " in str(found)
    for mistake in ((estimator.fit_, None, X), (fv.Model(),)):
        with pytest.raises(TypeError, match="for a mixture"):
            fv.summary(*mistake)


def test_summary_sees_a_change_of_correlation(estimator, monkeypatch):
    def predict(_, x):
        covariance = np.eye(2)[None] + 0.45 * x.values[:, :1, None] * (1 - np.eye(2))
        size = len(covariance)
        return fv.VectorMixture(np.ones((size, 1)), np.zeros((size, 1, 2)), covariance[:, None])

    monkeypatch.setattr(report, "predict_mixture", predict)
    found = fv.summary(estimator.fit_)
    assert found.inputs[0].name == "idle" and found.inputs[0].change > 0.02
    assert found.inputs[1].change < 1e-12 and "1.35, 1.35" in str(found)


def test_centiles(estimator, ax):
    x = X[1:].iloc[:, ::-1].copy()
    x.iloc[0] = 0.5, "wild", 1.0  # where the stray would be drawn
    stations = fv.Stations.from_samples(x, Y[1:])
    plot.centiles(estimator.fit_, "dose", stations, at={"kind": "wild"}, levels=[0.9, 0.5], ax=ax)
    dots, _, upper = ax.lines
    np.testing.assert_allclose(upper.get_ydata(), 4 * upper.get_xdata() + 1.2816 * 1.2, atol=0.2)
    near = (X.kind == "wild") & (X.idle == 1) & (np.abs(Y) < 100)
    assert_close(np.unique(dots.get_ydata()), np.unique(Y[near]))
    assert (ax.get_title(), upper.get_label()) == ("kind = wild, idle = 1", "90%")
    ax.clear()
    (line,) = plot.centiles(estimator.fit_, 1, at={-1: 0.25}, levels=0.9, ax=ax).lines
    heights = line.get_ydata()[::3]
    heights = {t.get_text(): h for t, h in zip(ax.get_xticklabels(), heights, strict=True)}
    assert heights == pytest.approx({"calm": 1.513, "wild": 2.538}, abs=0.15)
    ax.figure.savefig(io.BytesIO())


def test_statistic_map(estimator, ax):
    plot.statistic_map(estimator.fit_, lambda dist: dist.sf(2), ["dose", "kind"], ax=ax)
    kinds = np.array([[label.get_text()] for label in ax.get_yticklabels()])
    expected = truth({"dose": np.linspace(0, 1, 60), "kind": kinds}).sf(2)
    np.testing.assert_allclose(ax.collections[0].get_array(), expected, atol=0.05)
    with pytest.raises(ValueError, match="one number for each"):
        plot.statistic_map(estimator.fit_, lambda dist: dist.weights, ["dose", "kind"], ax=ax)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs 1 of the inputs"),
        ({"along": "does"}, "none of the inputs"),
        ({"along": "dose", "at": {"dose": 1}}, "that the plot varies"),
        ({"along": "dose", "at": {"kind": "mild"}}, "'mild'"),
        ({"along": "dose", "at": {"idle": np.nan}}, r"at\['idle'\]"),
        ({"along": "dose", "levels": [3, 97]}, "between 0 and 1"),
    ],
)
def test_centiles_refuse(estimator, options, message):
    with pytest.raises(ValueError, match=message):
        plot.centiles(estimator.fit_, **options)


@pytest.mark.parametrize("width", [1e-2, 3e-3, 1e-7])
@pytest.mark.parametrize("weight", [0.02, 0.6])
def test_drawn_density_integrates_to_one(width, weight, ax):
    weights, means = np.array([weight, 1 - weight]), np.array([0.7, 0.0])
    (line,) = plot.distribution(fv.Mixture(weights, means, np.array([width**2, 4])), ax=ax).lines
    y, density = line.get_data()
    assert np.trapezoid(density, y) == pytest.approx(0.996, abs=1e-3)  # the tails are left out
    assert_close(density, stats.norm.pdf(y[:, None], means, [width, 2]) @ weights, 1e-6)


def test_counts_are_drawn_as_bars(ax):
    dist = fv.Mixture(*np.array([[1.0], [1.0], [2.25]]), lower=0.0, scale=Scale.of(step=1))
    plot.distribution(dist, [0, 0, 1, 3], ax=ax)
    (bars,), observed = ax.containers, ax.patches[0].get_data()
    assert_close([bar.get_center()[0] for bar in bars], np.arange(6))
    assert_close(bars.datavalues, np.diff(stats.norm(1, 1.5).cdf(np.r_[-np.inf, 0.5:6])))
    assert_close(observed.values, [0.5, 0.25, 0, 0.25, 0, 0])
    assert not ax.lines


def test_a_warped_density_is_drawn_in_the_values_units(ax):
    dist = fv.Mixture(*np.array([[1.0], [-2.0], [4.0]]), lower=0.0, scale=Scale.of(0, 50))
    (line,) = plot.distribution(dist, bins=[-10, 100, 700], ax=ax).lines  # and no mass at 0
    assert np.trapezoid(*line.get_data()[::-1]) == pytest.approx(1, abs=2e-3)
