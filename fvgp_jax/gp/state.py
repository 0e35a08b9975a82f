"""What a `GP` holds: its data, its functions and its hyperparameters."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

from fvgp_jax import means, noise
from fvgp_jax._base.arrays import Array
from fvgp_jax._base.pytrees import read_only
from fvgp_jax._base.snapshots import Snapshot, few_rows, is_built_in, looks_across_rows, snapshot
from fvgp_jax.data import inputs
from fvgp_jax.data.data import Data
from fvgp_jax.gp.callbacks import Callback, Compiled, takes, traces
from fvgp_jax.gp.guards import Guarded, locked, scoped
from fvgp_jax.gp.observations import Observations, given_data
from fvgp_jax.gp.porting import refusing_4x
from fvgp_jax.gp.probes import Probe, spread_rows
from fvgp_jax.inference.posterior import Posterior, Solved, condition, extended
from fvgp_jax.inference.problem import check_problem
from fvgp_jax.kernels import matern32
from fvgp_jax.kernels.base import BaseKernel
from fvgp_jax.kernels.markov import Term
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import OnHost, Prior, is_rowwise
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.parameters.trees import Params
from fvgp_jax.solvers.exact import Exact
from fvgp_jax.solvers.protocol import Solver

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


def _named(params: Params, width: int = 1) -> Params:
    return {"variance": params["h"][0], "lengthscale": params["h"][1 : width + 1]}


def default_kernel(x1: Array, x2: Array, h: Array) -> Array:
    """Matérn-3/2 with variance h[0] and the length scales h[1 : D + 1], (N1, N2)."""
    return matern32(x1, x2, _named({"h": h}, x1.shape[1]))


@dataclass(frozen=True)
class DefaultKernel(BaseKernel):
    """`default_kernel` as a piece of a `Model`, with its state-space form."""

    def __call__(self, x1: Array, x2: Array, params: Params) -> Array:
        return default_kernel(x1, x2, params["h"])

    def state_space(self, columns: tuple[int, ...]) -> tuple[Term, ...]:
        return tuple(term.named(_named) for term in matern32.state_space(columns))


@functools.cache
def device_named(name: str) -> Any:
    """The JAX device that a name such as "gpu:1" stands for."""
    platform, _, number = name.partition(":")
    if platform not in ("cpu", "gpu", "tpu") or not (number or "0").isdigit():
        raise ValueError(f'compute_device must be "cpu", "gpu" or "gpu:1", not {name!r}.')
    try:
        return jax.devices(platform)[int(number or 0)]
    except RuntimeError, IndexError:
        raise RuntimeError(
            f"compute_device is {name!r}, but JAX sees only {jax.devices()}. "
            'Install JAX with support for that device, or use compute_device="cpu".'
        ) from None


@dataclass
class _Reading:
    """The functions as they were last read, and what has been computed from them."""

    model: Model
    data: Data  # without a mean function, y is centred
    probe: Probe
    settings: tuple[Solver | None, bool]  # the solver that was asked for, and `use_inv`
    post: Posterior | None = None
    solved: Solved | None = None


class Stateful(Guarded):
    """The part of `GP` that holds and changes its state."""

    _SET_ONCE = (
        *("input_dim", "normalize_y", "ram_economy"),
        *("input_space_dim", "output_dim", "output_num"),
    )
    solver: Solver | None = None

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
        solver: Solver | None = None,
    ) -> None:
        self.input_dim = inputs.require_count(input_space_dim, "input_space_dim")
        self.compute_device, self.args, self.solver = compute_device, args, solver
        self.normalize_y, self.use_inv, self.ram_economy = normalize_y, use_inv, ram_economy
        self._functions: tuple[Any, ...] = gp_kernel_function, gp_mean_function
        self._gradients: tuple[Any, ...] = gp_kernel_function_grad, gp_mean_function_grad
        with jax.enable_x64(True):
            given = given_data(self.input_dim, x_data, y_data, variances)
        observed = Observations.of(given, variances is not None, normalize_y)
        self._begin(observed, init_hyperparameters)
        self.hyperparameters = self._h  # factorises

    @scoped
    def _begin(self, observed: Observations, hyperparameters: Any) -> None:
        self._observed, self._compiles = observed, list[bool | None]()  # None for no function
        self._last: _Reading | None = None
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
            self._compiles.append(
                None if function is None else plain and traces(function, *given, self._h)
            )

    def _function(self, which: int) -> Any:
        """The kernel (0) or the mean (1) that was given, or that a subclass has as its default."""
        if self._functions[which] is not None:
            return self._functions[which]
        default = getattr(self, ("default_kernel", "default_mean_function")[which])
        return None if is_built_in(default) else default

    def _device(self) -> Any:
        device = self.compute_device
        return device_named(device) if isinstance(device, str) else device

    def _as_hyperparameters(self, value: Any, name: str, *, any_size: bool = False) -> np.ndarray:
        h = np.array(inputs.as_floats(value, name))
        if h.ndim != 1 or not (any_size or len(h) == len(self._h)):
            size = "H" if any_size else len(self._h)
            raise ValueError(f"{name} has shape {h.shape}. Pass a vector of shape ({size},).")
        inputs.require_finite(h, name, cure="Pass finite hyperparameters.")
        return read_only(h)

    def _adopt(self, observed: Observations, h: np.ndarray, *, appended: bool = False) -> None:
        """Take on new data and hyperparameters, or raise and keep the old."""
        before = old, _, last = self._observed, self._h, self._last
        self._observed, self._h, self._last = observed, h, None  # callbacks may read the new ones
        try:
            self._posterior(self._continued(old, last) if appended else None)
        except BaseException:
            self._observed, self._h, self._last = before
            raise

    def _continued(self, old: Observations, last: _Reading | None) -> Posterior | None:
        """The last posterior, if its factorisation holds for all but a few of the points."""
        size, now = len(old.data.y), self._reading()
        if (
            last is None
            or last.post is None
            or self.point_number - size > size // 8  # beyond that a new one is as quick
            or now.model.solver != last.model.solver
            or not np.array_equal(self.variances[:size], old.data.noise_variance + old.level)
        ):
            return None
        unchanged = now.model.kernel == last.model.kernel
        if isinstance(now.model.kernel, OnHost):
            variance = last.post.state.factor.variance
            unchanged = last.probe.continues(self._prior(), self.x_data, variance)
        return last.post if unchanged else None

    def _posterior(self, shorter: Posterior | None = None) -> Posterior:
        """The posterior now; made from that of the first rows, if one is given."""
        now = self._reading()
        if now.post is None:
            problem = now.model, self._params(), now.data
            now.post = condition(*problem) if shorter is None else extended(shorter, *problem)
        return now.post

    @property
    def _centre(self) -> float:
        """The prior mean if there is no mean function; else 0."""
        return 0.0 if self._compiles[1] is not None else self._observed.mean

    def _params(self, h: np.ndarray | None = None) -> Params:
        h = self._h if h is None else h
        return {"h": h, "noise_variance": np.asarray(self._observed.level)}

    def _prior(self) -> Prior:
        return Tiled(self._reading().model, self._params())

    def _reading(self) -> _Reading:
        """The last one, unless a host function has changed since."""
        last = self._last
        if (
            last is None
            or last.settings != (self.solver, self.use_inv)
            or not (
                is_rowwise(last.model)
                or last.probe.equals(Probe.of(Prior(last.model, self._params()), self.x_data))
            )
        ):
            last = self._last = self._read()
        return last

    def _read(self) -> _Reading:
        """The functions as they are now, globals and attributes included."""
        data, mean = self._observed.data, self._piece(1)
        solver = self.solver or Exact()  # a mean on the host must get its rows unsorted
        model = Model(self._piece(0), mean or means.zero, noise.constant, solver=solver)
        if self.use_inv and not solver.exact:
            raise ValueError(f"use_inv has no meaning with {self.solver}. Leave it out.")
        values = Probe.of(Prior(check_problem(model, data), self._params()), data.x)
        centred = data.unchecked(y=data.y - self._centre)
        return _Reading(model, centred, values, (self.solver, self.use_inv))

    def _piece(self, which: int) -> Any:
        name, function = _CALLBACKS[which], self._function(which)
        if function is None:
            return None if which else DefaultKernel()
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
        return Callback(name, functools.partial(self._with_self, function), gradient)

    def _with_self(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args, self) if takes(function, len(args) + 1) else function(*args)

    def _directions(
        self, gradient: Callable[..., Any], x1: Array, x2: Array, h: Array
    ) -> Iterator[Any]:
        return (self._with_self(gradient, x1, x2, i, h) for i in range(len(h)))

    def __getstate__(self) -> dict[str, Any]:
        device = self.compute_device
        name = device if isinstance(device, str) else f"{device.platform}:{device.id}"
        return super().__getstate__() | {"_last": None, "compute_device": name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        read_only(self._h)

    @scoped
    def readings(self) -> list[np.ndarray]:
        """Values of the user's own kernel and mean, by which `load` knows them again."""
        prior, x, readings = self._prior(), self.x_data, []
        if self._function(0) is not None:
            readings += [prior.covariance(x[spread_rows(len(x))], x).sum(axis=0)]
        if self._function(1) is not None:
            readings += [prior.mean(x)]
        return list(map(np.asarray, readings))

    @locked
    def description(self) -> dict[str, Any]:
        """Everything that `from_description` needs, which is what `save` writes."""
        state = self.__getstate__()
        functions = dict(zip(_CALLBACKS, (*self._functions, *self._gradients), strict=True))
        settings = {name: state[name] for name in _SETTINGS if name in state}
        return settings | functions | vars(replace(self._observed)) | {"hyperparameters": self._h}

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
        observed = Observations.of(given, variances is not None, self.normalize_y, before)
        self._adopt(observed, self._h, appended=append)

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
        return np.asarray(self._observed.data.x)

    @property
    def y_data(self) -> np.ndarray:
        """The values, (N,); between 0 and 1 with `normalize_y`."""
        return np.asarray(self._observed.data.y)

    @property
    def variances(self) -> np.ndarray:
        """The noise variances, (N,), on the scale of `y_data`."""
        observed = self._observed
        return read_only(np.add(observed.data.noise_variance, observed.level))

    @property
    def point_number(self) -> int:
        """N."""
        return len(self.y_data)

    @property
    @scoped
    def prior_covariance(self) -> np.ndarray:
        """The kernel's matrix at the data plus the noise variances, (N, N)."""
        matrix = self._prior().block(self.x_data, self.x_data)
        return read_only(np.add(matrix, np.diag(self.variances)))

    @property
    @scoped
    def prior_mean_vec(self) -> np.ndarray:
        """The prior mean at the data, (N,)."""
        return read_only(np.add(self._prior().mean(self.x_data), self._centre))
