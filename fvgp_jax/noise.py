"""Learned noise: functions `noise(x, params) -> (N,)` that give variances at the raw inputs."""

from fvgp_jax.parameters import Defaults, Hints, Parameter, Params, with_defaults
from fvgp_jax.tracing import Array, namespace


def _constant_defaults(hints: Hints) -> Defaults:
    variance = hints.spread(hints.y) ** 2
    return {"noise_variance": Parameter.positive(0.1 * variance, 1e-10 * variance, 1e3 * variance)}


@with_defaults(_constant_defaults)
def constant(x: Array, params: Params) -> Array:
    """`params["noise_variance"]` everywhere. Maps (N, D) to (N,)."""
    return params["noise_variance"] + namespace(x).zeros(len(x), x.dtype)
