"""The methods of `GP` that measure information. A gradient moves all points along one axis."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.precision import jit
from fvgp_jax.gp.guards import scoped
from fvgp_jax.gp.prediction import Predicting, Result
from fvgp_jax.inference import information as info


@jit(static_argnums=0)
def _derivative(function: Callable[..., Array], at: Any, slopes: Any, *rest: Array) -> Array:
    return jax.jvp(lambda *moving: function(*moving, *rest), at, slopes)[1]


def _density(*gaussians: Array) -> Array:
    return info.unchecked_overlap(*gaussians).density


class Measuring(Predicting):
    """Entropies, divergences and probabilities, in nats and in the user's units."""

    def _gaussian(self, x: np.ndarray, direction: Any = None) -> tuple[np.ndarray, np.ndarray]:
        return self._mean(x, direction), self._covariance(x, direction)

    def _compared(self, x_pred: Any, comp_mean: Any, comp_cov: Any) -> tuple[np.ndarray, Any, Any]:
        x = self._points(x_pred)
        given = info.as_gaussian(comp_mean, comp_cov, ("comp_mean", "comp_cov"), len(x))
        return x, self._gaussian(x), jax.device_get(given)

    def _measurement_noise(self) -> float:
        floor = 1e-12 * float(self._prior().variance(self.x_data).mean())
        return self._observed.scale**2 * max(self.variances.mean(), floor)

    @scoped
    def entropy(self, S: Any) -> float:
        """The entropy of a Gaussian with covariance S, (n, n); -inf if that is singular."""
        return float(info.unchecked_entropy(info.as_covariance(S, "S")))

    @scoped
    def gp_entropy(self, x_pred: Any) -> float:
        """The entropy of the joint prior of the data and `x_pred`, (M, D)."""
        return float(info.unchecked_entropy(self._joint_prior(self._points(x_pred))[3]))

    @scoped
    def gp_entropy_grad(self, x_pred: Any, direction: int) -> float:
        """The derivative of `gp_entropy`."""
        x = self._points(x_pred)  # it differs from the posterior's entropy by that of the data
        matrices = ((self._covariance(x, d),) for d in (None, self._required(direction)))
        return float(_derivative(info.unchecked_entropy, *matrices))

    @scoped
    def kl_div(self, mu1: Any, mu2: Any, S1: Any, S2: Any) -> float:
        """KL(1 ‖ 2) for means (n,) and covariances (n, n)."""
        first = info.as_gaussian(mu1, S1, ("mu1", "S1"))
        return float(
            info.unchecked_kl(*first, *info.as_gaussian(mu2, S2, ("mu2", "S2"), len(first[0])))
        )

    @scoped
    def gp_kl_div(self, x_pred: Any, comp_mean: Any, comp_cov: Any) -> Result:
        """`"kl-div"`: KL(posterior at `x_pred` ‖ a Gaussian), given as (M,) and (M, M)."""
        x, own, given = self._compared(x_pred, comp_mean, comp_cov)
        return _named(x, own, given) | {"kl-div": float(info.unchecked_kl(*own, *given))}

    @scoped
    def gp_kl_div_grad(self, x_pred: Any, comp_mean: Any, comp_cov: Any, direction: int) -> Result:
        """`"kl-div grad"`, the derivative of `gp_kl_div`, with those of the posterior's moments."""
        x, own, given = self._compared(x_pred, comp_mean, comp_cov)
        slopes = self._gaussian(x, self._required(direction))
        return _named(x, own, given) | {
            "gp posterior mean grad": slopes[0],
            "gp posterior covariance grad": slopes[1],
            "kl-div grad": float(_derivative(info.unchecked_kl, own, slopes, *given)),
        }

    @scoped
    def shannon_information_gain(self, x_pred: Any) -> Result:
        """`"sig"`: what measuring at all of `x_pred`, with the mean noise variance, would teach.

        `"mutual information"` is what the present data taught about those points.
        """
        x, noise = self._points(x_pred), self._measurement_noise()
        matrix = self._covariance(x)
        gain = float(info.unchecked_gain(matrix, np.full(len(x), noise)))
        prior = self._prior().block(x, x)
        before, now = (
            float(info.unchecked_entropy(m)) for m in (self._observed.scale**2 * prior, matrix)
        )
        return {
            "x": x,
            "sig": gain,
            "prior entropy": now,
            "posterior entropy": now - gain,
            "mutual information": before - now,
        }

    @scoped
    def shannon_information_gain_vec(self, x_pred: Any) -> Result:
        """`"sig(x)"`, (M,): `shannon_information_gain` of each point alone."""
        x = self._points(x_pred)
        variance = self._variances(x)
        gain = np.log1p(variance / self._measurement_noise()) / 2
        now = (1 + np.log(2 * np.pi * variance)) / 2
        return {"x": x, "sig(x)": gain, "prior entropy": now, "posterior entropy": now - gain}

    @scoped
    def shannon_information_gain_grad(self, x_pred: Any, direction: int) -> Result:
        """`"sig grad"`, the derivative of `shannon_information_gain`."""
        x = self._points(x_pred)
        matrices = ((self._covariance(x, d),) for d in (None, self._required(direction)))
        noise = np.full(len(x), self._measurement_noise())
        return {"x": x, "sig grad": float(_derivative(info.unchecked_gain, *matrices, noise))}

    @scoped
    def posterior_probability(self, x_pred: Any, comp_mean: Any, comp_cov: Any) -> Result:
        """`"probability"`: the density of an uncertain feature, of mean (M,) and covariance (M, M).

        `"mu"` and `"covariance"` describe the product of the two Gaussians.
        """
        _, own, given = self._compared(x_pred, comp_mean, comp_cov)
        density, mean, matrix = info.unchecked_overlap(*own, *given)
        return {"probability": float(density), "mu": mean, "covariance": matrix}

    @scoped
    def posterior_probability_grad(
        self, x_pred: Any, comp_mean: Any, comp_cov: Any, direction: int
    ) -> Result:
        """`"probability grad"`, the derivative of `posterior_probability`."""
        x, own, given = self._compared(x_pred, comp_mean, comp_cov)
        slopes = self._gaussian(x, self._required(direction))
        return {"probability grad": float(_derivative(_density, own, slopes, *given))}


def _named(x: np.ndarray, own: Any, given: Any) -> Result:
    names = ("gp posterior mean", "gp posterior covariance", "given mean", "given covariance")
    return {"x": x} | dict(zip(names, (*own, *given), strict=True))
