"""The Matérn correlation of any smoothness, from a table of polynomials.

With G(a, q) = ∫ t^(a-1) exp(-t - q / t) dt = 2 q^(a/2) K_a(2 √q), it is G(ν, ν r² / 2) / Γ(ν).
The slope of G in q is -G(a - 1, q), and G(-a, q) = q^-a G(a, q), so one table of log G for a ≥ 0
gives every derivative to full relative precision. A whole matrix has one order a: summing the table
over that first leaves each entry a logarithm, a short polynomial and an exponential.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.custom_derivatives import SymbolicZero

from fvgp_jax._base.arrays import Array, namespace
from fvgp_jax.kernels.distance import coincide

MAX_ORDER = 100.0
_LEAST_LOG, _MOST_LOG = -55.0, 10.5  # of q: from there, to where no correlation is above 1e-80
_STEP = 0.04  # of the trapezoidal rule in log t, which is then exact to rounding


class _Axis(NamedTuple):
    """A range that `warp` maps to equal pieces, each with a polynomial of so many `terms`."""

    low: float
    high: float
    warp: Callable[[Array], Array]
    unwarp: Callable[[Array], Array]
    pieces: int
    terms: int

    def _ends(self) -> list[float]:
        return self.warp(np.array([self.low, self.high])).tolist()

    def locate(self, value: Array) -> tuple[Array, Array]:
        """The number of the piece, and the place in it from -1 to 1."""
        xp, (low, high) = namespace(value), self._ends()
        place = (self.warp(value) - low) * (self.pieces / (high - low))
        piece = xp.fmin(xp.floor(abs(place)), self.pieces - 1)  # in range for NaN too
        return piece.astype(np.int32), 2 * (place - piece) - 1

    def nodes(self) -> np.ndarray:
        """Chebyshev's points in each piece, (pieces terms,)."""
        low, high = self._ends()
        places = np.arange(self.pieces)[:, None] + (1 + self._roots()) / 2
        return np.asarray(self.unwarp(low + places.ravel() * (high - low) / self.pieces))

    def powers(self, values: np.ndarray) -> np.ndarray:
        """From values at the nodes, (pieces terms, ...), to coefficients, (pieces, terms, ...)."""
        pieces = values.reshape(self.pieces, self.terms, -1)
        solved = np.linalg.solve(np.vander(self._roots()), pieces)
        return solved.reshape(self.pieces, self.terms, *values.shape[1:])

    def _roots(self) -> np.ndarray:
        return np.polynomial.chebyshev.chebpts1(self.terms)


# Both warps give narrow pieces where log G bends: at small orders, and at q near 1.
_ORDERS = _Axis(
    0.0, MAX_ORDER, lambda a: namespace(a).log(a + 0.03), lambda w: np.exp(w) - 0.03, 10, 17
)
_LOGS = _Axis(_LEAST_LOG, _MOST_LOG, lambda u: 1 / (30 - u), lambda w: 30 - 1 / w, 48, 10)


@functools.cache
def _table() -> np.ndarray:
    """log(G(a, q) / Γ(a + 1)), as (pieces of a, powers of a, powers of log q, pieces of log q)."""
    orders, q = _ORDERS.nodes()[:, None], np.exp(_LOGS.nodes())
    log_t = _STEP * np.arange(round((_LEAST_LOG - 5) / _STEP), round(6.5 / _STEP))
    # Gamma's density is scaled to 1 at its peak, since Γ(a + 1) and t^a would round apart.
    from_peak = log_t - np.log(orders + 1)
    density = np.exp(orders * from_peak - (orders + 1) * np.expm1(from_peak))
    density /= density @ np.exp(log_t)[:, None]
    values = np.log(np.exp(-q[:, None] * np.exp(-log_t)) @ density.T)
    return np.ascontiguousarray(_ORDERS.powers(_LOGS.powers(values).T))


def _log_integral(order: Array, log_q: Array) -> Array:
    """log(G(order, q) / Γ(order + 1)) for one order, at logs in the table's range."""
    xp = namespace(order, log_q)
    piece, place = _ORDERS.locate(order)
    powers = xp.vander(place[None], _ORDERS.terms)[0]
    rows = (xp.asarray(_table(), log_q.dtype)[piece] * powers[:, None, None]).sum(axis=0)
    piece, place = _LOGS.locate(log_q)
    first, *others = (row.take(piece, mode="clip") for row in rows)
    return functools.reduce(lambda total, coefficient: total * place + coefficient, others, first)


def _derivative(times: int, smoothness: Array, q: Array) -> Array:
    """G(ν - times, q) / Γ(ν). Where it is infinite at q = 0, the cusp gets 0."""
    xp, order = namespace(smoothness, q), smoothness - times
    same, far = coincide(q), q > math.exp(_MOST_LOG)
    log_q = xp.log(xp.where(same | far, 1, q))
    if times == 0:
        value, limit = order * xp.exp(_log_integral(order, log_q)), 1
    else:
        log_gamma = jax.lax.lgamma if xp is jnp else scipy.special.gammaln
        negative = xp.where(order > 0, 0, order)
        size = order - 2 * negative
        gammas = log_gamma(xp.stack([size + 1, smoothness]))
        value = xp.exp(_log_integral(size, log_q) + negative * log_q + (gammas[0] - gammas[1]))
        limit = (order > 0) * xp.exp(gammas[0] - gammas[1]) / xp.where(order > 0, order, 1)
    return xp.where(same, limit, xp.where(far, 0, value))


_differentiable = jax.custom_jvp(_derivative, nondiff_argnums=(0,))


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
def _tangent(times: int, primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    (smoothness, q), (d_smoothness, d_q), terms = primals, tangents, []
    if not isinstance(d_q, SymbolicZero):
        terms.append(-_differentiable(times + 1, smoothness, q) * d_q)
    if not isinstance(d_smoothness, SymbolicZero):
        # Forward mode: pulling back to the table would scatter every entry of the matrix.
        at = functools.partial(_derivative, times, q=q)
        terms.append(jax.jvp(at, (smoothness,), (jnp.ones_like(smoothness),))[1] * d_smoothness)
    return _differentiable(times, smoothness, q), sum(terms[1:], terms[0])


def correlation(smoothness: Array, q: Array) -> Array:
    """G(ν, q) / Γ(ν), elementwise in q, for one ν of its dtype, above 0 and up to `MAX_ORDER`."""
    return (_differentiable if namespace(smoothness, q) is jnp else _derivative)(0, smoothness, q)
