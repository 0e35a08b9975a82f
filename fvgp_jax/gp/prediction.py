"""The methods of `GP` that describe the prior and the posterior at new points."""

import contextvars
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax._base.precision import jit
from fvgp_jax.data import inputs
from fvgp_jax.data.data import at_capacity
from fvgp_jax.data.tables import Table, read
from fvgp_jax.gp.callbacks import central_difference
from fvgp_jax.gp.guards import scoped
from fvgp_jax.gp.state import Stateful
from fvgp_jax.inference.posterior import Solved, State, condition, solved
from fvgp_jax.inference.prediction import covariance_at, mean_at, moments_at
from fvgp_jax.model.prior import Prior, is_rowwise
from fvgp_jax.parameters.hints import Hints
from fvgp_jax.solvers.exact import solver_of

Result = dict[str, Any]

_POINTWISE = (
    "posterior_covariance(x_pred, variance_only=True) and shannon_information_gain_vec take any "
    "number, and so does posterior_covariance_grad without a direction."
)

# While an optimiser checks a constraint, the noise level that it is trying.
TRIAL_NOISE: contextvars.ContextVar[Any] = contextvars.ContextVar("trial_noise", default=None)


# Of the differences in x of a host function, as a share of the data's spread: rounding then costs
# 1e-11, and a length scale of a thousandth of the spread 1e-9.
_STEP_IN_X = 1e-5


def _variance_at(prior: Prior, state: State, x: Array) -> Array:
    return moments_at(prior, state, x)[1]


def _covariance(now: Solved, x: Array) -> Array:
    return now.jointly(covariance_at, x, _POINTWISE, axes=2)


def _prior_rows(now: Solved, x: Array) -> Array:
    """The prior at x as one array, (M, 1 + M + N): the mean, K(x, x) and K(x, data)."""
    prior = now.prior
    parts = prior.mean(x)[:, None], prior.block(x, x), prior.covariance(x, now.data.x)
    return namespace(parts).hstack(parts)


@jit(static_argnums=0)
def _slope(answer: Callable[..., Array], now: Solved, x: Array, move: Array) -> Array:
    return jax.jacfwd(lambda t: answer(now, x + t * move[None]))(0.0)


@jit(static_argnames="answer")
def _gradients(prior: Prior, state: State, x: Array, answer: Callable[..., Array]) -> Array:
    return jax.grad(lambda x: answer(prior, state, x).sum())(x)


class Predicting(Stateful):
    """Private methods give a quantity in the user's units, or with `direction` its derivative."""

    def _points(self, x_pred: Any) -> np.ndarray:
        table = read(x_pred, "x_pred", self.input_dim)
        if table.values.ndim == 1 and table.values.size % self.input_dim == 0:
            table = Table(table.values.reshape(-1, self.input_dim), table.schema)
        x = inputs.as_new_inputs(table, self.x_data, self._observed.data.schema, "x_pred")
        if len(x) == 0:
            raise ValueError("x_pred is empty. Pass at least one point.")
        return np.asarray(x)

    def _solved(self) -> Solved:
        last = self._reading()
        if last.solved is None:
            now = solved(self._posterior())
            last.solved = now.for_predictions(math.inf) if self.use_inv else now
        return last.solved

    def _axis(self, direction: Any) -> int:
        if not isinstance(direction, int | np.integer) or not 0 <= direction < self.input_dim:
            raise ValueError(
                f"direction must be from 0 to {self.input_dim - 1}, not {direction!r}."
            )
        return int(direction)

    def _difference(self, answer: Callable[[Array], Array], x: np.ndarray, axis: int) -> np.ndarray:
        data, move = self._observed.data, np.eye(self.input_dim)[axis][None]
        spread = Hints(data.x, data.y, data.valid).spread(data.x[:, axis])
        step = 2.0 ** round(math.log2(_STEP_IN_X * spread))  # one that x + step holds exactly
        return central_difference(lambda t: answer(x + t * move), step)

    def _joint(self, answer: Callable[..., Array], x: np.ndarray, direction: Any) -> np.ndarray:
        """`answer(solved, x)`, or its derivative as all the points move along an axis."""
        now = self._solved()
        if direction is None:
            return np.asarray(answer(now, x))
        if not is_rowwise(now.prior.model):
            return self._difference(partial(answer, now), x, self._axis(direction))
        now = solved(self._posterior(), compiled=True)
        now = now._replace(data=at_capacity(now.data).filled())
        return np.asarray(_slope(answer, now, x, np.eye(self.input_dim)[self._axis(direction)]))

    def _slopes(self, answer: Callable[..., Array], x: np.ndarray, direction: Any) -> np.ndarray:
        """Of `answer(prior, state, x)`, in each point: (M, D), or (M,) along one axis."""
        now = self._solved()
        axes = range(self.input_dim) if direction is None else [self._axis(direction)]
        if is_rowwise(now.prior.model):
            now = solved(self._posterior(), compiled=True)
            slopes = np.asarray(now.pointwise(_gradients, x, answer=answer))[:, axes]
        else:
            at = partial(now.pointwise, answer)
            slopes = np.column_stack([self._difference(at, x, axis) for axis in axes])
        return slopes if direction is None else slopes[:, 0]

    def _mean(self, x: np.ndarray, direction: Any = None, now: Solved | None = None) -> np.ndarray:
        observed = self._observed
        if direction is not None:
            return observed.scale * self._slopes(mean_at, x, direction)
        mean = np.asarray((now or self._solved()).pointwise(mean_at, x))
        return observed.scale * mean + (observed.offset + observed.scale * self._centre)

    def _variances(self, x: np.ndarray) -> np.ndarray:
        now = self._solved().for_predictions(len(x))
        return self._observed.scale**2 * np.asarray(now.pointwise(_variance_at, x))

    def _covariance(self, x: np.ndarray, direction: Any = None) -> np.ndarray:
        return self._observed.scale**2 * self._joint(_covariance, x, direction)

    def _joint_prior(self, x: np.ndarray, direction: Any = None) -> tuple[np.ndarray, ...]:
        """k, (N, M); κ, (M, M); the mean, (N + M,); and the joint covariance, (N + M, N + M)."""
        size, observed, still = self.point_number, self._observed, direction is None
        solver_of(self._reading().model).check_joint(size + len(x), "They are the data and x_pred.")
        rows = self._joint(_prior_rows, x, direction)[:, : 1 + len(x) + size]
        own, cross = np.hsplit(observed.scale**2 * rows[:, 1:], [len(x)])
        mean = np.r_[still * self.prior_mean_vec, rows[:, 0] + still * self._centre]
        data = still * observed.scale**2 * self.prior_covariance
        joint = np.block([[data, cross.T], [cross, own]])
        return cross.T, own, observed.scale * mean + still * observed.offset, joint

    @scoped
    def posterior_mean(self, x_pred: Any) -> Result:
        """`"f(x)"`, (M,), at `x_pred`, (M, D)."""
        x = self._points(x_pred)
        return {"x": x} | dict.fromkeys(("f(x)", "m(x)"), self._mean(x))

    @scoped
    def posterior_mean_constraint(self, x_pred: Any, hyperparameters: Any) -> Result:
        """`posterior_mean` at other hyperparameters, (H,), for use in constraints."""
        x = self._points(x_pred)
        params = self._params(self._as_hyperparameters(hyperparameters, "hyperparameters"))
        if self._observed.level and TRIAL_NOISE.get() is not None:
            params["noise_variance"] = TRIAL_NOISE.get()
        now = self._reading()
        mean = self._mean(x, now=solved(condition(now.model, params, now.data)))
        return {"x": x} | dict.fromkeys(("f(x)", "m(x)"), mean)

    @scoped
    def posterior_mean_grad(self, x_pred: Any, direction: int | None = None) -> Result:
        """`"df/dx"`: (M,) along one axis, or (M, D) without `direction`."""
        x = self._points(x_pred)
        slope = self._observed.scale * self._slopes(mean_at, x, direction)
        named = {"x": x, "direction": "ALL" if direction is None else direction}
        return named | dict.fromkeys(("df/dx", "dm/dx"), slope)

    @scoped
    def posterior_covariance(self, x_pred: Any, variance_only: bool = False) -> Result:
        """`"v(x)"`, (M,), and `"S(x)"`, (M, M) or None with `variance_only`; without noise."""
        x = self._points(x_pred)
        matrix = None if variance_only else self._covariance(x)
        variance = self._variances(x) if matrix is None else matrix.diagonal().copy()
        return {"x": x, "v(x)": variance, "S(x)": matrix, "S": matrix}

    @scoped
    def posterior_covariance_grad(self, x_pred: Any, direction: int | None = None) -> Result:
        """`"dv/dx"`, (M,), and `"dS/dx"`, (M, M); without `direction`, only `"dv/dx"`, (M, D)."""
        x = self._points(x_pred)
        if direction is None:
            return {"x": x, "dv/dx": self._observed.scale**2 * self._slopes(_variance_at, x, None)}
        slope = self._covariance(x, direction)
        return {"x": x, "dv/dx": slope.diagonal().copy(), "dS/dx": slope}

    @scoped
    def gp_prior(self, x_pred: Any) -> Result:
        """The joint prior of the data and `x_pred`: `"prior mean"`, (N + M,), and `"S(x)"`.

        Its blocks are `"K"`, (N, N) with noise, `"k"`, (N, M), and `"kappa"`, (M, M).
        """
        x, size = self._points(x_pred), self.point_number
        cross, own, mean, joint = self._joint_prior(x)
        blocks = {"K": joint[:size, :size], "k": cross, "kappa": own}
        return {"x": x, "prior mean": mean, "S(x)": joint, "S": joint} | blocks

    joint_gp_prior = gp_prior

    @scoped
    def gp_prior_grad(self, x_pred: Any, direction: int) -> Result:
        """The derivatives of `gp_prior`, in the same shapes, as all points move along an axis."""
        x = self._points(x_pred)
        cross, own, mean, joint = self._joint_prior(x, self._required(direction))
        slopes = {"dk/dx": cross, "d kappa/dx": own, "d prior mean/x": mean, "dS/dx": joint}
        return {"x": x, "K": self._observed.scale**2 * self.prior_covariance} | slopes

    @staticmethod
    def _required(direction: Any) -> Any:
        if direction is None:
            raise ValueError("direction must be the number of an axis, not None.")
        return direction
