"""What is believed of the parameters before the data: the defaults, and the user's own priors."""

from collections.abc import Callable, Mapping
from dataclasses import field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fvgp_jax._base.arrays import Array, PyTree, namespace, on_host
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax._base.snapshots import snapshot
from fvgp_jax.optimize.space import Space
from fvgp_jax.parameters.ranges import LOCATION_RANGE, Bounds, Parameter, is_parameter
from fvgp_jax.parameters.trees import Params, path_name
from fvgp_jax.parameters.varied import Varied
from fvgp_jax.solvers.triangular import inverse_root
from fvgp_jax.training.overrides import bounded
from fvgp_jax.training.weak_priors import WeakPriors

type LogPrior = Callable[[Params], Array]
type Priors = bool | Mapping[str, Any]

_INSIDE = 1e-6  # the share by which a range keeps off a support's end, where a density may be 0
_WIDEST_LOG = 3.0  # the sd of a log scale that nothing determines: a linear model ends there


def by_leaf(priors: Priors, parameters: PyTree) -> list[Any]:
    """The argument `priors`, as a distribution or None for each leaf of the parameters."""
    names = [
        jax.tree_util.keystr(path, simple=True, separator=".")
        for path, _ in jax.tree.leaves_with_path(parameters, is_parameter)
    ]
    if isinstance(priors, bool | np.bool_):
        return [None] * len(names)
    if not isinstance(priors, Mapping):
        raise TypeError(
            f"priors must be True, False or a dict of numpyro distributions, not {priors!r}. "
            "A function of the params belongs in log_prior."
        )
    given = {
        jax.tree_util.keystr(path, simple=True, separator="."): entry
        for path, entry in jax.tree.leaves_with_path(dict(priors), lambda n: type(n) is not dict)
    }
    for name, entry in given.items():
        if name not in names:
            raise ValueError(f"priors names {name!r}, which is not one of {names}.")
        if not hasattr(entry, "log_prob") or isinstance(entry, type):
            raise TypeError(f"priors[{name!r}] must be a numpyro distribution, not {entry!r}.")
    for name, leaf in zip(names, jax.tree.leaves(parameters, is_parameter), strict=True):
        shape = np.shape(leaf.start)
        if name in given and given[name].shape() not in ((), (1,), shape[-1:], shape):
            raise ValueError(
                f"priors[{name!r}] has shape {given[name].shape()}, but the parameter has {shape}."
            )
    return [given.get(name) for name in names]


def within_supports(parameters: PyTree, distributions: list[Any]) -> PyTree:
    """The parameters with their ranges cut to where their distributions have a density."""

    def cut(path: tuple[Any, ...], old: Parameter, distribution: Any) -> Parameter:
        if distribution is None:
            return old
        support = getattr(distribution.support, "base_constraint", distribution.support)
        ends = getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
        low, high = on_host(ends)
        xp = namespace(old, low, high)
        low, high = low * (1 + _INSIDE * xp.sign(low)), high * (1 - _INSIDE * xp.sign(high))
        frozen, apart = old.low == old.high, (low > old.high) | (high < old.low)
        low = xp.where(frozen, old.low, xp.where(apart, low, xp.maximum(low, old.low)))
        high = xp.where(frozen, old.high, xp.where(apart, high, xp.minimum(high, old.high)))
        return bounded(old, Bounds(low, high), False, path_name("", path))

    leaves, structure = jax.tree.flatten_with_path(parameters, is_parameter)
    return jax.tree.unflatten(
        structure, [cut(*p, d) for p, d in zip(leaves, distributions, strict=True)]
    )


@pytree
class _Own:
    """The user's log density of the params, in natural units."""

    function: LogPrior | None = field(metadata=STATIC)
    distributions: list[Any]

    @jit
    def __call__(self, params: Params) -> Array:
        value = jnp.asarray(self.function(params) if self.function else 0.0, float)
        if value.shape != ():
            raise ValueError(f"log_prior returned shape {value.shape}. Sum it to a scalar.")
        with jax.numpy_rank_promotion("allow"):
            pairs = zip(self.distributions, jax.tree.leaves(params), strict=True)
            return value + sum(d.log_prob(leaf).sum() for d, leaf in pairs if d is not None)

    @jit
    def with_gradient(self, params: Params) -> tuple[Array, Array]:
        value, gradient = jax.value_and_grad(self.__call__)(params)
        return value, ravel_pytree(gradient)[0]

    @jit(static_argnums=1)
    def reads(self, varied: Varied, params: Params) -> Array:
        """Which entries it depends on, (Q,): those where NaN or an infinity changes its value."""
        params, count = jax.lax.stop_gradient(params), sum(varied.sizes)
        named = varied.chosen(
            [
                np.full(n, d is not None)
                for n, d in zip(varied.sizes, self.distributions, strict=True)
            ]
        )
        if self.function is None:
            return jnp.asarray(named)

        def at(entry: Array, change: Array) -> Array:
            moved = varied.moved(params, jnp.where(jnp.arange(count) == entry, change, 0))
            return replace(self, distributions=[None] * len(varied.sizes))(moved)

        probes = jnp.array([0, np.nan, np.inf, -np.inf])
        values = jax.vmap(jax.vmap(at, (None, 0)), (0, None))(jnp.arange(count), probes)
        return named | (values != values[:, :1]).any(axis=1)

    @jit(static_argnums=1)
    def precision(self, varied: Varied, params: Params, slope: Array, bend: Array) -> Array:
        """Minus its Hessian, (Q, Q), in coordinates of this slope and bend; at least 0."""

        def penalty(move: Array) -> Array:
            return -self(varied.moved(params, slope * move + bend * move**2 / 2))

        curvature = jnp.nan_to_num(jax.hessian(penalty)(0 * slope), posinf=0, neginf=0)
        spectrum, axes = jnp.linalg.eigh(jax.lax.stop_gradient(curvature))
        return (axes * jnp.maximum(spectrum, 0)[None]) @ axes.T


@pytree
class ParameterPrior:
    """The log prior of the params, up to a constant. Without a transform it is NumPy's work.

    Attributes:
        weak: The defaults, on the entries that the user's `own` prior leaves to them.
        powers: If it is a density of the searched coordinates, the power of each entry that the
            change to those brings, (P,).
    """

    varied: Varied = field(metadata=STATIC)
    weak: WeakPriors | None
    own: _Own | None
    powers: Array | None = None

    @staticmethod
    def of(
        parameters: PyTree,
        space: Space,
        priors: Priors,
        log_prior: LogPrior | None,
        density: bool = False,
    ) -> ParameterPrior:
        """The prior that the arguments of a training function ask for."""
        varied, start = Varied.of(parameters), space.unflatten(space.start)
        entries, distributions = varied.indices(start), by_leaf(priors, parameters)
        own, read = None, np.zeros(len(entries), bool)
        if log_prior is not None or any(d is not None for d in distributions):
            own = _Own(snapshot(log_prior, start), distributions)
            read = on_host(own.reads(varied, start))
        leaves = on_host(jax.tree.leaves(parameters, is_parameter))
        wanted = (
            ~read
            & (space.low < space.high)[entries]
            & (isinstance(priors, Mapping) or bool(priors))
        )
        weak = replace(WeakPriors.of(leaves, varied, wanted, space.start.dtype), sampled=density)
        powers = None
        if density:  # the user's is one of the value, and a default one of a scale's logarithm
            of_value = _scattered(~read, entries, len(space.start)) == 0
            of_log = _scattered(weak.counts * weak.is_scale, entries, len(space.start))
            powers = (own is not None) * (of_value & space.log) - of_log * ~space.log
        has_weak = (isinstance(priors, Mapping) or priors) and any(p.prior for p in leaves)
        return ParameterPrior(varied, weak if has_weak else None, own, powers)

    def __call__(self, params: Params) -> Array:
        leaves = on_host(jax.tree.leaves(params))
        value = np.zeros(()) if self.own is None else on_host(self.own(params))
        if self.weak is not None:
            value = value + self.weak.log_density(self.varied.chosen(leaves))
        if self.powers is not None:
            values = jnp.where(self.powers == 0, 1, ravel_pytree(params)[0])
            value = value + self.powers @ jnp.log(jnp.maximum(values, jnp.finfo(values.dtype).tiny))
        return value

    def with_gradient(self, params: Params) -> tuple[Array, Array]:
        """For concrete params: the value, and the gradient in the flattened params, (P,)."""
        leaves = jax.tree.leaves(params)
        value, gradient = np.zeros(()), np.zeros(sum(map(np.size, leaves)))
        if self.weak is not None:
            more, slope = self.weak.with_gradient(self.varied.chosen(leaves))
            value, gradient[self.varied.indices(params)] = np.asarray(more), slope
        if self.own is not None:
            more, slope = on_host(self.own.with_gradient(params))
            value, gradient = value + more, gradient + slope
        if self.powers is not None:
            values = np.where(self.powers == 0, 1, np.concatenate([np.ravel(a) for a in leaves]))
            values = np.maximum(values, np.finfo(values.dtype).tiny)
            value, gradient = value + self.powers @ np.log(values), gradient + self.powers / values
        return value, gradient

    def spread(self, space: Space, point: Array) -> list[Array]:
        """Q changes of each leaf, (Q, entries), that stand for the prior near a point, (P,).

        Added with standard normal weights they give a normal density of the same precision. The
        bounds count too, as a uniform prior's variance, so a frozen entry has none.
        """
        params, xp = space.params(point), namespace(self, space, point)
        entries = self.varied.indices(params)
        values, slope = space.flat(point)[entries], space.slope(point)[entries]
        widest = xp.where(space.log, _WIDEST_LOG / space.unit, LOCATION_RANGE)
        width = xp.minimum((space.upper - space.lower) / 12**0.5, widest)[entries]
        slope, precision = slope * width, xp.eye(len(entries), dtype=values.dtype)
        if self.weak is not None:
            precision = precision + self.weak.precision(values, slope)
        if self.own is not None:
            bend = slope * width * (space.log * space.unit)[entries]
            precision = precision + on_host(self.own.precision(self.varied, params, slope, bend))
        return self.varied.split((inverse_root(precision).T * slope[None]).astype(values.dtype))


def _scattered(values: Array, entries: np.ndarray, size: int) -> Array:
    """(Q,) to (P,), with 0 for the other entries."""
    place = np.full(size, len(entries))
    place[entries] = np.arange(len(entries))
    xp = namespace(values)
    return xp.concatenate([values, xp.zeros(1, values.dtype)])[place]
