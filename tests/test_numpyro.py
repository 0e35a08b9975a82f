import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracles
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, TraceGraph_ELBO, autoguide, util
from oracles import PARAMS, assert_close, flat
from scipy import stats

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


def two_modes(logit, **limits):
    weights = jax.nn.softmax(jnp.array([[0.0, 1.0]]) * logit)
    return fv.Mixture(weights, jnp.array([[-3.0, 3.0]]), jnp.ones((1, 2)), **limits)


def test_an_elbo_has_the_gradient_in_the_weights():
    def model():
        numpyro.sample("z", dist.Normal(3.0, 1.0).expand([1]).to_event())

    def loss(logit):
        def guide():
            numpyro.sample("z", PredictedMixture(two_modes(logit)).to_event())

        return TraceGraph_ELBO(20_000).loss(KEY, {}, model, guide)

    def exact(logit):
        z, w = np.linspace(-12, 12, 2001), 1 / (1 + np.exp(-logit))
        q = (1 - w) * stats.norm.pdf(z, -3) + w * stats.norm.pdf(z, 3)
        return np.trapezoid(q * (np.log(q) - stats.norm.logpdf(z, 3)), z)

    assert not PredictedMixture(two_modes(0.0)).has_rsample
    assert jax.jit(jax.grad(loss))(0.0) == pytest.approx(
        oracles.differences(exact, 0.0)[0], rel=0.05
    )


@pytest.mark.parametrize(
    "limits, inside",
    [
        ({}, [1, 1, 1, 1]),
        ({"lower": 0.0}, [0, 1, 1, 1]),
        ({"upper": 2.0}, [1, 1, 1, 0]),
        ({"lower": 0.0, "upper": 2.0}, [0, 1, 1, 0]),
    ],
)
def test_the_support_is_between_the_limits(limits, inside):
    mixture, values = two_modes(0.0, **limits), np.array([-1.0, 0, 2, 3])
    support = PredictedMixture(mixture).support
    assert support(values).tolist() == inside and support(dist.biject_to(support)(9 * values)).all()
    assert jax.jit(lambda m: PredictedMixture(m).support(values))(mixture).tolist() == inside


@pytest.mark.parametrize("members", [(), (2,)])
def test_both_distributions_work_inside_scan(members):
    means = jnp.arange(3.0)
    curves = np.broadcast_to(Y, (3, *members, 12))
    values = np.ones((3, *(members or (1,))))

    def model(curves=None, values=None):
        def step(_, now):
            mean, curve, value = now
            gp = GaussianProcess(fv.Model(), PARAMS | {"mean": mean}, X)
            numpyro.sample("curve", gp.expand(members), obs=curve)
            mixture = PredictedMixture(two_modes(mean, lower=-mean))
            return None, numpyro.sample("value", mixture.expand(members or (1,)), obs=value)

        scan(step, None, (means, curves, values))

    expected = sum(
        oracles.log_likelihood(PARAMS | {"mean": mean}, X, Y)
        + np.log(stats.norm.pdf(1, [-3, 3]) @ [1, np.exp(mean)] / (1 + np.exp(mean)))
        for mean in range(3)
    )
    got, trace = util.log_density(model, (curves, values), {}, {})
    assert_close(got, np.prod(members) * expected)
    assert trace["curve"]["fn"].batch_shape == (3, *members)
    assert (trace["value"]["fn"].sample(KEY, (50,)).min(axis=(0, 2)) == -means).all()
    assert Predictive(model, num_samples=2)(KEY)["curve"].shape == (2, *curves.shape)


def test_validate_args():
    bad, negative = fv.Mixture(*np.ones((3, 1, 2))), PARAMS | {"variance": -1.0}
    with pytest.raises(ValueError, match="sum to 1"):
        PredictedMixture(bad, validate_args=True)
    with pytest.raises(ValueError, match="variance is negative"):
        GaussianProcess(fv.Model(), negative, X, validate_args=True)
    assert GaussianProcess(fv.Model(), negative, X, validate_args=False).log_prob(Y) == -np.inf
    with pytest.warns(UserWarning, match="Out-of-support"):
        assert PredictedMixture(two_modes(0.0, lower=0.0), validate_args=True).log_prob(-1.0) < -1e9
    holes = np.where(np.arange(12) == 3, np.nan, Y)
    gp = GaussianProcess(
        fv.Model(), PARAMS, fv.Data(X, holes, valid=holes == Y), validate_args=True
    )
    assert_close(gp.log_prob(holes), oracles.log_likelihood(PARAMS, X[holes == Y], Y[holes == Y]))
    assert_close(gp.variance, np.full(12, 1.35))
