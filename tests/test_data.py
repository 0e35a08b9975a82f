import datetime

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pandas as pd
import pytest
from oracles import PARAMS, assert_close

import fvgp_jax as fv
from fvgp_jax.gp import GP

X, Y = oracles.problem()


@pytest.mark.parametrize(
    "x, y",
    [
        ([0, 1, 2], [0, 1, 4]),
        (np.arange(3)[:, None], np.array([[0], [1], [4]])),
        (np.arange(3, dtype=np.float32), jnp.array([0, 1, 4])),
        (pd.Series([0, 1, 2], index=[7, 3, 5]), pd.Series([0, 1, 4], dtype="Int64")),
        (pd.DataFrame({"t": [0, 1, 2]}), pd.DataFrame({"y": [0.0, 1.0, 4.0]})),
        (range(3), (0, 1, 4)),
        (np.arange(3).astype("datetime64[s]"), [0, 1, 4]),
        (pd.to_datetime([0, 1, 2], unit="s", utc=True).tz_convert("Asia/Tokyo"), [0, 1, 4]),
        ([datetime.datetime(1970, 1, 1, 0, 0, s) for s in range(3)], [0, 1, 4]),
        (pd.to_timedelta([0, 1, 2], unit="s"), [0, 1, 4]),
    ],
)
def test_ordinary_input_becomes_the_same_arrays(x, y):
    data = fv.Data(x, y)
    np.testing.assert_array_equal(data.x, np.array([[0.0], [1.0], [2.0]]), strict=True)
    np.testing.assert_array_equal(data.y, np.array([0.0, 1.0, 4.0]), strict=True)


def test_a_frame_may_mix_times_and_numbers():
    frame = pd.DataFrame({"t": pd.to_datetime(["2020-01-01", "2020-01-02"]), "n": [1, 2]})
    np.testing.assert_array_equal(fv.Data(frame, [0, 1]).x, [[1577836800, 1], [1577923200, 2]])


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"y": Y[:-1]}, r"y has shape \(24,\) but x has shape \(25, 2\)"),
        ({"y": np.c_[Y, Y]}, r"y has shape \(25, 2\)"),
        ({"y": np.where(np.arange(25) == 2, np.nan, Y)}, "y is NaN or infinite in row 2.*valid="),
        ({"y": np.ma.masked_where(np.arange(25) == 3, Y)}, "y is NaN or infinite in row 3"),
        ({"y": [None, *Y[1:]]}, "y is NaN or infinite in row 0"),
        ({"y": Y * 1j}, "y must be .* real numbers"),
        ({"y": ["1,5"] * 25}, "found the text '1,5'"),
        ({"x": np.where(X[4, 1] == X, np.inf, X)}, "x is NaN or infinite in row 4"),
        ({"x": [], "y": []}, "x is empty"),
        ({"x": X[None]}, r"x has shape \(1, 25, 2\)"),
        ({"x": [[1, 2], [3]]}, "x must be a rectangular array"),
        ({"noise_variance": -0.1}, "noise_variance is negative in row 0"),
        ({"noise_variance": np.ones(3)}, r"noise_variance has shape \(3,\)"),
        ({"valid": np.zeros(25, bool)}, "valid masks every row"),
        ({"valid": np.arange(25)}, "not row numbers"),
        ({"dtype": jnp.float16}, "dtype must be"),
        ({"x": pd.DataFrame(X), "y": pd.Series(Y)[::-1]}, "same index labels in different orders"),
    ],
)
def test_bad_input_names_the_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        fv.Data(**({"x": X, "y": Y} | arguments))


def test_without_x64_the_error_names_the_fix():
    data = fv.Data(X, Y)
    with jax.enable_x64(False):
        for call in (lambda: fv.Data(X, Y), lambda: fv.fit(fv.Model(), data)):
            with pytest.raises(RuntimeError, match="jax_enable_x64"):
                call()
        assert fv.Data(X, Y, dtype=jnp.float32).x.dtype == np.float32


def test_later_edits_of_the_arrays_do_not_reach_the_data():
    y = Y.copy()
    data = fv.Data(X, y)
    y[:] = 0
    np.testing.assert_array_equal(data.y, Y)


def test_stack_pads_ragged_members_and_matches_columns_by_name():
    frame = pd.DataFrame(X, columns=["a", "b"])
    batch = fv.stack([fv.Data(frame, Y), fv.Data(frame[["b", "a"]][:9], Y[:9])])
    got = jax.vmap(lambda d: fv.log_likelihood(fv.Model(), PARAMS, d))(batch)
    assert_close(got, [oracles.log_likelihood(PARAMS, X[:n], Y[:n]) for n in (25, 9)])
    with pytest.raises(ValueError, match="data is a batch"):
        fv.fit(fv.Model(), batch)
    with pytest.raises(ValueError, match="Only N may differ"):
        fv.stack([fv.Data(X, Y), fv.Data(X[:, 0], Y)])


def test_a_row_of_a_frame_is_matched_by_name():
    frame = pd.DataFrame(X, columns=["a", "b"])
    row, post = frame[["b", "a"]].iloc[3], fv.condition(fv.Model(), PARAMS, fv.Data(frame, Y))
    assert_close(fv.predict(post, row).mean, fv.predict(post, X[3]).mean)
    gp = GP(2, frame, Y, [1.0, 0.3, 2.0], 0.1)
    assert_close(gp.posterior_mean(row)["f(x)"], gp.posterior_mean(X[3])["f(x)"])
    gp.update_gp_data(row, 1.0, 0.1, append=True)
    np.testing.assert_array_equal(gp.x_data[-1], X[3])


def test_durations_are_seconds_like_times():
    data = fv.Data(pd.date_range("2020", periods=len(Y)), Y)
    for week in (pd.Timedelta(days=7), datetime.timedelta(7), np.timedelta64(7, "D")):
        assert fv.init_params(fv.Model(), data, {"lengthscale": week})["lengthscale"] == 604_800


def test_a_fit_in_the_wrong_place_is_named():
    model, data = fv.Model(), fv.Data(X, Y)
    found = fv.fit(model, data)
    with pytest.raises(TypeError, match=r"Pass its \.params"):
        fv.log_likelihood(model, found, data)
    for call in (lambda: fv.predict(found, X), lambda: fv.leave_one_out(found)):
        with pytest.raises(TypeError, match="must come from condition"):
            call()


def test_printing_is_brief():
    data = fv.Data(*oracles.problem(500))
    assert len(repr(data)) < 500 and len(repr(fv.condition(fv.Model(), PARAMS, data))) < 2500
