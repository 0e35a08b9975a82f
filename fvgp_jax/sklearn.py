"""A scikit-learn regressor. Needs the `sklearn` extra."""

from typing import Any

import jax
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y

from fvgp_jax.data.data import Data
from fvgp_jax.data.inputs import require_same_order
from fvgp_jax.data.schema import Schema
from fvgp_jax.data.tables import Table, Text, is_table, read
from fvgp_jax.inference import condition, predict
from fvgp_jax.model.model import Model
from fvgp_jax.training import fit


class GPRegressor(RegressorMixin, BaseEstimator):
    """`fit`, `condition` and `predict` as an estimator: NumPy in and out, always float64.

    Inputs and targets need no scaling. Tables and times are read as by `Data`.

    Args:
        model: A `Model`; by default `Model()`.
        params, bounds, fixed, priors, starts: As for `fit`.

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
        priors: Any = True,
        starts: Any = 1,
    ) -> None:
        self.model, self.params, self.bounds = model, params, bounds
        self.fixed, self.priors, self.starts = fixed, priors, starts

    def fit(self, X: Any, y: Any) -> GPRegressor:
        """Train on X, (N, D), and y, (N,)."""
        require_same_order(X=X, y=y)
        X, schema = _numbers(X, "X", Text.LEVELS)
        y = y if y is None else _numbers(y, "y")[0]
        X, y = check_X_y(X, y, y_numeric=True, dtype=np.float64, estimator=self)
        with jax.enable_x64(True):
            model, data = self.model or Model(), Data(X, y).unchecked(schema=schema)
            found = fit(
                model,
                data,
                params=self.params,
                bounds=self.bounds,
                fixed=self.fixed,
                priors=self.priors,
                starts=self.starts,
            )
            self.fit_, self.posterior_ = jax.device_get(found), condition(model, found, data)
        self.n_features_in_ = X.shape[1]
        return self

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the columns that `fit` saw, if they had any."""
        if (names := self.posterior_.data.columns) is None:
            raise AttributeError("The estimator was fitted on columns without names.")
        return np.array(names, object)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean at X, (M, D), as (M,); with `return_std`, also a new measurement's, (M,)."""
        check_is_fitted(self)
        X, schema = _numbers(X, "X", Text.ANY_LEVELS)
        X = check_array(X, dtype=np.float64, estimator=self, input_name="X")
        if X.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        with jax.enable_x64(True):
            noisy = self.posterior_.model.noise is not None
            mean, variance = np.array(predict(self.posterior_, Table(X, schema), with_noise=noisy))
        return (mean, np.sqrt(variance)) if return_std else mean


def _numbers(value: Any, name: str, text: Text = Text.REFUSED) -> tuple[Any, Schema]:
    """Our conversion. An array that it refuses is left for scikit-learn to refuse in its words."""
    try:
        return read(value, name, text=text)
    except ValueError as error:
        if is_table(value) or "the text" in str(error):  # it would take "1.5" for a number
            raise
        return value, Schema()
