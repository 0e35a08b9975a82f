"""Where to search again, when a fit has left structure in its residuals or has collapsed."""

from dataclasses import field
from typing import NamedTuple

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_eager, namespace, on_host
from fvgp_jax._base.padding import capacity, pad_rows
from fvgp_jax._base.pytrees import STATIC, pytree, take
from fvgp_jax.data.inputs import require_count
from fvgp_jax.inference.posterior import state_of
from fvgp_jax.model.prior import Prior
from fvgp_jax.optimize.loss import EagerLoss, Loss
from fvgp_jax.optimize.search import Limits, Optimizer, Outcome, minimize
from fvgp_jax.parameters.ranges import Clues, Parameter, Seeker, is_parameter
from fvgp_jax.solvers.exact import solver_of
from fvgp_jax.solvers.gaussian import floored_noise
from fvgp_jax.solvers.prepared import plan_of
from fvgp_jax.training.objective import regression_at

RETRIES = 10
_NOISES = "noise_variance", "slope_noise_variance"
_NOISE_LEFT = 0.2  # of the noise, once what the residuals showed is explained
_FAR = 1e3  # the factor from the default start at which a scale's gradient may have vanished
# A fit may have taken noise for a rough signal if the noise is under this share of the variance of
# its leave-one-out errors, and that is over this share of the default noise. The retry has more.
_SMALL_SHARE, _MORE_NOISE = 0.1, 3.0
_PROMISING = 3.0  # nats that a multiple of a period may lose at first, before the rest is refitted


class _Role(NamedTuple):
    """What a leaf of the params is. Leaves of one term of the kernel have the same `term`."""

    size: int
    term: int
    is_noise: bool
    is_length: bool
    is_period: bool


@pytree
class Retries:
    """A `Proposer`. Each clue of a parameter restarts its term of the kernel, with less noise.

    Attributes:
        most: How many retries there may be.
        seekers: For each leaf of the params, its `Parameter.seek`.
        usual: The default starts, (P,), or NaN for parameters of the user's own.
    """

    loss: Loss
    most: int = field(metadata=STATIC)
    roles: tuple[_Role, ...] = field(metadata=STATIC)
    seekers: list[Seeker | None]
    usual: Array

    @staticmethod
    def of(parameters: PyTree, loss: Loss, most: int = RETRIES) -> Retries:
        """For a tree of `Parameter`s, and the loss that was made from it."""
        flat = jax.tree.leaves_with_path(on_host(parameters), is_parameter)
        parents, roles = [path[:-1] for path, _ in flat], []
        for path, parameter in flat:
            name, seek = jax.tree_util.keystr(path[-1:], simple=True), parameter.seek
            kinds = name in _NOISES, name == "lengthscale", bool(seek and seek.factors)
            roles.append(_Role(np.size(parameter.start), parents.index(path[:-1]), *kinds))
        usual = [(_usual(p) + 0 * p.start).ravel() for _, p in flat]
        usual = namespace(usual).concatenate(usual or [np.zeros(0)]).astype(loss.space.start.dtype)
        most = require_count(most, "retries", least=0)
        return Retries(loss, most, tuple(roles), [p.seek for _, p in flat], usual)

    @property
    def count(self) -> int:
        return 1 + sum(seek.count + len(seek.factors) for seek in self.seekers if seek)

    def _per_entry(self, name: str) -> np.ndarray:
        values = np.array([getattr(role, name) for role in self.roles], int)
        return np.repeat(values, [role.size for role in self.roles])

    def scale(self, point: Array) -> Array:
        """The steps of a period suit its default. A shorter one shifts the phase sooner."""
        xp, is_period = (
            namespace(self.loss.space, self.usual, point),
            self._per_entry("is_period") > 0,
        )
        if not is_period.any():
            return np.ones((), point.dtype)
        values = xp.where(is_period, self.loss.space.flat(point), 1)
        return values / xp.where(is_period, self.usual, 1)

    def search_alone(self, rule: Optimizer, loss: Loss, limits: Limits, start: Array) -> Outcome:
        """One eager search, with steps of the right `scale`, and without any retry."""
        return minimize(rule, loss, limits._replace(scale=self.scale(start)), start)

    def __call__(self, point: Array) -> tuple[Array, Array]:
        space, rows = self.loss.space, take(self.loss.space, np.newaxis)
        xp, now, residuals = (
            namespace(space, self.usual, point),
            space.flat(point),
            self._residuals(point),
        )
        usual = xp.clip(xp.where(xp.isnan(self.usual), now, self.usual), space.low, space.high)

        def points(values: Array) -> Array:
            return rows.coordinates(xp.clip(values, rows.low, rows.high)).astype(now.dtype)

        clues, multiples = [self._afresh(now, usual, residuals)], []
        for i, seek in enumerate(self.seekers):
            if seek is not None:
                clues.append(self._restarts(i, seek, now, usual, residuals))
                multiples += [now * self._multiplier(i, factor) for factor in seek.factors]
        if multiples:
            moved = points(xp.stack(multiples))
            losses = self._losses(xp.concatenate([point[None], moved]))
            differs = (
                xp.abs((moved - point[None]) * self._per_entry("is_period")[None]).max(axis=1) > 0
            )
            clues.append(
                Clues(xp.stack(multiples), differs * (losses[0] + _PROMISING - losses[1:]))
            )
        values, evidence = (
            xp.concatenate([a.astype(now.dtype) for a in part]) for part in zip(*clues, strict=True)
        )
        proposals, evidence = points(values), xp.nan_to_num(evidence, neginf=0)
        return proposals, evidence * self._resolved(proposals, evidence > 0)

    def detail_left(self, point: Array) -> float:
        """In an eager call, the residuals' best evidence for a shorter length scale."""
        now, residuals = self.loss.space.flat(point), self._residuals(point)
        clues = (
            seek(residuals, now[self._leaf(i)])
            for i, seek in enumerate(self.seekers)
            if seek and self.roles[i].is_length
        )
        return max((float(np.max(clue.evidence)) for clue in clues), default=0)

    def _losses(self, points: Array) -> Array:
        """At a few points, (K, P). The search has compiled the gradient, but not the loss alone."""
        if is_eager() and not isinstance(self.loss, EagerLoss):
            return np.array([self.loss.with_gradient(point)[0] for point in points])
        return on_host(self.loss.at(points))

    def _resolved(self, points: Array, wanted: Array) -> Array:
        """Which of the wanted points, (K, P), the solver can follow. Under a transform, all."""
        model, data = self.loss.objective.model, self.loss.objective.data
        if plan_of(data) is None or not is_eager():
            return wanted
        priors = (Prior(model, self.loss.space.params(point)) for point in np.asarray(points))
        rows, resolves = (plan_of(data), data.x, data.valid), solver_of(model).resolves
        return np.array([w and resolves(p, *rows) for p, w in zip(priors, wanted, strict=True)])

    def _residuals(self, point: Array) -> Array:
        """What the fit leaves of each value, in units of its noise; followed by zeros."""
        prior, data = regression_at(self.loss, point)
        factor, weights, *_ = state_of(prior, data)
        parts = factor.solved_residual(prior, weights), factor.variance, factor.sites
        solved, variance, sites = on_host(parts)
        noise = floored_noise(variance, sites.finite_noise)
        has_sites = self.loss.objective.model.likelihood is not None
        residuals = _evened(solved, noise, sites.valid) if has_sites else solved * noise**0.5
        return pad_rows(residuals, capacity(len(residuals)))

    def _afresh(self, now: Array, usual: Array, residuals: Array) -> Clues:
        """The default start with more noise, if the fit has collapsed."""
        xp, space, is_noise = (
            namespace(now, usual, residuals),
            self.loss.space,
            self._per_entry("is_noise") > 0,
        )
        is_free = ~xp.isnan(self.usual) & (space.low < space.high)
        is_far = space.log & ((now * _FAR < usual) | (now > _FAR * usual))
        is_stuck = (is_free & (usual != space.start)).any() & (is_free & is_far).any()
        # The residuals' mean square is the noise's share of the leave-one-out errors' variance.
        share = residuals @ residuals / on_host(self.loss.objective.data.valid).sum()
        is_rough = (share < _SMALL_SHARE) & (
            is_free & is_noise & (now > _SMALL_SHARE * share * usual)
        ).any()
        return Clues(
            xp.where(is_noise, _MORE_NOISE * usual, usual)[None], (is_stuck | is_rough)[None]
        )

    def _leaf(self, i: int) -> np.ndarray:
        """Booleans, (P,), for the entries of one leaf."""
        return np.repeat(np.arange(len(self.roles)) == i, [role.size for role in self.roles])

    def _restarts(self, i: int, seek: Seeker, now: Array, usual: Array, residuals: Array) -> Clues:
        xp, own, term = namespace(now, usual, residuals), self._leaf(i), self._per_entry("term")
        restarted = term == self.roles[i].term
        if self.roles[i].is_period:  # the cycle may have carried the trend, which must take it back
            cycles = np.isin(term, [role.term for role in self.roles if role.is_period])
            restarted = restarted | ((self._per_entry("is_length") > 0) & ~cycles & (now > usual))
        quieter = xp.clip(_NOISE_LEFT * now, usual / _FAR, usual)
        rest = xp.where(self._per_entry("is_noise") > 0, quieter, xp.where(restarted, usual, now))
        values, evidence = seek(residuals, now[own])
        is_free = (self.loss.space.low < self.loss.space.high)[own].any()
        return Clues(
            xp.where(own[None], values[:, own.cumsum() - 1], rest[None]), evidence * is_free
        )

    def _multiplier(self, i: int, factor: float) -> np.ndarray:
        """A cycle keeps its detail if its length scale moves against its period."""
        beside = self._per_entry("is_length") * (self._per_entry("term") == self.roles[i].term)
        return (float(factor) ** (self._leaf(i) - beside)).astype(self.usual.dtype)


def _evened(solved: Array, noise: Array, valid: Array) -> Array:
    """Residuals of sites, (N,), with random ones mixed in as far as a site is flatter than most.

    In units of a flat site's own noise they would be skewed, and pass for a pattern.
    """
    xp, white = namespace(solved), np.random.default_rng(0).normal(size=len(noise))
    precision = valid / xp.where(valid, noise, 1)
    level = xp.maximum(precision, precision @ precision / precision.sum())
    return valid * (solved + (level - precision) ** 0.5 * white.astype(noise.dtype)) / level**0.5


def _usual(parameter: Parameter) -> Array | float:
    if parameter.is_own:
        return np.nan
    return parameter.start if parameter.usual is None else parameter.usual
