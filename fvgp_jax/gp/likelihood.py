"""The methods of `GP` that give the likelihood and its derivatives at any hyperparameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.precision import jit
from fvgp_jax.data.data import Data, at_capacity
from fvgp_jax.gp.callbacks import partial_differences
from fvgp_jax.gp.guards import scoped
from fvgp_jax.gp.state import Stateful
from fvgp_jax.inference.gradients import gradient_of
from fvgp_jax.inference.likelihood import log_likelihood_of
from fvgp_jax.inference.problem import check_problem, posed, prepared
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior, is_rowwise
from fvgp_jax.parameters.trees import Params

_STEP_OF_GRADIENT = 3e-3  # relative, and long, since the gradient may come from differences itself


@jit
def _hessian(prior: Prior, data: Data) -> Array:
    """A row at a time: `jax.hessian` would hold several N × N arrays for each hyperparameter."""
    h = prior.params["h"]

    def gradient(h: Array) -> Array:
        return gradient_of(Prior(prior.model, prior.params | {"h": h}), data)[1][:-1]

    return jax.lax.map(lambda way: jax.jvp(gradient, (h,), (way,))[1], jnp.eye(len(h)))


class Likelihood(Stateful):
    """The likelihood is that of `y_data`, with the present noise."""

    def _problem(self, hyperparameters: Any) -> tuple[Model, Params, Data]:
        now = self._reading()
        params = self._params(self._as_hyperparameters(hyperparameters, "hyperparameters"))
        return now.model, params, prepared(now.model, params, now.data)

    @scoped
    def log_likelihood(self, hyperparameters: Any) -> float:
        """The log marginal likelihood at hyperparameters (H,); -inf where it does not exist."""
        return float(log_likelihood_of(*posed(*self._problem(hyperparameters))))

    def neg_log_likelihood(self, hyperparameters: Any) -> float:
        """Minus `log_likelihood`."""
        return -self.log_likelihood(hyperparameters)

    @scoped
    def neg_log_likelihood_gradient(self, hyperparameters: Any) -> np.ndarray:
        """The gradient of `neg_log_likelihood`, (H,)."""
        return -np.asarray(gradient_of(*posed(*self._problem(hyperparameters)))[1])[:-1]

    @scoped
    def neg_log_likelihood_hessian(self, hyperparameters: Any) -> np.ndarray:
        """The Hessian of `neg_log_likelihood`, (H, H)."""
        model, params, data = self._problem(hyperparameters)
        if is_rowwise(model):
            prior = Prior(check_problem(model, data, compiled=True), params)
            return -np.asarray(_hessian(prior, at_capacity(data)))

        def gradient(h: Array) -> Array:
            return np.asarray(gradient_of(*posed(model, params | {"h": h}, data))[1])[:-1]

        rows = np.array(list(partial_differences(gradient, params["h"], _STEP_OF_GRADIENT)))
        return -(rows + rows.T) / 2
