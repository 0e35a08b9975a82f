"""State-space forms: a kernel of one input as a sum of `Term`s, each with a state of fixed size.

A term is k(s, t) = Σ_j w_j φ_j(s) φ_j(t) A(|s - t|)₀₀. A(τ) = exp(F τ) is the transition of a
stationary Markov process whose state has the covariance I, and whose first entry is observed. A
periodic term has harmonics φ with weights w; any other has φ = 1 and w = its variance.

Transitions are given as A - I. For close points, I - A Aᵀ would otherwise lose all its digits.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax.parameters.trees import Params

# A(τ) - I = Σ coefficient(τ) matrix, with coefficients in the shape of τ and matrices (b, b).
type Change = list[tuple[Array, Array]]
type Step = str | Callable[[Params], Params]

_LAST_DENOMINATOR = 21  # of tan x = x / (1 - x² / (3 - x² / (5 - ...))): exact up to x = π / 2


class NoStateSpace(ValueError):
    """A kernel, or its inputs, do not allow a state-space form."""


class Markov(NamedTuple):
    """A process with a state of `order` numbers, and its `change(params, τ)` for τ ≥ 0."""

    order: int
    change: Callable[[Params, Array], Change]


class Cycle(NamedTuple):
    """With J harmonics: `weights(params, J)`, (2 J + 1,), and `features(params, t, J)`: the
    constant, the cosines and the sines at times (...), as (2 J + 1, ...).
    """

    weights: Callable[[Params, int], Array]
    features: Callable[[Params, Array, int], Array]


class Part(NamedTuple):
    """The form of one built-in kernel. `path` leads to its parameters, among them a variance.

    A step of it is a key, or a function of the params so far.
    """

    markov: Markov | None = None
    cycle: Cycle | None = None
    path: tuple[Step, ...] = ()

    def read(self, params: Params) -> Params:
        for step in self.path:
            params = params[step] if isinstance(step, str) else step(params)
        return params


@dataclass(frozen=True)
class Term:
    """A product of parts, of the input column with this number. It holds no parameters."""

    parts: tuple[Part, ...]
    column: int

    def named(self, name: Step) -> Term:
        """The same term, for `params` that hold its own under this name, or give them to it."""
        return Term(tuple(p._replace(path=(name, *p.path)) for p in self.parts), self.column)

    def __mul__(self, other: Term) -> Term:
        return Term(self.parts + other.parts, self.column)

    @property
    def order(self) -> int:
        """b, the size of A. Without a Markov part it is 1, and A = 1."""
        return int(np.prod([part.markov.order for part in self.parts if part.markov]))

    @property
    def cycles(self) -> int:
        """How many of its parts are periodic. Without any, the form is exact."""
        return sum(part.cycle is not None for part in self.parts)

    @property
    def is_static(self) -> bool:
        """Whether its state never changes."""
        return all(part.markov is None for part in self.parts)

    def variance(self, params: Params) -> Array:
        """k(t, t) of the kernel itself, of which the `weights` may leave a little out."""
        return functools.reduce(
            jnp.multiply, (number(p.read(params)["variance"]) for p in self.parts)
        )

    def weights(self, params: Params, harmonics: int) -> Array:
        """w, (m,)."""
        each = (p.cycle.weights(p.read(params), harmonics) for p in self.parts if p.cycle)
        return functools.reduce(_outer, each, self.variance(params)[None])

    def features(self, params: Params, times: Array, harmonics: int) -> Array:
        """φ: (...) to (m, ...)."""
        one: Array = jnp.ones_like(times)[None]
        each = (p.cycle.features(p.read(params), times, harmonics) for p in self.parts if p.cycle)
        return functools.reduce(_outer, each, one)

    def at_origin(self, harmonics: int) -> Array:
        """φ(0), (m,): 1 for the constant and the cosines."""
        own = np.arange(2 * harmonics + 1) <= harmonics
        return np.array([all(each) for each in itertools.product(own, repeat=self.cycles)])

    def summands(self, params: Params, lag: Array) -> Change:
        """A(lag) - I."""
        each = [p.markov.change(p.read(params), lag) for p in self.parts if p.markov]
        return functools.reduce(_kronecker, each)

    def change(self, params: Params, lag: Array, entries: Any = ...) -> Array:
        """Those entries of A(lag) - I, followed by the axes of the lag: all are (b, b, ...)."""
        chosen = (
            (c, matrix[entries].astype(lag.dtype)) for c, matrix in self.summands(params, lag)
        )
        return functools.reduce(jnp.add, (_spread(matrix, c) for c, matrix in chosen))


def number(value: Any) -> Array:
    """A parameter of a kernel of one input, () or (1,), as ()."""
    return jnp.reshape(value, ())


def _spread(matrix: Array, coefficient: Array) -> Array:
    shape = np.shape(matrix)
    return jnp.reshape(matrix, shape + (1,) * coefficient.ndim) * coefficient[(None,) * len(shape)]


def _outer(first: Array, second: Array) -> Array:
    return (first[:, None] * second[None]).reshape(-1, *first.shape[1:])


def _kronecker(first: Change, second: Change) -> Change:
    """(I + Δ₁) ⊗ (I + Δ₂) - I, the transition of a product."""
    one, other = (
        (np.ones((), each[0][0].dtype), np.eye(len(each[0][1]))) for each in (first, second)
    )
    pairs = [(a, b) for a in (one, *first) for b in (other, *second)][1:]
    return [(c1 * c2, jnp.kron(m1, m2)) for (c1, m1), (c2, m2) in pairs]


def _drift(*rates: float) -> np.ndarray:
    """A chain of states, of which the noise drives the last. Any such F keeps the covariance I."""
    drift = np.diag(rates[:-1], 1) - np.diag(rates[:-1], -1)
    drift[-1, -1] = -rates[-1]
    return drift


def _matern(*rates: float) -> Markov:
    """All eigenvalues of F are -1, so exp(F u) = exp(-u) Σ (F + I)ᵏ uᵏ / k! has few terms."""
    order = len(rates)
    powers = [np.linalg.matrix_power(_drift(*rates) + np.eye(order), k) for k in range(order)]

    def change(params: Params, lag: Array) -> Change:
        u = lag * ((2 * order - 1) ** 0.5 / abs(number(params["lengthscale"])))
        coefficients = [jnp.expm1(-u)]
        term = 1 + coefficients[0]
        for k in range(1, order):
            coefficients.append(term := term * u / k)
        return list(zip(coefficients, powers, strict=True))

    return Markov(order, change)


MATERN12, MATERN32, MATERN52 = (
    _matern(1.0),
    _matern(1.0, 2.0),
    _matern(3**-0.5, (8 / 3) ** 0.5, 3.0),
)

# A least-squares fit of hᵀ exp(F r) h to exp(-r² / 2) and its slope: nowhere off by more than 3e-7.
# Six rates take half the time, but at little noise the likelihood is then off by several nats.
_GAUSSIAN_RATES = (
    *(1.144540353, 1.659119893, 2.118195204, 2.637484957),
    *(3.401530319, 4.947854094, 10.640771444, 18.159664526),
)
_GAUSSIAN_OBSERVED = 1.0, -0.046811473, 0.096388543, -0.004069077, 0.007877993, 0.0, 0.0, 0.0


def gaussian(length: str) -> Markov:
    """Nearly exp(-(τ / params[length])² / 2)."""
    basis = np.linalg.qr(np.array(_GAUSSIAN_OBSERVED)[:, None], "complete")[0]
    rates, vectors = np.linalg.eig(basis.T @ _drift(*_GAUSSIAN_RATES) @ basis)
    modes = zip(rates.tolist(), vectors.T, np.linalg.inv(vectors), strict=True)
    waves = [(rate, 2 * np.outer(right, left)) for rate, right, left in modes if rate.imag > 0]

    def change(params: Params, lag: Array) -> Change:
        r, summands = lag / jnp.abs(number(params[length])), []
        for rate, matrix in waves:
            cosine, sine = damped(-rate.real * r, *wave(rate.imag * r))
            summands += [(cosine, matrix.real), (sine, -matrix.imag)]
        return summands

    return Markov(len(rates), change)


@jax.custom_jvp
def wave(angle: Array) -> tuple[Array, Array]:
    """cos(angle) - 1 and sin(angle), accurate near 0, from the tangent of half the angle.

    That is Lambert's continued fraction, which XLA vectorises, unlike its own functions.
    """
    turns = angle / (2 * np.pi)
    half = np.pi * (turns - jnp.round(turns))
    above: Any = 1.0
    below: Any = float(_LAST_DENOMINATOR)
    for k in range(_LAST_DENOMINATOR - 2, 0, -2):
        above, below = below, k * below - half**2 * above
    above *= half
    scale = 2 * above / (above**2 + below**2)
    return -scale * above, scale * below


@wave.defjvp
def _turning(primals: Any, tangents: Any) -> Any:
    """From the results, since XLA would sum the fraction again for each use of it."""
    cosine, sine = wave(*primals)
    return (cosine, sine), (-sine * tangents[0], (1 + cosine) * tangents[0])


def damped(decay: Array, cosine: Array, sine: Array) -> tuple[Array, Array]:
    """A `wave` times exp(-decay), in the same form."""
    lost = jnp.expm1(-decay)
    return lost + (1 + lost) * cosine, (1 + lost) * sine
