"""A full GP for the detail of the location, which a few inducing points cannot hold."""

import warnings
from typing import NamedTuple

import numpy as np

from fvgp_jax._base.arrays import Array, namespace, on_host
from fvgp_jax._base.threads import imported
from fvgp_jax._base.tuning import EXACT_LOCATION_UP_TO
from fvgp_jax.data.data import Data
from fvgp_jax.data.schema import CATEGORY, Column, Schema
from fvgp_jax.data.tables import Table
from fvgp_jax.inference import Posterior, condition, leave_one_out, predict, prepare
from fvgp_jax.mixture.basis import Offset
from fvgp_jax.mixture.residuals import Residuals
from fvgp_jax.model.model import Model
from fvgp_jax.solvers import Exact, Vecchia
from fvgp_jax.training import ConvergenceWarning, fit

# The GP is worth its time if the mean of so many neighbours explains this share of the variance.
_AVERAGED, _DETAILED = (1, 4, 16), 0.06
_COMPARED = 8192  # stations on which that is tried
_NEIGHBORS, _TOLERANCE, _MOST_STEPS = 12, 1e-4, 200  # of its fit; the tolerance is per station


def has_detail(u: np.ndarray, residuals: Residuals, std: np.ndarray, order: np.ndarray) -> bool:
    """Whether near stations, in the coordinates, (N, U), or along one, predict a residual."""
    order = np.random.default_rng(0).permutation(order)  # so that ties are in no order
    z = residuals.mean / std
    u, z = u[order], ((z - z.mean()) * np.sqrt(residuals.count))[order]
    some, most = np.arange(min(len(z), _COMPARED)), max(_AVERAGED)
    tree = imported("scipy.spatial").KDTree(u, balanced_tree=False)
    neighbours = [tree.query(u[some], most + 1, eps=0.5)[1][:, 1:]]
    steps = (np.arange(most) // 2 + 1) * (-1) ** np.arange(most)
    for ranked in (column.argsort(stable=True) for column in u.T):
        neighbours.append(ranked[(ranked.argsort()[some, None] + steps) % len(z)])
    guesses = (z[near[:, :count]].sum(axis=1) for near in neighbours for count in _AVERAGED)
    own = z[some]
    return any(
        guess @ own > np.sqrt(_DETAILED * (guess @ guess) * (own @ own)) for guess in guesses
    )


class Location(NamedTuple):
    """The GP; the variance within a station, and the typical log variance of a new value.

    It reads the warped numbers, but categories as such: a level's learned place holds a part of
    each of its values, which would then not be left out.
    """

    post: Posterior
    within: Array
    typical: Array

    @staticmethod
    def of(
        u: np.ndarray, schema: Schema, residuals: Residuals, earlier: Location | None = None
    ) -> tuple[Location, Offset]:
        """With each station's offset from the others alone, which is what a new one will get."""
        model = Model(solver=Exact() if len(u) <= EXACT_LOCATION_UP_TO else Vecchia(_NEIGHBORS))
        known = residuals.within / residuals.count
        kinds = [c._replace(name=None) if c.kind == CATEGORY else Column() for c in schema.columns]
        data = Data(Table(u, Schema.of(kinds)), residuals.mean, noise_variance=known, dtype=u.dtype)
        again = {} if earlier is None else {"params": earlier.post.params, "retries": 0}
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            found = fit(model, data, tolerance=_TOLERANCE * len(u), max_steps=_MOST_STEPS, **again)
        post = condition(model, found.params, prepare(model, found, data))
        mean, variance = on_host(leave_one_out(post))
        log_variance = np.log(np.maximum(variance - known, 0) + residuals.within)
        typical = np.asarray(log_variance.mean(), u.dtype)
        location = Location(post, np.asarray(residuals.within, u.dtype), typical)
        return location, Offset(mean, log_variance - typical)

    def at(self, u: Array) -> tuple[Offset, Array]:
        """At coordinates, (M, U): the offset, and its error's share of a value's variance."""
        mean, unknown = on_host(predict(self.post, Table(u, self.post.data.schema)))
        variance = unknown + on_host(self.post.params["noise_variance"]) + on_host(self.within)
        log_variance = namespace(variance).log(variance) - on_host(self.typical)
        return Offset(mean, log_variance), unknown / variance
