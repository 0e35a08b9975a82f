"""`Form`: a kernel's state-space form at given parameters, with all its terms in one state."""

from collections.abc import Iterator
from dataclasses import field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree
from fvgp_jax._base.pytrees import STATIC, pytree
from fvgp_jax.kernels.markov import Term
from fvgp_jax.parameters.trees import Params


def state_size(terms: tuple[Term, ...], harmonics: int) -> int:
    """d: each feature of a term has a Markov process of its own."""
    return sum(term.order * (2 * harmonics + 1) ** term.cycles for term in terms)


@pytree
class Form:
    """For s ≤ a ≤ t, k(s, t) = after(t, a) · (before(s, a) + static after(s, a)), in d entries.

    The second summand is from the periodic terms: a regression on harmonics, whose weights are
    entries of the state that never change.

    Attributes:
        origin: Of the phases: a time near the data, so that an offset costs no digits.
        shown: For each term, whether it is observed; it keeps its place in the state. None: all.
    """

    terms: tuple[Term, ...] = field(metadata=STATIC)
    harmonics: int = field(metadata=STATIC)
    params: Params
    weights: tuple[Array, ...]
    origin: Array
    shown: Array | None = None

    @staticmethod
    def of(terms: tuple[Term, ...], harmonics: int, params: Params, points: Array) -> Form:
        """For the points, (N, F), of the data."""
        origin = jax.lax.stop_gradient(points[0, terms[0].column])
        return Form(terms, harmonics, None, (), origin).at(params)

    def at(self, params: Params) -> Form:
        """The same form at other parameters."""
        params = jax.tree.map(lambda leaf: jnp.asarray(leaf, self.origin.dtype), params)
        weights = tuple(term.weights(params, self.harmonics) for term in self.terms)
        return replace(self, params=params, weights=weights)

    def showing(self, shown: Array | None) -> Form:
        return replace(self, shown=shown)

    @property
    def column(self) -> int:
        return self.terms[0].column

    def times(self, points: Array) -> Array:
        return points[:, self.column]

    @property
    def size(self) -> int:
        return state_size(self.terms, self.harmonics)

    @property
    def variance(self) -> Array:
        """k(t, t) of the kernel itself."""
        return sum(self._if_shown(t, t.variance(self.params)) for t in self.terms)  # type: ignore[return-value]

    @property
    def left_out(self) -> Array:
        """The variance of the harmonics beyond the last, which counts as white noise.

        It may be a rounding error below 0. Clipping that would give it a wrong slope.
        """
        total = np.zeros((), self.origin.dtype)
        for term, weights in self._each():
            if term.cycles:
                kept = weights @ term.at_origin(self.harmonics).astype(weights.dtype)
                total += self._if_shown(term, term.variance(self.params) - kept)
        return total

    @property
    def moving(self) -> list[tuple[Term, Array]]:
        """The terms whose state changes, with their weights."""
        return [(term, weights) for term, weights in self._each() if not term.is_static]

    @property
    def static(self) -> Array:
        """S, (d,): the variances of the entries of the state that never change, and 0 elsewhere."""
        return jnp.concatenate([jnp.repeat(w * t.is_static, t.order) for t, w in self._each()])

    def _each(self) -> Iterator[tuple[Term, Array]]:
        return zip(self.terms, self.weights, strict=True)

    def _if_shown(self, term: Term, values: Array) -> Array:
        return values if self.shown is None else values * self.shown[self.terms.index(term)]

    def features(self, term: Term, times: Array) -> Array:
        """(...) to (m, ...)."""
        values = term.features(self.params, times - self.origin, self.harmonics)
        return self._if_shown(term, values)

    def covariance(self, first: Array, second: Array) -> Array:
        """Of the `moving` terms, for times (M,) and (N,): (M, N)."""
        apart = first[:, None] - second[None]
        lag, total = jnp.where(apart < 0, -apart, apart), jnp.zeros_like(apart)
        for term, weights in self.moving:
            part = self._if_shown(term, weights[0])
            if term.cycles:
                part = self.features(term, first).T * weights[None] @ self.features(term, second)
            total += part * (1 + term.change(self.params, lag, (0, 0)))
        return total

    def after(self, times: Array, anchor: Array) -> Array:
        """How the state at the anchor shows at later times: (M,) to (M, d)."""
        parts = (self._ties(term, times, times - anchor, np.s_[0, :]) for term in self.terms)
        return jnp.concatenate(list(parts)).T

    def before(self, times: Array, anchor: Array) -> Array:
        """The covariance of earlier times with the moving state at the anchor: (M,) to (M, d)."""
        parts = (
            jnp.zeros((len(weights), len(times)), times.dtype)
            if term.is_static
            else self._ties(term, times, anchor - times, np.s_[:, 0])
            * weights.repeat(term.order)[:, None]
            for term, weights in self._each()
        )
        return jnp.concatenate(list(parts)).T

    def _ties(self, term: Term, times: Array, lag: Array, entries: tuple[Any, ...]) -> Array:
        features = self.features(term, times)
        if term.is_static:
            return features
        lag = jnp.where(lag < 0, 0, lag)  # beyond the data, the result multiplies only zeros
        own = term.change(self.params, lag, entries) + np.eye(term.order, 1, dtype=lag.dtype)
        return (features[:, None] * own[None]).reshape(-1, len(times))

    def changes(self, lags: Array) -> tuple[Array | None, ...]:
        """A - I of each term, (G,) to (G, b, b); None for a static one."""
        return tuple(
            None if term.is_static else jnp.moveaxis(term.change(self.params, lags), -1, 0)
            for term in self.terms
        )

    def moved(self, changes: PyTree, states: Array, *, transposed: bool = False) -> Array:
        """A or its transpose, times states (d, K), given the `changes` for one lag."""
        edges = np.cumsum([state_size((term,), self.harmonics) for term in self.terms])[:-1]
        parts = []
        for change, own in zip(changes, jnp.split(states, edges), strict=True):
            if change is not None:
                change = change.T if transposed else change
                own = own.reshape(-1, len(change), states.shape[1])
                own += sum(change[None, :, k, None] * own[:, None, k] for k in range(len(change)))
            parts.append(own.reshape(-1, states.shape[1]))
        return jnp.concatenate(parts)
