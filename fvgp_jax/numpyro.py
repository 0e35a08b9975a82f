"""Gaussian processes and predicted mixtures as parts of numpyro models."""

import math
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpyro
from numpyro.distributions import Distribution, Normal, constraints

from fvgp_jax import inputs
from fvgp_jax.data import Data
from fvgp_jax.mixture import Mixture, VectorMixture
from fvgp_jax.model import Model
from fvgp_jax.parameters import Params, as_params
from fvgp_jax.solvers import Exact, dense, solver_of
from fvgp_jax.solvers.exact import system
from fvgp_jax.solvers.likelihood import check_problem, compiled_log_likelihood, prepared
from fvgp_jax.tracing import Array


def _as_layout(x: Any, noise_variance: Any) -> Data:
    if not isinstance(x, Data):
        x = inputs.as_inputs(x) if not hasattr(x, "columns") else x
        return Data(x, jnp.zeros(len(x)), noise_variance=noise_variance)
    if noise_variance is not None:
        raise ValueError("x is a Data, which holds the noise_variance itself. Leave that out here.")
    return x


@jax.jit(static_argnums=0)
def _coloured(model: Model, params: Params, layout: Data, white: Array) -> Array:
    """Standard normal values, (N,), turned into a draw of the prior, noise included."""
    if not isinstance(solver_of(model), Exact):
        raise NotImplementedError(
            f"Drawing from the prior needs the exact solver, not {model.solver}."
        )
    upper = dense.factorize(system(model, params, layout, strips=False)[1]).upper
    return model.mean_at(params, layout.filled().x) + white @ upper


class GaussianProcess(Distribution):
    """The marginal distribution of the values at N points, with the closed-form gradient.

    Args:
        model, params: As for `log_likelihood`.
        x: The points, (N, D); or a `Data` whose y is not used, for a mask or prepared neighbours.
            A batch from `stack` gives the batch shape (B,), for a plate; every leaf of `params`
            then has the leading axis B.
        noise_variance: Known noise, (N,) or one number.
    """

    support = constraints.real_vector
    pytree_data_fields = ("params", "layout")
    pytree_aux_fields = ("model",)

    def __init__(self, model: Model, params: Params, x: Any, *, noise_variance: Any = None) -> None:
        layout = _as_layout(x, noise_variance)
        params, (*batch, size) = as_params(params, layout.x.dtype), layout.y.shape
        if not batch:
            layout = prepared(model, params, layout)
        elif any(leaf.shape[:1] != tuple(batch) for leaf in jax.tree.leaves(params)):
            raise ValueError(f"x is a batch of {batch[0]}, so each leaf of params needs that axis.")
        self.model, self.params, self.layout = model, params, layout.unchecked(columns=None)
        super().__init__(tuple(batch), (size,))

    def _over_rows(self, function: Callable[[Params, Data, Array], Array], values: Array) -> Array:
        """Apply a function of one member and one vector to values of shape (..., N)."""
        if self.batch_shape:
            function = jax.vmap(function)
        inner = self.batch_shape + self.event_shape
        values = jnp.broadcast_to(values, jnp.broadcast_shapes(jnp.shape(values), inner))
        for _ in range(values.ndim - len(inner)):
            function = jax.vmap(function, (None, None, 0))
        return function(self.params, self.layout, values.astype(self.layout.x.dtype))

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        """The log marginal likelihood of values (..., N), as (...)."""
        if jnp.shape(value)[-1:] != self.event_shape:
            raise ValueError(
                f"The values have shape {jnp.shape(value)}, but x has {self.event_shape[0]} rows."
            )

        def one(params: Params, layout: Data, y: Array) -> Array:
            return compiled_log_likelihood(self.model, params, layout.unchecked(y=y))

        return self._over_rows(one, value)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draws of the prior, noise included: (*sample_shape, *batch_shape, N)."""
        white = jax.random.normal(key, self.shape(sample_shape), self.layout.x.dtype)
        return self._over_rows(lambda *args: _coloured(self.model, *args), white)

    @property
    def mean(self) -> Array:
        """The prior mean, (*batch_shape, N)."""
        return self._over_rows(lambda p, d, _: self.model.mean_at(p, d.filled().x), self.layout.y)


def latent_gp(
    name: str, model: Model, params: Params, x: Any, *, noise_variance: Any = None
) -> Array:
    """Sample the function's values at x, (N, D), as (N,), for a likelihood that is not Gaussian.

    The sampled site `name + "_white"` is standard normal, which suits NUTS and SVI; the values
    are recorded as `name`. Any noise of the model is part of them, so `noise=None` is usual.
    """
    layout = _as_layout(x, noise_variance)
    check_problem(model, layout)
    white = numpyro.sample(f"{name}_white", Normal().expand(layout.y.shape).to_event(1))
    values = _coloured(model, as_params(params, layout.x.dtype), layout, white)
    return numpyro.deterministic(name, values)


class PredictedMixture(Distribution):
    """A `Mixture` or `VectorMixture` as a distribution with the batch shape (M,)."""

    pytree_data_fields = ("mixture",)

    def __init__(self, mixture: Mixture | VectorMixture) -> None:
        self.mixture = mixture
        batch = mixture.weights.shape[:-1]
        super().__init__(batch, mixture.component_means.shape[len(batch) + 1 :])

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> Any:
        return constraints.real_vector if self.event_shape else constraints.real

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        """The log density; on a hard limit, the log of the mass there."""
        return self.mixture.log_prob(value)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draws, (*sample_shape, M, *event_shape)."""
        return self.mixture.sample(key, math.prod(sample_shape)).reshape(self.shape(sample_shape))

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
        return cast(Mixture, self.mixture).cdf(value)

    def icdf(self, q: Array) -> Array:
        """For single values only."""
        return cast(Mixture, self.mixture).quantile(q)
