"""`Prior`: a model's functions at given parameters, as the solvers see them."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import field
from functools import partial, wraps
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax._base.padding import pad_rows
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax._base.snapshots import is_built_in
from fvgp_jax.kernels.base import parts_of
from fvgp_jax.model.model import Model
from fvgp_jax.parameters.trees import Params
from fvgp_jax.parameters.varied import Varied


class OnHost(abc.ABC):
    """A kernel or a mean that is called on whole NumPy inputs, since it may look across rows."""

    @abc.abstractmethod
    def __call__(self, *args: Any) -> Array:
        """`function(*inputs, params)`, on NumPy arrays or on tracers."""

    @abc.abstractmethod
    def diagonal(self, x: Array, params: Params) -> Array:
        """A kernel's k(x, x): (N, D) to (N,)."""

    @abc.abstractmethod
    def pull(self, inputs: Sequence[Array], params: Params, weights: np.ndarray) -> np.ndarray:
        """The gradient of Σ weights · result in the flattened params, (P,)."""


def is_rowwise(model: Model) -> bool:
    """Whether a model's inputs may be padded and cut."""
    return not (isinstance(model.kernel, OnHost) or isinstance(model.mean, OnHost))


def _may_add_nugget(kernel: Any) -> bool:
    """Users' kernels often add a jitter to the diagonal when both inputs are one, or equally long.

    A tile or a strip would get it in the wrong places. So such a kernel never sees inputs of one
    length, but for k(x, x) at single points, which gives the diagonal.
    """
    return has_own_function(kernel) and not isinstance(kernel, OnHost)


def has_own_function(kernel: Any) -> bool:
    """Whether any part of a kernel is the user's own."""
    functions = [part for part, _, _ in parts_of(kernel)]
    while functions and all(map(is_built_in, functions)):
        functions = [f.function for f in functions if hasattr(f, "function")]
    return bool(functions)


@pytree
class Prior:
    """For compiled code. `Tiled` has the same methods for NumPy arrays.

    Inputs x are (N, D). The kernel sees them as points, (N, F).
    """

    model: Model = field(metadata=STATIC)
    params: Params
    eager: ClassVar[bool] = False

    def points(self, x: Array) -> Array:
        return self.model.features_at(self.params, x)

    def mean(self, x: Array) -> Array:
        return self.model.mean_at(self.params, x)

    def noise(self, x: Array) -> Array:
        return self.model.noise_at(self.params, x)

    def covariance(self, points1: Array, points2: Array) -> Array:
        if len(points1) == len(points2) > 0 and _may_add_nugget(self.model.kernel):
            longer = pad_rows(points1, len(points1) + 1, repeat=True)
            return self.model.covariance(self.params, longer, points2)[:-1]
        return self.model.covariance(self.params, points1, points2)

    def block(self, rows: Array, columns: Array, on_diagonal: Array | bool = True) -> Array:
        """A `covariance` whose inputs begin with the same points, if it lies on K's diagonal."""
        matrix = self.covariance(rows, columns)
        if not _may_add_nugget(self.model.kernel):
            return matrix
        xp = namespace(matrix)
        own = (
            self.variance(rows)[:, None]
            if len(rows) < len(columns)
            else self.variance(columns)[None]
        )
        return xp.where(xp.eye(*matrix.shape, dtype=bool) & on_diagonal, own, matrix)

    def variance(self, points: Array) -> Array:
        if isinstance(self.model.kernel, OnHost):
            return self.model.kernel.diagonal(points, self.params)
        return self.model.variance(self.params, points)

    def cross(self, new: Array, points: Array, width: int = 0) -> tuple[Array, Array]:
        """What a prediction needs: the covariance, (M, N), and the variance at `new`, (M,).

        A `width` says that many calls have so many points, so that it pays to compile for them.
        """
        return self.covariance(new, points), self.variance(new)

    def moved(self, varied: Varied, change: Array) -> Prior:
        """The compiled prior at other parameters; `change` is (Q,), in `varied.units`."""
        return Prior(self.model, varied.moved(self.params, change * varied.units(self.params)))

    def cross_and_slopes(
        self, varied: Varied, new: Array, x: Array, weights: Array, own: Array
    ) -> tuple[Array, Array, Array]:
        """`cross` for inputs, and two slopes per `varied.units` side by side, (M, 2 Q).

        They are those of mean(new), and of k(new, x) weights + noise(new) own, with `own` (M,).
        One pull-back for each row costs no more for many parameters than for one.
        """

        def of_row(changes: Array, row: Array, own: Array) -> tuple[Array, Array]:
            mean, prior = (self.moved(varied, change) for change in changes)
            cross = prior.covariance(prior.points(row), prior.points(x))[0]
            return mean.mean(row)[0] + cross @ weights + prior.noise(row)[0] * own, cross

        still = jnp.zeros((2, sum(varied.sizes)), new.dtype)
        slopes, cross = jax.vmap(partial(jax.grad(of_row, has_aux=True), still))(new[:, None], own)
        return cross, self.variance(self.points(new)), slopes.reshape(len(new), still.size)


def compiled_unless_eager[T](
    function: Callable[..., T], static: str | tuple[str, ...] = ()
) -> Callable[..., T]:
    """`function(prior, ...)`: as it stands for an eager prior and NumPy arrays, else under jit."""
    jitted, quiet = jit(function, static_argnames=static), np.errstate(all="ignore")(function)

    @wraps(jitted, updated=())
    def call(prior: Prior, *args: Any, **named: Any) -> T:
        return (quiet if prior.eager else jitted)(prior, *args, **named)

    return call


def lowered(function: Callable[..., Any], *args: Any) -> jax.stages.Lowered:
    """A function that is `compiled_unless_eager`, ready to `compile` for these arguments."""
    return vars(function)["__wrapped__"].lower(*args)
