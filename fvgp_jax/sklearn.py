"""Regressors for scikit-learn. They need the `sklearn` extra."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y

from fvgp_jax.data.data import Data
from fvgp_jax.data.inputs import (
    as_floats,
    as_per_point,
    require_finite,
    require_non_negative,
    require_same_order,
)
from fvgp_jax.data.schema import Schema
from fvgp_jax.data.tables import Table, Text, is_table, read
from fvgp_jax.inference import condition, predict
from fvgp_jax.mixture import Mixture, Stations, fit_mixture, predict_mixture
from fvgp_jax.model.model import Model
from fvgp_jax.training import fit


class _OnTables(RegressorMixin, BaseEstimator):
    """Reads tables as the rest of the package does, and checks them as scikit-learn expects."""

    def _training(self, X: Any, y: Any) -> tuple[Table, np.ndarray]:
        require_same_order(X=X, y=y)
        X, schema = _numbers(X, "X", Text.LEVELS)
        y = y if y is None else _numbers(y, "y")[0]
        X, y = check_X_y(X, y, y_numeric=True, dtype=np.float64, estimator=self)
        return Table(X, schema), y

    def _remember(self, X: Table) -> None:
        self.__dict__.pop("feature_names_in_", None)
        if X.schema.names:
            self.feature_names_in_ = np.array(X.schema.names, object)
        self.n_features_in_ = X.values.shape[1]

    def _new(self, X: Any) -> Table:
        check_is_fitted(self)
        X, schema = _numbers(X, "X", Text.ANY_LEVELS)
        X = check_array(X, dtype=np.float64, estimator=self, input_name="X")
        if X.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return Table(X, schema)


class GPRegressor(_OnTables):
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
        X, y = self._training(X, y)
        with jax.enable_x64(True):
            model, data = self.model or Model(), Data(X.values, y).unchecked(schema=X.schema)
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
        self._remember(X)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean at X, (M, D), as (M,); with `return_std`, also a new measurement's, (M,)."""
        X = self._new(X)
        with jax.enable_x64(True):
            noisy = self.posterior_.model.noise is not None
            mean, variance = np.array(predict(self.posterior_, X, with_noise=noisy))
        return (mean, np.sqrt(variance)) if return_std else mean


class DistributionRegressor(_OnTables):
    """`fit_mixture` as an estimator: the whole distribution of y. NumPy in and out, in float64.

    Inputs and targets need no scaling. Tables, times and categories are read as by `Stations`.

    Args:
        components, model: As for `fit_mixture`.
        scale, lower, upper, resolution: As for `Stations`; left out, they are read from y.

    Attributes:
        fit_: The `MixtureFit`, for the functional API.
    """

    def __init__(
        self,
        components: int | None = None,
        *,
        model: Model | None = None,
        scale: str | None = None,
        lower: Any = None,
        upper: Any = None,
        resolution: Any = None,
    ) -> None:
        self.components, self.model, self.scale = components, model, scale
        self.lower, self.upper, self.resolution = lower, upper, resolution

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # the checks would take `score` for R²
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> DistributionRegressor:
        """Train on X, (N, D), and y, (N,). A weight is how often its row was observed.

        Weights that are plainly no frequencies, such as a survey's, count as relative.
        """
        require_same_order(X=X, y=y, sample_weight=sample_weight)
        X, y = self._training(X, y)
        weights = _weights(sample_weight, X)
        values = {name: getattr(self, name) for name in ("scale", "lower", "upper", "resolution")}
        with jax.enable_x64(True):
            stations = Stations.from_samples(X, y, weights=weights, valid=weights > 0, **values)
            self.fit_ = fit_mixture(stations, self.components, model=self.model)
        self._remember(X)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean at X, (M, D), as (M,); with `return_std`, also a new value's, (M,)."""
        with jax.enable_x64(True):
            dist = self.predict_distribution(X)
            return (np.array(dist.mean), np.array(dist.std)) if return_std else np.array(dist.mean)

    def predict_quantiles(self, X: Any, levels: Any = (0.05, 0.5, 0.95)) -> np.ndarray:
        """The quantiles at each row of X: (M, L) for L levels, or (M,) for one number."""
        if (levels := as_floats(levels, "levels")).ndim > 1:
            raise ValueError(f"levels has shape {levels.shape}. Pass a vector, or one number.")
        with jax.enable_x64(True):
            return np.array(self.predict_distribution(X).quantile(levels[..., None])).T

    def predict_distribution(self, X: Any) -> Mixture:
        """The `Mixture` at each row of X. It computes with JAX, so in float32 if float64 is off."""
        X = self._new(X)
        with jax.enable_x64(True):
            dist = jax.device_get(predict_mixture(self.fit_, X))
        return jax.tree.map(jnp.asarray, dist)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The mean of `log_prob` at y, and not R². Higher is better."""
        require_same_order(X=X, y=y, sample_weight=sample_weight)
        X = self._new(X)
        weights, y = _weights(sample_weight, X), as_per_point(y, "y", X.values, float)
        require_finite(y, "y", weights > 0, "Remove that row, or give it a weight of 0.")
        with jax.enable_x64(True):
            scores = np.asarray(self.predict_distribution(X).log_prob(y))
        return float(np.average(scores[weights > 0], weights=weights[weights > 0]))


def _weights(given: Any, X: Table) -> np.ndarray:
    given = 1.0 if given is None else given
    weights = np.asarray(as_per_point(given, "sample_weight", X.values, float, scalar=True))
    require_non_negative(weights, "sample_weight")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row. Give at least one some weight.")
    return weights


def _numbers(value: Any, name: str, text: Text = Text.REFUSED) -> tuple[Any, Schema]:
    """Our conversion. An array that it refuses is left for scikit-learn to refuse in its words."""
    try:
        return read(value, name, text=text)
    except ValueError as error:
        if is_table(value) or "the text" in str(error):  # it would take "1.5" for a number
            raise
        return value, Schema()
