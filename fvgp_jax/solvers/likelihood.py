"""The log marginal likelihood, and what a solver must provide."""

from collections import deque
from functools import partial
from typing import Any, Protocol, TypeVar

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, on_host
from fvgp_jax._base.placement import placed_like
from fvgp_jax.data.data import Data, at_capacity, require_single
from fvgp_jax.kernels.base import as_kernel
from fvgp_jax.model.model import Model
from fvgp_jax.parameters.trees import Params, as_params, nested, require_finite_params
from fvgp_jax.solvers.exact import Exact

T = TypeVar("T")

# The latest models that `log_likelihood` has checked: a check takes as long as twenty small calls.
_row_by_row: deque[Model] = deque(maxlen=16)


class Solver(Protocol):
    """A frozen dataclass with these methods. Those from `log_likelihood` on are traced."""

    @property
    def devices(self) -> Any:
        """The devices that it shards the likelihood over, or None."""

    @property
    def max_memory(self) -> float:
        """The bytes that one call may need."""

    def memory(self, size: int) -> tuple[float, float]:
        """For data of this size, the bytes that a gradient needs, and those that a state keeps."""

    def check(self, data: Data) -> None:
        """Refuse data that this solver cannot take."""

    def check_joint(self, size: int, advice: str) -> None:
        """Refuse a covariance matrix of so many points, with advice on what to do in its place."""

    def prepare(self, model: Model, params: Params, data: Data) -> Data:
        """The data with whatever the likelihood needs from the host."""

    def width(self, size: int) -> int:
        """How many numbers `moments` holds per new point, for data of this size."""

    def log_likelihood(self, model: Model, params: Params, data: Data) -> Array:
        """A scalar: -inf, with a zero gradient, on failure."""

    def condition(self, model: Model, params: Params, data: Data) -> Any:
        """A pytree with the scalars `usable` and `jitter`, and whatever `moments` needs."""

    def moments(self, model: Model, params: Params, state: Any, x: Array) -> tuple[Array, Array]:
        """The latent mean and variance at a block of points x: (M, D) to (M,) and (M,)."""

    def covariance(self, model: Model, params: Params, state: Any, x: Array) -> Array:
        """The latent covariance: (M, D) to (M, M)."""


def solver_of(model: Model) -> Solver:
    """The model's solver, or the exact one."""
    return model.solver or Exact()


def check_problem(model: Model, data: Data) -> Model:
    """Refuse a model and data that do not make a problem; else the model, ready for this data."""
    if not isinstance(model, Model):
        raise TypeError(f"model must be a Model(...), not a {type(model).__name__}.")
    solver_of(model).check(require_single(data))
    return model.with_column_numbers(data.schema, data.x.shape[1])


def read_params(model: Model, params: Params, data: Data, name: str = "params") -> Params:
    """`as_params` for this problem, where a name such as "trend.variance" reaches into a term."""
    params = as_params(params, data.x.dtype, name, data.parameter)
    if type(params) is not dict or not any("." in str(key) for key in params):
        return params
    terms = as_kernel(model.kernel).term_names()
    return nested(params, lambda key: key.split(".")[0] in terms)


def prepare(model: Model, params: Params, data: Data) -> Data:
    """The data with the solver's host step done: for `Vecchia`, the search for neighbours.

    Eager calls do this themselves. Call it before passing the data into jit, vmap or grad.
    `params` sets the metric of the search. Prepared data keeps its neighbours in every call.
    """
    data = data.unchecked(neighbors=None) if isinstance(data, Data) else data
    return prepared(model, params, data)


def prepared(model: Model, params: Params, data: Data) -> Data:
    """`prepare`, unless that has been done."""
    model = check_problem(model, data)
    if data.neighbors is not None:
        return data
    return solver_of(model).prepare(model, read_params(model, params, data), data)


def log_likelihood(model: Model, params: Params, data: Data) -> Array:
    """log p(y | x, params), a scalar.

    Differentiable, to any order and in either mode, in `params`, in the data, and in values that
    the model's functions close over. If the covariance matrix cannot be factorised, the result
    is -inf with a zero gradient under a transform, and an exception outside one.
    """
    model = check_problem(model, data)
    params = read_params(model, params, data)
    if model not in tuple(_row_by_row) and not is_traced(params, data):
        model.snapshot(params, data.x)  # refuses a function that the padding would change
        _row_by_row.append(model)
    if data.neighbors is None:
        data = solver_of(model).prepare(model, params, data)
    arguments = params, at_capacity(data, params)
    value = compiled_log_likelihood(model, *for_solver(model, arguments))
    require_factorized(on_host(value) > -np.inf, model, params, data)
    return placed_like(on_host(value), data) if solver_of(model).devices else value


def for_solver(model: Model, arrays: T) -> T:
    """Arguments of the likelihood: off their one device, if the solver shards it over several."""
    return on_host(arrays) if solver_of(model).devices else arrays


@partial(jax.jit, static_argnames="model")
def compiled_log_likelihood(model: Model, params: Params, data: Data) -> Array:
    """`log_likelihood` without conversion, padding or checks."""
    return solver_of(model).log_likelihood(model, params, data)


def require_factorized(usable: Array, model: Model, params: Params, data: Data) -> None:
    """If a factorisation is known to have failed, find the cause and raise it."""
    if is_traced(usable) or usable:
        return
    require_finite_params(params)
    require_sound(model, params, data.filled().x)
    raise np.linalg.LinAlgError(
        f"The covariance matrix is not positive definite at params = {_show(params)}. Add noise, "
        "or test a kernel of your own with kernels.check_kernel."
    )


@np.errstate(all="ignore")
def require_sound(model: Model, params: Params, x: Array) -> None:
    """Raise an error that names the piece of the model that is not finite at x, (N, D), if any."""
    features = model.features_at(params, x)
    parts = {
        "features": features,
        "mean": model.mean_at(params, x),
        "noise": model.noise_at(params, x),
        "kernel's variance": model.variance(params, features),
        "kernel": model.covariance(params, features[:64], features),
    }
    for role, values in on_host(parts).items():
        if not np.isfinite(values).all():
            raise ValueError(f"The model's {role} is NaN or infinite at params = {_show(params)}.")
        if role in ("noise", "kernel's variance") and values.min() < 0:
            raise ValueError(
                f"The model's {role} is negative ({values.min():.3g}) at params = {_show(params)}. "
                "Variances must be zero or more."
            )


def _show(params: Params) -> str:
    return str(jax.tree.map(lambda a: a.tolist() if a.size < 20 else "...", on_host(params)))
