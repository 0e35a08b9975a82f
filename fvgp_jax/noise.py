"""Learned noise: functions `noise(x, params) -> (N,)` that give variances at the raw inputs."""

from dataclasses import dataclass

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax.parameters.columns import of_output
from fvgp_jax.parameters.hints import Defaults, Hints, with_defaults
from fvgp_jax.parameters.ranges import Hyperprior, Parameter
from fvgp_jax.parameters.trees import Params

# As multiples of the values' variance. The start leaves most of them to the kernel; the range runs
# from data without noise, as near as a factorisation allows, to data that is all noise.
_START, _LOW, _HIGH = 0.1, 1e-10, 1e3
# The prior's centre, scale and tail. It keeps a few points from passing for free of noise, and its
# heavy tail lets many points do so.
_CENTRE, _SCALE, _TAIL = 0.135, 1.1, 0.8


def noise_default(hints: Hints) -> Parameter:
    """A noise variance on the scale of the values."""
    variance = hints.spread(hints.y) ** 2
    prior = Hyperprior(_CENTRE * variance, _SCALE, _TAIL)
    return Parameter.positive(_START * variance, _LOW * variance, _HIGH * variance, prior)


@with_defaults(lambda hints: {"noise_variance": noise_default(hints)})
def constant(x: Array, params: Params) -> Array:
    """`params["noise_variance"]` everywhere. Maps (N, D) to (N,)."""
    return params["noise_variance"] + namespace(x).zeros(len(x), x.dtype)


@dataclass(frozen=True)
class PerOutput:
    """`params["noise_variance"]`, (outputs,), picked by the last column of x. (N, D) to (N,)."""

    outputs: int

    def __call__(self, x: Array, params: Params) -> Array:
        return of_output(params["noise_variance"], x)

    def defaults(self, hints: Hints) -> Defaults:
        return {"noise_variance": hints.per_output(self.outputs, noise_default)}
