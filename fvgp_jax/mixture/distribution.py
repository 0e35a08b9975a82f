"""`Mixture`: a predicted distribution of single values at each of M locations."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr, logsumexp, ndtr, ndtri
from jax.scipy.stats import norm

from fvgp_jax._base.arrays import Array, is_traced, namespace
from fvgp_jax._base.blocks import map_blocks
from fvgp_jax._base.limits import require_memory
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import pytree, short_repr
from fvgp_jax._base.tuning import MIXTURE_ENTRIES
from fvgp_jax.data import inputs
from fvgp_jax.mixture import integrals
from fvgp_jax.mixture.components import FAR_TAIL, log_normal_mass
from fvgp_jax.mixture.integrals import NODES, Latent
from fvgp_jax.mixture.scales import Scale, describe

# Quadrature: Gauss-Legendre between knots at these standard deviations from each component's mean.
# Between two knots the density is smooth, and beyond the last lies 1e-15 of its mass.
_KNOTS = (-8, -4, -2, 0, 2, 4, 8)
_BISECTIONS = 60  # more than float64 has bits


def _block(mixture: Mixture, shape: tuple[int, ...]) -> int:
    """How many locations to take at once: each value has K terms, and `crps` K per node."""
    outer, count = mixture.weights.shape[:-2], mixture.weights.shape[-1]
    values = math.prod(np.broadcast_shapes(shape[:-1], outer))
    nodes = len(_KNOTS) * NODES * count * math.prod(outer)
    return max(MIXTURE_ENTRIES // max(count * (values + nodes), 1), 1)


def _elementwise(method: Callable[..., Array]) -> Callable[..., Array]:
    """Compile a method written for one location and one value, and broadcast it over both."""

    @jit
    def compiled(mixture: Mixture, *values: Array) -> Array:
        numbers, structure = jax.tree.flatten((mixture._shared(), values))
        numbers = [jnp.asarray(number, mixture.weights.dtype) for number in numbers]

        def one(weights: Array, means: Array, variances: Array, *numbers: Array) -> Array:
            shared, own = jax.tree.unflatten(structure, numbers)
            return method(Mixture(weights, means, variances, None, *shared), *own)

        each = jnp.vectorize(one, signature=f"(k),(k),(k){',()' * len(numbers)}->()")
        arrays = (mixture.weights, mixture.component_means, mixture.component_variances)
        places = mixture.weights.shape[:-1]
        block = _block(mixture, values[0].shape)
        with jax.numpy_rank_promotion("allow"):
            if not places or block >= places[-1]:
                return each(*arrays, *numbers)

            def at(i: Array) -> Array:  # what all locations share stays whole
                own = (a[..., jnp.minimum(i, a.shape[-1] - 1)] if a.ndim else a for a in numbers)
                return each(*(a[..., i, :] for a in arrays), *own)

            results = map_blocks(jax.vmap(at), jnp.arange(places[-1]), block, traced=True)
            return jnp.moveaxis(results, 0, -1)

    @functools.wraps(method)
    def checked(mixture: Mixture, value: Any, *others: Array) -> Array:
        inputs.require_precision(mixture.weights.dtype)
        value = inputs.as_floats(value, "the argument", mixture.weights.dtype)
        try:
            size = math.prod(np.broadcast_shapes(value.shape, mixture.weights.shape[:-1]))
        except ValueError:
            raise ValueError(
                f"The argument has shape {value.shape}, and there are {mixture.weights.shape[:-1]} "
                "distributions. Pass one value, one per distribution, or a column (T, 1) to "
                "evaluate T values at each."
            ) from None
        places, count = math.prod(mixture.weights.shape[-2:-1]), mixture.weights.shape[-1]
        # The result, and one location's terms.
        numbers = 2 * size + 4 * count * size // max(places, 1)
        require_memory(numbers, f"Evaluating {size:,} values", "Pass fewer at a time.")
        return compiled(mixture, value, *others)

    return checked


@pytree
class Mixture:
    """A distribution at each of M locations: a Gaussian mixture, put on the values' scale and
    clipped to their hard limits. A pytree.

    The methods answer in the values' own units, while the component arrays are on the latent
    scale. Arguments broadcast against (M,): a number, (M,), or (T, 1) for a result of (T, M).
    All but `sample` are differentiable.

    Attributes:
        weights: (M, K); each row sums to 1.
        component_means: (M, K).
        component_variances: (M, K), with `component_uncertainty` included.
        component_uncertainty: (M, K), the variances of the component means; None for none.
        lower, upper: The limits. The mass beyond one sits on it.
        scale: How a value follows from a latent one; None if they are the same.
    """

    weights: Array
    component_means: Array
    component_variances: Array
    component_uncertainty: Array | None = None
    lower: Array | float = -math.inf
    upper: Array | float = math.inf
    scale: Scale | None = None

    def __repr__(self) -> str:
        def details() -> str:
            return f"{size_of(self.weights)}; {describe(self.scale, self.lower, self.upper)}"

        return short_repr(self, self.weights, 3, details)

    def __getitem__(self, index: Any) -> Mixture:
        """The distributions at some of the locations."""
        require_index(index, self.weights)
        parts = (
            self.weights,
            self.component_means,
            self.component_variances,
            self.component_uncertainty,
        )
        weights, means, variances, uncertainty = jax.tree.map(lambda a: a[index], parts)
        shared = jax.tree.map(
            lambda a: (
                namespace(a).broadcast_to(a, self.weights.shape[:-1])[index] if np.ndim(a) else a
            ),
            self._shared(),
        )
        return Mixture(weights, means, variances, uncertainty, *shared)

    def _shared(self) -> tuple[Any, Any, Scale | None]:
        """The limits and the scale, to broadcast against (M,), also if `vmap` gave them an axis."""
        rank = self.weights.ndim - 1
        return jax.tree.map(
            lambda a: a[(..., *[None] * (rank - a.ndim))] if np.ndim(a) else a,
            (self.lower, self.upper, self.scale),
        )

    def limits(self) -> tuple[Array | float, Array | float]:
        """`lower` and `upper`, to broadcast against (M,), also if `vmap` gave them an axis."""
        return self._shared()[:2]

    @property
    def mean(self) -> Array:
        """(M,)."""
        return _moments(self)[0] if self.scale is None else self._central_moment(1)

    @property
    def variance(self) -> Array:
        """The variance of a new value, (M,): the distribution's own spread plus `uncertainty`."""
        return _moments(self)[1] if self.scale is None else self._central_moment(2)

    @property
    def std(self) -> Array:
        """The square root of `variance`, (M,)."""
        return jnp.sqrt(self.variance)

    @property
    def median(self) -> Array:
        """(M,)."""
        return self.quantile(0.5)

    @property
    def uncertainty(self) -> Array:
        """The part of `variance` that comes from not knowing where the components are, (M,)."""
        mean_variance = 0 if self.component_uncertainty is None else self.component_uncertainty
        known_means = replace(self, component_variances=self.component_variances - mean_variance)
        return jnp.maximum(self.variance - known_means.variance, 0)

    @_elementwise
    def _central_moment(self, order: Array) -> Array:
        """The mean for order 1, and the variance for 2: both from one compilation."""
        return jnp.where(order == 1, *_pooled(self.weights, *integrals.moments(self._latent())))

    def _latent(self) -> Latent:
        parts: Any = self.weights, self.component_means, self.component_variances, *self._shared()
        return Latent(*parts)

    def _up_to(self, y: Array) -> Array:
        """The latent point below which values are at most y."""
        scale = self.scale
        return y if scale is None else scale.to_latent(scale.floor(y) + scale.step / 2)

    def _standard(self, y: Array | float) -> Array:
        return _standard(y, self.component_means, self.component_variances)

    def _tail(self, z: Array, side: Array | int) -> Array:
        return integrals.tail(self.weights, self.component_means, self.component_variances, z, side)

    def _log_mix(self, log_terms: Array) -> Array:
        return logsumexp(log_terms, b=self.weights, axis=-1)

    def _log_mass(self, low: Array, high: Array) -> Array:
        """Of the values from `low` to below `high`, with the mass on a limit that they reach."""
        scale = self.scale or Scale.of(dtype=low.dtype)
        ends = scale.latent_bin(low, high, self.lower, self.upper)
        a, b = (self._standard(end).clip(-FAR_TAIL, FAR_TAIL) for end in ends)
        outside = (
            (scale.ceil(high) < self.lower + scale.step / 2)
            | (low > self.upper)
            | (ends[0] >= ends[1])
        )
        return jnp.where(outside, -jnp.inf, self._log_mix(log_normal_mass(a, b)))

    @_elementwise
    def _log_masses(self, low: Array, high: Array) -> Array:
        return self._log_mass(low, high)

    @_elementwise
    def log_prob(self, y: Array) -> Array:
        """The log density at y; exactly on a limit, the log of the mass there.

        For counts the density is the mass of the nearest count, divided by the step.
        """
        scale = self.scale
        latent = y if scale is None else scale.to_latent(y)
        z = self._standard(latent)
        density = norm.logpdf(z) - jnp.log(self.component_variances) / 2
        if scale is not None:
            density -= jnp.log(scale.slope(jnp.where(jnp.isinf(latent), 0, latent)))
        mass = log_ndtr(jnp.where(y == self.lower, z, -z))
        value = self._log_mix(jnp.where((y == self.lower) | (y == self.upper), mass, density))
        value = jnp.where((y < self.lower) | (y > self.upper) | jnp.isinf(latent), -jnp.inf, value)
        if scale is None:
            return value
        count, step = scale.nearest(y), jnp.where(scale.step > 0, scale.step, 1)
        return jnp.where(scale.step > 0, self._log_mass(count, count + step) - jnp.log(step), value)

    def pdf(self, y: Any) -> Array:
        """The exponential of `log_prob`."""
        return jnp.exp(self.log_prob(y))

    @_elementwise
    def pmf(self, y: Array) -> Array:
        """P(Y = y): of a count or of a limit, and 0 for any other value."""
        scale = self.scale or Scale.of(dtype=y.dtype)
        on_limit = (y == self.lower) | (y == self.upper)
        mass = jnp.exp(self._log_mass(y, y + scale.step))
        return jnp.where(
            jnp.where(scale.step > 0, scale.is_possible(y), on_limit),
            mass,
            jnp.where(jnp.isnan(y), y, 0),
        )

    @_elementwise
    def cdf(self, y: Array) -> Array:
        """P(Y ≤ y)."""
        inside = jnp.minimum(self.weights @ ndtr(self._standard(self._up_to(y))), 1)
        return jnp.where(y < self.lower, 0, jnp.where(y >= self.upper, 1, inside))

    @_elementwise
    def sf(self, y: Array) -> Array:
        """P(Y > y), the chance of exceeding y; accurate far into the upper tail."""
        inside = jnp.minimum(self.weights @ ndtr(-self._standard(self._up_to(y))), 1)
        return jnp.where(y < self.lower, 1, jnp.where(y >= self.upper, 0, inside))

    def quantile(self, q: Any) -> Array:
        """The smallest y with `cdf(y)` ≥ q, for q in [0, 1]; accurate in both tails.

        A vector of M levels is paired with the M locations; see `quantiles`. For counts, the
        gradient is that of the quantile before it is rounded.
        """
        return self._quantile(inputs.as_levels(q))

    def quantiles(self, levels: Any) -> Array:
        """Each of T levels at every location, (T, M), also if T equals M."""
        levels = inputs.as_floats(levels, "levels")
        if levels.ndim != 1:
            raise ValueError(f"levels has shape {levels.shape}. Pass a vector, as [0.05, 0.95].")
        return self.quantile(levels.reshape(-1, *[1] * (self.weights.ndim - 1)))

    def interval(self, level: Any = 0.95) -> tuple[Array, Array]:
        """The ends, each (M,), of the central interval that holds at least this share."""
        level = inputs.as_floats(level, "level")
        if level.ndim or not (is_traced(level) or 0 <= level <= 1):
            raise ValueError(f"level must be one number between 0 and 1, not {level}.")
        low, high = self.quantiles(namespace(level).stack([1 - level, 1 + level]) / 2)
        return low, high

    @_elementwise
    def _quantile(self, q: Array) -> Array:
        side = jnp.where(q > 0.5, -1, 1)  # work in the nearer tail, where there are digits
        tail = jnp.minimum(q, 1 - q)
        tail = jnp.where(tail > 0, tail, 0.5)

        def excess(y: Array) -> Array:
            return side * (self._tail(y, -side) - tail)

        def bisect(excess: Callable[[Array], Array], _: Array) -> Array:
            def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
                middle = (ends[0] + ends[1]) / 2
                past = excess(middle) >= 0
                return jnp.where(past, ends[0], middle), jnp.where(past, middle, ends[1])

            own = self.component_means + jnp.sqrt(self.component_variances) * side * ndtri(tail)
            return jax.lax.fori_loop(0, _BISECTIONS, halve, (own.min(), own.max()))[1]

        y = jax.lax.custom_root(excess, tail, bisect, lambda line, t: t / line(jnp.ones_like(t)))
        ends = jnp.where(q == 0, -jnp.inf, jnp.where(q == 1, jnp.inf, jnp.nan))
        return jnp.clip(
            jnp.where((q > 0) & (q < 1), _value(self.scale, y), ends), self.lower, self.upper
        )

    @_elementwise
    def crps(self, y: Array) -> Array:
        """The continuous ranked probability score, E|Y - y| - E|Y - Y'| / 2. Lower is better."""
        if self.scale is not None:
            return integrals.crps(self._latent(), y)
        w, means, variances = self.weights, self.component_means, self.component_variances
        inside = jnp.clip(y, self.lower, self.upper)
        apart = _mean_absolute(means[:, None] - means[None], variances[:, None] + variances[None])
        score = w @ _mean_absolute(inside - means, variances) - w @ apart @ w / 2
        for side, limit in ((1, self.lower), (-1, self.upper)):
            beyond = (w, side * means, variances, side * limit)
            score -= jax.lax.cond(
                jnp.isinf(limit), lambda *_: 0 * w[0], _squared_cdf_below, *beyond
            )
        return score + jnp.abs(y - inside)

    def sample(self, key: Array, count: int) -> Array:
        """Independent draws, (count, M). Their gradient lacks the weights' part: use `quantile`."""
        count = require_draws(count, self.weights.size // self.weights.shape[-1])
        return _sample(self, inputs.as_key(key), count)


def size_of(weights: Array) -> str:
    """For a repr: "shape (200,), 3 components"."""
    *shape, count = weights.shape
    return f"shape {tuple(shape)}, {count} component{'s' * (count != 1)}"


def require_index(index: Any, weights: Array) -> None:
    """Refuse a location that does not exist, for which JAX would give the last one."""
    if isinstance(index, int | np.integer | np.ndarray):
        np.broadcast_to(False, weights.shape[:-1])[index]


def require_draws(count: Any, width: int) -> int:
    """A number of draws that fit the memory, if each takes `width` numbers to make."""
    call = f"Making {inputs.require_count(count, 'count'):,} draws of each distribution"
    require_memory(3 * int(count) * width, call, "Make fewer at a time, with new keys.")
    return int(count)


def _standard(y: Array | float, means: Array, variances: Array) -> Array:
    """(y - mean) / std; an infinite y becomes a huge one, whose gradients are 0 and not NaN."""
    z = (jnp.where(jnp.isinf(y), 0, y) - means) / jnp.sqrt(variances)
    return jnp.where(jnp.isinf(y), jnp.sign(y) * 1e4, z)


def _value(scale: Scale | None, z: Array) -> Array:
    """The value for a latent z, before clipping. Rounding leaves the gradient as it is."""
    if scale is None:
        return z
    y = scale.from_latent(z)
    return jax.lax.stop_gradient(scale.nearest(y)) + (y - jax.lax.stop_gradient(y))


def _mean_absolute(mean: Array, variance: Array) -> Array:
    std = jnp.sqrt(variance)
    return mean * (2 * ndtr(mean / std) - 1) + 2 * std * norm.pdf(mean / std)


def quadrature(edges: Array) -> tuple[Array, Array]:
    """Gauss-Legendre nodes and weights over the intervals between sorted `edges`, flat."""
    nodes, weights = (a.astype(edges.dtype)[None] for a in np.polynomial.legendre.leggauss(NODES))
    half = jnp.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (1 + nodes)).ravel(), (half * weights).ravel()


def knots(means: Array, variances: Array) -> Array:
    """Points between which a mixture's density is smooth on the scale of the gap, unsorted."""
    steps = np.array([_KNOTS], means.dtype)
    return (means[:, None] + jnp.sqrt(variances)[:, None] * steps).ravel()


def _squared_cdf_below(weights: Array, means: Array, variances: Array, limit: Array) -> Array:
    y, step = quadrature(jnp.minimum(jnp.sort(knots(means, variances)), limit))
    cdf = integrals.tail(weights, means, variances, y, -1)
    return step @ cdf**2 + jnp.maximum(limit - knots(means, variances).max(), 0)


@jit
def _moments(mixture: Mixture) -> tuple[Array, Array]:
    """Of the mixture, from the mean and variance of each clipped normal distribution."""
    means, variances = mixture.component_means, mixture.component_variances
    a, b = (
        mixture._standard(jnp.expand_dims(end, -1) if np.ndim(end) else end)
        for end in mixture.limits()
    )
    below, above, at_a, at_b = ndtr(a), ndtr(-b), norm.pdf(a), norm.pdf(b)
    first = a * below + b * above + at_a - at_b
    second = a**2 * below + b**2 * above + (1 - below - above) + a * at_a - b * at_b
    means, variances = means + jnp.sqrt(variances) * first, variances * (second - first**2)
    return _pooled(mixture.weights, means, jnp.maximum(variances, 0))


def _pooled(weights: Array, means: Array, variances: Array) -> tuple[Array, Array]:
    mean = (weights * means).sum(axis=-1)
    return mean, (weights * (variances + (means - mean[..., None]) ** 2)).sum(axis=-1)


def choose_components(key: Array, weights: Array, count: int) -> Array:
    """Draw component numbers, (count, ..., 1), for weights (..., K)."""
    level = jax.random.uniform(key, (count, *weights.shape[:-1], 1), weights.dtype)
    return (level > jnp.cumsum(weights, axis=-1)[None, ..., :-1]).sum(axis=-1, keepdims=True)


@functools.partial(jax.jit, static_argnames="count")
def _sample(mixture: Mixture, key: Array, count: int) -> Array:
    choice_key, normal_key = jax.random.split(key)
    chosen = choose_components(choice_key, mixture.weights, count)
    mean, variance = (
        jnp.take_along_axis(part[None], chosen, axis=-1)[..., 0]
        for part in (mixture.component_means, mixture.component_variances)
    )
    draws = mean + jnp.sqrt(variance) * jax.random.normal(normal_key, mean.shape, mean.dtype)
    lower, upper, scale = jax.tree.map(lambda a: a[None] if np.ndim(a) else a, mixture._shared())
    return jnp.clip(_value(scale, draws), lower, upper)
