"""What a solver provides. It factorises C = K + diag(d), and knows nothing of y."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, namespace
from fvgp_jax._base.limits import MAX_MEMORY, points_for
from fvgp_jax.model.prior import Prior
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.parameters.varied import Varied
from fvgp_jax.solvers.smoothing import Smoother


class Sites(NamedTuple):
    """The points of K, (N, F), and the noise d, (N,). Where d is infinite, nothing was observed."""

    points: Array
    noise: Array

    @property
    def valid(self) -> Array:
        return self.noise != math.inf

    @property
    def finite_noise(self) -> Array:
        return namespace(self.noise).where(self.valid, self.noise, 0)


# From a prior and any rows, such as those of a `Data`, to their sites and their residual, (N,).
type SystemOf = Callable[[Prior, PyTree], tuple[Sites, Array]]


class Sensitivity(NamedTuple):
    """How a Gaussian depends on Q parameters, through D = ∂mean and S = ∂C w, with w = C⁻¹ r.

    As in `Prior.cross_and_slopes`, each parameter counts in units of its own size.

    Attributes:
        trend: D, (N, Q).
        mean_information: Dᵀ C⁻¹ D, (Q, Q).
        covariance_information: The average information ½ Sᵀ C⁻¹ S, or one of the same mean, (Q, Q).
        score, stretch: wᵀ D and wᵀ S, (Q,).
        kept: What the factor's `moments_and_slopes` needs: (N, ...), if the factor can be padded.
    """

    trend: Array
    mean_information: Array
    covariance_information: Array
    score: Array
    stretch: Array
    kept: PyTree


class Movable(NamedTuple):
    """Inputs of a solver's own, which a fit may learn beside the params.

    Attributes:
        start: The inputs, (M, D).
        spacing: How far each entry is from those of its neighbours, (M, D).
        rows: The numbers of rows that suffice to learn them.
        steps: The most evaluations to spend on them.
    """

    start: Array
    spacing: Array
    rows: Array
    steps: int


class Plan(Protocol):
    """A pytree with what a solver works out on the host, such as an order or neighbours."""

    def padded(self, size: int) -> Self:
        """The plan for the same data, followed by masked rows up to `size`."""


class Factor(abc.ABC):
    """A pytree that stands for C. Vectors are (N,), and are 0 where nothing was observed.

    Methods are given the prior that it was made with, and the points `new`, (M, F).

    Attributes:
        usable: Whether C was seen to be positive definite.
        variance: The diagonal of K.
        simulates: Whether it has `simulate`.
        has_centres: Whether it has `centres` though it is approximate.
    """

    sites: Sites
    usable: Array
    variance: Array
    simulates: ClassVar[bool] = False
    has_centres: ClassVar[bool] = False

    @abc.abstractmethod
    def solve(self, prior: Prior, vector: Array) -> Array:
        """C⁻¹ vector."""

    @abc.abstractmethod
    def log_det(self, prior: Prior) -> Array:
        """log det C."""

    @abc.abstractmethod
    def inverse_diagonal(self, prior: Prior) -> Array:
        """The diagonal of C⁻¹."""

    @abc.abstractmethod
    def absorb(self, residual: Array) -> tuple[PyTree, Array | None]:
        """The `weights` through which a residual enters `moments`; its log density, if at hand."""

    def solved_residual(self, prior: Prior, weights: PyTree) -> Array:
        """C⁻¹ residual, from its `weights`. By default those are the residual itself."""
        return self.solve(prior, weights)

    def centres(self, x: Array) -> Array:
        """From the sites' inputs, those whose kernels add up to the posterior mean, (C, D)."""
        return x

    def centre_weights(self, prior: Prior, weights: PyTree) -> Array:
        """The weights of those kernels, (C,)."""
        return self.solved_residual(prior, weights)

    def correction(self, prior: Prior, at_centres: Array, errors: Array) -> Array:
        """The same for a draw of the data: a function with these values, plus errors, (N,)."""
        return self.solve(prior, at_centres + errors)

    def as_term(self, prior: Prior, term: Prior | None) -> Any:
        """What `moments` takes for the prior of one term, or for all: None, or what has a `mean`.

        Arrays let the function and all its terms share compiled code.
        """
        return term

    @abc.abstractmethod
    def moments(
        self, prior: Prior, weights: PyTree, new: Array, term: Prior | None = None
    ) -> tuple[Array, Array]:
        """The posterior mean less the prior's, and the variance: of the function, or one term."""

    @abc.abstractmethod
    def sensitivity(self, prior: Prior, varied: Varied, x: Array, weights: PyTree) -> Sensitivity:
        """For the inputs x, (N, D), of the sites. It may need the plan."""

    def solved_slopes(self, kept: Any) -> Array:
        """The `centre_weights` of [D, S], (C, 2 Q), from what `sensitivity` kept."""
        return kept

    @abc.abstractmethod
    def moments_and_slopes(
        self,
        prior: Prior,
        varied: Varied,
        x: Array,
        weights: PyTree,
        kept: Any,
        new: Array,
        term: Prior | None = None,
    ) -> tuple[Array, Array, Array]:
        """`moments` at the inputs `new`, (M, D); and the slope of the posterior mean in the varied
        parameters, (M, 2 Q): as they move the prior mean, and as they move the covariance.
        """

    def shift(self, prior: Prior, weights: PyTree, new: Array) -> Array:
        """The first of `moments` alone."""
        return self.moments(prior, weights, new)[0]

    @abc.abstractmethod
    def covariance(self, prior: Prior, new: Array) -> Array:
        """The posterior covariance, (M, M)."""

    def simulate(self, prior: Prior, weights: Any, new: Array, white: Array, key: Array) -> Array:
        """Joint draws less the prior mean, (M, S), from as many standard normal values.

        For a factor that needs no `covariance` for them. The key is for any further values.
        """
        raise NotImplementedError

    @abc.abstractmethod
    def colour(self, white: Array) -> Array:
        """Standard normal values, turned into a draw from N(0, C)."""

    def caveat(self) -> str | None:
        """In an eager call: a warning, if the solver's settings are too coarse for this prior."""
        return None

    def padded(self, size: int) -> Self:
        """An equal factor; if it can be, with masked rows up to `size`."""
        return self

    def extend(self, prior: Prior, sites: Sites, start: Array, count: int) -> Self | None:
        """The factor of all `sites`, of which `count` from `start` on were `padded` rows here.

        None if it has no quicker way to that than a new factorisation.
        """
        return None

    def for_predictions(self, count: float) -> Self:
        """An equal factor that may spend memory to predict at so many points sooner."""
        return self


class Solver(abc.ABC):
    """A frozen dataclass. Its methods that take a `Prior` and return arrays are traced.

    Attributes:
        exact: Whether its factor is that of C itself, and no approximation.
        eager: Whether those methods also take a `Tiled` prior and NumPy arrays.
        takes_sites: Whether it stays accurate for the large noise of a likelihood's Gaussian sites.
        takes_slopes: Whether its points may be readings of slopes.
        devices: Those that it shards the likelihood over, or None.
    """

    exact: ClassVar[bool]
    eager: ClassVar[bool] = False
    takes_sites: ClassVar[bool] = True
    takes_slopes: ClassVar[bool] = False
    devices: Sequence[Any] | None = None

    @property
    def max_memory(self) -> float:
        """The bytes that one call may need."""
        return MAX_MEMORY

    @abc.abstractmethod
    def memory(self, size: int) -> tuple[float, float]:
        """For so many points, the bytes that a compiled gradient needs, and that a factor keeps."""

    @abc.abstractmethod
    def check(self, size: int, plan: Any, *, eager: bool) -> None:
        """Refuse so many points, or a plan that is not for this solver."""

    def check_joint(self, size: int, advice: str) -> None:
        """Refuse a covariance matrix of so many points, with advice on what to do in its place."""
        if size > (most := points_for(self.max_memory) - 1):
            raise ValueError(
                f"This needs the covariance matrix of {size:,} points ({8e-9 * size**2:,.1f} GB), "
                f"and the limit is {most:,} points. {advice} If you have several times that "
                f"memory, use solver=Exact(max_points={size})."
            )

    def plan(self, prior: Prior, x: Array, valid: Array) -> Plan | None:
        """The host's work for inputs x, (N, D). `moments` must do without it."""
        return None

    def settled(self, prior: Prior, x: Array, valid: Array, known: Array) -> Plan | None:
        """If there is one, a plan that is better near this prior, but wrong far from it.

        `known` is the data's own noise, (N,).
        """
        return None

    def continued(self, prior: Prior, plan: Any, *rows: Array) -> Plan | None:
        """For more rows, given as to `settled`: what a fit's plan has gained, if it still holds."""
        return None

    def predicts_with_plan(self, model: Any, width: int) -> bool:
        """Whether, for inputs of so many columns, a plan may make `moments` better."""
        return False

    def plan_key(self, prior: Prior, x: Array, valid: Array) -> Any:
        """A quick array that tells, through `alike`, if the plan of one prior serves another."""
        return None

    def alike(self, key: Any, other: Any) -> bool:
        """Whether two results of `plan_key` are so close that one plan serves both."""
        return np.array_equal(key, other)

    def thinned(self, plan: Any, x: Array) -> tuple[Plan, int] | None:
        """For a first search: a cheap plan for about 1 / n of the likelihood, and n. Else None."""
        return None

    def movable(
        self, prior: Prior, plan: Any, x: Array, sites: Sites, gain: float
    ) -> Movable | None:
        """The plan's inputs, if moving them might gain so many nats a row. Else None."""
        return None

    def plan_with(self, inputs: Array, size: int) -> Plan | None:
        """The plan for so many rows with `movable` inputs, if they are this solver's. Else None."""
        return None

    def shared_out(self, plan: Any, most: int) -> list[Any]:
        """Up to so many plans of one shape, for `log_density` alone. Its value is their mean."""
        return [plan]

    def finer(self, size: int) -> Solver | None:
        """For so many points, a closer approximation to check this one against, if there is any."""
        return None

    def coarser(self, size: int) -> Solver | None:
        """For so many points that each say little, a cheaper solver for a first search, if any."""
        return None

    def resolves(self, prior: Prior, plan: Any, x: Array, valid: Array) -> bool:
        """Whether it can hold detail as fine as this prior's: else no retry starts from there."""
        return True

    @abc.abstractmethod
    def factor(self, prior: Prior, plan: Any, sites: Sites) -> Factor:
        """The factor of C."""

    @abc.abstractmethod
    def log_density(self, prior: Prior, plan: Any, rows: PyTree, system_of: SystemOf) -> Array:
        """log N(residual; 0, C), with a closed-form derivative; -inf and a zero one on failure.

        It may form the system of a few rows at a time, so that a gradient keeps nothing per row.
        """

    def smoother(self, prior: Tiled, plan: Any, sites: Sites) -> Smoother:
        """If `eager`: for many Gaussians with more noise than the sites, and other residuals."""
        raise NotImplementedError

    def log_density_and_gradient(
        self, prior: Tiled, plan: Any, sites: Sites, residual: Array
    ) -> tuple[Any, ...]:
        """If `eager`: the same, and its gradient in the flattened params, sites and residual.

        For a `plan_with` inputs, the gradient in those follows.
        """
        raise NotImplementedError
