"""The default priors, and the user's own beside them."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from numpyro.distributions import LogNormal, Normal, Uniform
from oracles import assert_close, default_log_prior, differences, flat
from scipy.optimize import minimize
from scipy.stats import lognorm

import fvgp_jax as fv
from fvgp_jax.training.objective import training_loss

X, Y = oracles.problem(40)
MODEL, DATA = fv.Model(), fv.Data(X, Y)


def params_of(u):
    e = np.exp(u)
    return {"variance": e[0], "lengthscale": e[1:3], "noise_variance": e[3], "mean": u[4]}


def scipy_optimum(log_prior):
    def loss(u):
        return -oracles.log_likelihood(params_of(u), X, Y) - log_prior(params_of(u))

    found = minimize(loss, [0, -1, -1, -3, 0], method="L-BFGS-B", tol=1e-13)
    return params_of(found.x), -found.fun


def test_the_default_objective_is_maximised():
    found = fv.fit(MODEL, DATA, tolerance=1e-9)
    params, best = scipy_optimum(lambda p: default_log_prior(p, X, Y))
    assert found.log_posterior == pytest.approx(best, abs=1e-6)
    assert_close(flat(found.params), flat(params), 1e-3)
    assert_close(found.log_likelihood, oracles.log_likelihood(jax.device_get(found.params), X, Y))
    plain = fv.fit(MODEL, DATA, priors=False)
    assert plain.log_posterior == plain.log_likelihood > found.log_likelihood


def test_a_start_changes_no_prior():
    start = {"mean": 30.0, "variance": 100.0, "lengthscale": [2.0, 0.1], "noise_variance": 1.0}
    warm = fv.fit(MODEL, DATA, params=start)
    assert warm.log_posterior == pytest.approx(float(fv.fit(MODEL, DATA).log_posterior), abs=1e-3)


def on_lengths(params):
    return LogNormal(-2, 0.3).log_prob(params["lengthscale"]).sum()


@pytest.mark.parametrize(
    "own", [{"priors": {"lengthscale": LogNormal(-2, 0.3)}}, {"log_prior": on_lengths}]
)
def test_a_users_prior_replaces_only_what_it_names_or_reads(own):
    def expected(params):
        natural = lognorm.logpdf(params["lengthscale"], 0.3, scale=np.exp(-2)).sum()
        return natural + default_log_prior(params, X, Y, without=["lengthscale"])

    found = fv.fit(MODEL, DATA, **own)
    assert found.log_posterior == pytest.approx(scipy_optimum(expected)[1], abs=1e-3)


def test_a_prior_that_is_flat_on_a_range_reads_its_entry():
    def box(params):
        return jnp.where(params["lengthscale"][1] < 0, -jnp.inf, 0.0)

    weak = training_loss(MODEL, DATA, None, None, None, box, priors=True).objective.prior.weak
    assert weak.counts.tolist() == [1, 0, 1, 1, 1]


def test_a_distribution_confines_the_search_to_its_support():
    found = fv.fit(MODEL, DATA, priors={"lengthscale": Uniform(0.1, 0.2)})
    assert found.converged
    assert_close(found.params["lengthscale"], [0.2, 0.2], 1e-5)


@pytest.mark.parametrize(
    "priors, message",
    [
        ({"lenghtscale": Normal()}, "priors names 'lenghtscale'"),
        ({"mean": 3.0}, "must be a numpyro distribution"),
        ({"mean": Normal}, "must be a numpyro distribution"),
        ({"lengthscale": LogNormal(np.zeros(3))}, r"has shape \(3,\)"),
        (on_lengths, "belongs in log_prior"),
        (None, "True, False or a dict"),
    ],
)
def test_bad_priors_are_refused_by_name(priors, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fv.fit(MODEL, DATA, priors=priors)


def test_the_closed_form_gradient_with_a_frozen_entry_and_a_range_from_zero():
    x, y = oracles.problem(40, dimension=4)
    bounds = {"lengthscale": fv.Bounds([1, 0.01, 0.01, 0.01], [1, 9, 9, 9]), "variance": (0, 9)}
    model = fv.Model(mean=fv.means.linear)
    loss = training_loss(model, fv.Data(x, y), None, bounds, None, None, priors=True)
    params = loss.space.params(np.random.default_rng(0).uniform(size=len(loss.space.start)))
    prior = loss.objective.prior
    assert_close(prior.with_gradient(params)[1], differences(prior, params, 1e-5), 1e-7)


def test_standard_errors_include_the_priors():
    x, y = X[:, :1], Y
    found = fv.fit(MODEL, fv.Data(x, y), priors={"mean": Normal(0, 0.01)})
    rows = {row.name: row for row in fv.summary(MODEL, found, fv.Data(x, y)).rows}
    assert rows["mean"].note == "not determined by the data"
    assert np.linalg.norm(found.prior_spread[1]) == pytest.approx(0.01, rel=1e-6)
    assert rows["noise_variance"].standard_error == pytest.approx(
        rows["noise_variance"].value * (2 / 40) ** 0.5, rel=0.2
    )


def test_many_idle_columns_do_not_pass_for_a_function_without_noise():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(450, 60))
    y = np.sin(x[:, 0]) + x[:, 1] / 2 + np.cos(x[:, 2]) + 0.3 * rng.normal(size=450)
    data = fv.Data(x[:150], y[:150])
    found = fv.fit(MODEL, data)
    got = fv.predict(fv.condition(MODEL, found, data), x[150:], with_noise=True)
    assert 0.045 < found.params["noise_variance"] < 0.18
    assert np.mean(abs(got.mean - y[150:]) < 1.96 * got.std) > 0.92
    assert np.median(found.params["lengthscale"]) > 50 * found.params["lengthscale"].min()


def test_the_priors_yield_to_data_without_noise():
    def errors(priors):
        for seed in range(6):
            x, y = oracles.problem(350, seed, noise=0)
            data = fv.Data(x[:50], y[:50])
            post = fv.condition(MODEL, fv.fit(MODEL, data, priors=priors).params, data)
            yield np.std(fv.predict(post, x[50:]).mean - y[50:])

    assert sum(errors(True)) < 1.02 * sum(errors(False))
