"""Vecchia with terms that read few distinct values, against the exact solver."""

from functools import partial

import jax
import numpy as np
import oracles
import pytest
from oracles import assert_close, flat

import fvgp_jax as fv
from fvgp_jax.kernels import OnColumns, Sum, exponential, linear, matern32

FIELD = OnColumns(exponential, ["east", "north"])
SOIL, DAY = OnColumns(linear, "soil"), OnColumns(matern32, "day")


def survey(size, soils, seed=0):
    rng = np.random.default_rng(seed)
    east, north = rng.uniform(0, 10, (2, size))
    soil, day = rng.integers(soils, size=size), rng.integers(5, size=size)
    return {"east": east, "north": north, "soil": np.char.add("s", soil.astype(str)), "day": day}


@pytest.mark.parametrize("terms", [{"field": FIELD}, {}], ids=["with a field", "effects alone"])
def test_with_all_neighbours_it_is_exact(terms):
    x, new = survey(30, 3), survey(5, 6, seed=1) | {"day": np.arange(5) + [0, 0.5, 0, 3, 0]}
    x = {name: column[np.r_[:29, 0]] for name, column in x.items()}
    data = fv.Data(x, oracles.problem(30)[1], valid=np.arange(30) % 9 != 1)
    kernel = Sum(soil=SOIL, day=DAY, **terms)
    exact, model = fv.Model(kernel), fv.Model(kernel, solver=fv.Vecchia(31))
    params = fv.init_params(exact, data)
    prepared = fv.prepare(model, params, data)
    assert len(prepared.plan.groups.sizes) == 2

    def answers(model, data):
        def slopes(params):
            return jax.value_and_grad(lambda p: fv.log_likelihood(model, p, data))(params)

        post = fv.condition(model, params, data.plain())
        moments = (
            fv.predict(post, new),
            fv.predict_term(post, new, "soil"),
            fv.covariance(post, new),
        )
        left_out = np.nan_to_num(fv.leave_one_out(post))
        return (
            jax.jit(lambda p: jax.jvp(slopes, (p,), (p,)))(params),
            post.log_likelihood,
            *moments,
            left_out,
        )

    for got, expected in zip(answers(model, prepared), answers(exact, data), strict=True):
        assert_close(flat(got), flat(expected), 1e-7)


def test_soil_types_beside_a_field(tmp_path):
    rng, x = np.random.default_rng(0), survey(1300, 30)
    places = np.column_stack([x["east"], x["north"]])
    field = np.asarray(exponential(places, places, {"variance": 1.0, "lengthscale": 2.0}))
    matrix = field + (x["soil"][:, None] == x["soil"]) + 0.04 * np.eye(1300)
    y = np.linalg.cholesky(matrix) @ rng.normal(size=1300)
    data = fv.Data({name: x[name] for name in ("east", "north", "soil")}, y)
    new = {name: column for name, column in survey(40, 32, seed=1).items() if name != "day"}
    kernel = Sum(field=FIELD, soil=SOIL)
    exact, post = (
        fv.condition(model, fv.fit(model, data), data)
        for model in (fv.Model(kernel), fv.Model(kernel, solver=fv.Vecchia()))
    )
    for answer in fv.predict, lambda post, x: fv.predict_term(post, x, "soil"):
        got, expected = answer(post, new), answer(exact, new)
        assert np.abs((got.mean - expected.mean) / expected.std).max() < 0.3
        np.testing.assert_allclose(got.std, expected.std, rtol=0.1)

    draws = np.asarray(fv.sample(jax.random.key(0), post, new, 4000))
    draws = draws - np.asarray(fv.predict(exact, new).mean)
    white = np.linalg.solve(np.linalg.cholesky(fv.covariance(exact, new)), draws.T)
    spectrum = np.linalg.eigvalsh(white @ white.T / 4000)
    assert np.mean(spectrum - 1 - np.log(spectrum)) / 2 < 0.01  # nats per point; chance adds 0.003

    prepared = fv.prepare(post.model, post.params, data)
    fv.save(tmp_path / "data.npz", prepared)
    assert_close(flat(fv.load(tmp_path / "data.npz").plan), flat(prepared.plan), 0)


def test_members_of_a_batch_may_have_unlike_groups():
    model, y = fv.Model(Sum(day=DAY), solver=fv.Vecchia(31)), oracles.problem(24)[1]
    members = [
        fv.Data({"day": days, "other": y}, y) for days in (np.arange(24) // 3, np.arange(24))
    ]
    got = fv.fit_many(model, members, retries=0, max_steps=1).log_likelihood
    start = [fv.init_params(model, data) for data in members]
    assert_close(
        got,
        list(map(partial(fv.log_likelihood, fv.Model(model.kernel)), start, members, strict=True)),
    )
