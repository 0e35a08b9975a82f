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


def log_prior(params):
    return -2.0 * params["variance"]


@pytest.mark.parametrize("prior", [None, log_prior])
def test_mcmc_matches_quadrature(prior):
    x, y = oracles.problem(12)
    fixed = {"lengthscale": np.array([0.4, 0.7]), "noise_variance": 0.05}
    bounds = {"variance": fv.Bounds(0.3, 3), "mean": fv.Bounds(-0.2, 2)}  # both cut into the bulk
    samples = fv.sample_params(
        KEY, fv.Model(), fv.Data(x, y), fixed=fixed, bounds=bounds, log_prior=prior, draws=1000
    )

    cells = (np.arange(60) + 0.5) / 60
    variance, mean = np.meshgrid(0.3 + 2.7 * cells, -0.2 + 2.2 * cells)
    log_density = np.vectorize(
        lambda v, m: oracles.log_likelihood(fixed | {"variance": v, "mean": m}, x, y)
    )(variance, mean)
    weights = np.exp(log_density) * (np.exp(-2 * variance) if prior else 1 / variance)
    for name, grid in (("variance", variance), ("mean", mean)):
        draws, centre = samples.params[name], np.average(grid, weights=weights)
        spread = np.average((grid - centre) ** 2, weights=weights) ** 0.5
        assert draws.shape == (4, 1000) and samples.r_hat[name] < 1.01
        assert 500 < samples.effective_size[name] < 8000
        assert abs(draws.mean() - centre) < 3.5 * spread / samples.effective_size[name] ** 0.5
        assert draws.std() == pytest.approx(spread, rel=0.08)
    assert_close(samples.params["lengthscale"][2, 7], fixed["lengthscale"], 0)
    assert samples.divergences.tolist() == [0] * 4


def test_mcmc_on_raw_scales_with_repeats():
    x, y = oracles.problem(30)
    x[[1, 3]], y[[1, 3]] = x[[0, 2]], y[[0, 2]] + 0.1
    data = fv.Data(1e4 * x, 1e3 + 20 * y)
    samples = fv.sample_params(KEY, fv.Model(), data, fixed=["lengthscale", "mean"])
    assert np.isfinite(flat(samples)).all()
    assert_close(fv.predict_averaged(fv.Model(), samples, data, data.x).mean - 1e3, 20 * y, 0.15)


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
        lambda key: fv.sample_params(key, model, data, fixed=fixed, chains=2, draws=400).params,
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
