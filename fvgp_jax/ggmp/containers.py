"""What a `GGMP` is made of."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax.data import inputs


def constant_mean(x: Array, hyperparameters: Array) -> Array:
    """The last hyperparameter at each of the points x, (N,)."""
    return hyperparameters[-1] + namespace(hyperparameters).zeros(len(x))


def as_array(value: Any, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """A float array with no NaN: a vector, or of the given shape. A column is a vector."""
    array = np.array(inputs.as_floats(value, name))
    if array.shape[1:] == (1,) and (shape is None or len(shape) == 1):
        array = array[:, 0]
    if array.shape != (shape or array.shape[:1]) or not array.ndim:
        raise ValueError(f"{name} has shape {array.shape}. Pass {shape or 'a vector'}.")
    inputs.require_finite(
        np.where(np.isinf(array), 0, array) if array.ndim == 2 else array,
        name,
        cure="Pass numbers.",
    )
    return array


class NormalLikelihood:
    """One component at all N stations: `mean` and `variance`, both (N,), and its `weight`."""

    def __init__(self, mean: Any, variance: Any, weight: float) -> None:
        self.set_moments(mean, variance)
        self.set_weight(weight)

    def set_moments(self, mean: Any, variance: Any) -> None:
        """Replace the means and the variances, both (N,)."""
        mean = as_array(mean, "mean")
        variance = as_array(variance, "variance", mean.shape)
        inputs.require_non_negative(variance, "variance")
        self.mean, self.variance, self.dim = mean, variance, len(mean)

    def set_weight(self, weight: float) -> None:
        """Replace the weight."""
        inputs.require_non_negative(np.asarray(float(weight)), "weight")
        self.weight = float(weight)

    def unravel(self) -> np.ndarray:
        """The means followed by the variances, (2 N,)."""
        return np.concatenate([self.mean, self.variance])

    def ravel(self, vec: Any) -> tuple[np.ndarray, np.ndarray]:
        """Split a vector, (2 N,), into means and variances."""
        vec = as_array(vec, "vec", (2 * self.dim,))
        return vec[: self.dim], vec[self.dim :]


class hyperparameters:
    """The weights and GP hyperparameters of K components, with bounds, also as one flat vector.

    Args:
        weights: (K,).
        weights_bounds: (K, 2).
        hps: K vectors, (H_k,).
        hps_bounds: K arrays, (H_k, 2).
    """

    def __init__(
        self, weights: Any, weights_bounds: Any, hps: Sequence[Any], hps_bounds: Sequence[Any]
    ) -> None:
        self.number_of_weights, self.number_of_hps_sets = len(weights), len(hps)
        self.number_of_hps = [len(h) for h in hps]
        self.set(weights, hps)
        self.weights_bounds = as_array(weights_bounds, "weights_bounds", (len(weights), 2))
        self.hps_bounds = self._per_component(hps_bounds, "hps_bounds", 2)
        self.vectorized_bounds = self.vectorize_bounds(self.weights_bounds, self.hps_bounds)

    def _per_component(self, arrays: Sequence[Any], name: str, *tail: int) -> list[np.ndarray]:
        if len(arrays) != self.number_of_hps_sets:
            raise ValueError(f"{name} has {len(arrays)} entries, not {self.number_of_hps_sets}.")
        sizes = enumerate(self.number_of_hps)
        return [as_array(arrays[k], f"{name}[{k}]", (size, *tail)) for k, size in sizes]

    def set(self, weights: Any, hps: Sequence[Any]) -> None:
        """Replace the weights and the hyperparameters."""
        weights = as_array(weights, "weights", (self.number_of_weights,))
        self.weights, self.hps = weights, self._per_component(hps, "hps")
        self.vectorized_hps = self.vectorize_hps(self.weights, self.hps)

    def vectorize_hps(self, weights: Any, hps: Sequence[Any]) -> np.ndarray:
        """The weights followed by each component's hyperparameters, (P,)."""
        return np.concatenate([weights, *hps], dtype=float)

    def vectorize_bounds(self, weights_bounds: Any, hps_bounds: Sequence[Any]) -> np.ndarray:
        """The bounds in the order of `vectorize_hps`, (P, 2)."""
        return self.vectorize_hps(weights_bounds, hps_bounds)

    def devectorize_hps(self, v: Any) -> tuple[np.ndarray, list[np.ndarray]]:
        """The inverse of `vectorize_hps`."""
        return self._split(v, "v")

    def devectorize_bounds(self, b: Any) -> tuple[np.ndarray, list[np.ndarray]]:
        """The inverse of `vectorize_bounds`."""
        return self._split(b, "b", 2)

    def _split(self, flat: Any, name: str, *tail: int) -> tuple[np.ndarray, list[np.ndarray]]:
        *edges, size = np.cumsum([self.number_of_weights, *self.number_of_hps])
        weights, *hps = np.split(as_array(flat, name, (int(size), *tail)), edges)
        return weights, hps
