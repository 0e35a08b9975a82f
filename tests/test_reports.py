"""Summaries, single terms, plots, progress bars, and the scikit-learn estimator."""

import io
import sys

import jax
import matplotlib
import numpy as np
import oracles
import pandas as pd
import pytest
from oracles import PARAMS, assert_close, differences
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import fvgp_jax as fv
from fvgp_jax import plot
from fvgp_jax._base.progress import progress
from fvgp_jax.sklearn import GPClassifier, GPRegressor

matplotlib.use("agg")
X, Y = oracles.problem(30)
DATA = fv.Data(pd.DataFrame(X, columns=["cost in $ or $", "b"]), Y)


def test_summary():
    found = fv.fit(
        fv.Model(),
        DATA,
        priors=False,
        fixed={"mean": 0},
        bounds={"noise_variance": (0.05, 1)},
        tolerance=1e-10,
    )
    report, best = fv.summary(fv.Model(), found, DATA), jax.device_get(found.params)

    def value(t):
        return oracles.log_likelihood(best | {"lengthscale": t[:2], "variance": t[2]}, X, Y)

    curvature = differences(
        lambda t: differences(value, t, 1e-3), np.r_[best["lengthscale"], best["variance"]], 1e-3
    )
    table = pd.DataFrame(report.rows).set_index("name")
    assert_close(table.standard_error.dropna(), np.diag(np.linalg.inv(-curvature)) ** 0.5, 1e-4)
    assert table.note.tolist() == ["", "", "fixed", "on its lower bound", ""]
    assert "lengthscale[cost in $ or $]" in str(report) and "Converged after" in str(report)
    with pytest.raises(ValueError, match="that it was fitted with"):
        fv.summary(fv.Model(), found, fv.Data(X[:, ::-1], Y))
    idle = fv.Data(np.c_[X[:, 0], np.ones(30)], Y)
    assert (
        fv.summary(fv.Model(), fv.fit(fv.Model(), idle), idle)
        .rows[1]
        .note.startswith("not determined")
    )


def test_terms_of_a_sum():
    model = fv.Model(fv.kernels.Sum(slow=fv.kernels.matern32, fast=fv.kernels.matern32))
    fast = {"variance": 0.3, "lengthscale": 0.1}
    post = fv.condition(model, PARAMS | {"slow": PARAMS, "fast": fast}, DATA)
    cross = oracles.matern32(X[:4], X, fast)
    gain = cross @ np.linalg.inv(oracles.noisy_covariance(PARAMS, X) + oracles.matern32(X, X, fast))
    got = fv.predict_term(post, X[:4], "fast")
    assert_close(np.r_[got], np.r_[gain @ (Y - 0.2), 0.3 - (gain * cross).sum(axis=1)])
    with pytest.raises(ValueError, match=r"\['slow', 'fast'\]"):
        fv.predict_term(post, X, "quick")


def test_plots_draw_the_numbers():
    line = fv.condition(fv.Model(), PARAMS | {"lengthscale": 0.4}, fv.Data(X[:, 0], Y))
    ax = plot.curve(line, [0.5, 0.1])
    assert_close(ax.lines[1].get_ydata(), fv.predict(line, [0.1, 0.5]).mean)
    mean, _ = plot.surface(fv.condition(fv.Model(), PARAMS, DATA))
    mean.figure.savefig(io.BytesIO())
    assert mean.get_xlabel() == "cost in $ or $" and not mean.xaxis.label.get_parse_math()
    dist = fv.Mixture(np.ones((1, 1)), np.zeros((1, 1)), np.ones((1, 1)), lower=0.0)
    ax = plot.distribution(dist, Y.clip(0))
    assert_close(
        ax.lines[0].get_ydata(), np.exp(-(ax.lines[0].get_xdata() ** 2) / 2) / (2 * np.pi) ** 0.5
    )
    assert ax.lines[1].get_label() == "50% exactly at 0"
    pit = np.linspace(0, 1, 201)[None] ** 2
    assert_close(plot.calibration(fv.Scores(None, None, pit)).lines[0].get_ydata(), pit[0])
    (ax,) = plot.traces(fv.Samples({"a": X.T, "frozen": np.ones((2, 30))}, None, None, None))
    assert_close(ax.lines[1].get_ydata(), X[:, 1])
    with pytest.raises(ValueError, match="needs x of shape"):
        plot.surface(line)
    matplotlib.pyplot.close("all")


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    with progress(3, "outer") as outer, progress(3, "inner") as inner:
        for bar in (outer, inner):
            getattr(bar, "refresh", bar.update)()
    assert ("outer" in stream.getvalue()) == terminal and "inner" not in stream.getvalue()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_sklearn_estimator():
    with jax.enable_x64(False):
        check_estimator(GPRegressor())
        pipeline = make_pipeline(StandardScaler(), GPRegressor())
        assert cross_val_score(pipeline, X, Y, cv=3).mean() > 0.8
        estimator = GPRegressor(fixed=PARAMS).fit(X, Y)
        mean, std = estimator.predict(X[:3] + 0.1, return_std=True)
    expected = oracles.posterior(PARAMS, X, Y, X[:3] + 0.1)
    assert_close(np.r_[mean, std**2], np.r_[expected[0], np.diag(expected[1]) + 0.05])


def test_sklearn_regressor_has_several_outputs_and_joint_answers():
    new, estimator = X[:3] + 0.1, GPRegressor(fixed=PARAMS).fit(X, np.column_stack([Y, 1 - Y]))
    (mean, matrix), draws = estimator.predict(new, return_cov=True), estimator.sample_y(new, 20_000)
    assert_close(estimator.predict(new, return_std=True)[1] ** 2, matrix.diagonal().T)
    for i, y in enumerate([Y, 1 - Y]):
        expected = oracles.posterior(PARAMS, X, y, new)
        assert_close(mean[:, i], expected[0])
        assert_close(matrix[..., i], expected[1] + 0.05 * np.eye(3))
        np.testing.assert_allclose(np.cov(draws[:, i]), matrix[..., i], atol=0.01)
        np.testing.assert_allclose(draws[:, i].mean(axis=1), mean[:, i], atol=0.02)
    assert abs(np.corrcoef(draws[0])[0, 1]) < 0.03


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_sklearn_classifier():
    x = np.random.default_rng(0).normal(size=(400, 2))
    labels = np.array(["west", "middle", "east"])[np.digitize(x[:, 0], [-0.5, 0.5])]
    with jax.enable_x64(False):
        check_estimator(GPClassifier())
        estimator = GPClassifier().fit(x[:100], labels[:100])
    chances = estimator.predict_proba(x[100:])[labels[100:, None] == estimator.classes_[None]]
    assert estimator.score(x[100:], labels[100:]) > 0.9 and -np.log(chances).mean() < 0.2


def test_sklearn_regressor_follows_an_outbreak_that_has_ended():
    x = np.arange(100.0)[:, None]
    y = np.random.default_rng(0).poisson(200 * np.exp(-(((x[:, 0] - 30) / 6) ** 2) / 2))
    estimator = GPRegressor(fv.Model(likelihood=fv.likelihoods.poisson)).fit(x, y)
    assert estimator.score(x, y) > 0.98 and estimator.predict([[99], [107]]).max() < 0.1
    with pytest.raises(ValueError, match="need bernoulli"):
        GPClassifier(estimator.model).fit(x, y > 0)


def test_counts_are_plotted_as_rates():
    model, counts = fv.Model(likelihood=fv.likelihoods.poisson), np.arange(len(X)) % 4
    params = {"variance": 1, "lengthscale": 0.3, "mean": 0}
    post = fv.condition(model, params, fv.Data(X[:, 0], counts, exposure=2))
    dots, line = plot.curve(post, [0.2, 0.4]).lines
    assert_close(dots.get_ydata(), counts / 2)
    assert_close(line.get_ydata(), np.exp(fv.predict(post, [0.2, 0.4]).mean))
    matplotlib.pyplot.close("all")
