"""The methods of `GP` that describe the prior and the posterior at new points."""

import contextvars
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.blocks import block_size
from fvgp_jax._base.padding import capacity, pad_rows
from fvgp_jax.data import inputs
from fvgp_jax.data.tables import Table, read
from fvgp_jax.gp.guards import scoped
from fvgp_jax.gp.state import State
from fvgp_jax.model.model import Model
from fvgp_jax.parameters.hints import Hints
from fvgp_jax.solvers import dense
from fvgp_jax.solvers.exact import Exact, Factorized

Result = dict[str, Any]

_POINTWISE = (
    "posterior_covariance(x_pred, variance_only=True) and shannon_information_gain_vec take any "
    "number, and so does posterior_covariance_grad without a direction."
)

# While an optimiser checks a constraint, the noise level that it is trying.
TRIAL_NOISE: contextvars.ContextVar[Any] = contextvars.ContextVar("trial_noise", default=None)


def _shift(factor: dense.Factor, cross: Array) -> Array:
    return cross @ factor.weights


def _variance(factor: dense.Factor, cross: Array, prior: Array) -> Array:
    return dense.moments(factor, cross, prior)[1]


def _covariance(factor: dense.Factor, cross: Array, prior: Array) -> Array:
    return dense.covariance(factor, cross, prior, prior.diagonal())


_covariance_in_place = jax.jit(_covariance, donate_argnums=2)
_apply = jax.jit(lambda function, *args: function(*args), static_argnums=0)
_invert = jax.jit(dense.with_inverse)


@jax.jit(static_argnums=0)
def _derivative(
    function: Callable[..., Array], factor: dense.Factor, at: Any, slopes: Any
) -> Array:
    return jax.jvp(lambda *blocks: function(factor, *blocks), at, slopes)[1]


@jax.jit(static_argnums=(0, 1))
def _moment_slopes(model: Model, which: int, params: Any, state: Factorized, x: Array) -> Array:
    return jax.grad(lambda x: Exact().moments(model, params, state, x)[which].sum())(x)


class Predicting(State):
    """Private methods give a quantity in the user's units, or with `direction` its derivative."""

    def _points(self, x_pred: Any) -> np.ndarray:
        table = read(x_pred, "x_pred", self.input_dim)
        if table.values.ndim == 1 and table.values.size % self.input_dim == 0:
            table = Table(table.values.reshape(-1, self.input_dim), table.schema)
        x = inputs.as_new_inputs(table, self.x_data, self._observed.data.schema, "x_pred")
        if len(x) == 0:
            raise ValueError("x_pred is empty. Pass at least one point.")
        return np.asarray(x)

    def _move(self, direction: Any) -> tuple[Any, float]:
        """A vector along an axis, as long as the data's spread, and that length."""
        if direction is None:
            return None, 1.0
        if not isinstance(direction, int | np.integer) or not 0 <= direction < self.input_dim:
            raise ValueError(
                f"direction must be from 0 to {self.input_dim - 1}, not {direction!r}."
            )
        data = self._observed.data
        length = float(Hints(data.x, data.y, data.valid).spread(data.x[:, direction]))
        return length * np.eye(self.input_dim)[direction], length

    def _kernel(self, x: np.ndarray, against_data: bool, h: Array, size: int, move: Any) -> Array:
        """K(x, data) or K(x, x), padded, or its derivative as x moves."""
        kernel, other = self._problem().kernel, self.x_data if against_data else x
        shape = size, capacity(len(other)) if against_data else size
        if move is None:
            return kernel.value((x, other), h, shape)
        return kernel.slope((x, other), (move, 0 * move if against_data else move), h, shape)

    def _of_blocks(
        self, function: Callable[..., Array], factor: dense.Factor, blocks: Any, move: Any
    ) -> np.ndarray:
        if move is None:
            return np.asarray(_apply(function, factor, *blocks(None)))
        return np.asarray(_derivative(function, factor, blocks(None), blocks(move)))

    def _pointwise(
        self, x: np.ndarray, quantity: Callable[[np.ndarray, int], np.ndarray]
    ) -> np.ndarray:
        size = block_size(len(x), self.point_number)
        parts = np.split(x, range(size, len(x), size))
        return np.concatenate([quantity(part, size)[: len(part)] for part in parts])

    def _mean(self, x: np.ndarray, direction: Any = None, params: Any = None) -> np.ndarray:
        problem, (move, length) = self._problem(), self._move(direction)
        h = self._h if params is None else params["h"]
        factor = self._factor() if params is None else problem.factor(problem.system(params), h)

        def of(part: np.ndarray, size: int) -> np.ndarray:  # linear in the kernel and the mean
            shift = _apply(_shift, factor, self._kernel(part, True, h, size, move))
            return problem.mean_at(part, h, size, move) + np.asarray(shift)

        offset = self._observed.offset if move is None else 0
        return offset + self._observed.scale / length * self._pointwise(x, of)

    def _solving_factor(self) -> dense.Factor:
        factor = self._factor()
        if self.use_inv and factor.inverse is None:
            factor = self._cache["factor"] = _invert(factor)
        return factor

    def _variances(self, x: np.ndarray, direction: Any = None) -> np.ndarray:
        factor, kernel = self._solving_factor(), self._problem().kernel
        move, length = self._move(direction)

        def of(part: np.ndarray, size: int) -> np.ndarray:
            def blocks(move: Any) -> tuple[Array, Array]:
                cross = self._kernel(part, True, self._h, size, move)
                return cross, kernel.diagonal(part, self._h, size, move)

            return self._of_blocks(_variance, factor, blocks, move)

        return self._observed.scale**2 / length * self._pointwise(x, of)

    def _gradients_in_x(self, x: np.ndarray, *, of_variance: bool) -> np.ndarray:
        """Of the mean or the variance, (M, D): one pass if compiled, else one for each axis."""
        objective = self._problem().objective
        if objective is None:
            along = self._variances if of_variance else self._mean
            return np.column_stack([along(x, d) for d in range(self.input_dim)])
        factor = self._solving_factor() if of_variance else self._factor()
        state = Factorized(pad_rows(self.x_data, len(factor.valid), repeat=True), factor)

        def of(part: np.ndarray, size: int) -> np.ndarray:
            args = self._params(), state, pad_rows(part, size, repeat=True)
            return np.asarray(_moment_slopes(objective.model, int(of_variance), *args))

        return self._observed.scale ** (1 + of_variance) * self._pointwise(x, of)

    def _covariance(self, x: np.ndarray, direction: Any = None) -> np.ndarray:
        self.solver.check_joint(len(x), _POINTWISE)
        (move, length), size = self._move(direction), capacity(len(x))

        def blocks(move: Any) -> tuple[Array, ...]:
            return tuple(self._kernel(x, data, self._h, size, move) for data in (True, False))

        if move is None:
            matrix = np.asarray(_covariance_in_place(self._solving_factor(), *blocks(None)))
        else:
            matrix = self._of_blocks(_covariance, self._solving_factor(), blocks, move)
        return self._observed.scale**2 / length * matrix[: len(x), : len(x)]

    def _prior(self, x: np.ndarray, direction: Any = None) -> tuple[np.ndarray, ...]:
        """k, (N, M); κ, (M, M); the mean, (N + M,); and the joint covariance, (N + M, N + M)."""
        self.solver.check_joint(self.point_number + len(x), "They are the data and x_pred.")
        (move, length), size, observed = self._move(direction), capacity(len(x)), self._observed
        blocks = (np.asarray(self._kernel(x, data, self._h, size, move)) for data in (True, False))
        cross, own = (observed.scale**2 / length * block[: len(x)] for block in blocks)
        cross, own, still = cross[:, : self.point_number].T, own[:, : len(x)], move is None
        new = self._problem().mean_at(x, self._h, size, move)[: len(x)]
        mean = np.r_[still * self.prior_mean_vec, new] * observed.scale / length
        data = still * observed.scale**2 * self.prior_covariance
        return cross, own, mean + still * observed.offset, np.block([[data, cross], [cross.T, own]])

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
            params["noise"] = TRIAL_NOISE.get()
        return {"x": x} | dict.fromkeys(("f(x)", "m(x)"), self._mean(x, params=params))

    @scoped
    def posterior_mean_grad(self, x_pred: Any, direction: int | None = None) -> Result:
        """`"df/dx"`: (M,) along one axis, or (M, D) without `direction`."""
        x = self._points(x_pred)
        if direction is None:
            slope = self._gradients_in_x(x, of_variance=False)
        else:
            slope = self._mean(x, direction)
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
            return {"x": x, "dv/dx": self._gradients_in_x(x, of_variance=True)}
        slope = self._covariance(x, direction)
        return {"x": x, "dv/dx": slope.diagonal().copy(), "dS/dx": slope}

    @scoped
    def gp_prior(self, x_pred: Any) -> Result:
        """The joint prior of the data and `x_pred`: `"prior mean"`, (N + M,), and `"S(x)"`.

        Its blocks are `"K"`, (N, N) with noise, `"k"`, (N, M), and `"kappa"`, (M, M).
        """
        x, size = self._points(x_pred), self.point_number
        cross, own, mean, joint = self._prior(x)
        blocks = {"K": joint[:size, :size], "k": cross, "kappa": own}
        return {"x": x, "prior mean": mean, "S(x)": joint, "S": joint} | blocks

    joint_gp_prior = gp_prior

    @scoped
    def gp_prior_grad(self, x_pred: Any, direction: int) -> Result:
        """The derivatives of `gp_prior`, in the same shapes, as all points move along an axis."""
        x = self._points(x_pred)
        cross, own, mean, joint = self._prior(x, self._required(direction))
        slopes = {"dk/dx": cross, "d kappa/dx": own, "d prior mean/x": mean, "dS/dx": joint}
        return {"x": x, "K": self._observed.scale**2 * self.prior_covariance} | slopes

    @staticmethod
    def _required(direction: Any) -> Any:
        if direction is None:
            raise ValueError("direction must be the number of an axis, not None.")
        return direction
