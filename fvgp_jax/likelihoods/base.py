"""What the library asks of a likelihood, with the answers for a function that cannot say."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array, on_host
from fvgp_jax._base.precision import jit
from fvgp_jax._base.snapshots import Snapshot
from fvgp_jax.data.data import SIZES
from fvgp_jax.likelihoods import quadrature
from fvgp_jax.parameters.hints import Defaults, Hints, defaults_of
from fvgp_jax.parameters.trees import Params

type LogProb = Callable[..., Array]  # of y, f and params, and perhaps `trials=` or `exposure=`

_WIDEST = 1e4  # of a peak, if log p is flat at the best guess


class Peak(NamedTuple):
    """About where p(y | f) peaks or bends as a function of f, and over what distance."""

    centre: Array
    width: Array


class Likelihood:
    """log p(y | f, params). Its methods take single numbers, unless they say otherwise.

    Attributes:
        size: The field of `Data` that it reads, if any. Where there is none, the size is 1.
        log_concave: Whether log p is known to be concave in f.
        sharp: Whether it may bend within a row's standard deviation though the rows are many.
    """

    name: str
    size: str | None = None
    log_concave: ClassVar[bool] = False
    sharp: ClassVar[bool] = True

    def log_shape(self, y: Array, f: Array, size: Array, params: Params) -> Array:
        """log p, less `log_constant`."""
        raise NotImplementedError

    def log_constant(self, y: Array, size: Array, params: Params) -> Array | float:
        """Terms without f. Inside an integral, gamma functions would take seconds to compile."""
        return 0.0

    def log_prob(self, y: Array, f: Array, size: Array, params: Params) -> Array:
        return self.log_constant(y, size, params) + self.log_shape(y, f, size, params)

    def own(self, params: Params) -> Params:
        """The part of the params that it may read. Compiled code for it then serves any kernel."""
        return params

    def defaults(self, hints: Hints) -> Defaults:
        """Those of its own parameters. The hints' values are what the mean leaves of `latent`."""
        return {}

    def latent(self, hints: Hints, size: Array, params: Params) -> Array:
        """A rough f for each of the hints' values, (N,), from which the other pieces take scale."""
        raise NotImplementedError

    def peak(self, y: Array, size: Array, params: Params) -> Peak:
        raise NotImplementedError

    def impossible(self, y: Array, size: Array) -> dict[str, Array]:
        """Elementwise: for each rule that values must keep, which of them break it."""
        return {}

    def expected(
        self, y: Array, mean: Array, variance: Array, size: Array, params: Params
    ) -> Array:
        """The mean of `log_shape` over a normal f, as far as more variance does not raise it."""
        rule = quadrature.expected if self.log_concave else quadrature.expected_without_gain
        return rule(lambda f: self.log_shape(y, f, size, params), mean, variance)

    def log_marginal(self, y: Array, mean: Array, std: Array, size: Array, params: Params) -> Array:
        """log p(y), for a normal f."""
        shape, peak = (
            partial(self.log_shape, y, size=size, params=params),
            self.peak(y, size, params),
        )
        return self.log_constant(y, size, params) + quadrature.log_mean(shape, mean, std, *peak)


@dataclass(frozen=True)
class _Function(Likelihood):
    """What can be said of a user's function. One with a keyword `trials` or `exposure` gets it."""

    function: LogProb

    def __post_init__(self) -> None:
        function = self.function.function if type(self.function) is Snapshot else self.function
        size = next(
            (name for name in SIZES if name in inspect.signature(function).parameters), None
        )
        vars(self).update(size=size, name=getattr(function, "__name__", "this likelihood"))

    def log_shape(self, y: Array, f: Array, size: Array, params: Params) -> Array:
        try:
            value = self.function(y, f, params, **{self.size: size} if self.size else {})
        except KeyError as missing:
            raise ValueError(
                f"The model's likelihood reads {missing}, which params does not have. Add it to "
                "params."
            ) from missing
        except jax.errors.JAXTypeError as error:
            error.add_note(
                "The model's likelihood is compiled, so it must be written in jax.numpy."
            )
            raise
        if jnp.size(value) != 1:
            raise ValueError(
                f"likelihood returned shape {jnp.shape(value)} for one y and one f. It must return "
                "one number."
            )
        return jnp.reshape(value, ()).astype(f.dtype)

    def defaults(self, hints: Hints) -> Defaults:
        return defaults_of(self.function, hints)

    def latent(self, hints: Hints, size: Array, params: Params) -> Array:
        return on_host(_centres(self, hints.y, size, params))

    def peak(self, y: Array, size: Array, params: Params) -> Peak:
        """The link is unknown, so the centre is the likeliest f under any of the usual ones."""
        rate, log = (y + 0.5) / size, jnp.log(jnp.abs(y))
        links = y, rate, jnp.log(rate), log, 2 * log, jax.scipy.special.logit(y), 2.0, -2.0
        guesses = jnp.array(links, y.dtype)

        def at(f: Array) -> Array:
            return self.log_prob(y, f, size, params)

        values = jax.vmap(at)(guesses)
        centre = guesses[jnp.where(jnp.isfinite(values + guesses), values, -jnp.inf).argmax()]
        slope, curvature = jax.value_and_grad(jax.grad(at))(centre)
        precision = jnp.abs(curvature) + slope**2
        return Peak(centre, jnp.where(precision > 0, precision**-0.5, _WIDEST))


@jit(static_argnums=0)
def _centres(likelihood: Likelihood, y: Array, size: Array, params: Params) -> Array:
    return jax.vmap(likelihood.peak, (0, 0, None))(y, size, params).centre


def as_likelihood(likelihood: Any) -> Likelihood:
    """Any likelihood as one that can be asked about itself."""
    return likelihood if isinstance(likelihood, Likelihood) else _Function(likelihood)


def require_sizes(likelihood: LogProb | None, given: Collection[str], where: str) -> None:
    """Refuse `trials` or `exposure` that the likelihood would not read, and missing `trials`."""
    own = None if likelihood is None else as_likelihood(likelihood)
    for name in set(given) - {own and own.size}:
        readers = "binomial" if name == "trials" else "poisson, negative_binomial"
        raise ValueError(
            f"{where} has {name}, which {own.name if own else 'a model without a likelihood'} does "
            f"not read. It is for {readers} and a function of your own with that keyword."
        )
    if own and own.size == "trials" and not given:
        raise ValueError(f"{own.name} needs the number of trials. Pass trials= to {where}.")
