"""Kernels as values: their operators, their names, and what they say of themselves."""

import copy
import functools
import math
import pickle

import numpy as np
import pandas as pd
import pytest
from oracles import assert_close
from sklearn.gaussian_process import kernels as sk

import fvgp_jax as fv
from fvgp_jax import kernels as k
from fvgp_jax.kernels import matern32, periodic
from fvgp_jax.training.entries import entries

RNG = np.random.default_rng(0)
X1, X2 = RNG.normal(size=(7, 2)), RNG.normal(size=(4, 2))
SHORT, LONG = {"variance": 1.7, "lengthscale": 0.5}, {"variance": 0.3, "lengthscale": 2.0}


def dot(x1, x2, params):
    return params["scale"] * x1 @ x2.T


def mean(x1, x2, params):
    return dot(x1, x2, params)


def test_operators_match_sklearns():
    kernel = dot + matern32 * k.squared_exponential + matern32
    params = {
        "dot": {"scale": 2.0},
        "product": {"matern32": SHORT, "squared_exponential": LONG},
        "matern32": LONG,
    }
    oracle = 2 * sk.DotProduct(0) + 1.7 * sk.Matern(0.5) * 0.3 * sk.RBF(2) + 0.3 * sk.Matern(2)
    assert_close(kernel(X1, X2, params), oracle(X1, X2), 1e-12)


@pytest.mark.parametrize("fold, kind", [(sum, k.Sum), (math.prod, k.Product)])
def test_brackets_make_no_difference_and_given_names_stay(fold, kind):
    a, b, c, d = matern32, matern32, kind(matern32_2=matern32, trend=periodic), matern32
    expected = kind(matern32=a, matern32_3=b, matern32_2=matern32, trend=periodic, matern32_4=d)
    assert fold([a, b, c, d]) == expected
    assert fold([fold([a, b]), fold([c, d])]) == expected
    assert hash(fold([a, fold([b, fold([c, d])])])) == hash(expected)
    with pytest.raises(ValueError, match="Both sides have a term named 'matern32_2'"):
        fold([c, c])


def test_automatic_names():
    terms = {
        "linear": k.linear,
        "polynomial": k.Polynomial(2),
        "periodic": k.OnColumns(periodic, "time"),
        "non_stationary": k.NonStationary(),
        "coregional": k.Coregional(2),
        "custom": lambda a, b, p: a @ b.T,
        "dot": functools.partial(dot),
        "mean_2": mean,
    }
    assert sum(terms.values()) == k.Sum(**terms)
    assert repr((matern32 + dot) * periodic) == (
        "Product(sum=Sum(matern32=matern32, dot=dot), periodic=periodic)"
    )


@pytest.mark.parametrize("number", [2.0, 2, np.float64(2), np.ones(2)])
def test_a_number_is_no_kernel(number):
    for combine in (
        lambda: number * matern32,
        lambda: matern32 * number,
        lambda: number + k.linear,
    ):
        with pytest.raises(TypeError, match=r"Numbers belong in params.*variance"):
            combine()


def test_functions_keep_their_defaults():
    own = fv.with_defaults(lambda hints: {"scale": fv.Parameter.positive(3.0, 1.0, 9.0)})(dot)
    wrapper = functools.wraps(matern32)(lambda *args: matern32(*args))
    params = fv.init_params(fv.Model(own + k.linear + wrapper), fv.Data(X1, X1[:, 0]))
    assert params["dot"] == {"scale": 3.0}
    assert params["matern32"].keys() == {"variance", "lengthscale"}


def test_every_kernel_is_frozen_and_survives_pickle_and_saving(tmp_path):
    kernels = [value for value in vars(k).values() if isinstance(value, k.base.BaseKernel)]
    kernels += [
        k.Coregional(np.int64(2), k.OnColumns(periodic * k.NonStationary(), "t") + k.linear)
    ]
    fv.save(tmp_path / "kernels", kernels)
    assert fv.load(tmp_path / "kernels") == kernels
    assert pickle.loads(pickle.dumps(kernels)) == copy.deepcopy(kernels) == kernels
    assert len(set(kernels)) == len(kernels) >= 10
    with pytest.raises(AttributeError):
        matern32.function = dot


def test_terms_are_found_through_wrappers():
    kernel = k.OnColumns(k.Sum(a=matern32 + k.exponential, b=k.linear * matern32), 1)
    params = {"a": {"matern32": SHORT, "exponential": LONG}}
    assert kernel.term_names() == ("a", "b")
    got = kernel.summand("a.exponential")(X1, X2, params)
    assert_close(got, 0.3 * sk.Matern(2, nu=0.5)(X1[:, 1:], X2[:, 1:]), 1e-12)
    for name in ("c", "b.linear"):
        with pytest.raises(ValueError, match="must be a term of a Sum"):
            kernel.summand(name)


def test_each_parameter_is_in_the_units_of_the_columns_that_its_kernel_sees():
    frame = pd.DataFrame({"load": X1[:, 0], "time": pd.date_range("2024", periods=7)})
    model = fv.Model(k.NonStationary(k.OnColumns(periodic, "time"), 1), fv.means.zero, None)
    params = {"lengthscale": np.ones(1), "period": np.ones(1), "width": np.ones(2)}
    kinds = {name: column.kind for name, column in entries(model, params, fv.Data(frame, X1[:, 1]))}
    assert kinds == {
        "lengthscale[time]": "number",
        "period[time]": "duration",
        "width[load]": "number",
        "width[time]": "duration",
    }
