import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import assert_close, flat
from scipy import stats

import fvgp_jax as fv
from fvgp_jax.optimize import nuts
from fvgp_jax.training.defaults import resolve
from fvgp_jax.training.objective import loss_of

KEY = jax.random.key(0)


def log_prior(params):
    return -2.0 * params["variance"]


def test_mcmc_matches_quadrature():
    x, y = oracles.problem(12)
    fixed = {"lengthscale": np.array([0.4, 0.7]), "noise_variance": 0.05}
    bounds = {"variance": fv.Bounds(0.3, 3), "mean": fv.Bounds(-0.2, 2)}  # both cut into the bulk
    samples = fv.sample_params(
        KEY,
        fv.Model(),
        fv.Data(x, y),
        fixed=fixed,
        bounds=bounds,
        priors=False,
        log_prior=log_prior,
        draws=1000,
    )

    cells = (np.arange(60) + 0.5) / 60
    variance, mean = np.meshgrid(0.3 + 2.7 * cells, -0.2 + 2.2 * cells)
    log_density = np.vectorize(
        lambda v, m: oracles.log_likelihood(fixed | {"variance": v, "mean": m}, x, y)
    )(variance, mean)
    weights = np.exp(log_density) * np.exp(-2 * variance)
    for name, grid in (("variance", variance), ("mean", mean)):
        draws, centre = samples.params[name], np.average(grid, weights=weights)
        spread = np.average((grid - centre) ** 2, weights=weights) ** 0.5
        assert draws.shape == (4, 1000) and samples.r_hat[name] < 1.01
        assert 500 < samples.effective_size[name] < 8000
        assert abs(draws.mean() - centre) < 3.5 * spread / samples.effective_size[name] ** 0.5
        assert draws.std() == pytest.approx(spread, rel=0.08)
    assert_close(samples.params["lengthscale"][2, 7], fixed["lengthscale"], 0)
    assert samples.divergences.tolist() == [0] * 4


def test_mcmc_on_raw_scales_with_repeats_and_any_key():
    x, y = oracles.problem(30)
    x[[1, 3]], y[[1, 3]] = x[[0, 2]], y[[0, 2]] + 0.1
    data = fv.Data(1e4 * x, 1e3 + 20 * y)
    with pytest.raises(TypeError, match=r"jax.random.key\(0\), not 7"):
        fv.sample_params(7, fv.Model(), data)
    samples = fv.sample_params(jax.random.key(0, impl="rbg"), fv.Model(), data)
    assert np.isfinite(flat(samples)).all() and samples.divergences.sum() < 5
    assert_close(fv.predict_averaged(fv.Model(), samples, data, data.x).mean - 1e3, 20 * y, 0.15)


def test_chains_mix_by_default_on_smooth_data():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(30, 2))
    data = fv.Data(x, np.sin(5 * x).sum(axis=1) + 0.1 * rng.normal(size=30))
    samples = fv.sample_params(KEY, fv.Model(), data)
    assert samples.divergences.sum() < 3
    assert flat(samples.r_hat).max() < 1.01 and flat(samples.effective_size).min() > 500


def test_trajectories_in_threads_sample_what_proposals_cannot():
    size = 40  # so many skewed entries that nearly every independence step is refused
    density = jax.tree_util.Partial(lambda x: -jnp.sum(x + jnp.exp(-x)))
    frame = nuts.Frame(np.zeros(size), np.eye(size), np.eye(size))
    draws, diverged = nuts.run(KEY, density, frame, nuts.Plan(3, 305, 150, threads=2))
    assert draws.shape == (3, 305, size) and not diverged.any()
    assert stats.kstest(draws.ravel(), stats.gumbel_r.cdf).statistic < 0.01
    assert not np.array_equal(draws[0], draws[1])


def test_proposals_have_the_density_that_is_claimed():
    proposal = nuts._Proposal(jnp.array([[1, 0], [0.6, 0.8]]))

    def weighed(key):
        position = proposal.draw(key)
        return position, proposal.log_density(position)

    draws, claimed = jax.device_get(jax.jit(jax.vmap(weighed))(jax.random.split(KEY, 200_000)))
    weights = np.exp(stats.norm.logpdf(draws, scale=3).sum(axis=1) - claimed)
    np.testing.assert_allclose(np.cov(draws.T, aweights=weights), 9 * np.eye(2), atol=0.3)


def test_the_search_for_the_mode_sees_the_density_that_is_sampled():
    data = fv.Data(*oracles.problem(12))
    parameters = resolve(fv.Model(), data)
    prior = loss_of(parameters, fv.Model(), data, True, log_prior, density=True).objective.prior
    params = jax.tree.map(np.asarray, oracles.PARAMS)
    value, gradient = jax.jit(jax.value_and_grad(lambda p: prior(p)))(params)
    assert_close(flat(prior.with_gradient(params)), flat((value, gradient)))
