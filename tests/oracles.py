"""Plain NumPy and SciPy versions of what the package computes, and small shared problems."""

import contextlib
import subprocess
import sys

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

PARAMS = {"variance": 1.3, "lengthscale": np.array([0.4, 0.7]), "mean": 0.2, "noise_variance": 0.05}


def problem(size=25, seed=0, dimension=2, noise=0.1):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(size, dimension))
    return x, np.sin(5 * x[:, 0]) + np.cos(3 * x[:, -1]) + noise * rng.normal(size=size)


def matern32(x1, x2, params):
    r = 3**0.5 * cdist(x1 / params["lengthscale"], x2 / params["lengthscale"])
    return params["variance"] * (1 + r) * np.exp(-r)


def noisy_covariance(params, x, known=0.0):
    return matern32(x, x, params) + np.eye(len(x)) * (params["noise_variance"] + known)


def log_likelihood(params, x, y, known=0.0):
    return multivariate_normal.logpdf(y - params["mean"], cov=noisy_covariance(params, x, known))


def posterior(params, x, y, x_new, known=0.0):
    cross = matern32(x_new, x, params)
    gain = np.linalg.solve(noisy_covariance(params, x, known), cross.T).T
    mean = params["mean"] + gain @ (y - params["mean"])
    return mean, matern32(x_new, x_new, params) - gain @ cross.T


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def differences(function, at, step=1e-4):
    """Fourth-order central differences in every entry of a pytree: (entries, *output shape)."""
    point, unflatten = ravel_pytree(at)

    def moved(i, by):
        return np.asarray(function(jax.device_get(unflatten(point + by * np.eye(len(point))[i]))))

    return np.array(
        [
            (8 * (moved(i, step) - moved(i, -step)) - moved(i, 2 * step) + moved(i, -2 * step))
            for i in range(len(point))
        ]
    ) / (12 * step)


def assert_close(got, expected, tolerance=1e-8):
    """Equal to within `tolerance` of the largest expected entry."""
    assert np.shape(got) == np.shape(expected)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@contextlib.contextmanager
def compilations():
    """Collect the names of the functions that XLA compiles."""
    names = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def run_python(code, *args, **options):
    """The output of a program in a new interpreter, with JAX's default settings."""
    command = [sys.executable, "-c", code, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def periodic_series(seed):
    """Irregular samples of a cycle whose period is not known, with an optimum at every alias."""
    rng = np.random.default_rng(seed)
    period, x = (2.3, 3.7, 1.1, 7.9)[seed % 4], rng.uniform(0, 40, (60, 1))
    phase = 2 * np.pi * x[:, 0] / period
    return x, np.sin(phase) + 0.4 * np.cos(2 * phase) + 0.2 * rng.normal(size=60), period


def student(z, scale, tail):
    """The log of Student's density with tail - 1 degrees of freedom, less its value at 0."""
    return np.sum(-tail / 2 * np.log1p(np.square(z) / (tail * scale**2)))


def default_log_prior(params, x, y, without=()):
    """That of `Model()`, as the manual states it."""
    lengths = np.log(params["lengthscale"] / (21 * x.shape[1] ** 0.5 * x.std(axis=0)))
    centre = np.average(lengths, weights=(1 + (lengths - lengths.mean()) ** 2 / 4) ** -2)
    apart, cost = ((lengths - centre) / 0.16) ** 2 / 2, min(0.33 * len(lengths), 5)
    terms = {
        "mean": student(params["mean"] - y.mean(), 2 * y.std(), 4),
        "variance": student(np.log(params["variance"] / (70 * y.var())), 4, 2),
        "noise_variance": student(np.log(params["noise_variance"] / (0.135 * y.var())), 1.1, 0.8),
        "lengthscale": student(centre, 2, 6) - np.sum(cost * apart / (cost + apart)),
    }
    return sum(value for name, value in terms.items() if name not in without)
