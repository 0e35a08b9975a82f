"""What a `GP` holds: its data, its functions and its hyperparameters."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.padding import capacity
from fvgp_jax._base.pytrees import read_only
from fvgp_jax._base.snapshots import Snapshot, few_rows, is_built_in, looks_across_rows, snapshot
from fvgp_jax.data import inputs
from fvgp_jax.data.data import Data
from fvgp_jax.gp.callbacks import Compiled, OnHost, takes, traces
from fvgp_jax.gp.guards import Guarded, locked, scoped
from fvgp_jax.gp.observations import Observations, given_data
from fvgp_jax.gp.porting import refusing_4x
from fvgp_jax.gp.problem import Entries, Problem, spread_rows
from fvgp_jax.kernels import matern32
from fvgp_jax.parameters.trees import Params
from fvgp_jax.solvers import Exact, dense

_TOO_LARGE = (
    "The functional API takes any size, with Model(solver=Vecchia(neighbors=20)). If you have the "
    "memory, pass solver=fvgp_jax.Exact(max_points={size}) to the class."
)
_CALLBACKS = (
    "gp_kernel_function",
    "gp_mean_function",
    "gp_kernel_function_grad",
    "gp_mean_function_grad",
)
_SETTINGS = (
    *("input_dim", "compute_device", "normalize_y", "use_inv", "ram_economy", "args", "solver"),
    *("input_space_dim", "output_dim", "output_num"),  # those of fvGP
)


def default_kernel(x1: Array, x2: Array, h: Array) -> Array:
    """Matérn-3/2 with variance h[0] and the length scales h[1 : D + 1], (N1, N2)."""
    return matern32(x1, x2, {"variance": h[0], "lengthscale": h[1 : x1.shape[1] + 1]})


def device_named(name: str) -> Any:
    """The JAX device that a name such as "gpu:1" stands for."""
    platform, _, number = name.partition(":")
    if platform not in ("cpu", "gpu", "tpu") or not (number or "0").isdigit():
        raise ValueError(f'compute_device must be "cpu", "gpu" or "gpu:1", not {name!r}.')
    try:
        return jax.devices(platform)[int(number or 0)]
    except (RuntimeError, IndexError):
        raise RuntimeError(
            f"compute_device is {name!r}, but JAX sees only {jax.devices()}. "
            'Install JAX with support for that device, or use compute_device="cpu".'
        ) from None


def as_solver(solver: Any) -> Exact:
    """The argument `solver` of a class, checked."""
    if not isinstance(solver, Exact | None):
        raise TypeError(
            f"solver must be an Exact(max_points=...), not {solver!r}. The other solvers are in "
            "the functional API, as Model(solver=...)."
        )
    return solver or Exact()


class State(Guarded):
    """The part of `GP` that holds and changes its state."""

    _SET_ONCE = (
        *("input_dim", "normalize_y", "ram_economy"),
        *("input_space_dim", "output_dim", "output_num"),
    )
    solver = Exact()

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
        *,
        solver: Exact | None = None,
    ) -> None:
        self.input_dim = inputs.require_count(input_space_dim, "input_space_dim")
        self.compute_device, self.args, self.solver = compute_device, args, as_solver(solver)
        self.normalize_y, self.use_inv, self.ram_economy = normalize_y, use_inv, ram_economy
        self._functions: tuple[Any, ...] = gp_kernel_function, gp_mean_function
        self._gradients: tuple[Any, ...] = gp_kernel_function_grad, gp_mean_function_grad
        with jax.enable_x64(True):
            given = given_data(self.input_dim, x_data, y_data, variances)
        self._begin(self._observations(given, variances), init_hyperparameters)
        self.hyperparameters = self._h  # factorises

    @scoped
    def _begin(self, observed: Observations, hyperparameters: Any) -> None:
        self._observed, self._compiles = observed, list[bool]()
        self._cache: dict[str, Any] = {}
        self._h = self._as_hyperparameters(hyperparameters, "init_hyperparameters", any_size=True)
        if self._function(0) is None and len(self._h) <= self.input_dim:
            raise ValueError(
                f"init_hyperparameters has {len(self._h)} entries, but the default kernel needs "
                f"{self.input_dim + 1}: a variance, and a length scale for each dimension."
            )
        for which, name in enumerate(_CALLBACKS[:2]):
            function, gradient = self._function(which), self._gradients[which]
            given = (self.x_data,) * (2 - which)
            count = len(given) + 1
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

    def _function(self, which: int) -> Any:
        """The kernel (0) or the mean (1) that was given, or that a subclass has as its default."""
        if self._functions[which] is not None:
            return self._functions[which]
        default = getattr(self, ("default_kernel", "default_mean_function")[which])
        return None if is_built_in(default) else default

    def _device(self) -> Any:
        device = self.compute_device
        return device_named(device) if isinstance(device, str) else device

    def _observations(
        self, given: Data, variances: Any, before: Observations | None = None
    ) -> Observations:
        as_solver(self.solver).check(given, _TOO_LARGE)
        return Observations.of(given, variances is not None, self.normalize_y, before)

    def _as_hyperparameters(self, value: Any, name: str, *, any_size: bool = False) -> np.ndarray:
        h = np.array(inputs.as_floats(value, name))
        if h.ndim != 1 or not (any_size or len(h) == len(self._h)):
            size = "H" if any_size else len(self._h)
            raise ValueError(f"{name} has shape {h.shape}. Pass a vector of shape ({size},).")
        inputs.require_finite(h, name, cure="Pass finite hyperparameters.")
        return read_only(h)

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
            "factor" not in cache
            or self.point_number - size > size // 8
            or not np.array_equal(self.variances[:size], old.data.noise_variance + old.level)
        ):
            return False
        entries = cache["entries"]
        if entries is None:
            unchanged = problem.kernel == cache["problem"].kernel
        else:
            entries = problem.entries(self._h, entries.rows)
            unchanged = entries.continues(cache["entries"])
        if unchanged:
            factor = problem.extended(cache["factor"], size, self._params())
            if float(factor.log_likelihood) > -np.inf:
                self._cache.update(factor=factor, probe=problem.probe(self._h), entries=entries)
                return True
        return False

    def _params(self, h: np.ndarray | None = None) -> Params:
        return {"h": self._h if h is None else h, "noise": np.asarray(self._observed.level)}

    def _problem(self) -> Problem:
        if "problem" not in self._cache:
            self._cache["problem"] = self._read_problem()
        return self._cache["problem"]

    def _read_problem(self) -> Problem:
        """The problem with the functions as they are now, globals and attributes included."""
        return Problem(self._piece(0), self._piece(1), self._observed.data)

    def _piece(self, which: int) -> Any:
        name, function = _CALLBACKS[which], self._function(which)
        if function is None:
            return None if which else Compiled(name, default_kernel)
        if self._compiles[which]:
            rows = [few_rows(self.x_data)] * (2 - which)
            read = snapshot(function, *(x[:1] for x in rows), self._h)
            own = isinstance(read, Snapshot) and not looks_across_rows(read, rows, self._h)
            if own or is_built_in(function):
                return Compiled(name, read)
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
            system, entries = problem.system(self._params()), None
            if isinstance(problem.kernel, OnHost):
                entries = Entries.of(system.strips[0][: self.point_number, : self.point_number])
            cache.update(factor=problem.factor(system, self._h), probe=probe, entries=entries)
        return cache["factor"]

    def __getstate__(self) -> dict[str, Any]:
        device = self.compute_device
        name = device if isinstance(device, str) else f"{device.platform}:{device.id}"
        return super().__getstate__() | {"_cache": {}, "compute_device": name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        read_only(self._h)

    @scoped
    def readings(self) -> list[np.ndarray]:
        """Values of the user's own kernel and mean, by which `load` knows them again."""
        problem, x, h = self._problem(), self.x_data, self._h
        rows, readings = x[spread_rows(len(x))], []
        if self._function(0) is not None:
            shape = len(rows), len(x)
            readings += [np.asarray(problem.kernel.value((rows, x), h, shape)).sum(axis=0)]
        if self._function(1) is not None:
            readings += [problem.mean_at(x, h, len(x))]
        return readings

    @locked
    def description(self) -> dict[str, Any]:
        """Everything that `from_description` needs, which is what `save` writes."""
        state = self.__getstate__()
        functions = dict(zip(_CALLBACKS, (*self._functions, *self._gradients), strict=True))
        settings = {name: state[name] for name in _SETTINGS if name in state}
        return settings | functions | vars(self._observed) | {"hyperparameters": self._h}

    @classmethod
    def from_description(cls, hyperparameters: np.ndarray, **described: Any) -> Self:
        """The object that `description` describes."""
        self = cls.__new__(cls)
        functions = [described.pop(name) for name in _CALLBACKS]
        self._functions, self._gradients = tuple(functions[:2]), tuple(functions[2:])
        vars(self).update({name: described.pop(name) for name in _SETTINGS if name in described})
        try:
            self._device()
        except RuntimeError:  # it was saved on a machine with other devices
            self.compute_device = "cpu"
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
        given, before = given_data(self.input_dim, x_data, y_data, variances), self._observed
        if append and (variances is None) != (before.level > 0):
            raise ValueError(
                "When appending, give variances if and only if the earlier data had them."
            )
        given = before.updated(given, append=append)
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
        observed = self._observed
        return read_only(observed.data.noise_variance + observed.level)

    @property
    def point_number(self) -> int:
        """N."""
        return len(self.y_data)

    @property
    @scoped
    def prior_covariance(self) -> np.ndarray:
        """The kernel's matrix at the data plus the noise variances, (N, N)."""
        matrix, size = self._problem().system(self._params()).strips[0], self.point_number
        return read_only(np.asarray(matrix)[:size, :size] + np.diag(self.variances))

    @property
    @scoped
    def prior_mean_vec(self) -> np.ndarray:
        """The prior mean at the data, (N,)."""
        size = self.point_number
        return read_only(self._problem().mean_at(self.x_data, self._h, capacity(size))[:size])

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
