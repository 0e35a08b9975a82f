"""A scikit-learn regressor. Needs the `sklearn` extra."""

from typing import Any

import jax
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from fvgp_jax.data import Data
from fvgp_jax.model import Model
from fvgp_jax.posterior import condition, predict
from fvgp_jax.training import fit


class GPRegressor(RegressorMixin, BaseEstimator):
    """`fit`, `condition` and `predict` as an estimator: NumPy in and out, always float64.

    Inputs and targets need no scaling.

    Args:
        model: A `Model`; by default `Model()`.
        params, bounds, fixed, starts: As for `fit`.

    Attributes:
        fit_: The `Fit`.
        posterior_: The `Posterior`, for the functional API.
    """

    def __init__(
        self,
        model: Model | None = None,
        *,
        params: Any = None,
        bounds: Any = None,
        fixed: Any = None,
        starts: Any = 1,
    ) -> None:
        self.model, self.params, self.bounds = model, params, bounds
        self.fixed, self.starts = fixed, starts

    def fit(self, X: Any, y: Any) -> "GPRegressor":
        """Train on X, (N, D), and y, (N,)."""
        X, y = validate_data(self, X, y, y_numeric=True, dtype=np.float64)
        with jax.enable_x64(True):
            model, data = self.model or Model(), Data(X, y)
            found = fit(
                model,
                data,
                params=self.params,
                bounds=self.bounds,
                fixed=self.fixed,
                starts=self.starts,
            )
            self.fit_, self.posterior_ = jax.device_get(found), condition(model, found.params, data)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean at X, (M, D), as (M,); with `return_std`, also a new measurement's, (M,)."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, dtype=np.float64)
        with jax.enable_x64(True):
            noisy = self.posterior_.model.noise is not None
            mean, variance = np.array(predict(self.posterior_, X, with_noise=noisy))
        return (mean, np.sqrt(variance)) if return_std else mean
