"""Information measures of Gaussians, in nats. They take JAX or NumPy arrays, and differentiate."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace, on_host
from fvgp_jax._base.precision import full_precision
from fvgp_jax.data import inputs
from fvgp_jax.inference.posterior import Posterior, solved
from fvgp_jax.inference.prediction import covariance, known_noise


class Overlap(NamedTuple):
    """The product of two Gaussian densities: its integral, and its own mean and covariance."""

    density: Array
    mean: Array
    covariance: Array


def as_covariance(matrix: Any, name: str) -> Array:
    """A square matrix; if concrete, checked to be symmetric and positive semidefinite."""
    single = isinstance(matrix, jax.Array) and matrix.dtype == np.float32
    matrix = inputs.as_floats(matrix, name, np.float32 if single else np.float64)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{name} has shape {matrix.shape}. Pass a square covariance matrix.")
    inputs.require_finite(matrix, name, cure="Pass finite covariances.")
    if not is_traced(matrix):
        values = np.asarray(matrix)
        slack = np.finfo(values.dtype).eps ** 0.5 * np.abs(values).max(initial=0)
        if np.abs(values - values.T).max(initial=0) > slack:
            raise ValueError(f"{name} is not symmetric, so it is no covariance matrix.")
        if np.linalg.eigvalsh(values).min(initial=0) < -slack:
            raise ValueError(f"{name} is indefinite, so it is no covariance matrix.")
    return matrix


def as_gaussian(
    mean: Any, matrix: Any, names: tuple[str, str], size: int | None = None
) -> tuple[Array, Array]:
    """A checked mean, (n,), and covariance, (n, n); n must be `size` if that is given."""
    matrix = as_covariance(matrix, names[1])
    mean = inputs.as_floats(mean, names[0], matrix.dtype)
    size = len(matrix) if size is None else size
    if mean.shape not in ((size,), (size, 1)) or len(matrix) != size:
        raise ValueError(
            f"{names[0]} has shape {mean.shape} and {names[1]} has shape {matrix.shape}. "
            f"Pass ({size},) and ({size}, {size})."
        )
    inputs.require_finite(mean, names[0], cure="Pass a finite mean.")
    return mean.reshape(size), matrix


def log_determinant(matrix: Array) -> Array:
    """Of a covariance matrix, unchecked; -inf if it is singular to rounding, in any units."""
    xp, variances = namespace(matrix), matrix.diagonal()
    std = xp.sqrt(xp.where(variances > 0, variances, 1))
    spectrum = xp.linalg.eigvalsh(matrix / std[:, None] / std[None])
    regular = spectrum > len(matrix) * xp.finfo(matrix.dtype).eps
    value = xp.log(xp.where(regular, spectrum, 1)).sum() + 2 * xp.log(std).sum()
    return xp.where(regular.all(), value, -xp.inf)


def unchecked_entropy(matrix: Array) -> Array:
    return (len(matrix) * math.log(2 * math.pi * math.e) + log_determinant(matrix)) / 2


def unchecked_kl(mean1: Array, covariance1: Array, mean2: Array, covariance2: Array) -> Array:
    xp, apart = namespace(mean1, covariance1, mean2, covariance2), mean2 - mean1
    volumes = log_determinant(covariance1), log_determinant(covariance2)
    regular = xp.isfinite(volumes[0]) & xp.isfinite(volumes[1])
    safe = xp.where(regular, covariance2, xp.eye(len(apart), dtype=apart.dtype))
    spread = xp.trace(xp.linalg.solve(safe, covariance1 + xp.outer(apart, apart)))
    value = (spread - len(apart) + xp.where(regular, volumes[1], 0) - volumes[0]) / 2
    return xp.where(regular, xp.maximum(value, 0), xp.inf)


@full_precision
def unchecked_overlap(
    mean1: Array, covariance1: Array, mean2: Array, covariance2: Array
) -> Overlap:
    xp, apart = namespace(mean1, covariance1, mean2, covariance2), mean2 - mean1
    total = covariance1 + covariance2
    solved = xp.linalg.solve(total, xp.column_stack([apart, covariance1]))
    exponent = apart @ solved[:, 0] + log_determinant(2 * math.pi * total)
    product = covariance1 @ solved
    return Overlap(xp.exp(-exponent / 2), mean1 + product[:, 0], covariance1 - product[:, 1:])


def unchecked_gain(matrix: Array, noise: Array) -> Array:
    """½ log det(I + N^-½ S N^-½), for a covariance S, (M, M), and noise variances, (M,)."""
    xp = namespace(matrix, noise)
    scaled = matrix / xp.sqrt(noise[:, None]) / xp.sqrt(noise[None])
    return xp.log1p(xp.maximum(xp.linalg.eigvalsh(scaled), 0)).sum() / 2


def entropy(covariance: Any) -> Array:
    """½ log det(2πe covariance), a scalar, for a covariance (n, n); -inf if it is singular."""
    return unchecked_entropy(as_covariance(covariance, "covariance"))


def kl_divergence(mean1: Any, covariance1: Any, mean2: Any, covariance2: Any) -> Array:
    """KL(1 ‖ 2), a scalar, for means (n,) and covariances (n, n); inf if either is singular."""
    return unchecked_kl(*_two_gaussians(mean1, covariance1, mean2, covariance2))


def overlap(mean1: Any, covariance1: Any, mean2: Any, covariance2: Any) -> Overlap:
    """How well two Gaussians agree, for means (n,) and covariances (n, n).

    `.density` is N(mean1; mean2, covariance1 + covariance2), which may exceed 1.
    """
    return unchecked_overlap(*_two_gaussians(mean1, covariance1, mean2, covariance2))


def _two_gaussians(
    mean1: Any, covariance1: Any, mean2: Any, covariance2: Any
) -> tuple[Array, Array, Array, Array]:
    first = as_gaussian(mean1, covariance1, ("mean1", "covariance1"))
    return *first, *as_gaussian(mean2, covariance2, ("mean2", "covariance2"), len(first[0]))


def information_gain(post: Posterior, x_new: Any, *, noise_variance: Any = 0.0) -> Array:
    """What measuring at all of `x_new`, (M, D), would teach about the function: a scalar ≥ 0.

    The measurements have the model's noise plus `noise_variance`, (M,) or one number.
    """
    now = solved(post)
    now.prior.model.require_gaussian("information_gain")
    x, shape = now.queries(x_new)
    known = known_noise(noise_variance, x_new, x, shape, now.data)
    noise = known + now.prior.noise(on_host(x))
    if not is_traced(noise) and not np.all(noise > 0):
        raise ValueError("Exact measurements teach infinitely much. Pass a noise_variance above 0.")
    return unchecked_gain(covariance(post, x), noise)
