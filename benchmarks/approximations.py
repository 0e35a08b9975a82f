"""How near the posterior under each likelihood comes to a long NUTS run, at 100 points.

Beside ours stand Laplace's method and expectation propagation, written densely here, both with
sites of non-negative precision. Each cell has the largest error over all points and two data sets:
of the mean in standard deviations, and of the standard deviation as a share.
"""

from functools import partial

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit, softmax

import fvgp_jax as fv
from benchmarks.harness import arguments, header, row

SIZE, TRIALS, OWN = 100, 5, {"dispersion": 0.3, "degrees_of_freedom": 4.0}
# The likelihood, the number of columns, the variance, and the scale of Student's t.
CASES = [
    ("bernoulli", 1, 1, 0),
    ("bernoulli", 2, 9, 0),
    ("binomial", 2, 4, 0),
    ("poisson", 1, 1, 0),
    ("poisson", 2, 4, 0),
    ("negative_binomial", 2, 4, 0),
    ("student_t", 1, 1, 0.2),
    ("student_t", 2, 1, 0.2),
    ("bernoulli", 2, 900, 0),
    ("student_t", 2, 1, 0.05),
]


def simulated(name, f, scale, rng):
    outliers = 3 * rng.normal(size=SIZE) * (rng.uniform(size=SIZE) < 0.05)
    return {
        "bernoulli": lambda: rng.binomial(1, expit(f)),
        "binomial": lambda: rng.binomial(TRIALS, expit(f)),
        "poisson": lambda: rng.poisson(np.exp(f)),
        "negative_binomial": lambda: rng.poisson(np.exp(f) * rng.gamma(1 / 0.3, 0.3, SIZE)),
        "student_t": lambda: f + scale * rng.standard_t(4, SIZE) + outliers,
    }[name]().astype(float)


@partial(jax.jit, static_argnums=0)
def log_prob(name, y, f, params):
    sizes = {"trials": TRIALS} if name == "binomial" else {}
    return getattr(fv.likelihoods, name)(y, f, params, **sizes)


@partial(jax.jit, static_argnums=(0, 1))
def nuts(name, draws, y, params, prior_root, centre, root):
    """In coordinates where our approximation is standard normal, which only makes it quick."""

    def log_density(z):
        f = centre + root @ z
        white = jax.scipy.linalg.solve_triangular(prior_root, f, lower=True)
        return log_prob(name, y, f, params).sum() - white @ white / 2

    sampler = blackjax.nuts(log_density, 0.25, jnp.ones(SIZE))

    def step(state, key):
        state = sampler.step(key, state)[0]
        return state, centre + root @ state.position

    keys = jax.random.split(jax.random.key(0), draws)
    f = jax.lax.scan(step, sampler.init(jnp.zeros(SIZE)), keys)[1][200:]
    return f.mean(axis=0), f.std(axis=0)


def dense(method, name, y, params, covariance, mean, std):
    """Damped iterations from our moments, with integrals on a grid."""
    z = np.linspace(-8, 8, 401)[:, None]
    precision = 0.1 / std**2
    shift = np.linalg.solve(covariance, mean) + precision * mean
    for _ in range(150):
        posterior = np.linalg.solve(np.eye(SIZE) + covariance * precision, covariance)
        mean, variance = posterior @ shift, posterior.diagonal()
        if method == "laplace":
            low, at, high = np.asarray(log_prob(name, y, mean + 1e-3 * z[::200] / 8, params))
            wanted = np.maximum(2 * at - low - high, 0) / 1e-6
            target = (high - low) / 2e-3 + wanted * mean
        else:
            cavity, pull = 1 / variance - precision, mean / variance - shift
            f = mean + z / cavity**0.5
            weights = softmax(log_prob(name, y, f, params) + (pull - cavity * f / 2) * f, axis=0)
            tilted = (weights * f).sum(axis=0)
            wanted = np.maximum(1 / (weights * (f - tilted) ** 2).sum(axis=0) - cavity, 0)
            target = tilted * (wanted + cavity) - pull
        precision, shift = precision + 0.2 * (wanted - precision), shift + 0.2 * (target - shift)
    return mean, variance**0.5


def errors(name, columns, variance, scale, seed, draws):
    rng = np.random.default_rng(seed)
    params = OWN | {"variance": 1.0 * variance, "lengthscale": 0.3, "mean": 0.0, "scale": scale}
    x = rng.uniform(size=(SIZE, columns))
    covariance = np.asarray(fv.kernels.matern32(x, x, params)) + 1e-9 * variance * np.eye(SIZE)
    prior_root = np.linalg.cholesky(covariance)
    y = simulated(name, prior_root @ rng.normal(size=SIZE), scale, rng)
    data = fv.Data(x, y, trials=TRIALS if name == "binomial" else None)
    post = fv.condition(fv.Model(likelihood=getattr(fv.likelihoods, name)), params, data)
    ours = np.asarray(fv.predict(post, x)) ** [[1], [0.5]]
    root = np.linalg.cholesky(fv.covariance(post, x) + 1e-9 * variance * np.eye(SIZE))
    mean, std = nuts(name, draws, y, params, prior_root, ours[0], root)
    found = ours, *(dense(m, name, y, params, covariance, *ours) for m in ("laplace", "ep"))
    return [(np.abs((m - mean) / std).max(), np.abs(s / std - 1).max()) for m, s in found]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    (draws,) = arguments(__doc__, draws=[20_000]).draws
    header("Likelihood", "Columns", "Variance", "Ours", "Laplace", "EP")
    for name, columns, variance, scale in CASES:
        worst = np.max([errors(name, columns, variance, scale, s, draws) for s in (0, 1)], axis=0)
        label = f"`{name}`" + f", scale {scale}" * bool(scale)
        row(label, columns, variance, *(f"{mean:.2f}, {std:.0%}" for mean, std in worst))
