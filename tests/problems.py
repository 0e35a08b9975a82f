"""Ordinary regression problems from a seed, each with the parameters that it was made from."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

import fvgp_jax as fv
from fvgp_jax import kernels


class Problem(NamedTuple):
    kind: str
    model: fv.Model
    data: fv.Data
    truth: dict  # or, where the model is not the source, parameters near the best ones


def between(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw(rng, x, lengthscale):
    """From a Matérn-5/2 process of variance 1."""
    z = x.reshape(len(x), -1) / lengthscale
    r = 5**0.5 * cdist(z, z)
    matrix = (1 + r + r**2 / 3) * np.exp(-r) + 1e-10 * np.eye(len(x))
    return np.linalg.cholesky(matrix) @ rng.normal(size=len(x))


def times(rng, size):
    """From 0 to `size`: even, uneven, or with a gap."""
    even = np.arange(size, dtype=float)
    return [even, np.sort(rng.uniform(0, size, size)), even + (even > size / 3) * (size // 4)][
        rng.integers(3)
    ]


def sine(rng, t, period):
    return np.sin(2 * np.pi * (t / period + rng.uniform()))


def stationary(rng):
    choices = kernels.matern32, kernels.matern32, kernels.matern52, kernels.squared_exponential
    return fv.Model(choices[rng.integers(4)])


def scales(variance, lengthscale):
    return {"variance": variance, "lengthscale": np.atleast_1d(lengthscale)}


def cycle(rng, size):
    t, period = times(rng, size), between(rng, 6, size / 2)
    return stationary(rng), t, sine(rng, t, period), between(rng, 0.03, 1), scales(0.7, period / 3)


def bursts(rng, size):
    starts = rng.uniform(0, between(rng, 30, 1e5), rng.integers(2, 8))
    t, length = rng.choice(starts, size) + rng.uniform(size=size), between(rng, 0.1, 1)
    return stationary(rng), t, draw(rng, t, length), between(rng, 0.03, 0.5), scales(1, length)


def clusters(rng, size):
    centres = rng.uniform(0, between(rng, 10, 1000), (rng.integers(2, 6), 2))
    x = centres[rng.integers(len(centres), size=size)] + rng.normal(size=(size, 2))
    lengths = between(rng, 0.7, 3) * np.array([1, between(rng, 0.7, 2)])
    return stationary(rng), x, draw(rng, x, lengths), between(rng, 0.03, 0.5), scales(1, lengths)


def far_point(rng, size):
    t, length = times(rng, size), between(rng, 3, size / 4)
    t[rng.integers(size)] = size * between(rng, 10, 1e4)
    return stationary(rng), t, draw(rng, t, length), between(rng, 0.03, 0.5), scales(1, length)


def trend(rng, size):
    t, length, rise = times(rng, size), between(rng, 3, size / 5), between(rng, 1, 100)
    model = fv.Model(stationary(rng).kernel, [fv.means.constant, fv.means.linear][rng.integers(2)])
    variance = 1 + (model.mean is fv.means.constant) * rise**2 / 12
    f = rise * t / size + draw(rng, t, length)
    return model, t, f, between(rng, 0.03, 0.5), scales(variance, length * variance**0.2)


def two_scales(rng, size):
    t, slow, fast = times(rng, size), between(rng, size / 8, size / 2), between(rng, 2, 6)
    height = between(rng, 0.05, 1)
    f, noise = draw(rng, t, slow) + height * draw(rng, t, fast), height * between(rng, 0.05, 0.5)
    if rng.integers(2):
        return stationary(rng), t, f, noise, scales(1, fast / height**0.4)
    model = fv.Model(kernels.Sum(slow=kernels.matern52, fast=kernels.matern52))
    return model, t, f, noise, {"slow": scales(1, slow), "fast": scales(height**2, fast)}


def irrelevant_columns(rng, size):
    x, lengths = rng.uniform(size=(size, 6)), np.full(6, 30.0)
    used = rng.choice(6, rng.integers(1, 4), replace=False)
    lengths[used] = [between(rng, 0.06 * len(used) ** 2, 1) for _ in used]
    f = draw(rng, x[:, used], lengths[used])
    return stationary(rng), x, f, between(rng, 0.03, 0.5), scales(1, lengths)


def waves_in_few_columns(rng, size):
    width = rng.integers(4, 21)
    x, lengths = rng.uniform(size=(size, width)), np.full(width, 30.0)
    used = rng.choice(width, rng.integers(1, 5), replace=False)
    periods = np.array([between(rng, 0.3 * len(used) ** 0.7, 2) for _ in used])
    lengths[used], phases = periods / 2, x[:, used] / periods[None]
    together = len(used) <= 2 and rng.integers(2)
    f = sine(rng, phases.sum(axis=1), 1) if together else sine(rng, phases, 1).sum(axis=1)
    return stationary(rng), x, f, between(rng, 0.03, 0.5), scales(1, lengths)


def replicates(rng, size):
    sites, length = rng.uniform(size=size // rng.integers(3, 8)), between(rng, 0.02, 0.5)
    rows = rng.integers(len(sites), size=size)
    f = draw(rng, sites, length)[rows]
    return stationary(rng), sites[rows], f, between(rng, 0.03, 1), scales(1, length)


def no_noise(rng, size):
    x, lengths = rng.uniform(size=(size, 2)), np.array([between(rng, 0.1, 1) for _ in range(2)])
    return stationary(rng), x, draw(rng, x, lengths), 0.0, scales(1, lengths)


def shape(rng, t, period):
    """A cycle that is no sine."""
    return sum(between(rng, 0.2, 1) / k * sine(rng, t, period / k) for k in (1, 2))


def seasons(variance, period):
    return scales(variance, 1.5) | {"period": [period]}


def season(rng, size):
    t, period = times(rng, size), between(rng, 5, size / 4)
    model = fv.Model(kernels.periodic)
    return model, t, shape(rng, t, period), between(rng, 0.03, 0.4), seasons(0.5, period)


def trend_and_season(rng, size):
    t, period, length = times(rng, size), between(rng, 5, size / 6), between(rng, 0.1, 0.5) * size
    height = between(rng, 0.5, 20)
    model = fv.Model(kernels.Sum(trend=kernels.matern52, season=kernels.periodic))
    truth = {"trend": scales(height**2, length), "season": seasons(0.5, period)}
    f = height * draw(rng, t, length) + shape(rng, t, period)
    return model, t, f, between(rng, 0.03, 0.3), truth


def two_seasons(rng, size):
    t, short = times(rng, size), between(rng, 4, 7)
    long, height = short * rng.choice([4, 2.7, 3.4]), between(rng, 0.3, 3)
    model = fv.Model(kernels.Sum(a=kernels.periodic, b=kernels.periodic))
    f = sine(rng, t, long) + height * sine(rng, t, short)
    truth = {"a": seasons(1, long), "b": seasons(height**2, short)}
    return model, t, f, between(rng, 0.03, 0.3), truth


KINDS = (
    *(cycle, bursts, clusters, far_point, trend, two_scales, irrelevant_columns, replicates),
    *(no_noise, season, trend_and_season, two_seasons, waves_in_few_columns),
)


def problem(seed):
    """The kinds in turn, with 40 to 136 points."""
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    model, x, f, noise, truth = kind(rng, int(rng.integers(40, 137)))
    data = fv.Data(x, f + noise * rng.normal(size=len(f)))
    return Problem(kind.__name__, model, data, truth | {"noise_variance": noise**2 + 1e-8})
