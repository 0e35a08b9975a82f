"""Kernels that repeat. Each maps inputs (N1, D) and (N2, D) to (N1, N2)."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.pytrees import stack_trees
from fvgp_jax.kernels import profiles
from fvgp_jax.kernels.base import formula
from fvgp_jax.kernels.distance import squared_distance
from fvgp_jax.kernels.markov import Cycle, Part, gaussian, number
from fvgp_jax.kernels.periodogram import OtherPeriods, Sampling
from fvgp_jax.kernels.random_features import fourier_features
from fvgp_jax.kernels.stationary import lengthscale_default, variance_default
from fvgp_jax.parameters.columns import Unit, per_column
from fvgp_jax.parameters.hints import Defaults, Hints
from fvgp_jax.parameters.ranges import Bounds, Hyperprior, Parameter
from fvgp_jax.parameters.trees import Params

__all__ = ["periodic", "quasi_periodic"]

_PHASE_STEP = 0.25  # cycles: a change of period that shifts the phase this far over the data
_LONGEST = 10  # spans of the data, over which a cycle is only a bend
_SMOOTHNESS_RANGE = 1e-2, 1e3  # of the unitless lengthscale: from spikes to a constant
# Its prior is firm, since a cycle of spikes can join up any noise at some period.
_SMOOTH_CENTRE, _SMOOTH_SCALE, _SMOOTH_TAIL = 2.0, 0.7, 30.0
_NODES = 512  # on half a cycle: they resolve the shortest lengthscale of that range


def period_default(hints: Hints) -> Parameter:
    """The period of the strongest cycle in each column, with the steps of a lasting phase."""
    xp, x = hints.xp, hints.x
    bounds = hints.bounds.get("period", Bounds(0.0, np.inf))
    low, high = (per_column(end, x, "The bound on period")[0] for end in (bounds.low, bounds.high))
    columns = [Sampling.of(x[:, d], hints.series, low[d], high[d]) for d in range(x.shape[1])]
    period, span, shortest = stack_trees(
        [
            (column.strongest(hints.y, hints.rank), column.span, column.shortest)
            for column in columns
        ]
    )
    period = xp.clip(period, low, high)
    step = _PHASE_STEP * period * xp.minimum(period / span, 1)
    ends = xp.minimum(shortest, period), _LONGEST * xp.maximum(span, period)
    return Parameter(period, *ends, step, True, seek=OtherPeriods(columns, hints.y))


def _periodic_defaults(hints: Hints) -> Defaults:
    smoothness = hints.xp.ones_like(hints.x[0]) * hints.x.shape[1] ** 0.5
    prior = Hyperprior(_SMOOTH_CENTRE * smoothness, _SMOOTH_SCALE, _SMOOTH_TAIL, pooled=True)
    return {
        "variance": variance_default(hints),
        "lengthscale": Parameter.positive(smoothness, *_SMOOTHNESS_RANGE, prior),
        "period": period_default(hints),
    }


def _periodic_features(key: Array, params: Params, x: Array, count: int) -> Array:
    return fourier_features(key, params["variance"], _on_circles(x, params), count)


def _harmonic_weights(params: Params, harmonics: int) -> Array:
    """The Fourier series of the kernel, by the midpoint rule over half a cycle."""
    lengthscale = number(params["lengthscale"])
    nodes = max(_NODES, 2 * harmonics)
    angle, turns = np.pi * (np.arange(nodes) + 0.5) / nodes, np.arange(1, harmonics + 1)
    cosines = 2 * np.cos(np.outer(turns, angle))
    rule = np.vstack([np.ones(nodes), cosines, cosines]) / nodes
    rule, chord = (a.astype(lengthscale.dtype) for a in (rule, 2 * np.sin(angle / 2)))
    return jnp.maximum(rule @ profiles.gaussian((chord / lengthscale) ** 2), 0)


def _harmonics(params: Params, times: Array, harmonics: int) -> Array:
    angle = times * (2 * np.pi / number(params["period"]))
    return jnp.concatenate([jnp.ones_like(angle)[None], *_waves(harmonics, angle)])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _waves(count: int, angle: Array) -> tuple[Array, Array]:
    """cos(j angle) and sin(j angle) from j = 1 on: by the addition theorem, which is the faster."""

    def turned(wave: tuple[Array, Array], _: None) -> tuple[Any, Any]:
        return (wave[0] * cos - wave[1] * sin, wave[1] * cos + wave[0] * sin), wave

    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return jax.lax.scan(turned, (cos, sin), length=count)[1]


@_waves.defjvp
def _turning(count: int, primals: Any, tangents: Any) -> Any:
    cos, sin = _waves(count, *primals)
    speed = (jax.lax.broadcasted_iota(cos.dtype, cos.shape, 0) + 1) * tangents[0][None]
    return (cos, sin), (-speed * sin, speed * cos)


_CYCLE = Cycle(_harmonic_weights, _harmonics)


@formula(
    _periodic_defaults,
    _periodic_features,
    Part(cycle=_CYCLE),
    lengthscale=Unit.PER_COLUMN,
    period=Unit.LENGTH,
)
def periodic(x1: Array, x2: Array, params: Params) -> Array:
    """variance exp(-2 Σ_d sin²(π (x1_d - x2_d) / period_d) / lengthscale_d²), (N1, N2).

    `period` is a number or (D,), in the units of x. `lengthscale` is a number or (D,), without
    units: below 1, a cycle has finer structure than a sine. Summing over columns, and not
    taking the sine of the Euclidean distance, makes it a covariance in any dimension.
    """
    origin = jax.lax.stop_gradient(x2[:1])  # keeps the angles small for inputs with an offset
    chord = squared_distance(_on_circles(x1 - origin, params), _on_circles(x2 - origin, params))
    return params["variance"] * profiles.gaussian(chord)


def _on_circles(x: Array, params: Params) -> Array:
    """Each column wrapped on a circle of radius 1 / lengthscale: (N, D) to (N, 2 D)."""
    angle = 2 * jnp.pi * x / per_column(params["period"], x, "period")
    radius = 1 / per_column(params["lengthscale"], x, "lengthscale")
    return jnp.hstack([radius * jnp.cos(angle), radius * jnp.sin(angle)])


def _quasi_periodic_defaults(hints: Hints) -> Defaults:
    return _periodic_defaults(hints) | {"decay": lengthscale_default(hints)}


def _quasi_periodic_features(key: Array, params: Params, x: Array, count: int) -> Array:
    z = jnp.hstack([_on_circles(x, params), x / per_column(params["decay"], x, "decay")])
    return fourier_features(key, params["variance"], z, count)


@formula(
    _quasi_periodic_defaults,
    _quasi_periodic_features,
    Part(gaussian("decay"), _CYCLE),
    **periodic.parameter_units,
    decay=Unit.LENGTH,
)
def quasi_periodic(x1: Array, x2: Array, params: Params) -> Array:
    """`periodic` times exp(-|(x1 - x2) / decay|² / 2), (N1, N2): a cycle whose shape drifts.

    `decay` is a number or (D,), in the units of x.
    """
    drift = profiles.gaussian(squared_distance(x1, x2, params["decay"]))
    return periodic(x1, x2, params) * drift
