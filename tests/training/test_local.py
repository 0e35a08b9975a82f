from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from oracles import assert_close, differences, flat
from scipy.optimize import minimize, root

import fvgp_jax as fv
from fvgp_jax.optimize import search
from fvgp_jax.optimize.first_order import Optax
from fvgp_jax.optimize.lbfgs import LBFGS
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.search import Limits
from fvgp_jax.training.objective import training_loss

X, Y = oracles.problem(30)
MODEL, DATA = fv.Model(), fv.Data(X, Y)


# Plain maximum likelihood, which the oracle computes. test_priors.py has the default objective.
fit_plainly = partial(fv.fit, priors=False)


def scipy_optimum(log_prior=lambda p: 0, bounds=None):
    def params(u):
        e = np.exp(u)
        return {"variance": e[0], "lengthscale": e[1:3], "noise_variance": e[3], "mean": u[4]}

    def loss(u):
        return -oracles.log_likelihood(params(u), X, Y) - log_prior(params(u))

    found = minimize(loss, [0, -1, -1, -3, 0], bounds=bounds, method="L-BFGS-B", tol=1e-13)
    return params(found.x), oracles.log_likelihood(params(found.x), X, Y)


def test_reaches_scipys_optimum():
    found, (params, best) = fit_plainly(MODEL, DATA), scipy_optimum()
    assert found.converged and found.status == fv.Status.CONVERGED
    assert found.log_likelihood == pytest.approx(best, abs=1e-4)
    assert_close(flat(found.params), flat(params), 1e-2)
    assert_close(found.log_likelihood, oracles.log_likelihood(jax.device_get(found.params), X, Y))


def test_a_prior_moves_the_optimum_and_is_not_reported():
    def log_prior(params):
        return -50 * (params["variance"] - 0.5) ** 2

    found = fit_plainly(MODEL, DATA, log_prior=log_prior, tolerance=1e-9)
    assert found.log_likelihood == pytest.approx(scipy_optimum(log_prior)[1], abs=1e-4)


@pytest.mark.parametrize("start", [0.05, 0.1, 1.0])
def test_bounds_bind_and_a_start_on_one_moves(start):
    found = fit_plainly(
        MODEL, DATA, params={"noise_variance": start}, bounds={"noise_variance": (0.05, 1)}
    )
    box = [(None, None)] * 3 + [(np.log(0.05), 0), (None, None)]
    assert found.converged and found.params["noise_variance"] == pytest.approx(0.05, rel=1e-14)
    assert found.params["noise_variance"] >= 0.05
    assert found.log_likelihood == pytest.approx(scipy_optimum(bounds=box)[1], abs=1e-4)


@pytest.mark.parametrize(
    "arguments",
    [
        {"fixed": {"mean": 0.3}},
        {"fixed": "mean", "params": {"mean": 0.3}},
        {"bounds": {"mean": fv.Bounds(0.3, 0.3)}},
    ],
)
def test_ways_to_freeze(arguments):
    found = fit_plainly(MODEL, DATA, **arguments)
    assert found.params["mean"] == 0.3
    best = scipy_optimum(bounds=[(None, None)] * 4 + [(0.3, 0.3)])[1]
    assert found.log_likelihood == pytest.approx(best, abs=1e-4)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"params": {"variance": 0.01}, "bounds": {"variance": (0.1, 10)}}, "variance.*outside"),
        ({"params": {"lenghtscale": 1}}, "params names 'lenghtscale'"),
        ({"bounds": {"period": (1, 2)}}, "bounds names 'period'"),
        ({"fixed": ["noise"]}, "fixed names 'noise'"),
        ({"fixed": {"mean": True}}, "fixed takes names"),
        ({"bounds": {"variance": (2, 1)}}, "low end must come first"),
        ({"bounds": {"lengthscale": fv.Bounds(np.ones(3), 2)}}, "has ends of shapes"),
        ({"params": {"lengthscale": [1, 1, 1]}}, r"has shape \(3,\)"),
        ({"params": {"variance": np.nan}}, "Pass finite values"),
        ({"params": {"variance": -1}}, "Start it above zero"),
        ({"retries": -1}, "retries must be"),
        ({"starts": 0}, "starts must be"),
        ({"tolerance": 0}, "tolerance must be"),
        ({"optimizer": "adam"}, "must come from optax"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fv.fit(MODEL, DATA, **arguments)


def test_running_out_of_steps_is_reported_with_the_best_point():
    start = fv.log_likelihood(MODEL, fv.init_params(MODEL, DATA), DATA)
    with pytest.warns(fv.ConvergenceWarning, match="max_steps"):
        found = fv.fit(MODEL, DATA, max_steps=3)
    assert not found.converged and found.steps == 3 and found.log_likelihood > start


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lbfgs()])
def test_optax_optimisers(optimizer):
    found = fit_plainly(MODEL, DATA, optimizer=optimizer, max_steps=3000)
    assert found.converged
    assert found.log_likelihood == pytest.approx(scipy_optimum()[1], abs=1e-3)


def test_a_flat_vector_backs_away_from_failed_factorisations():
    def kernel(x1, x2, h):
        return fv.kernels.matern32(x1, x2, {"variance": h[0], "lengthscale": h[1:3]})

    model = fv.Model(kernel=kernel, mean=lambda x, h: h[4], noise=lambda x, h: h[3])
    found = fv.fit(model, DATA, params=[1, 1, 1, 1, 0])  # unbounded: steps reach negative noise
    assert found.params.shape == (5,)
    assert found.log_likelihood == pytest.approx(scipy_optimum()[1], abs=1e-3)


def test_several_starts_escape_a_poor_one():
    poor = {"lengthscale": [0.01, 0.01]}
    best = scipy_optimum()[1]
    stuck = fit_plainly(MODEL, DATA, params={"lengthscale": [1e-4, 1e-4]}, retries=0)
    assert stuck.log_likelihood < best - 10
    for starts in (8, [{"lengthscale": [1e-4, 1e-4]}, {"lengthscale": [1, 1]}]):
        found = fit_plainly(MODEL, DATA, params=poor, starts=starts, retries=0)
        assert found.log_likelihood == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize("mean", [fv.means.constant, fv.means.linear])
@pytest.mark.parametrize("scale, offset", [(1e-9, 0.0), (1e9, 1e11), (86400.0, 1.7e9)])
def test_units_and_offsets_change_no_prediction(mean, scale, offset):
    def predictions(a, b):
        model, data = fv.Model(mean=mean), fv.Data(X * [a, 1] + [b, 0], a * Y + b)
        post = fv.condition(model, fv.fit(model, data), data)
        got = fv.predict(post, (X[:5] + 0.1) * [a, 1] + [b, 0])
        return np.r_[(got.mean - b) / a, got.std / a]

    assert_close(predictions(scale, offset), predictions(1, 0), 1e-6)


@pytest.mark.parametrize(
    "x, y", [(X, np.full(30, 5)), (X[:1], [5]), (np.c_[X[:, 0], np.ones(30)], 5 + 0 * Y)]
)
def test_degenerate_data(x, y):
    data = fv.Data(x, y)
    assert np.isfinite(flat(fv.default_bounds(MODEL, data))).all()
    post = fv.condition(MODEL, fv.fit(MODEL, data), data)
    assert fv.predict(post, [0.5, 0.5]).mean == pytest.approx(5)


@pytest.mark.parametrize("seed", range(4))
def test_noise_free_data_converges_and_interpolates(seed):
    x, y = oracles.problem(30, seed, noise=0)
    model = fv.Model(kernel=fv.kernels.squared_exponential)
    found = fv.fit(model, fv.Data(x, y))
    assert found.converged
    assert_close(fv.predict(fv.condition(model, found.params, fv.Data(x, y)), x).mean, y, 1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_a_period_starts_from_the_periodogram(seed):
    rng = np.random.default_rng(seed)
    period = rng.uniform(4, 25)
    x = 1e6 + (np.arange(120.0) if seed % 2 else rng.uniform(0, 120, 120))
    phase = 2 * np.pi * x / period
    y = np.sin(phase) + (seed > 2) * 1.4 * np.sin(2 * phase + 1) + 0.2 * rng.normal(size=120)
    found = fv.fit(fv.Model(kernel=fv.kernels.periodic), fv.Data(x, y))
    assert found.params["period"] == pytest.approx([period], rel=0.01)


def test_defaults_of_composed_kernels():
    k, x = fv.kernels, np.arange(120.0)
    data = fv.Data(x, np.sin(2 * np.pi * x / 7) + 0.5 * np.sin(2 * np.pi * x / 30))
    model = fv.Model(
        kernel=k.Sum(a=k.periodic, b=k.periodic, c=k.Product(d=k.linear, e=k.matern32))
    )
    start, bounds = fv.init_params(model, data), fv.default_bounds(model, data)
    assert flat([start["a"]["period"], start["b"]["period"]]) == pytest.approx([7, 30], rel=0.03)
    assert bounds["c"]["e"]["variance"].low == bounds["c"]["e"]["variance"].high == 1
    within = fv.fit(fv.Model(kernel=k.periodic), data, bounds={"period": fv.Bounds(20, 50)})
    assert within.params["period"] == pytest.approx([30], rel=0.05)


def test_ragged_batches_match_lone_fits_and_a_bad_member_spoils_no_other():
    members = [fv.Data(*oracles.problem(size, size)) for size in (30, 22, 17, 26)]
    members[1] = fv.Data(X, np.full(30, 2.0))
    batch = fv.stack(members)
    batch.y[3, 4] = np.nan
    found = jax.vmap(lambda d: fv.fit(MODEL, d))(batch)
    assert found.converged.tolist() == [True, True, True, False]
    assert found.status[3] == fv.Status.FAILED and found.log_likelihood[3] == -np.inf
    lone = [fv.fit(MODEL, member).log_likelihood for member in members[:3]]
    np.testing.assert_allclose(found.log_likelihood[:3], lone, atol=1e-4, rtol=0)


def test_gradient_through_a_fit_with_a_frozen_and_a_bound_parameter():
    def problem(inputs):
        shift, _, _, rate = inputs
        model = fv.Model(features=lambda x, p: jnp.sin(rate * x))
        return model, fv.Data(X, Y + shift * X[:, 0] ** 2)

    def summary(inputs):
        options = {
            "fixed": {"mean": inputs[1]},
            "bounds": {"noise_variance": fv.Bounds(inputs[2], 1)},
        }
        found = fit_plainly(*problem(inputs), **options, tolerance=1e-12)
        values = jnp.r_[found.params["lengthscale"], found.params["variance"], found.log_likelihood]
        return values, values

    @jax.jit
    @jax.value_and_grad
    def likelihood(free, inputs):
        model, data = problem(inputs)
        params = {"lengthscale": free[:2], "variance": free[2]}
        params |= {"mean": inputs[1], "noise_variance": inputs[2]}
        return fv.log_likelihood(model, params, data)

    def optimum(inputs):  # a root of the gradient is far sharper than a maximum of the value
        free = root(lambda free: likelihood(free, inputs)[1], found[:3], tol=1e-12).x
        return np.r_[free, likelihood(free, inputs)[0]]

    at = np.array([0.3, 0.2, 0.05, 0.8])
    slopes, found = jax.jit(jax.jacrev(summary, has_aux=True))(at)
    np.testing.assert_allclose(slopes.T, differences(optimum, at), rtol=1e-4)


def test_a_stiff_direction_is_not_taken_for_rounding_noise():
    x, y, _ = oracles.periodic_series(1)
    start = {"variance": 0.4675, "lengthscale": 0.9367, "period": 3.69388, "noise_variance": 0.0234}
    model = fv.Model(lambda *args: fv.kernels.periodic(*args), fv.means.zero)  # without defaults
    found = fit_plainly(model, fv.Data(x, y), params=start)
    assert found.converged and found.log_likelihood > 11.824


def test_a_start_in_a_list_is_read_as_params_would_be():
    x = np.arange(60.0)
    y = np.sin(2 * np.pi * x / 7) + np.random.default_rng(0).normal(0, 0.1, 60)
    model, data = fv.Model(fv.kernels.periodic), fv.Data(x, y)
    far = {"period": [0.875]}  # an alias of 7 that lies outside the default bounds
    assert fv.default_bounds(model, data)["period"].low > 0.6
    for start in (far, {"period": [7 / 15]}):
        alone = fv.fit(model, data, params=start, retries=0)
        for starts in ([start], [{"period": [300.0]}, start]):
            assert_close(
                flat(fv.fit(model, data, starts=starts, retries=0).params), flat(alone.params)
            )
    shared = fv.fit(MODEL, DATA, params={"lengthscale": 0.3})
    assert_close(flat(fv.fit(MODEL, DATA, starts=[{"lengthscale": 0.3}])), flat(shared))
    mixed = [{"lengthscale": 0.3}, {"lengthscale": [0.3, 0.3]}]
    found = fit_plainly(MODEL, DATA, starts=mixed)
    assert found.log_likelihood == pytest.approx(scipy_optimum()[1], abs=1e-3)
    many = fv.fit_many(MODEL, [DATA], starts=[{"lengthscale": 1e-9}, {"lengthscale": 0.3}])
    assert_close(many.log_posterior[0], shared.log_posterior, 1e-5)
    with pytest.raises(ValueError, match="the same shape"):
        fv.fit_many(MODEL, [DATA], starts=mixed)


def test_dotted_names_reach_into_terms():
    model = fv.Model(fv.kernels.Sum(slow=fv.kernels.matern32, fast=fv.kernels.matern32))
    options = {"fixed": {"fast.lengthscale": [0.1, 0.2]}, "bounds": {"slow.variance": (5, 6)}}
    found = fv.fit(model, DATA, params={"slow.variance": 5.5}, **options)
    assert found.params["fast"]["lengthscale"].tolist() == [0.1, 0.2]
    assert found.bounds.low["slow"]["variance"] == 5 <= found.params["slow"]["variance"] <= 6
    starts, frozen = [{"slow": {"variance": 7}}], ["slow.variance"]
    again = fv.fit(model, DATA, params={"slow.variance": 3}, starts=starts, fixed=frozen).params
    assert again["slow"]["variance"] == 7
    assert fv.condition(model, again | {"slow.variance": 2}, DATA).params["slow"]["variance"] == 2
    own = fv.Model(mean=lambda x, p: p["layer.bias"])
    assert (
        fv.fit(own, DATA, params={"layer.bias": 3}, fixed=["layer.bias"]).params["layer.bias"] == 3
    )
    with pytest.raises(ValueError, match="names 'quick'"):
        fv.fit(model, DATA, bounds={"quick.variance": (1, 2)})


def test_a_term_may_not_take_the_name_of_a_parameter():
    k = fv.kernels
    for kernel in (
        k.Sum(mean=k.matern32),
        k.OnColumns(k.Product(noise_variance=k.matern32), 0),
        k.NonStationary(k.Sum(width=k.matern32)),
    ):
        with pytest.raises(ValueError, match="Rename the term"):
            fv.fit(fv.Model(kernel), DATA)
    params = {"mean": oracles.PARAMS, "noise_variance": 0.1}
    with pytest.raises(ValueError, match="term named 'mean'"):
        fv.condition(fv.Model(k.Sum(mean=k.matern32)), params, DATA)
    assert fv.fit(fv.Model(k.Sum(mean=k.matern32), fv.means.zero), DATA).converged


@pytest.mark.filterwarnings("ignore::fvgp_jax.ConvergenceWarning")
@pytest.mark.parametrize("solver", [None, fv.Vecchia(5)])
def test_optax_sees_the_parameters_by_name(solver):
    model = fv.Model(solver=solver)
    start = fv.init_params(model, DATA)
    labels = dict.fromkeys(start, "move") | {"lengthscale": "hold"}
    optimizer = optax.partition({"move": optax.adam(0.1), "hold": optax.set_to_zero()}, labels)
    found = fv.fit(model, DATA, optimizer=optimizer, max_steps=40)
    assert_close(found.params["lengthscale"], start["lengthscale"], 1e-14)
    assert found.params["noise_variance"] < start["noise_variance"] / 2 and found.steps == 40


@pytest.mark.filterwarnings("ignore::fvgp_jax.ConvergenceWarning")
def test_weight_decay_pulls_the_named_weights_to_zero():
    model, weights = fv.Model(mean=lambda x, p: 0 * x @ p["weights"]), np.array([2.0, -3.0])
    mask = dict.fromkeys(fv.init_params(model, DATA, {"weights": weights}), False)
    optimizer = optax.adamw(0.01, weight_decay=1.0, mask=mask | {"weights": True})
    found = fv.fit(model, DATA, params={"weights": weights}, optimizer=optimizer, max_steps=11)
    assert_close(found.params["weights"], 0.99**10 * weights)


def test_optax_compiles_no_loss_unless_it_searches_lines():
    class Untraceable(Loss):  # not a pytree, so jit would refuse it
        def with_gradient(self, point):
            assert isinstance(point, np.ndarray)
            return ((point - 1) ** 2).sum(), 2 * (point - 1)

    space = training_loss(MODEL, DATA, None, None, None, None).space
    for rule in (LBFGS(), Optax.of(optax.sgd(0.3), space)):
        found = search.minimize(rule, Untraceable(None, space), Limits.of(space), np.zeros(5))
        assert found.status == fv.Status.CONVERGED
        assert_close(found.point, np.ones(5), 1e-3)


def test_lbfgs_applies_the_bfgs_inverse_hessian():
    rng = np.random.default_rng(0)
    steps, gradient, hessian = rng.normal(size=(4, 6)), rng.normal(size=6), np.diag(np.arange(1, 7))
    model = LBFGS().start(np.zeros(6)).state.curvature
    for s in steps:
        model = model.updated(s, hessian @ s)
    inverse = np.diag(model.diagonal)
    for s, y in zip(steps, steps @ hessian, strict=True):
        projection = np.eye(6) - np.outer(s, y) / (s @ y)
        inverse = projection @ inverse @ projection.T + np.outer(s, s) / (s @ y)
    for times in (model.times, jax.jit(model.times)):
        assert_close(times(gradient), inverse @ gradient)
