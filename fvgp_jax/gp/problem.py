"""The likelihood of a class's data, as a function of `{"h": hyperparameters, "noise": level}`."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax import means
from fvgp_jax._base.arrays import Array, on_host
from fvgp_jax._base.padding import capacity, pad_rows
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax.data.data import Data, at_capacity
from fvgp_jax.gp.callbacks import OnHost, partial_differences
from fvgp_jax.model.model import Model
from fvgp_jax.optimize.loss import Loss, value_and_gradient
from fvgp_jax.optimize.space import Space
from fvgp_jax.parameters.trees import Params
from fvgp_jax.solvers import closed_form, dense
from fvgp_jax.training.objective import Objective

_factorize = jax.jit(dense.factorize)
_log_density = jax.jit(dense.log_density)
_log_density_and_gradient = jax.jit(dense.log_density_and_gradient)


@jax.jit
def _hessian(objective: Any, params: Params) -> Array:
    """A row at a time: `jax.hessian` would hold several N × N arrays for each hyperparameter."""
    h, gradient = params["h"], jax.grad(lambda h: objective(params | {"h": h}))
    return jax.lax.map(lambda way: jax.jvp(gradient, (h,), (way,))[1], jnp.eye(len(h)))


@jax.jit
def _extend(
    factor: dense.Factor, residual: Array, cross: Array, more: dense.System, at: Array
) -> dense.Factor:
    white = dense.whiten(factor.upper, jnp.where(factor.valid, residual, 0))  # the mean has moved
    return dense.extend(factor._replace(white=white, inverse=None), cross, more, at)


def _noise_level(x: Array, params: Params) -> Array:
    return params["noise"]


def spread_rows(size: int) -> np.ndarray:
    """The numbers of up to eight rows that stand for all."""
    return np.arange(0, size, -(-size // 8))


class Entries(NamedTuple):
    """A few rows of a host kernel's matrix, and its diagonal.

    Such a kernel may have changed, or may depend on all its inputs at once, as by adding an
    identity matrix. Then these entries of the whole matrix are not those that its parts give.
    """

    rows: np.ndarray
    values: np.ndarray  # (rows + 1, N)

    @staticmethod
    def of(matrix: np.ndarray) -> "Entries":
        rows = spread_rows(len(matrix))
        return Entries(rows, np.vstack([matrix[rows], matrix.diagonal()]))

    def continues(self, old: "Entries") -> bool:
        """Whether these entries, for more points, begin with the old ones, to rounding."""
        return np.allclose(self.values[:, : old.values.shape[1]], old.values, rtol=1e-12, atol=0)


@dataclass(frozen=True, eq=False)
class Problem:
    """A snapshot of a class's data and functions. With no mean function, the mean is y's."""

    kernel: Any  # Compiled or OnHost
    mean: Any  # the same, or None
    data: Data

    @property
    def compiled(self) -> bool:
        """Whether every function is."""
        return not isinstance(self.kernel, OnHost) and not isinstance(self.mean, OnHost)

    @cached_property
    def objective(self) -> Objective | None:
        """The core's objective, if every function is compiled."""
        if not self.compiled:
            return None
        data = self.data if self.mean else self.data.unchecked(y=self.data.y - self.data.y.mean())
        model = Model(self.kernel, self.mean or means.zero, _noise_level)
        return Objective(model, None, jax.device_put(at_capacity(data)))

    def mean_at(self, x: np.ndarray, h: Array, size: int, move: Array = None) -> np.ndarray:
        """The prior mean, padded to (size,), or its derivative as the points move."""
        if self.mean is None:
            return np.full(size, self.data.y.mean() if move is None else 0.0)
        if move is None:
            return np.asarray(self.mean.value((x,), h, (size,)))
        return np.asarray(self.mean.slope((x,), (move,), h, (size,)))

    def system(self, params: Params) -> dense.System:
        """The Gaussian that the data follows, padded."""
        x, h, size = self.data.x, params["h"], capacity(len(self.data.y))
        y, known, valid = (pad_rows(a, size) for a in jax.tree.leaves(self.data)[1:])
        matrix = self.kernel.value((x, x), h, (size, size))
        return dense.System((matrix,), known + params["noise"], y - self.mean_at(x, h, size), valid)

    def extended(self, factor: dense.Factor, start: int, params: Params) -> dense.Factor:
        """The factorisation, in O(N² M), given that of all but the M rows from `start` on."""
        data, h, size = self.data, params["h"], capacity(len(self.data.y))
        new = slice(start, len(data.y))
        residual = pad_rows(data.y, size) - self.mean_at(data.x, h, size)
        cross = np.asarray(self.kernel.value((data.x[new], data.x), h, (new.stop - start, size)))
        noise = data.noise_variance[new] + params["noise"]
        more = dense.System((cross[:, new],), noise, residual[new], data.valid[new])
        return _extend(dense.enlarged(factor, size), residual, cross, more, start)

    def entries(self, h: Array, rows: np.ndarray) -> Entries:
        """Those rows of the kernel's matrix, and its diagonal, in O(N)."""
        x = self.data.x
        chosen = self.kernel.value((x[rows], x), h, (len(rows), len(x)))
        return Entries(rows, np.vstack([chosen, self.kernel.diagonal(x, h, len(x))]))

    def probe(self, h: Array) -> np.ndarray:
        """What the host functions return now: the mean, and a few rows of the kernel's matrix."""
        x, parts = self.data.x, [np.zeros(0)]
        if isinstance(self.kernel, OnHost):
            rows = x[spread_rows(len(x))]
            parts.append(self.kernel.value((rows, x), h, (len(rows), len(x))).ravel())
        if isinstance(self.mean, OnHost):
            parts.append(self.mean_at(x, h, len(x)))
        return np.concatenate(parts)

    @staticmethod
    def factor(system: dense.System, h: np.ndarray) -> dense.Factor:
        """The factorisation; an error that names the cause if there is none."""
        factor = _factorize(system)
        if float(factor.log_likelihood) == -np.inf:
            where = f"at the hyperparameters {h}"
            for name, part in (("kernel", system.strips[0]), ("mean", system.residual)):
                if not np.isfinite(part).all():
                    raise ValueError(f"The {name} function is NaN or infinite {where}.")
            raise np.linalg.LinAlgError(
                f"The covariance matrix is not positive definite {where}. Raise the variances, "
                "and check that the kernel is a covariance function."
            )
        return factor

    def log_likelihood(self, params: Params) -> float:
        """-inf if the factorisation fails."""
        return float(
            self.objective(params) if self.objective else _log_density(self.system(params))
        )

    def with_gradient(self, params: Params) -> tuple[Array, Params]:
        """The log-likelihood and its gradient, which is 0 if the factorisation fails."""
        if self.objective:
            return on_host(value_and_gradient(self.objective, params))
        value, ((d_matrix,), d_noise, d_residual) = on_host(
            _log_density_and_gradient(self.system(params))
        )
        if value == -np.inf:
            return value, jax.tree.map(np.zeros_like, params)
        h, size = params["h"], len(self.data.y)
        weights = (d_matrix[:size, :size], -d_residual[:size])
        slopes = (
            piece.pull(inputs, h, weight, piece.differentiable(inputs, h))
            for (piece, inputs), weight in zip(self._host_pieces(), weights, strict=False)
        )
        return value, {"h": sum(slopes), "noise": d_noise.sum()}

    def hessian(self, params: Params) -> np.ndarray:
        """Of the log-likelihood in the hyperparameters, (H, H)."""
        h = params["h"]
        if self.objective:
            return np.asarray(_hessian(self.objective, params))
        if all(piece.differentiable(inputs, h) for piece, inputs in self._host_pieces()):
            return np.asarray(_hessian(self._traced(h), params))

        def gradient(h: np.ndarray) -> np.ndarray:
            return self.with_gradient(params | {"h": h})[1]["h"]

        rows = np.array(list(partial_differences(gradient, h, 3e-3)))
        return (rows + rows.T) / 2

    def loss(self, space: Space, *, traced: bool = False) -> Loss:
        """What optimisers minimise. With `traced`, in a form that JAX can trace."""
        if self.objective:
            return Loss(self.objective, space)
        return (
            Loss(self._traced(space.params(0 * space.start)["h"]), space)
            if traced
            else _HostLoss(self, space)
        )

    def _host_pieces(self) -> list[tuple[OnHost, tuple[np.ndarray, ...]]]:
        x = self.data.x
        pieces = [(self.kernel, (x, x)), (self.mean, (x,))][: 2 if self.mean else 1]
        return [
            (p if isinstance(p, OnHost) else OnHost(p.name, p.function), xs) for p, xs in pieces
        ]

    def _traced(self, example: np.ndarray) -> "_Traced":
        functions = tuple(piece.traceable(inputs, example) for piece, inputs in self._host_pieces())
        return _Traced(functions, self.data.unlabelled())

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self))  # without the cached arrays, which live on a device


@pytree
class _Traced:
    """The log-likelihood from ready matrices. Made anew for each use, so it is never stale."""

    functions: tuple[Any, ...] = field(metadata=STATIC)
    data: Data

    def __call__(self, params: Params) -> Array:
        data = self.data
        matrix, *mean = (function(params["h"]) for function in self.functions)
        residual = data.y - (mean[0] if mean else data.y.mean())
        noise = data.noise_variance + params["noise"]
        return closed_form.log_density(lambda: dense.System((matrix,), noise, residual, data.valid))


@dataclass(frozen=True, eq=False)
class _HostLoss(Loss):
    """A loss whose objective is a `Problem` with functions that run on the host."""

    def with_gradient(self, point: Array) -> tuple[Array, Array]:
        with np.errstate(all="ignore"):
            value, slopes = self.objective.with_gradient(self.space.params(point))
        return -value, -np.r_[slopes["h"], slopes["noise"]] * self.space.slope(point)

    def at(self, points: Array) -> Array:
        with np.errstate(all="ignore"):
            return -np.array([self.objective.log_likelihood(self.space.params(u)) for u in points])

    def rows(self) -> int:
        return len(self.objective.data.y)

    def is_traced(self) -> bool:
        return False
