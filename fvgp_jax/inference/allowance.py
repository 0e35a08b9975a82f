"""What a prediction's variance gains because the parameters were fitted: the delta method.

With g the slope of the predicted mean in the parameters and Σ their covariance, it gains gᵀ Σ g.
For those of a linear mean, that is universal kriging. Those of the covariance count twice, since
the plain variance at the fitted values is too small by as much again.
"""

from dataclasses import field, replace
from typing import Any

import numpy as np

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax._base.padding import pad_rows
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax.model.prior import Prior
from fvgp_jax.model.slopes import are_values
from fvgp_jax.parameters.varied import Varied
from fvgp_jax.solvers.protocol import Factor
from fvgp_jax.solvers.triangular import inverse_root

# A fitted trend absorbs the slowest part of the process, so the fit sees too little of that part,
# and the trend looks surer than it is. Its variance grows by this gain times the cube of the share
# of the process that it could be mistaken for, up to this share for each of its first two
# parameters. That fades by this power of what the process explains. All are set by simulation.
_TREND_GAIN, _MOST_MISTAKEN, _FADING = 350.0, 0.25, 0.75
_T_WIDENING = 2.5  # a 95% band of t with n degrees needs about exp(this / n) of a normal's variance


@pytree
class Allowance:
    """The covariance of the function becomes inflation × the plain one + loadings loadingsᵀ.

    Attributes:
        x, kept: What the factor needs for the slopes.
        root: From slopes, (M, 2 Q), to loadings, (M, Q + 1).
        inflation: It exceeds the factor on the model's noise, `noise_inflation`, since the
            function's share of the variance is as uncertain again as the overall scale.
    """

    varied: Varied = field(metadata=STATIC)
    x: Array
    kept: Any
    root: Array
    inflation: Array
    noise_inflation: Array

    @staticmethod
    def of(
        prior: Prior, factor: Factor, weights: Array, x: Array, residual: Array, spread: list[Array]
    ) -> Allowance:
        """For inputs, (N, D), their residual, (N,), and the `prior_spread` of a fit."""
        varied, xp, valid = Varied.of_spread(spread), namespace(weights), factor.sites.valid
        found = factor.sensitivity(prior, varied, x, weights)
        before = (xp.hstack(spread) / varied.units(prior.params)[None]).astype(x.dtype)
        information = found.mean_information + found.covariance_information
        identity = xp.eye(len(before), dtype=x.dtype)
        root = before.T @ inverse_root(identity + before @ information @ before.T)  # of Σ

        # If the overall scale was fitted, its log has a variance of 2 / N. The prediction is then
        # Student's t, whose variance for p fitted parameters is larger by about N / (N - p - 1).
        count, fitted = valid.sum(dtype=x.dtype), xp.sum(root * (information @ root))
        scaled = xp.minimum(xp.sum((found.stretch @ root) ** 2) / (2 * count), 1)
        inflation = xp.exp(scaled * (fitted + 1) / count)
        # That is the first order in 1 / N. The mean's parameters may use up nearly all the points.
        trends = xp.sum(root * (found.mean_information @ root))
        spare = xp.maximum(count - trends, 1)
        scarce = (
            xp.log(count / spare) - (count - spare) / count + _T_WIDENING * (1 / spare - 1 / count)
        )
        scarcity = xp.exp(scaled * scarce)

        values = are_values(prior.model, x)  # slopes have other units, so these sums omit them
        total = xp.sum(residual**2, where=valid & values)
        total = xp.where(total > 0, total, 1)
        left = values * factor.sites.finite_noise * factor.solved_residual(prior, weights)
        explained = xp.maximum(1 - left @ left / total, np.finfo(x.dtype).eps)
        trend = values[:, None] * found.trend @ root
        share = xp.sum(trend**2) / total - trends * (1 - explained) / count
        mistaken = share / explained / xp.maximum(trends / 2, 1)
        mistaken = xp.clip(mistaken, 0, _MOST_MISTAKEN * xp.minimum(trends, 2))
        widened = 1 + _TREND_GAIN * scaled * mistaken**3 * explained**_FADING

        # With other data than the fit had, the mean's parameters are off their optimum by a step.
        step = root @ (found.score @ root)
        of_mean = xp.column_stack([inflation * (scarcity * widened) ** 0.5 * root, step])
        of_covariance = xp.column_stack([2**0.5 * root, 0 * step])
        root = xp.vstack([of_mean, of_covariance])
        return Allowance(varied, x, found.kept, root, inflation**2 * scarcity, inflation * scarcity)

    def padded(self, size: int) -> Allowance:
        """For a factor with masked rows up to `size`."""
        kept = None if self.kept is None else pad_rows(self.kept, size)
        return replace(self, x=pad_rows(self.x, size, repeat=True), kept=kept)

    def moments(
        self, prior: Prior, factor: Factor, weights: Array, new: Array, term: Prior | None = None
    ) -> tuple[Array, Array, Array]:
        """The factor's `moments` at inputs, (M, D), with the allowance; and the loadings."""
        shift, variance, slopes = factor.moments_and_slopes(
            prior, self.varied, self.x, weights, self.kept, new, term
        )
        loadings = slopes @ self.root
        return shift, self.inflation * variance + (loadings**2).sum(axis=1), loadings
