"""Gaussian processes and predicted mixtures as parts of numpyro models."""

import copy
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Distribution, Normal, biject_to, constraints, transforms
from numpyro.distributions.batch_util import promote_batch_shape
from numpyro.distributions.util import validate_sample

from fvgp_jax._base.arrays import Array, is_traced
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import take
from fvgp_jax.data import inputs
from fvgp_jax.data.data import Data
from fvgp_jax.inference.failures import require_sound
from fvgp_jax.inference.likelihood import log_likelihood_of
from fvgp_jax.inference.posterior import state_of
from fvgp_jax.inference.problem import check_problem, for_solver, prepared, read_params
from fvgp_jax.mixture import Mixture, VectorMixture
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior
from fvgp_jax.parameters.trees import Params, require_finite_params


def _as_layout(x: Any, noise_variance: Any) -> Data:
    if not isinstance(x, Data):
        inputs.require_same_order(x=x, noise_variance=noise_variance)
        table = inputs.as_locations(x, "x")
        return Data(table, np.zeros(len(table.values)), noise_variance=noise_variance)
    if noise_variance is not None:
        raise ValueError("x is a Data, which holds the noise_variance itself. Leave that out here.")
    if x.slopes is not None:
        raise ValueError(
            "x is a Data with slopes, but this distribution is of the values alone. Use "
            'numpyro.factor("gp", log_likelihood(model, params, data)).'
        )
    return x


@jit(static_argnums=0)
def _coloured(model: Model, params: Params, layout: Data, white: Array) -> Array:
    """Standard normal values, (N,), turned into a draw of the prior, noise included."""
    prior = Prior(model, params)
    return prior.mean(layout.filled().x) + state_of(prior, layout).factor.colour(white)


class GaussianProcess(Distribution):
    """The marginal distribution of the values at N points, with the closed-form gradient.

    Args:
        model, params: As for `log_likelihood`.
        x: The points, (N, D); or a `Data` whose y is not used, for a mask or prepared neighbours.
            A batch from `stack` gives the batch shape (B,), for a plate; every leaf of `params`
            then has the leading axis B.
        noise_variance: Known noise, (N,) or one number.
        validate_args: As for any distribution. If True, the model's functions are checked too.
    """

    support = constraints.real_vector
    pytree_data_fields = ("params", "layout")
    pytree_aux_fields = ("model",)

    def __init__(
        self,
        model: Model,
        params: Params,
        x: Any,
        *,
        noise_variance: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        layout = _as_layout(x, noise_variance)
        params, (*batch, size) = read_params(model, params, layout), layout.y.shape
        if any(leaf.shape[: len(batch)] != tuple(batch) for leaf in jax.tree.leaves(params)):
            raise ValueError(f"x is a batch of {batch[0]}, so each leaf of params needs that axis.")
        first = (0,) * len(batch)
        model = check_problem(model, take(layout, first), compiled=True).require_gaussian(
            "GaussianProcess"
        )
        layout = layout if batch else prepared(model, params, layout)
        self.model, (self.params, self.layout) = (
            model,
            for_solver(model, (params, layout.unlabelled())),
        )
        super().__init__(tuple(batch), (size,), validate_args=validate_args)
        if validate_args and not is_traced(params, layout):
            for member in np.ndindex(*batch):
                require_sound(model, take(params, member), take(layout, member).filled().x)

    def validate_args(self, strict: bool = True) -> None:
        """Refuse parameters that are not finite."""
        if strict and is_traced(self.params):
            raise RuntimeError("Cannot validate arguments inside jitted code.")
        require_finite_params(self.params)

    def _held_shape(self) -> tuple[int, ...]:
        return self.layout.y.shape[:-1]

    def _over_rows(self, function: Callable[[Params, Data, Array], Array], values: Array) -> Array:
        """Apply a function of one member and one vector to values of shape (..., N)."""
        batch, members = self._held_shape(), (self.params, self.layout)
        values = jnp.broadcast_to(values, jnp.broadcast_shapes(values.shape, self.layout.y.shape))
        shared = tuple(axis for axis, size in enumerate(batch) if size == 1)
        members = jax.tree.map(lambda leaf: leaf.squeeze(shared), members)
        mapped: Callable[..., Array] = function
        for size in reversed((1,) * (values.ndim - 1 - len(batch)) + batch):
            mapped = jax.vmap(mapped, (None, None, 0) if size == 1 else 0)
        return mapped(*members, values.astype(self.layout.x.dtype))

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        """The log marginal likelihood of values (..., N), as (...). Masked rows may be NaN."""
        value = inputs.as_floats(value, "The values", self.layout.x.dtype)
        if value.shape[-1:] != self.event_shape:
            raise ValueError(
                f"The values have shape {value.shape}, but x has {self.event_shape[0]} rows."
            )
        valid, value = jnp.broadcast_arrays(self.layout.valid, value)
        return self._log_prob(jnp.where(valid, value, 0))

    @validate_sample
    def _log_prob(self, value: Array) -> Array:
        def one(params: Params, layout: Data, y: Array) -> Array:
            return log_likelihood_of(Prior(self.model, params), layout.unchecked(y=y))

        return self._over_rows(one, value)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draws of the prior, noise included: (*sample_shape, *batch_shape, N)."""
        white = jax.random.normal(inputs.as_key(key), self.shape(sample_shape), self.layout.x.dtype)
        return self._over_rows(lambda *args: _coloured(self.model, *args), white)

    @property
    def mean(self) -> Array:
        """The prior mean, (*batch_shape, N)."""
        return self._over_rows(lambda p, d, _: self.model.mean_at(p, d.filled().x), self.layout.y)

    @property
    def variance(self) -> Array:
        """The prior variance, noise included: (*batch_shape, N)."""

        def one(params: Params, layout: Data, _: Array) -> Array:
            model, data = self.model, layout.filled()
            noise = data.noise_variance + model.noise_at(params, data.x)
            return model.variance(params, model.features_at(params, data.x)) + noise

        return self._over_rows(one, self.layout.y)


def latent_gp(
    name: str, model: Model, params: Params, x: Any, *, noise_variance: Any = None
) -> Array:
    """Sample the function's values at x, (N, D), as (N,), for a likelihood that is not Gaussian.

    The sampled site `name + "_white"` is standard normal, which suits NUTS and SVI; the values
    are recorded as `name`. Any noise of the model is part of them, so `noise=None` is usual.
    """
    layout = _as_layout(x, noise_variance)
    model = check_problem(model, layout, compiled=True).require_gaussian("latent_gp")
    white = numpyro.sample(f"{name}_white", Normal().expand(layout.y.shape).to_event(1))
    values = _coloured(model, read_params(model, params, layout), layout, white)
    return numpyro.deterministic(name, values)


class _TracedLimits(constraints.interval):  # type: ignore[misc, valid-type]
    """An interval whose ends may prove infinite, so that no map onto it can be chosen."""

    def __call__(self, x: Array) -> Array:
        return super().__call__(jnp.asarray(x))  # for a NumPy array it would compare in NumPy


biject_to.register(_TracedLimits, lambda _: transforms.IdentityTransform())


class PredictedMixture(Distribution):
    """A `Mixture` or `VectorMixture` as a distribution with the batch shape (M,).

    As in numpyro's own mixtures, draws are not reparametrised, so in a guide whose parameters
    reach it, use `TraceGraph_ELBO`.
    """

    pytree_data_fields = ("mixture",)
    pytree_aux_fields = ("limited",)

    def __init__(
        self, mixture: Mixture | VectorMixture, *, validate_args: bool | None = None
    ) -> None:
        if not isinstance(mixture, Mixture | VectorMixture):
            raise TypeError(f"mixture must come from predict_mixture, not be {type(mixture)}.")
        self.mixture = mixture
        ends = (mixture.lower, mixture.upper) if isinstance(mixture, Mixture) else (np.inf,) * 2
        self.limited = (
            None if is_traced(ends) else tuple(np.isfinite(end).any().item() for end in ends)
        )
        batch = self._held_shape()
        event = mixture.component_means.shape[len(batch) + 1 :]
        super().__init__(batch, event, validate_args=validate_args)

    def validate_args(self, strict: bool = True) -> None:
        """Refuse weights that do not sum to 1, and variances that are not above zero."""
        mixture = self.mixture
        if is_traced(mixture):
            if strict:
                raise RuntimeError("Cannot validate arguments inside jitted code.")
            return
        weights, _, spreads = map(np.asarray, jax.tree.leaves(mixture)[:3])
        variances = spreads.diagonal(0, -2, -1) if self.event_shape else spreads
        if not ((weights >= 0).all() and np.allclose(weights.sum(-1), 1) and (variances > 0).all()):
            raise ValueError("A mixture needs weights that sum to 1, and variances above zero.")

    def _held_shape(self) -> tuple[int, ...]:
        return self.mixture.weights.shape[:-1]

    def _single(self) -> Mixture:
        if not isinstance(self.mixture, Mixture):
            raise NotImplementedError("Vectors have no CDF or quantiles. Use mixture.marginal(p).")
        return self.mixture

    @property
    def has_rsample(self) -> bool:
        return False

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> Any:
        if self.limited == (False, False):
            return constraints.real_vector if self.event_shape else constraints.real
        lower, upper = self._single().limits()
        if self.limited == (True, False):
            return constraints.greater_than_eq(lower)
        if self.limited == (False, True):
            return constraints.less_than_eq(upper)
        return (constraints.interval if self.limited else _TracedLimits)(lower, upper)

    @validate_sample
    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        """The log density; on a hard limit, the log of the mass there."""
        return self.mixture.log_prob(value)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draws, (*sample_shape, M, *event_shape)."""
        count = math.prod(sample_shape)
        draws = self.mixture.sample(key, max(count, 1))[:count]
        return jax.lax.stop_gradient(draws.reshape(self.shape(sample_shape)))

    @property
    def mean(self) -> Array:
        return self.mixture.mean

    @property
    def variance(self) -> Array:
        if isinstance(self.mixture, VectorMixture):
            return jnp.diagonal(self.mixture.covariance, axis1=-2, axis2=-1)
        return self.mixture.variance

    def cdf(self, value: Array) -> Array:
        """For single values only."""
        return self._single().cdf(value)

    def icdf(self, q: Array) -> Array:
        """For single values only."""
        return self._single().quantile(q)


@promote_batch_shape.register
def _with_scanned_axes(distribution: GaussianProcess | PredictedMixture) -> Distribution:
    """numpyro's `scan` stacks the arrays of its steps, and asks for the batch shape to follow."""
    promoted = copy.copy(distribution)
    promoted._batch_shape = distribution._held_shape()
    return promoted
