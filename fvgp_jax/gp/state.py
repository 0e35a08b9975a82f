"""What a `GP` holds: its data, its functions and its hyperparameters."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from fvgp_jax import inputs
from fvgp_jax.data import Data
from fvgp_jax.gp.callbacks import Compiled, OnHost, takes, traces
from fvgp_jax.gp.porting import Method, refusing_4x
from fvgp_jax.gp.problem import Problem
from fvgp_jax.kernels import matern32
from fvgp_jax.parameters import Hints, Params
from fvgp_jax.solvers import Exact, dense
from fvgp_jax.tracing import Array

_CALLBACKS = (
    "gp_kernel_function",
    "gp_mean_function",
    "gp_kernel_function_grad",
    "gp_mean_function_grad",
)
_SETTINGS = (
    *("input_dim", "compute_device", "normalize_y", "use_inv", "ram_economy", "args"),
    *("input_space_dim", "output_dim", "output_num"),  # those of fvGP
)


def scoped(method: Method) -> Method:
    """Run a method in float64 on its object's device, whatever the caller's JAX settings."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        with jax.enable_x64(True), jax.default_device(self._device()):
            return method(self, *args, **kwargs)

    return call  # type: ignore[return-value]


def default_kernel(x1: Array, x2: Array, h: Array) -> Array:
    """Matérn-3/2 with variance h[0] and the length scales h[1 : D + 1], (N1, N2)."""
    return matern32(x1, x2, {"variance": h[0], "lengthscale": h[1 : x1.shape[1] + 1]})


@dataclass(frozen=True)
class Observations:
    """Data in the units that the model works in: y = (given y - offset) / scale."""

    data: Data  # its noise is 0 if no variances were given
    level: float  # the one noise level that stands in for them; else 0
    learned: bool = False  # whether training has set that level
    offset: float = 0.0
    scale: float = 1.0


class State:
    """The part of `GP` that holds and changes its state."""

    @refusing_4x
    def __init__(
        self,
        input_space_dim: int,
        x_data: Any,
        y_data: Any,
        init_hyperparameters: Any,
        variances: Any = None,
        compute_device: str = "cpu",
        gp_kernel_function: Callable[..., Any] | None = None,
        gp_kernel_function_grad: Callable[..., Any] | None = None,
        gp_mean_function: Callable[..., Any] | None = None,
        gp_mean_function_grad: Callable[..., Any] | None = None,
        normalize_y: bool = False,
        use_inv: bool = False,
        ram_economy: bool = True,
        args: Any = None,
    ) -> None:
        self.input_dim = inputs.require_count(input_space_dim, "input_space_dim")
        self.compute_device, self.args = compute_device, args
        self.normalize_y, self.use_inv, self.ram_economy = normalize_y, use_inv, ram_economy
        self._functions: tuple[Any, ...] = gp_kernel_function, gp_mean_function
        self._gradients: tuple[Any, ...] = gp_kernel_function_grad, gp_mean_function_grad
        with jax.enable_x64(True):
            observed = self._observations(self._given(x_data, y_data, variances), variances)
        self._begin(observed, init_hyperparameters)

    @scoped
    def _begin(self, observed: Observations, hyperparameters: Any) -> None:
        self._observed, self._compiles = observed, list[bool]()
        self._cache: dict[str, Any] = {}
        self._h = self._as_hyperparameters(hyperparameters, "init_hyperparameters", any_size=True)
        x = self.x_data
        if self._functions[0] is None and len(self._h) <= self.input_dim:
            raise ValueError(
                f"init_hyperparameters has {len(self._h)} entries, but the default kernel needs "
                f"{self.input_dim + 1}: a variance, and a length scale for each dimension."
            )
        roles = zip(
            self._functions, self._gradients, ("kernel", "mean"), ((x, x), (x,)), strict=True
        )
        for function, gradient, role, given in roles:
            name, count = f"gp_{role}_function", len(given) + 1
            if function is None and gradient is not None:
                raise ValueError(f"{name}_grad was given without {name}.")
            if function is not None and not (
                callable(function) and (takes(function, count) or takes(function, count + 1))
            ):
                raise TypeError(
                    f"{name} must take the inputs, the hyperparameters, and optionally the GP."
                )
            plain = gradient is None and function is not None and not takes(function, count + 1)
            self._compiles.append(plain and traces(function, *given, self._h))
        self._adopt(self._observed, self._h)

    def _device(self) -> Any:
        if not isinstance(self.compute_device, str):
            return self.compute_device
        platform, _, number = self.compute_device.partition(":")
        if platform not in ("cpu", "gpu", "tpu") or not (number or "0").isdigit():
            raise ValueError(
                f'compute_device must be "cpu", "gpu" or "gpu:1", not {self.compute_device!r}.'
            )
        try:
            return jax.devices(platform)[int(number or 0)]
        except (RuntimeError, IndexError):
            raise RuntimeError(
                f"compute_device is {self.compute_device!r}, but JAX sees only {jax.devices()}. "
                'Install JAX with support for that device, or use compute_device="cpu".'
            ) from None

    def _given(self, x_data: Any, y_data: Any, variances: Any) -> Data:
        x_data = inputs.as_table(x_data, self.input_dim)
        inputs.require_same_order(x_data=x_data, y_data=y_data, variances=variances)
        x = np.asarray(inputs.as_floats(x_data, "x_data"))
        x = inputs.as_inputs(x[None] if x.shape == (self.input_dim,) else x, "x_data")
        if x.shape[1] != self.input_dim:
            raise ValueError(
                f"x_data has shape {x.shape}, but input_space_dim is {self.input_dim}."
            )
        y = np.asarray(
            inputs.as_per_point(
                np.atleast_1d(inputs.as_floats(y_data, "y_data")), "y_data", x, float
            )
        )
        known = 0 if variances is None else variances
        known = np.asarray(inputs.as_per_point(known, "variances", x, float, scalar=True))
        inputs.require_finite(x, "x_data", cure="Remove that row.")
        inputs.require_finite(y, "y_data", cure="Remove that row.")
        inputs.require_non_negative(known, "variances")
        return Data(x, y, noise_variance=known).unchecked(columns=inputs.column_names(x_data))

    def _observations(
        self, given: Data, variances: Any, before: Observations | None = None
    ) -> Observations:
        Exact().check(given)
        offset, scale = 0.0, 1.0
        if self.normalize_y:
            offset, scale = float(given.y.min()), float(np.ptp(given.y)) or 1.0
        data = given.unchecked(
            y=(given.y - offset) / scale, noise_variance=given.noise_variance / scale**2
        )
        for array in jax.tree.leaves(data):
            array.flags.writeable = False  # an edit in place would leave the factorisation stale
        if variances is not None:
            return Observations(data, 0.0, False, offset, scale)
        if before is not None and before.learned:
            return Observations(
                data, before.level * (before.scale / scale) ** 2, True, offset, scale
            )
        level = float(0.01 * Hints(data.x, data.y, data.valid).spread(data.y)) ** 2
        return Observations(data, level, False, offset, scale)

    def _as_hyperparameters(self, value: Any, name: str, *, any_size: bool = False) -> np.ndarray:
        h = np.array(inputs.as_floats(value, name))
        if h.ndim != 1 or not (any_size or len(h) == len(self._h)):
            size = "H" if any_size else len(self._h)
            raise ValueError(f"{name} has shape {h.shape}. Pass a vector of shape ({size},).")
        inputs.require_finite(h, name, cure="Pass finite hyperparameters.")
        h.flags.writeable = False
        return h

    def _adopt(self, observed: Observations, h: np.ndarray, *, appended: bool = False) -> None:
        """Take on new data and hyperparameters, or raise and keep the old."""
        before = self._observed, self._h, self._cache
        self._observed, self._h, self._cache = observed, h, {}  # callbacks may read the new ones
        try:
            if not (appended and self._extend(before[0], before[2])):
                self._factor()
        except BaseException:
            self._observed, self._h, self._cache = before
            raise

    def _extend(self, old: Observations, cache: dict[str, Any]) -> bool:
        """Carry a factorisation over to a few more points, if it still holds; say if it did."""
        size, problem = len(old.data.y), self._problem()
        if (
            "factor" in cache
            and self.point_number - size <= size // 8
            and np.array_equal(self.variances[:size], old.data.noise_variance + old.level)
            and np.array_equal(cache["problem"].probe(self._h), cache["probe"])
        ):
            factor = problem.extended(cache["factor"], size, self._params())
            if float(factor.log_likelihood) > -np.inf:
                self._cache.update(factor=factor, probe=problem.probe(self._h))
                return True
        return False

    def _params(self, h: np.ndarray | None = None) -> Params:
        return {"h": self._h if h is None else h, "noise": np.asarray(self._observed.level)}

    def _problem(self) -> Problem:
        if "problem" not in self._cache:
            self._cache["problem"] = Problem(self._piece(0), self._piece(1), self._observed.data)
        return self._cache["problem"]

    def _piece(self, which: int) -> Any:
        name, function = ("gp_kernel_function", "gp_mean_function")[which], self._functions[which]
        if function is None:
            return None if which else Compiled(name, default_kernel)
        if self._compiles[which]:
            return Compiled(name, function)
        gradient = self._gradients[which]
        if gradient is not None:
            by_direction = which == 0 and self.ram_economy
            gradient = functools.partial(
                self._directions if by_direction else self._with_self, gradient
            )
        return OnHost(name, functools.partial(self._with_self, function), gradient)

    def _with_self(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args, self) if takes(function, len(args) + 1) else function(*args)

    def _directions(
        self, gradient: Callable[..., Any], x1: Array, x2: Array, h: Array
    ) -> Iterator[Any]:
        return (self._with_self(gradient, x1, x2, i, h) for i in range(len(h)))

    def _factor(self) -> dense.Factor:
        """The factorisation; made anew if a host function, which may read anything, has changed."""
        problem, cache = self._problem(), self._cache
        probe = problem.probe(self._h)
        if "factor" not in cache or not np.array_equal(probe, cache["probe"]):
            factor = problem.factor(problem.system(self._params()), self._h)
            cache.update(factor=factor, probe=probe)
        return cache["factor"]

    def __getstate__(self) -> dict[str, Any]:
        device = self.compute_device
        name = device if isinstance(device, str) else f"{device.platform}:{device.id}"
        return vars(self) | {"_cache": {}, "compute_device": name}

    def description(self) -> dict[str, Any]:
        """Everything that `from_description` needs, which is what `save` writes."""
        state = self.__getstate__()
        functions = dict(zip(_CALLBACKS, (*self._functions, *self._gradients), strict=True))
        settings = {name: state[name] for name in _SETTINGS if name in state}
        return settings | functions | vars(self._observed) | {"hyperparameters": self._h}

    @classmethod
    def from_description(cls, hyperparameters: np.ndarray, **described: Any) -> Self:
        """The object that `description` describes."""
        self = object.__new__(cls)
        functions = [described.pop(name) for name in _CALLBACKS]
        self._functions, self._gradients = tuple(functions[:2]), tuple(functions[2:])
        vars(self).update({name: described.pop(name) for name in _SETTINGS if name in described})
        self._begin(Observations(**described), hyperparameters)
        return self

    @refusing_4x
    @scoped
    def update_gp_data(
        self, x_data: Any, y_data: Any, variances: Any = None, *, append: bool = False
    ) -> None:
        """Overwrite the data, or with `append=True` add to it.

        Args:
            x_data: (N, D).
            y_data: (N,) or (N, 1).
            variances: Noise variances, (N,) or (N, 1). When appending, give them if and only if
                the earlier data had them.
        """
        given, before = self._given(x_data, y_data, variances), self._observed
        old = before.data
        given = given.with_column_order(old.columns or given.columns, "x_data")
        if append:
            if (variances is None) != (before.level > 0):
                raise ValueError(
                    "When appending, give variances if and only if the earlier data had them."
                )
            old = old.unchecked(
                y=old.y * before.scale + before.offset,
                noise_variance=old.noise_variance * before.scale**2,
                columns=given.columns,
            )
            given = jax.tree.map(lambda *parts: np.concatenate(parts), old, given)
        self._adopt(self._observations(given, variances, before), self._h, appended=append)

    @property
    def hyperparameters(self) -> np.ndarray:
        """The hyperparameters in use, (H,). Assign a whole vector to change them."""
        return self._h

    @hyperparameters.setter
    @scoped
    def hyperparameters(self, value: Any) -> None:
        self._adopt(self._observed, self._as_hyperparameters(value, "hyperparameters"))

    @property
    def x_data(self) -> np.ndarray:
        """The positions, (N, D)."""
        return self._observed.data.x

    @property
    def y_data(self) -> np.ndarray:
        """The values, (N,); between 0 and 1 with `normalize_y`."""
        return self._observed.data.y

    @property
    def variances(self) -> np.ndarray:
        """The noise variances, (N,), on the scale of `y_data`."""
        return self._observed.data.noise_variance + self._observed.level

    @property
    def point_number(self) -> int:
        """N."""
        return len(self.y_data)

    @property
    @scoped
    def prior_covariance(self) -> np.ndarray:
        """The kernel's matrix at the data plus the noise variances, (N, N)."""
        matrix, size = self._problem().system(self._params()).strips[0], self.point_number
        return np.asarray(matrix)[:size, :size] + np.diag(self.variances)

    @property
    @scoped
    def prior_mean_vec(self) -> np.ndarray:
        """The prior mean at the data, (N,)."""
        return self.y_data - self._problem().system(self._params()).residual[: self.point_number]

    @scoped
    def log_likelihood(self, hyperparameters: Any) -> float:
        """The log marginal likelihood at hyperparameters (H,); -inf where it does not exist."""
        h = self._as_hyperparameters(hyperparameters, "hyperparameters")
        return self._problem().log_likelihood(self._params(h))

    def neg_log_likelihood(self, hyperparameters: Any) -> float:
        """Minus `log_likelihood`."""
        return -self.log_likelihood(hyperparameters)

    @scoped
    def neg_log_likelihood_gradient(self, hyperparameters: Any) -> np.ndarray:
        """The gradient of `neg_log_likelihood`, (H,)."""
        h = self._as_hyperparameters(hyperparameters, "hyperparameters")
        return -self._problem().with_gradient(self._params(h))[1]["h"]

    @scoped
    def neg_log_likelihood_hessian(self, hyperparameters: Any) -> np.ndarray:
        """The Hessian of `neg_log_likelihood`, (H, H)."""
        h = self._as_hyperparameters(hyperparameters, "hyperparameters")
        return -self._problem().hessian(self._params(h))
