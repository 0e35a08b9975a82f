import jax
import numpy as np
import oracles
import pytest
from oracles import assert_close, flat

import fvgp_jax as fv

KEY = jax.random.key(0)
BOX = np.array([[0.01, 100], [0.05, 20], [0.5, 50], [1e-4, 10]])
BLIND = {"params": [1, 1, 20, 1], "bounds": BOX}


def cycle(x1, x2, h):
    return h[0] * fv.kernels.formulas.periodic(fv.kernels.distance(x1, x2), h[1], h[2])


MODEL = fv.Model(kernel=cycle, mean=fv.means.zero, noise=lambda x, h: h[3])


def series(seed):
    x, y, period = oracles.periodic_series(seed)
    data = fv.Data(x, y)
    return data, fv.fit(MODEL, data, params=[1, 1, period, 0.04], bounds=BOX).log_likelihood


@pytest.mark.parametrize("search", [fv.fit_global, lambda *a, **k: fv.find_optima(*a, **k)[0]])
def test_finds_an_unknown_period(search):
    found = local = 0
    for seed in range(10):
        data, best = series(seed)
        found += search(jax.random.key(seed), MODEL, data, **BLIND).log_likelihood > best - 0.01
        local += fv.fit(MODEL, data, **BLIND).log_likelihood > best - 0.01
    assert found >= 9 and local <= 2


def test_keys_repeat_and_differ():
    data, state = series(0)[0], np.random.get_state()[1].copy()  # noqa: NPY002
    runs = [fv.fit_global(jax.random.key(k), MODEL, data, **BLIND) for k in (0, 0, 1)]
    np.testing.assert_array_equal(flat(runs[0]), flat(runs[1]))
    assert runs[0].steps != runs[2].steps
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


@pytest.mark.parametrize(
    "options",
    [
        {"restarts": "random"},
        {"deflation_radius": 0.3},
        {
            "restarts": lambda optima, losses, box, count: (
                np.resize(optima, (count, 4)) * [1, 1, 2, 1]
            )
        },
    ],
)
def test_optima_are_distinct_maxima_with_their_curvature(options):
    data = series(1)[0]
    optima = fv.find_optima(KEY, MODEL, data, rounds=3, **BLIND, **options)
    values = flat([optimum.log_likelihood for optimum in optima])
    assert len(optima) > 3 and (np.diff(values) <= 0).all()
    assert len(np.unique(np.array([o.params for o in optima]).round(2), axis=0)) == len(optima)
    for optimum in optima[:4]:
        again = fv.fit(MODEL, data, params=optimum.params, bounds=BOX)
        assert again.log_likelihood == pytest.approx(float(optimum.log_likelihood), abs=1e-3)
    hessian = curvature(optima[0].params, data)
    np.testing.assert_allclose(
        optima[0].hessian_eigenvalues, np.linalg.eigvalsh(hessian), rtol=1e-3
    )


curvature = jax.jit(jax.hessian(lambda h, data: -fv.log_likelihood(MODEL, h, data)))


def test_needs_bounds():
    for search in (fv.fit_global, fv.find_optima):
        with pytest.raises(ValueError, match="Give it finite bounds"):
            search(KEY, MODEL, series(0)[0], params=[1, 1, 1, 1])


def random_calls():
    data = fv.Data(*oracles.problem(12))
    model, x = fv.Model(), data.x[:3]
    fixed = {name: value for name, value in oracles.PARAMS.items() if name != "mean"}
    post = fv.condition(model, oracles.PARAMS, data)
    dist = fv.Mixture(np.ones((1, 1)), np.zeros((1, 1)), np.ones((1, 1)))
    return [
        lambda key: fv.sample(key, post, x, 2),
        lambda key: fv.sample_function(key, post, frequencies=8)(x),
        lambda key: dist.sample(key, 2),
        lambda key: fv.fit_global(key, model, data, fixed=fixed, generations=1).params,
        lambda key: fv.find_optima(key, model, data, fixed=fixed, walkers=2, rounds=1)[0].params,
    ]


def test_every_kind_of_key_works_and_an_integer_is_named():
    for call in random_calls():
        assert np.isfinite(oracles.flat(call(jax.random.key(0, impl="rbg")))).all()
        raw, typed = (oracles.flat(call(key)) for key in (jax.random.PRNGKey(1), jax.random.key(1)))
        np.testing.assert_array_equal(raw, typed)
        with pytest.raises(TypeError, match=r"jax.random.key\(0\), not 7"):
            call(7)
        with pytest.raises(ValueError, match="vmap"):
            call(jax.random.split(jax.random.key(0)))


def test_a_key_gives_the_same_evolution_under_jit():
    def search(key, data):
        return fv.fit_global(key, MODEL, data, generations=20, **BLIND)

    data = series(0)[0]
    assert_close(jax.jit(search)(KEY, data).params, search(KEY, data).params, 1e-3)
