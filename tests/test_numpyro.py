import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracles
import pytest
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide, util
from oracles import PARAMS, assert_close, flat

import fvgp_jax as fv
from fvgp_jax.numpyro import GaussianProcess, PredictedMixture, latent_gp

X, Y = oracles.problem(12)
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def numpyro_promotes_ranks():
    with jax.numpy_rank_promotion("allow"):
        yield


def regression(y=None):
    mean = numpyro.sample("mean", dist.Normal(0, 2))
    numpyro.sample("y", GaussianProcess(fv.Model(), PARAMS | {"mean": mean}, X), obs=y)


def test_nuts_and_prior_draws():
    mcmc = MCMC(NUTS(regression), num_warmup=200, num_samples=2000, progress_bar=False)
    mcmc.run(KEY, Y)
    matrix, draws = oracles.noisy_covariance(PARAMS, X), mcmc.get_samples()["mean"]
    weights = np.linalg.inv(matrix).sum(axis=0)
    precision = weights.sum() + 1 / 4
    assert draws.mean() == pytest.approx(weights @ Y / precision, abs=0.15 * precision**-0.5)
    assert draws.std() == pytest.approx(precision**-0.5, rel=0.1)
    assert_close(np.cov(Predictive(regression, num_samples=20_000)(KEY)["y"].T), matrix + 4, 0.04)


def test_plates_of_shared_and_of_ragged_members():
    batch = fv.stack([fv.Data(X, Y), fv.Data(X[:7], Y[:7])])

    def model(means):
        with numpyro.plate("curves", 2):
            numpyro.sample("same", GaussianProcess(fv.Model(), PARAMS, X), obs=np.array([Y, -Y]))
            params = jax.tree.map(lambda a: jnp.stack([a, a]), PARAMS) | {"mean": means}
            numpyro.sample("own", GaussianProcess(fv.Model(), params, batch), obs=batch.y)

    got = jax.jit(lambda means: util.log_density(model, (means,), {}, {})[0])(jnp.array([1.0, 2.0]))
    terms = [(0.2, Y), (0.2, -Y), (1.0, Y), (2.0, Y[:7])]
    assert_close(
        got, sum(oracles.log_likelihood(PARAMS | {"mean": m}, X[: len(y)], y) for m, y in terms)
    )


@pytest.mark.parametrize(
    "likelihood", [lambda f: dist.Poisson(jnp.exp(f)), lambda f: dist.Binomial(30, logits=f)]
)
def test_latent_gp_for_counts_and_classes(likelihood):
    x = np.linspace(0, 1, 30)
    truth = 1 + 1.5 * np.sin(6 * x)
    observed = likelihood(truth).sample(KEY)

    def model():
        params = {
            "variance": 1.0,
            "mean": 1.0,
            "lengthscale": numpyro.param("scale", 0.3, constraint=dist.constraints.positive),
        }
        f = latent_gp("f", fv.Model(noise=None), params, x)
        with numpyro.plate("points", 30):
            numpyro.sample("y", likelihood(f), obs=observed)

    guide = autoguide.AutoNormal(model)
    fitted = SVI(model, guide, numpyro.optim.Adam(0.02), Trace_ELBO()).run(
        KEY, 1500, progress_bar=False
    )
    f = Predictive(model, guide=guide, params=fitted.params, num_samples=200)(KEY)["f"]
    assert np.sqrt(np.mean((f.mean(axis=0) - truth) ** 2)) < 0.35 < truth.std() / 2


def test_a_predicted_mixture_is_a_distribution():
    weights, means, stds = (
        np.array([[0.3, 0.7]] * 3),
        np.arange(6.0).reshape(3, 2),
        np.full((3, 2), 0.5),
    )
    ours = PredictedMixture(fv.Mixture(weights, means, stds**2))
    theirs = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means, stds))
    y = ours.sample(KEY, (4, 2))
    assert y.shape == (4, 2, 3) and ours.support is dist.constraints.real
    summary = jax.jit(lambda d: (d.log_prob(y), d.mean, d.variance, d.cdf(y)))
    assert_close(flat(summary(ours)), flat(summary(theirs)))
    assert_close(ours.icdf(ours.cdf(y)), y)
