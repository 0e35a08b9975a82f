"""Data frames, times and missing values give the same as clean input, through every entry point."""

import datetime
import pickle

import jax
import matplotlib
import numpy as np
import oracles
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import PARAMS, assert_close
from scipy import sparse

import fvgp_jax as fv
from fvgp_jax import plot
from fvgp_jax.ggmp import GGMP, hyperparameters
from fvgp_jax.gp import GP, fvGP
from fvgp_jax.kernels import Coregional, OnColumns, Sum, matern32, periodic
from fvgp_jax.numpyro import GaussianProcess
from fvgp_jax.sklearn import GPRegressor

matplotlib.use("agg")
X, Y = oracles.problem(25)
DAY, START = 86400, 1_709_251_200  # 1 March 2024
SECONDS = np.c_[START + np.round(10 * DAY * X[:, 0]), X[:, 1]]
NEW = SECONDS[:3] + [[3600, 0.05]]
TIMED = PARAMS | {"lengthscale": np.array([4.0 * DAY, 0.7])}
EXPECTED = oracles.posterior(TIMED, SECONDS, Y, NEW)[0]


def columns(x, unit="us"):
    return {"time": x[:, 0].astype("datetime64[s]").astype(f"datetime64[{unit}]"), "load": x[:, 1]}


def swapped(x, unit="ns"):
    return dict(reversed(columns(x, unit).items()))


FORMS = {
    "pandas": lambda x: pd.DataFrame(columns(x, "s")),
    "nullable": lambda x: pd.DataFrame(columns(x)).convert_dtypes(),
    "objects": lambda x: pd.DataFrame(columns(x)).astype(object),
    "polars": lambda x: pl.DataFrame(columns(x, "ms")),
    "polars in ns": lambda x: pl.DataFrame(columns(x, "ns")),
    "dict": columns,
    "dict of lists": lambda x: {name: c.tolist() for name, c in columns(x).items()},
    "structured": lambda x: np.rec.fromarrays(list(columns(x, "ns").values()), names="time,load"),
    "rows": lambda x: list(zip(*columns(x, "ns").values(), strict=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_table_gives_the_same_through_every_interface(form):
    x, h = FORMS[form](SECONDS), [1.3, 4 * DAY, 0.7]
    data = fv.Data(x, Y)
    np.testing.assert_array_equal(data.x, SECONDS)
    assert data.columns == (None if form == "rows" else ("time", "load"))
    np.testing.assert_array_equal(fv.Stations.from_samples(x, Y).x, np.unique(SECONDS, axis=0))
    value = GaussianProcess(fv.Model(), TIMED, x).log_prob(pl.Series(Y))
    assert_close(value, oracles.log_likelihood(TIMED, SECONDS, Y))
    post, estimator = fv.condition(fv.Model(), TIMED, data), GPRegressor(fixed=TIMED).fit(x, Y)
    gp = GP(2, x, Y, h, 0.05, gp_mean_function=constant)
    for new in (FORMS[form](NEW), NEW, *([pl.DataFrame(swapped(NEW))] if data.columns else [])):
        assert_close(fv.predict(post, new).mean, EXPECTED)
        assert_close(estimator.predict(new), EXPECTED)
        assert_close(gp.posterior_mean(new)["f(x)"], EXPECTED)


def constant(x, h):
    return 0.2 + 0 * x[:, 0]


@settings(deadline=None, derandomize=True, max_examples=40)
@given(st.integers(-(2**42), 2**42), st.sampled_from(["ms", "us", "ns"]))
def test_a_time_is_the_same_number_in_any_unit(milliseconds, unit):
    time = np.datetime64(milliseconds, "ms")
    array = np.array([time], f"datetime64[{unit}]")
    forms = (
        array,
        list(array),
        [time.item()],
        pd.Series(array),
        pl.Series(array),
        [pd.Timestamp(time)],
    )
    (number,) = {fv.Data(x, [0]).x.item() for x in forms}
    assert number == pytest.approx(milliseconds / 1000, rel=1e-15, abs=1e-15)


def test_the_estimator_takes_times_in_one_unit_and_then_another():
    fixed = TIMED | {"lengthscale": datetime.timedelta(4)}
    estimator = GPRegressor(fixed=fixed).fit(columns(SECONDS)["time"][:, None], Y)
    expected = oracles.posterior(TIMED | {"lengthscale": 4 * DAY}, SECONDS[:, :1], Y, NEW[:, :1])[0]
    assert_close(estimator.predict(columns(NEW, "ns")["time"][:, None]), expected)
    assert not hasattr(estimator, "feature_names_in_")
    named = GPRegressor(fixed=TIMED).fit(columns(SECONDS), Y)
    assert (
        named.feature_names_in_.tolist() == list(named.posterior_.data.columns) == ["time", "load"]
    )


def test_one_row_in_any_form():
    post = fv.condition(fv.Model(), TIMED, fv.Data(columns(SECONDS), Y))
    frame = pd.DataFrame(swapped(NEW))
    row = pl.DataFrame(swapped(NEW)).row(0, named=True)
    for one in (
        frame.iloc[0],
        row,
        [row["time"], row["load"]],
        frame[:1].to_records(index=False)[0],
    ):
        assert_close(fv.predict(post, one).mean, EXPECTED[:1])
    traced = jax.jit(lambda load: fv.predict(post, swapped(NEW) | {"load": load}).mean)
    assert_close(traced(NEW[:, 1]), EXPECTED)


@pytest.mark.parametrize(
    "y",
    [
        pd.Series(Y, dtype="Float64").mask(np.arange(25) == 3),
        np.ma.masked_where(np.arange(25) == 3, Y),
        pl.Series([None if i == 3 else value for i, value in enumerate(Y)]),
    ],
)
def test_missing_values_are_masked_as_the_message_advises(y):
    with pytest.raises(ValueError, match=r"row 3.*valid=np.isfinite\(y\)"):
        fv.Data(X, y)
    valid = y.is_finite() if isinstance(y, pl.Series) else np.isfinite(y)
    data, kept = fv.Data(X, y, valid=valid), np.arange(25) != 3
    got = fv.log_likelihood(fv.Model(), PARAMS, data)
    assert_close(got, oracles.log_likelihood(PARAMS, X[kept], Y[kept]))
    assert len(fv.Stations.from_samples(X, y, valid=valid).x) == 24


def test_rows_whose_labels_partly_overlap_in_another_order_are_refused():
    frame, series = pd.DataFrame(X), pd.Series(Y)
    x, y = frame[:20], series[5:].sample(frac=1, random_state=0)
    for call in (
        lambda: fv.Data(x, y),
        lambda: fv.Data({"a": x[0], "b": y}, Y[:20]),
        lambda: fv.Stations.from_samples(x, y),
        lambda: fv.Stations.from_groups(x, y),
        lambda: GP(2, x, y, [1, 1, 1]),
        lambda: GPRegressor().fit(x, y),
    ):
        with pytest.raises(ValueError, match="same index labels in different orders"):
            call()
    np.testing.assert_array_equal(fv.Data(frame[:-1], series[1:]).y, Y[1:])  # a lag


def test_times_are_not_matched_with_what_only_looks_like_them():
    naive = pd.DataFrame(columns(SECONDS))
    zoned = naive.assign(time=naive.time.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    post = fv.condition(fv.Model(), TIMED, fv.Data(zoned, Y))
    elsewhere = pl.DataFrame(columns(NEW)).with_columns(
        pl.col("time").dt.replace_time_zone("UTC").dt.convert_time_zone("America/Lima")
    )
    assert_close(fv.predict(post, elsewhere).mean, EXPECTED)
    years = fv.condition(fv.Model(), PARAMS, fv.Data(X + [2024, 0], Y))
    for call, message in (
        (lambda: fv.predict(post, naive), "times without a zone in column 'time'.* Asia/Tokyo"),
        (lambda: fv.append(post, fv.Data(naive, Y)), "without a zone"),
        (lambda: fv.stack([fv.Data(naive, Y), post.data]), "Asia/Tokyo"),
        (lambda: GP(2, zoned, Y, [1, DAY, 1]).update_gp_data(naive, Y), "without a zone"),
        (lambda: GPRegressor(fixed=TIMED).fit(zoned, Y).predict(naive), "without a zone"),
        (lambda: fv.predict(post, naive.assign(time=naive.time.diff().bfill())), "durations"),
        (lambda: fv.predict(years, naive), "but the data has numbers"),
        (lambda: fv.Data([zoned.time[0], naive.time[1]], [0, 1]), "with a zone and times without"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    in_seconds = fv.condition(fv.Model(), TIMED, fv.Data(SECONDS, Y))
    assert_close(fv.predict(in_seconds, columns(NEW)).mean, EXPECTED)


@pytest.mark.parametrize(
    "x, message",
    [
        (pl.DataFrame({"a": [1, 2], "size": ["1.5", "2"]}), "text '1.5' in column 'size'"),
        ({"a": [1, 2], "b": [1, 2, 3]}, r"shapes \[\(2,\), \(3,\)\]"),
        (pl.LazyFrame({"a": [1, 2]}), "collect it"),
        (pd.DataFrame(np.eye(2), columns=["a", "a"]), "different names"),
        (sparse.eye_array(2, format="dok"), "toarray"),
        (
            np.datetime64("2024", "ns") + np.arange(0, 2000, 10).astype("m8[ns]"),
            "Subtract the offset",
        ),
    ],
)
def test_a_table_that_cannot_be_read_is_named(x, message):
    with pytest.raises(ValueError, match=message):
        fv.Stations.from_samples(x, np.zeros(200))


def test_float32_is_refused_where_an_offset_would_blur_the_data():
    steps, single = np.arange(200.0), {"dtype": np.float32}
    for call in (
        lambda: fv.Data(1.7e9 + steps, np.sin(steps), **single),
        lambda: fv.Data((1.7e9 + steps).astype(np.float32), np.sin(steps), **single),
        lambda: fv.Data(np.c_[steps, 1.7e9 + steps], np.sin(steps), **single),
        lambda: fv.Data(steps, 1e7 + np.sin(steps), **single),
        lambda: fv.Data.from_outputs(1.7e9 + steps, np.c_[steps, steps], **single),
        lambda: fv.Stations.from_samples(1.7e9 + steps, np.sin(steps), **single),
        lambda: fv.Stations.from_samples(steps, 1e7 + np.sin(steps), **single),
    ):
        with pytest.raises(ValueError, match="Subtract the offset first, or use float64"):
            call()
    for x in (2000 + steps / 12, 1e7 + steps, 1.7e9 + DAY * steps, np.full(200, 1.7e9 + 1)):
        assert_close(fv.Data(x, 300 + np.sin(steps), **single).x[:, 0], x, 1e-7)


SEVERAL = fv.Model(Coregional(2), fv.means.PerOutput(2), fv.noise.PerOutput(2))
FRAME, METALS = pd.DataFrame(X, columns=["a", "b"]), pd.DataFrame({"Cd": Y, "Zn": 5 - Y})


@pytest.fixture(scope="module")
def outputs():
    data = fv.Data.from_outputs(FRAME, METALS)
    return fv.condition(SEVERAL, fv.init_params(SEVERAL, data), data)


def test_several_outputs_are_predicted_by_name_and_without_an_index_column(outputs):
    new = FRAME[["b", "a"]][:3] + 0.05
    rows = np.array([[*point, t] for point in X[:3] + 0.05 for t in (0, 1)])
    expected = np.reshape(fv.predict(outputs, rows), (2, 3, 2))
    assert_close(np.array(fv.predict(outputs, new)), expected)
    assert_close(fv.predict(outputs, X[:3] + 0.05).mean, expected[0])
    assert_close(
        fv.predict(outputs, new.assign(task=1)[["task", "b", "a"]]).mean, expected[0, :, 1]
    )
    assert_close(fv.predict(outputs, new, noise_variance=[1, 2]).variance, expected[1] + [[1, 2]])
    assert_close(np.reshape(fv.covariance(outputs, new), (6, 6)), fv.covariance(outputs, rows))
    assert fv.sample(jax.random.key(0), outputs, new, 4).shape == (4, 3, 2)


def test_an_unknown_output_number_is_an_error(outputs):
    by_hand = fv.Data(outputs.data.x, outputs.data.y)
    for post in (outputs, fv.condition(SEVERAL, outputs.params, by_hand)):
        for call in (fv.predict, fv.covariance):
            with pytest.raises(ValueError, match="output numbers from 0 to 1.* holds 2"):
                call(post, [[0.5, 0.5, 0], [0.5, 0.5, 2]])


def test_outputs_are_matched_by_name_when_data_is_added(outputs):
    more = fv.Data.from_outputs(FRAME[["b", "a"]][:2], METALS[["Zn"]][:2])
    added = fv.append(outputs, more).data
    np.testing.assert_array_equal(added.x[-2:], np.c_[X[:2], [1, 1]])
    with pytest.raises(ValueError, match=r"x_new has the columns \['c', 'd'\], which the train"):
        fv.predict(outputs, FRAME.assign(c=0, d=0))
    with pytest.raises(ValueError, match=r"more has the columns \['Pb'\]"):
        fv.append(outputs, fv.Data.from_outputs(FRAME, {"Pb": Y}))
    gp = fvGP(2, 1, 2, FRAME, METALS, np.ones(4), variances=0.1)
    before = gp.posterior_mean(np.c_[X, np.ones(25)])["f(x)"]
    gp.update_fvgp_data(FRAME[["b", "a"]], METALS[["Zn", "Cd"]], variances=0.1)
    assert_close(gp.posterior_mean(FRAME[["b", "a"]].assign(task=1))["f(x)"], before)


def test_stations_take_a_row_of_a_frame_for_each_and_no_dict():
    wide = np.random.default_rng(0).normal(size=(25, 4))
    got = fv.Stations.from_groups(X[:, 0], pd.DataFrame(wide)).moments().mean[:, 0]
    assert_close(got, wide.mean(axis=1)[X[:, 0].argsort()])
    with pytest.raises(TypeError, match="samples is a dict"):
        fv.Stations.from_groups(X[:, 0], dict(enumerate(wide)))
    with pytest.raises(ValueError, match="in that order"):
        fv.stack([fv.Stations.from_samples(X, v) for v in (METALS, METALS[["Zn", "Cd"]])])


def test_mixtures_match_columns_and_times():
    frame = pl.DataFrame(columns(SECONDS))
    model = fv.Model(OnColumns(matern32, "time"))
    fitted = fv.fit_mixture(fv.Stations.from_samples(frame, Y), 1, model=model, rounds=4)
    expected = fv.predict_mixture(fitted, NEW * [[1, 9]]).mean
    assert_close(
        fv.predict_mixture(pickle.loads(pickle.dumps(fitted)), swapped(NEW)).mean, expected
    )
    grid, box = np.linspace(-4, 4, 9), [[0, 1e9]] * 4
    hps = hyperparameters([1], [[0, 1]], [[1, 4 * DAY, 1, 0]], [box])
    ggmp = GGMP(frame, [(grid, 1 + 0 * grid)] * 25, hps_obj=hps, likelihood_terms=1)
    ggmp.initLikelihoods([Y])
    ggmp.initGPs()
    assert_close(ggmp.posterior_mean(swapped(NEW)), ggmp.posterior_mean(NEW))


def test_periods_are_given_and_read_as_durations_along_named_columns():
    time = pd.date_range("2024-01-01", periods=60, freq="17h", tz="Asia/Tokyo")
    rng, week = np.random.default_rng(0), pd.Timedelta(days=7)
    load = rng.uniform(size=60)
    y = np.sin(2 * np.pi * np.arange(60) * 17 / 168) + np.sin(4 * load) + rng.normal(0, 0.05, 60)
    data = fv.Data({"load": load, "time": time}, y)
    kernel = Sum(season=OnColumns(periodic, "time"), rest=OnColumns(matern32, ["load"]))
    model = fv.Model(kernel, fv.means.linear)
    found = fv.fit(model, data, bounds={"season.period": (0.8 * week, np.timedelta64(8, "D"))})
    report = fv.summary(model, found, data)
    rows = {row.name: row for row in report.rows}
    assert abs(rows["season.period[time]"].time - week) < pd.Timedelta(hours=1)
    assert rows["season.lengthscale[time]"].time is rows["rest.lengthscale[load]"].time is None
    assert rows["origin[time]"].time == time.mean()
    assert " days" in str(report) and "2024-01-21 21:30:00+09:00" in str(report)
    by_number = fv.Model(
        Sum(season=OnColumns(periodic, 1), rest=OnColumns(matern32, 0)), model.mean
    )
    assert_close(fv.log_likelihood(by_number, found.params, data), found.log_likelihood)
    start = fv.init_params(model, data, {"season.period": [week]})
    assert start["season"]["period"].tolist() == [7 * DAY]
    for wrong, names in (
        (fv.Data({"a": load, "b": load}, y), "'a', 'b'"),
        (fv.Data(X, Y), "no names"),
    ):
        with pytest.raises(ValueError, match=f"asks for the column 'time'.*{names}"):
            fv.fit(model, wrong)


def test_axes_show_times_and_outputs():
    time = pd.to_datetime(SECONDS[:, 0], unit="s", utc=True).tz_convert("Asia/Tokyo")
    data = fv.Data.from_outputs({"when": time}, METALS)
    ax = plot.curve(fv.condition(SEVERAL, fv.init_params(SEVERAL, data), data), time[:5])
    assert ax.get_xlabel() == "when" and ax.get_legend_handles_labels()[1] == ["Cd", "Zn"]
    assert ax.format_xdata(ax.lines[0].get_xdata(orig=False)[0]) == f"{time[0]:%Y-%m-%d %H:%M:%S}"
    mean, _ = plot.surface(fv.condition(fv.Model(), TIMED, fv.Data(columns(SECONDS), Y)))
    assert mean.format_xdata(mean.get_xlim()[1]).startswith("2024-03-1")
    matplotlib.pyplot.close("all")


def test_numbers_in_another_unit_do_not_pass_for_times():
    post = fv.condition(fv.Model(), TIMED, fv.Data(columns(SECONDS), Y))
    for wrong in (NEW * [[1e9, 1]], NEW / [[DAY, 1]], [[2024.2, 0.5]]):
        with pytest.raises(ValueError, match="has numbers in column 'time'.*seconds"):
            fv.predict(post, wrong)
    epoch = columns(np.array([[0.0, 0.5]]))
    assert_close(GPRegressor(fixed=TIMED).fit(columns(SECONDS), Y).predict(epoch), [0.2])
    with pytest.raises(ValueError, match="period.* is a time or a duration"):
        fv.fit(
            fv.Model(periodic), fv.Data(np.arange(25), Y), fixed={"period": pd.Timedelta(days=7)}
        )


@pytest.mark.parametrize(
    "held", [{"fixed": {"period": 365.25}}, {"bounds": {"period": (6, 8)}}], ids=str
)
def test_days_do_not_pass_for_the_seconds_of_a_period(held):
    data = fv.Data(pd.DataFrame({"day": pd.date_range("2024-01-01", periods=25)}), Y)
    with pytest.raises(ValueError, match=r"period.* may be at most.*86400 seconds apart"):
        fv.fit(fv.Model(periodic), data, **held)


def test_lists_of_named_rows_and_a_series_of_parameters_are_matched_by_name():
    frame, scales = pd.DataFrame(swapped(NEW)), pd.Series({"load": 0.7, "time": 4.0 * DAY})
    post = fv.condition(fv.Model(), TIMED | {"lengthscale": scales}, fv.Data(columns(SECONDS), Y))
    rows = [row for _, row in frame.iterrows()]
    for new in (rows, frame.to_dict("records"), list(frame.itertuples(index=False))):
        assert_close(fv.predict(post, new).mean, EXPECTED)


def test_the_names_of_outputs_and_coordinates_count_everywhere(outputs):
    noisy = fv.predict(outputs, X[:3], noise_variance={"Zn": 9, "Cd": 1}).variance
    assert_close(noisy, fv.predict(outputs, X[:3]).variance + np.array([[1, 9]]))
    assert fv.append(outputs, fv.Data.from_outputs(FRAME, METALS.Zn)).data.x[-1, -1] == 1
    line = fv.Data.from_outputs(X[:, 0], METALS)
    with pytest.raises(ValueError, match="two points or one with its output number"):
        fv.predict(fv.condition(SEVERAL, fv.init_params(SEVERAL, line), line), [0.5, 1])
    gp = fvGP(2, 1, 2, FRAME, METALS, np.ones(4), np.tile([[0.0], [5.0]], (25, 1, 1)))
    with pytest.raises(ValueError, match="value_positions of its own"):
        gp.update_fvgp_data(FRAME, METALS)
    stations = fv.Stations.from_samples(X[:, 0].round(), METALS.assign(Zn=5 + X[:, 1]))
    dist = fv.predict_mixture(fv.fit_mixture(stations, 1, rounds=2), [0.5])
    assert_close(dist.log_prob(METALS[["Zn", "Cd"]][:1]), dist.log_prob(METALS.to_numpy()[:1]))
    assert_close(dist.marginal("Zn").mean, dist.mean[:, 1])
    assert len(list(dist)) == len(list(dist.marginal(0))) == 1
