"""Anisotropy, the sphere, and covariates that enter the mean alone."""

import jax
import numpy as np
import oracles
import pandas as pd
import pytest
from oracles import assert_close
from scipy.spatial.distance import cdist
from scipy.stats import special_ortho_group
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics.pairwise import haversine_distances

import fvgp_jax as fv
from fvgp_jax import kernels as k
from fvgp_jax.kernels import Anisotropic, OnSphere
from fvgp_jax.model.tiled import Tiled

GLOBE = OnSphere(k.exponential, "lon", "lat")


def chords(places):
    """In km, from the great circles between rows of longitude and latitude."""
    return 2 * 6371 * np.sin(haversine_distances(np.radians(places[:, ::-1])) / 2)


def drawn(rng, matrix):
    return np.linalg.cholesky(matrix + 0.01 * np.eye(len(matrix))) @ rng.normal(size=len(matrix))


@pytest.mark.parametrize("width", [2, 3, 5])
def test_any_axes_are_mahalanobis_distances(width):
    rng = np.random.default_rng(width)
    for _ in range(10):
        lengths = -np.sort(-np.exp(rng.normal(size=width)))
        rows, x = special_ortho_group.rvs(width, random_state=rng), rng.normal(size=(9, width))
        params = Anisotropic.from_axes(lengths, 3 * rows) | {"variance": 2.0}
        r = cdist(x, x[:4], "mahalanobis", VI=rows.T / lengths**2 @ rows)
        assert_close(Anisotropic(k.exponential)(x, x[:4], params), 2 * np.exp(-r), 1e-11)
        axes = Anisotropic.axes(params)
        assert_close(axes.lengths, lengths)
        assert_close(axes.directions, rows * np.sign(rows[:, :1]))


def test_fit_finds_the_axes_in_any_units():
    rng = np.random.default_rng(0)
    x, rows = rng.uniform(size=(250, 2)), np.array([[0.8, -0.6], [0.6, 0.8]])
    y = drawn(rng, Matern([0.6, 0.1])(x @ rows.T))
    model, units = fv.Model(Anisotropic()), np.array([1e-3, 1e4])
    found, moved = (fv.fit(model, fv.Data(z, y)).params for z in (x, (x + 1e5) * units))
    lengths, directions = Anisotropic.axes(found)
    np.testing.assert_allclose(lengths, [0.6, 0.1], rtol=0.3)
    assert_close(directions, rows, 0.05)
    assert_close(moved["tilt"], found["tilt"], 1e-3)
    assert_close(moved["lengthscale"] / units, found["lengthscale"], 1e-3)


def test_distances_on_the_sphere_are_chords():
    places = np.random.default_rng(0).uniform([-400, -90], [400, 90], (30, 2))
    places[:4] = [[180, 10], [-180, 10], [20, 90], [-75, 90]]
    x, params = np.c_[places[:, 1], np.arange(30), places[:, 0]], {"variance": 1.0}
    for radius in (6371.0, 1.0):
        kernel = OnSphere(k.exponential, 2, 0, radius)
        for call in (kernel, jax.jit(kernel)):
            got = call(x, x, params | {"lengthscale": radius / 2})
            assert_close(got, np.exp(-2 * chords(places) / 6371), 1e-12)
            assert got[0, 1] == got[2, 3] == 1


@pytest.mark.parametrize("kernel", [k.matern, Anisotropic(k.matern), OnSphere(k.matern, 0, 1)])
def test_equal_points_stay_equal_for_the_roughest_kernel(kernel):
    x = 7 + 50 * oracles.problem(37)[0]
    params = {"variance": 1.0, "lengthscale": np.array(0.3), "smoothness": 0.05, "tilt": 0.7}
    tiled, folded = Tiled(fv.Model(kernel), params), jax.jit(lambda a, b: kernel(a, b, params))
    assert (np.diag(folded(x[:30], x)) == 1).all()
    assert all(tiled.cross(x[[i]], x)[0][0, i] == 1 for i in range(37))


def across_the_date_line(size):
    rng = np.random.default_rng(1)
    places = rng.uniform([172, -25], [188, -15], (size, 2))
    return places, drawn(rng, np.exp(-chords(places) / 400))


def table(places, turn=0):
    return {"lat": places[:, 1], "lon": (places[:, 0] + turn + 180) % 360 - 180}


def test_the_date_line_makes_no_difference():
    (places, y), model = across_the_date_line(300), fv.Model(GLOBE)
    new, results = np.c_[np.linspace(179.8, 180.2, 9), np.linspace(-24, -16, 9)], []
    for turn in (0, -180):
        data = fv.Data(table(places, turn), y)
        found = fv.fit(model, data, tolerance=1e-10)
        results.append(np.r_[fv.predict(fv.condition(model, found, data), table(new, turn))])
        assert found.params["lengthscale"] == pytest.approx(400, rel=0.5)
    assert_close(*results, 1e-4)


def test_covariates_in_the_mean_give_kriging_with_external_drift(tmp_path):
    places, y = across_the_date_line(45)
    height = np.random.default_rng(2).uniform(0, 900, 45)
    frame = pd.DataFrame(
        {"height": height, "soil": np.resize(["clay", "sand"], 45)} | table(places)
    )
    y, fixed = y + height / 100, {"variance": 1.0, "lengthscale": 400.0, "noise_variance": 0.01}
    model, data = fv.Model(GLOBE, fv.means.Linear("height")), fv.Data(frame[:40], y[:40])
    found = fv.fit(model, data, fixed=fixed, priors=False, tolerance=1e-12)
    fv.save(tmp_path / "post", fv.condition(model, found, data))
    post = fv.load(tmp_path / "post")

    matrix, drift = np.exp(-chords(places) / 400), np.c_[np.ones(45), height]
    noisy = matrix[:40, :40] + 0.01 * np.eye(40)
    system = np.block([[noisy, drift[:40]], [drift[:40].T, np.zeros((2, 2))]])
    sides = np.c_[matrix[40:, :40], drift[40:]]
    weights = np.linalg.solve(system, sides.T).T
    got = fv.predict(post, frame[40:].iloc[:, ::-1])
    assert_close(got.mean, weights[:, :40] @ y[:40], 1e-6)
    assert_close(got.variance, 1 - (weights * sides).sum(axis=1), 1e-5)
    assert "slope[height]" in str(fv.summary(model, found, data))


def test_the_wrappers_are_saved_and_named(tmp_path):
    kernel = k.OnColumns(Anisotropic(k.matern), [0, 1]) + OnSphere(k.matern52, np.int64(1), "a", 2)
    model = fv.Model(kernel, fv.means.Linear([2, "b"]))
    fv.save(tmp_path / "model", model)
    assert fv.load(tmp_path / "model") == model
    assert kernel.term_names() == ("anisotropic", "matern52")


FRAME = {"lon": [100.0, 120.0, 110.0], "lat": [1.0, 2.0, 5.0], "soil": ["clay", "sand", "clay"]}


def start(*pieces, **params):
    model, data = fv.Model(*pieces), fv.Data(FRAME, [0.0, 1.0, 3.0])
    return fv.log_likelihood(model, fv.init_params(model, data) | params, data)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: start(OnSphere(k.matern, "lat", "lon")), "takes the longitude first"),
        (lambda: start(OnSphere(k.matern, "lon", "soil")), "needs degrees"),
        (lambda: start(OnSphere(k.matern, "lon", 0)), "must be two columns"),
        (lambda: start(OnSphere(k.matern, "lon", "y")), "asks for the column 'y'"),
        (lambda: start(GLOBE, lengthscale=np.ones(3)), "one number for all directions"),
        (lambda: OnSphere(k.matern, 0, 1, radius=0), "radius must be"),
        (lambda: OnSphere(k.periodic, 0, 1), "kernel of the scaled distance"),
        (lambda: OnSphere(Anisotropic(), 0, 1), "kernel of the scaled distance"),
        (lambda: Anisotropic(k.matern + k.matern), "Sums and products go outside"),
        (lambda: start(Anisotropic()), "Anisotropic needs numbers"),
        (lambda: start(k.OnColumns(Anisotropic(), "lon")), "two columns or more"),
        (lambda: start(k.OnColumns(Anisotropic(), [0, 1]), tilt=np.ones(2)), "tilt has 2 entries"),
        (lambda: Anisotropic.from_axes([2, 1], [[1, 0], [1, 1]]), "must be perpendicular"),
        (lambda: Anisotropic.from_axes([2, 0], np.eye(2)), "lengths above 0"),
        (lambda: start(GLOBE, fv.means.Linear("soil")), "means.Linear needs numbers"),
        (lambda: start(GLOBE, fv.means.Linear(3)), "do not all exist"),
        (lambda: fv.means.Linear([]), "columns must be numbers or names"),
    ],
)
def test_what_makes_no_sense_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_the_inner_kernel_may_be_the_users_own():
    def own(x1, x2, params):
        return k.matern32(x1, x2, params)

    (places, y), params = across_the_date_line(12), oracles.PARAMS | {"tilt": 0.4}
    for wrap, length in ((Anisotropic, 3.0), (lambda kernel: OnSphere(kernel, 0, 1), 300.0)):
        at, data = params | {"lengthscale": length}, fv.Data(places, y)
        posts = [fv.condition(fv.Model(wrap(inner)), at, data) for inner in (own, k.matern32)]
        assert_close(*(np.r_[fv.predict(post, places + 1)] for post in posts))
