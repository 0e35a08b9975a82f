"""One GP per field turns its pseudo-observations into a smooth function of x.

field = centre + scale spread^power g(x), where g follows the user's model, whose learned noise is
what one station has of its own. For a component's mean, `spread` is that component's relative
standard deviation: means tend to vary more where components are wide. Other fields have none.
"""

from contextlib import AbstractContextManager
from dataclasses import field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_traced, namespace
from fvgp_jax._base.blocks import map_blocks
from fvgp_jax._base.devices import Devices, shard_rows
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax._base.threads import imported, in_background
from fvgp_jax._base.tuning import CACHED_ENTRIES, FIELDS_TOGETHER_UP_TO
from fvgp_jax.data.data import Data
from fvgp_jax.data.schema import Schema
from fvgp_jax.inference.likelihood import log_likelihood_of
from fvgp_jax.inference.posterior import state_of
from fvgp_jax.mixture.components import Channels
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior
from fvgp_jax.optimize.space import Space
from fvgp_jax.parameters.trees import Params
from fvgp_jax.solvers import solver_of

_PRIOR_PRECISION = 0.1  # a weak pull to the start, for the GPs of components that fade away
_POWER_UNIT = 0.3  # of the power, in a learner's point, whose steps are all of like size
_OWN_BOX = np.array([[0, -30], [4, 30]])  # of those two entries: a power up to 1.2, any shift
_MOST_VARIANCE = 9  # of a standardised field; more comes from stations that barely see a component
_MOST_LEFT_OUT = 100  # a variance that stands for "unknown", and stays finite
# Adam with a short memory, since each round of EM changes the data that the last gradient was for.
_ADAM = {"b1": 0.5, "b2": 0.8, "eps": 1e-2}


class Observed(NamedTuple):
    """What the M-step says of one field, all (N,)."""

    values: Array
    noise: Array
    log_spread: Array


class Learner(NamedTuple):
    """A point of the `Space` followed by the power and a shift of the centre; Adam's state."""

    point: Array
    momentum: Array
    second_moment: Array


class Smoothed(NamedTuple):
    """A field at the stations, and what the other stations alone predict at each; all (N,)."""

    value: Array
    variance: Array
    left_out_value: Array
    left_out_variance: Array


class Field(NamedTuple):
    """A trained field: the GP's parameters and data, and the map from g to the field."""

    params: Params
    centre: Array
    scale: Array
    power: Array
    y: Array  # what g was conditioned on, (N,), and its known noise
    noise_variance: Array


@pytree
class Smoother:
    """The GP model that all fields share, the space of its parameters, and the stations' x."""

    model: Model = field(metadata=STATIC)
    devices: Devices = field(metadata=STATIC)
    space: Space
    layout: Data

    def learners(self, components: int, channels: int) -> Learner:
        """Untrained learners, (K, C, ...)."""
        shape = (components, channels, self.space.lower.shape[-1] + 2)
        return Learner(*np.zeros((3, *shape), self.layout.x.dtype))

    def smooth(
        self, learners: Learner, observed: Observed, rate: Array, age: Array
    ) -> tuple[Learner, Smoothed]:
        """Smooth every field, (K, C, N), and move its GP's parameters by one step."""
        return self._each_field(_smooth, (learners, observed), rate, age)

    def trained(self, learners: Learner, observed: Observed) -> Field:
        """Every field's parameters and data, with leading axes (K, C)."""
        return self._each_field(_trained, (learners.point, observed))

    def compiling(self) -> AbstractContextManager[None]:
        """Compile `smooth` and `trained` on other cores, while the block makes the start."""
        imported("optax")
        ones = np.ones((1, 1, len(self.layout.y)), self.layout.y.dtype)
        arguments = self.learners(1, 1), Observed(ones, ones, ones)
        schedule = np.ones((), ones.dtype), np.zeros((), np.int32)
        calls = partial(self.smooth, *arguments, *schedule), partial(self.trained, *arguments)
        # On large data the calls themselves cost more time and memory than their compilation.
        return in_background(*calls if ones.size <= FIELDS_TOGETHER_UP_TO else ())

    def _each_field(self, function: Any, fields: PyTree, *shared: Array) -> Any:
        # The fields go through vmap in blocks that fit the cache and serve every K.
        size = len(self.layout.y)
        block = 1 if size > FIELDS_TOGETHER_UP_TO else 3 * min(max(CACHED_ENTRIES // size**2, 1), 4)
        shape = fields[1].values.shape[:2]
        flat = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), fields)
        traced = is_traced(self, fields)
        work = partial(_each_of_block, function, self, shared=shared)
        done = map_blocks(work, flat, block * len(self.devices or [None]), traced=traced)
        return jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), done)

    def standardise(self, observed: Observed) -> tuple[Array, Array]:
        """A centre and a scale that bring a field to the size that the `Space` was made for."""
        values, noise, valid = observed.values, observed.noise, self.layout.valid
        weights = valid / (noise + 1) / jnp.sum(valid / (noise + 1))
        centre = weights @ values
        variance = weights @ (values - centre) ** 2 + 1 / jnp.sum(valid / noise)
        return centre, jnp.sqrt(jnp.minimum(variance, _MOST_VARIANCE) + 1e-12)

    def problem(
        self, point: Array, observed: Observed, centre: Array, scale: Array
    ) -> tuple[Field, Data, Array]:
        """The regression problem for g: its description, its data, and each station's scale."""
        centre, power = centre + scale * point[-1], _POWER_UNIT * point[-2]
        local = scale * jnp.exp(power * observed.log_spread)
        y, noise = (observed.values - centre) / local, observed.noise / local**2
        about = Field(self.space.params(point[:-2]), centre, scale, power, y, noise)
        return about, self.layout.unchecked(y=y, noise_variance=noise), local


@jit(static_argnums=0)
def factorized(model: Model, gps: Field, x: Array, valid: Array) -> Any:
    """The solver's state for each of the fields, with their leading axes (K, C)."""

    def one(gp: Field) -> Any:
        data = Data.tree_unflatten(Schema(), (x, gp.y, gp.noise_variance, valid))
        return state_of(Prior(model, gp.params), data)

    return map_fields(one, gps, gps.centre.shape)


def map_fields(function: Any, fields: PyTree, shape: tuple[int, ...]) -> Any:
    """Apply a function to each field in turn, for leading axes of this shape, (K, C)."""
    flat = jax.tree.map(lambda a: a.reshape(shape[0] * shape[1], *a.shape[2:]), fields)
    return jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), jax.lax.map(function, flat))


def log_spread(fields: Array, typical: Array) -> Array:
    """For the mean channels, the log of their component's relative width; 0 for the others.

    `fields` is (..., K, C) and `typical`, (K, P), the average log variance over the stations.
    """
    channels = Channels.of(fields)
    zero = Channels.of(namespace(fields).zeros_like(fields))
    return zero._replace(mean=(channels.log_variance - typical[None]) / 2).joined()


@jit(static_argnums=0)
def _each_of_block(function: Any, smoother: Smoother, rows: PyTree, shared: PyTree) -> Any:
    def on_device(rows: PyTree, smoother: Smoother, shared: PyTree) -> Any:
        return jax.vmap(lambda row: function(smoother, *row, *shared))(rows)

    return shard_rows(on_device, smoother.devices, rows, smoother, shared)


def _smooth(
    smoother: Smoother, learner: Learner, observed: Observed, rate: Array, age: Array
) -> tuple[Learner, Smoothed]:
    optax = imported("optax")
    model, valid, (values, noise, _) = smoother.model, smoother.layout.valid, observed
    standard = smoother.standardise(observed)

    def log_density(point: Array, values: Array, noise: Array) -> Array:
        about, data, local = smoother.problem(
            point, observed._replace(values=values, noise=noise), *standard
        )
        value = log_likelihood_of(Prior(model, about.params), data)
        return value - jnp.sum(jnp.log(local), where=valid) - _PRIOR_PRECISION * point @ point / 2

    # The same gradient holds the posterior. With r the residual, the slope in the values is -C⁻¹r,
    # and for an exact solver that in the noise is ((C⁻¹r)² - diag C⁻¹) / 2.
    slope, d_values, d_noise = jax.grad(log_density, (0, 1, 2))(learner.point, values, noise)
    precision = d_values**2 - 2 * d_noise
    if not solver_of(model).exact:
        about, data, local = smoother.problem(learner.point, observed, *standard)
        prior = Prior(model, about.params)
        precision = state_of(prior, data).factor.inverse_diagonal(prior) / local**2
    precision = jnp.maximum(precision, 1e-30)
    smoothed = Smoothed(
        values + noise * d_values,
        noise * jnp.clip(1 - noise * precision, 0, 1),
        values + d_values / precision,
        jnp.clip(1 / precision - noise, 0, _MOST_LEFT_OUT),
    )
    adam = optax.ScaleByAdamState(jnp.int32(age), learner.momentum, learner.second_moment)
    step, adam = optax.scale_by_adam(**_ADAM).update(slope, adam)
    own = _OWN_BOX.astype(slope.dtype)
    lower, upper = jnp.r_[smoother.space.lower, own[0]], jnp.r_[smoother.space.upper, own[1]]
    point = jnp.clip(learner.point + (rate * step).astype(step.dtype), lower, upper)
    return Learner(point, adam.mu, adam.nu), smoothed


def _trained(smoother: Smoother, point: Array, observed: Observed) -> Field:
    return smoother.problem(point, observed, *smoother.standardise(observed))[0]
