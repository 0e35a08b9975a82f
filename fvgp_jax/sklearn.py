"""Estimators for scikit-learn. They need the `sklearn` extra."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y

from fvgp_jax import noise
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
from fvgp_jax.inference import (
    Posterior,
    Values,
    condition,
    covariance,
    predict,
    predict_values,
    sample,
)
from fvgp_jax.likelihoods import bernoulli, binomial, negative_binomial, poisson, student_t
from fvgp_jax.likelihoods.family import Family
from fvgp_jax.mixture import Mixture, Stations, fit_mixture, predict_mixture
from fvgp_jax.model.model import Model
from fvgp_jax.training import fit


class _OnTables(BaseEstimator):
    """Reads tables as the rest of the package does, and checks them as scikit-learn expects."""

    def _training(
        self, X: Any, y: Any, y_numeric: bool = True, multi_output: bool = False
    ) -> tuple[Table, np.ndarray]:
        require_same_order(X=X, y=y)
        X, schema = _numbers(X, "X", Text.LEVELS)
        y = _numbers(y, "y")[0] if y_numeric and y is not None else y
        X, y = check_X_y(
            X, y, y_numeric=y_numeric, multi_output=multi_output, dtype=np.float64, estimator=self
        )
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


class _GP(_OnTables):
    """The arguments of `fit`, and one GP for each column of targets."""

    fit_: Any
    posterior_: Any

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

    def _model(self) -> Model:
        if not isinstance(self.model, Model | None):
            raise TypeError(f"model must be a Model, as Model(kernel), not {self.model!r}.")
        return self.model or Model()

    def _fit(self, model: Model, X: Table, targets: np.ndarray) -> Self:
        options = {
            name: getattr(self, name) for name in ("params", "bounds", "fixed", "priors", "starts")
        }
        with jax.enable_x64(True):
            sets = [Data(X.values, y).unchecked(schema=X.schema) for y in targets.T]
            fits = [jax.device_get(fit(model, data, **options)) for data in sets]
            posts = [condition(model, *pair) for pair in zip(fits, sets, strict=True)]
        self.fit_, self.posterior_ = (fits, posts) if len(sets) > 1 else (fits[0], posts[0])
        self._remember(X)
        return self

    def _each(self, answer: Callable[[Posterior], Any]) -> np.ndarray:
        """An answer of the one posterior, or those of several along a last axis."""
        with jax.enable_x64(True):
            if isinstance(self.posterior_, Posterior):
                return np.array(answer(self.posterior_))
            return np.stack([np.array(answer(post)) for post in self.posterior_], axis=-1)


class GPRegressor(RegressorMixin, _GP):
    """`fit`, `condition` and `predict_values` as an estimator: NumPy in and out, always float64.

    Inputs and targets need no scaling. Tables and times are read as by `Data`. Each of several
    outputs gets a GP of its own. Standard deviations, covariances and draws include the noise.

    Args:
        model: A `Model`; by default `Model()`.
        params, bounds, fixed, priors, starts: As for `fit`.

    Attributes:
        fit_: The `Fit`; for several outputs, a list.
        posterior_: The `Posterior`, for the functional API; likewise.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any) -> GPRegressor:
        """Train on X, (N, D), and y, (N,) or (N, T)."""
        X, y = self._training(X, y, multi_output=True)
        model = self._model()
        if model.likelihood is binomial or not isinstance(model.likelihood, Family | None):
            raise ValueError(
                "GPRegressor has no trials, and cannot predict from a likelihood of your own. Use "
                "fit, condition and predict_values."
            )
        return self._fit(model, X, y.reshape(len(y), -1))

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """The mean at X, (M, D), as (M,); and a new measurement's std, (M,), or covariance, (M, M).

        For T outputs, each has a last axis T. For counts, the first is the median of the rate.
        """
        if return_std and return_cov:
            raise RuntimeError("At most one of return_std or return_cov can be requested.")
        X = self._new(X)
        mean, variance = self._each(lambda post: _typical(_values(post, X)))
        if return_cov:
            return mean, self._each(lambda post: _covariance(post, X))
        return (mean, np.sqrt(variance)) if return_std else mean

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Joint draws of measurements at X, (M, D): (M, n_samples), or (M, T, n_samples)."""
        X, seeds = self._new(X), check_random_state(random_state)

        def draws(post: Posterior) -> Any:
            first, second = jax.random.split(jax.random.key(seeds.randint(2**31 - 1)))
            f, values = sample(first, post, X, n_samples), _values(post, X)
            added = jnp.maximum(values.latent_variance - predict(post, X).variance, 0)
            parts = jnp.broadcast_arrays(f, added, values.size)
            return Values(values.likelihood, values.params, *parts).sample(second, 1)[0]

        return np.moveaxis(self._each(draws), 0, -1)


def _values(post: Posterior, X: Table) -> Values:
    return predict_values(post, X, noise_variance=0)


def _typical(values: Values) -> tuple[Any, Any]:
    """The mean and the variance. For counts the first is the median rate: where f is uncertain,
    the mean of exp(f) is set by a far tail that the data would rule out.
    """
    mean, variance = values
    counts = values.likelihood in (poisson, negative_binomial)
    return np.exp(values.latent_mean) if counts else mean, variance


def _covariance(post: Posterior, X: Table) -> np.ndarray:
    if post.model.likelihood not in (None, student_t):
        raise ValueError(
            f"return_cov needs noise that adds to the function, which {post.model.likelihood} has "
            "not. Use sample_y."
        )
    matrix = np.array(covariance(post, X))
    np.fill_diagonal(matrix, _values(post, X).variance)
    return matrix


class GPClassifier(ClassifierMixin, _GP):
    """A GP classifier for labels of any kind: NumPy in and out, always float64.

    Inputs need no scaling. Tables and times are read as by `Data`. Of more than two classes, each
    gets a GP against all the others, and their chances are scaled to add up to 1.

    Args:
        model: A `Model`. One without a likelihood gets `bernoulli` in place of its constant noise.
        params, bounds, fixed, priors, starts: As for `fit`.

    Attributes:
        classes_: The labels, sorted.
        fit_, posterior_: The `Fit` and the `Posterior` of the second of two classes; or lists.
    """

    def fit(self, X: Any, y: Any) -> GPClassifier:
        """Train on X, (N, D), and the labels y, (N,)."""
        X, y = self._training(X, y, y_numeric=False)
        check_classification_targets(y)
        classes, numbers = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y has only one class, {classes[0]}. Pass rows of at least two.")
        model = self._model()
        if isinstance(model.likelihood, Family) and model.likelihood is not bernoulli:
            raise ValueError(
                f"Classes need bernoulli or a link of your own, not {model.likelihood}."
            )
        if model.likelihood is None:
            own = None if model.noise is noise.constant else model.noise
            model = replace(model, likelihood=bernoulli, noise=own)
        wanted = np.arange(len(classes) == 2, len(classes))
        self._fit(model, X, numbers[:, None] == wanted[None])
        self.classes_ = classes
        return self

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The log of the chance of each class at X, (M, D): (M, classes)."""
        X = self._new(X)
        labels = [[0], [1]] if len(self.classes_) == 2 else [[1]]
        logs = self._each(lambda post: _values(post, X).log_prob(labels))
        return log_softmax(logs.T if logs.ndim == 2 else logs[0], axis=1)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The chance of each class at X, (M, D): (M, classes)."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label at each row of X, (M,)."""
        likeliest = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[likeliest]


class DistributionRegressor(RegressorMixin, _OnTables):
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
