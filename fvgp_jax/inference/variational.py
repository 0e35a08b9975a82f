"""The normal distribution that best stands for the posterior of f under another likelihood.

It is the prior times one Gaussian site for each row, so it is the posterior of a regression on
made-up values with made-up noise, which every solver can do. Steps along the natural gradient
(Khan and Lin, 2017) raise the evidence lower bound, and Anderson's mixing accelerates them.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, namespace, on_host
from fvgp_jax._base.blocks import map_blocks
from fvgp_jax._base.control import select, while_loop
from fvgp_jax._base.padding import pad_rows
from fvgp_jax._base.precision import jit
from fvgp_jax._base.tuning import ROW_BLOCKS, for_size
from fvgp_jax.data.data import Data
from fvgp_jax.inference.problem import system_of
from fvgp_jax.likelihoods.base import Likelihood, as_likelihood
from fvgp_jax.model.prior import Prior, compiled_unless_eager
from fvgp_jax.parameters.trees import Params
from fvgp_jax.solvers.exact import solver_of
from fvgp_jax.solvers.prepared import plan_of

# A site's precision is at least this share of its squared slope, and its square over the prior
# variance. A flatter site's made-up value would be so far off that its digits are lost.
_FLATTEST = {np.dtype(np.float64): 1e-5, np.dtype(np.float32): 3e-3}
_FIRST_NOISE = 0.2  # of the prior variance, so that no outlier is followed before it shows as one
_MEMORY = 5  # earlier steps that are mixed into the next
import os
_MEAN_STEPS, _MEAN_LEFT = int(os.environ.get("MS",8)), float(os.environ.get("ML",0.01))
_MOST_STEPS, _SHORTEST = 300, 1e-8
_ROUNDING = 100  # units in the last place, by which each row's term of the bound may be off
STATS = [0, 0, 0]


class Approximation(NamedTuple):
    """For each row, (N,): its site's precision, and its log's slope at the mean; the mean and the
    variance of f there. And the lower bound on the log marginal likelihood, or -inf on failure.
    """

    precision: Array
    slope: Array
    mean: Array
    variance: Array
    bound: Array

    @staticmethod
    def nothing(data: Data) -> Approximation:
        """A start that knows nothing."""
        zeros = np.zeros(data.y.shape, data.y.dtype)
        return Approximation(zeros, zeros, zeros, zeros, np.full((), -np.inf, zeros.dtype))

    def padded(self, size: int) -> Approximation:
        return Approximation._make((*(pad_rows(a, size, repeat=True) for a in self[:4]), self.bound))

    def regression(self, data: Data) -> Data:
        """The data whose Gaussian posterior this is."""
        noise = 1 / self.precision
        y, noise = self.mean + noise * self.slope, noise + data.noise_variance
        return data.unchecked(y=y, noise_variance=noise, trials=None, exposure=None)


class Observed(NamedTuple):
    """What the likelihood reads of each row, (N,). Masked rows repeat a valid one."""

    y: Array
    size: Array

    @staticmethod
    def of(data: Data) -> Observed:
        xp, parts = namespace(data), (data.y, data.size)
        first = xp.argmax(data.valid)
        return Observed(*(xp.where(data.valid, part, xp.asarray(part)[first]) for part in parts))


def _per_row[T](function: Callable[..., T], prior: Prior, *rows: PyTree) -> T:
    """`function(likelihood, params, *rows)`; for an eager prior, in blocks of a fixed size."""
    likelihood = as_likelihood(prior.model.likelihood)
    own = partial(function, likelihood, likelihood.own(prior.params))
    if not prior.eager:
        return own(*rows)
    size = for_size(ROW_BLOCKS, max(len(rows[-1]), 2))
    return map_blocks(lambda block: own(*block), rows, size, traced=False)


def _rowwise(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    @jit(static_argnums=0)
    def of_rows(likelihood: Likelihood, params: Params, *rows: PyTree) -> PyTree:
        return jax.vmap(partial(function, likelihood, params))(*rows)

    return of_rows


@_rowwise
def _expected(
    likelihood: Likelihood, params: Params, row: Observed, mean: Array, variance: Array
) -> tuple[Array, Array, Array]:
    """The expected log likelihood, and the precision and the slope of the site that it asks for."""
    expected = partial(likelihood.expected, row.y, size=row.size, params=params)
    value, (slope, d_variance) = jax.value_and_grad(expected, (0, 1))(mean, variance)
    return value, -2 * d_variance, slope


@_rowwise
def _first_site(
    likelihood: Likelihood, params: Params, row: Observed, mean: Array, variance: Array
) -> tuple[Array, Array]:
    """Its precision and centre: at the likelihood's peak, unless the prior's mean is likelier."""
    centre, width = likelihood.peak(row.y, row.size, params)
    at_centre, at_mean = (likelihood.log_prob(row.y, f, row.size, params) for f in (centre, mean))
    stays = at_mean > at_centre - (centre - mean) ** 2 / (2 * variance)
    noise = width**2 + _FIRST_NOISE * variance * (not likelihood.log_concave)
    return 1 / noise, jnp.where(stays, mean, centre)


def expected_total(prior: Prior, data: Data, found: Approximation) -> Array:
    """The part of the bound that the likelihood's parameters enter, with f held as it was found."""
    counts = found.variance > 0
    moments = found.mean, jnp.where(counts, found.variance, 1)
    return jnp.sum(_per_row(_expected, prior, Observed.of(data), *moments)[0], where=counts)


def expected_gradient(prior: Prior, data: Data, found: Approximation) -> Array | float:
    """In an eager call: the gradient of `expected_total` in the flattened params, (P,)."""
    if not jax.tree.leaves(as_likelihood(prior.model.likelihood).own(prior.params)):
        return 0.0
    slopes = _per_row(_expected_gradient, prior, Observed.of(data), found.mean, found.variance)
    own = jax.tree.map(lambda leaf: np.asarray(leaf)[found.variance > 0].sum(axis=0), slopes)
    whole = jax.tree.map(np.zeros_like, prior.params) | own if type(own) is dict else own
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(whole)])


@_rowwise
def _expected_gradient(
    likelihood: Likelihood, params: Params, row: Observed, mean: Array, variance: Array
) -> Params:
    return jax.grad(partial(likelihood.expected, row.y, mean, variance, row.size))(params)


class _Point(NamedTuple):
    """An approximation; the change of its sites' precision and slope that the likelihood asks for,
    (2, N); and the rounding error of its bound.
    """

    found: Approximation
    wanted: Array
    rounding: Array

    @property
    def units(self) -> Array:
        """In these, (2, N), half the square of a change is about what it would gain."""
        variance = self.found.variance
        return namespace(variance).stack([variance / 2**0.5, variance**0.5])

    @property
    def scaled(self) -> Array:
        return self.units * self.wanted


class Problem(NamedTuple):
    """The steps of the iteration, for one prior and its data."""

    prior: Prior
    observed: Observed
    mean: Array
    variance: Array
    smoothed: Callable[..., PyTree]

    @staticmethod
    def of(prior: Prior, data: Data) -> Problem:
        plan, data = plan_of(data), data.plain().filled()
        sites = system_of(prior, data)[0]
        variance, smoothed = solver_of(prior.model).smoother(prior, plan, sites)
        variance = variance + sites.finite_noise + np.finfo(variance.dtype).tiny ** 0.5
        return Problem(prior, Observed.of(data), prior.mean(data.x), variance, smoothed)

    def first_sites(self, start: Approximation) -> tuple[Array, Array]:
        """The precisions of the start's sites, and their slopes at the prior's mean."""
        own, centre = _per_row(_first_site, self.prior, self.observed, self.mean, self.variance)
        xp, known = namespace(start, own), start.variance > 0
        precision = xp.where(known, start.precision, own)
        centre, slope = xp.where(known, start.mean, centre), xp.where(known, start.slope, 0)
        return precision, slope + precision * (centre - self.mean)

    def asked(self, mean: Array, variance: Array) -> tuple[Array, Array, Array]:
        """`_expected`, with a precision that is never quite 0."""
        STATS[2] += 1
        value, precision, slope = _per_row(_expected, self.prior, self.observed, mean, variance)
        share = _FLATTEST[mean.dtype]
        least = share * (slope**2 + share / self.variance)
        return value, namespace(value).maximum(precision, least), slope

    def at(self, precision: Array, slope: Array, mean: Array, solved: Array, enough: Any = None) -> _Point:
        """For sites with these slopes at a mean that is the prior's plus K `solved`.

        Only the change from there is solved for, so rounding errors shrink with the steps.
        """
        xp, noise = namespace(precision, slope, mean), 1 / precision
        log_det, more, diagonal, solve = self.smoothed(noise, noise * (slope - solved))
        counts, eps = diagonal != 0, np.finfo(mean.dtype).eps
        pinned = 1 - noise * diagonal  # the share of a row's precision that is its own site's
        variance = xp.clip(noise * pinned, eps**2 * self.variance, self.variance)
        constant = xp.sum(pinned - xp.log(precision), where=counts) / 2 - log_det / 2

        def with_mean(mean: Array, solved: Array) -> _Point:
            value, *asked = self.asked(mean, variance)
            bound = constant + xp.sum(value - solved * (mean - self.mean) / 2, where=counts)
            wanted = xp.where(counts[None], xp.stack([asked[0] - precision, asked[1] - solved]), 0)
            bound = xp.where(xp.isfinite(bound + wanted.sum()), bound, -np.inf)
            sizes = 1 + xp.abs(value) + noise * xp.abs(slope * solved)
            found = Approximation(precision, solved, mean, xp.where(counts, variance, 0), bound)
            return _Point(found, wanted, _ROUNDING * eps * xp.sum(sizes, where=counts))

        mean = xp.where(counts, mean + noise * (slope - solved - more), mean)
        point = with_mean(mean, solved + more)
        return point if solve is None else _with_best_mean(point, with_mean, solve, enough)


def _with_best_mean(
    point: _Point, with_mean: Callable[..., _Point], solve: Callable[[Array], Array], enough: Any
) -> _Point:
    """Steps of the mean alone need no new factor, and save two thirds of those that do."""
    length, noise = 1.0, 1 / point.found.precision
    for _ in range(_MEAN_STEPS):
        of_precision, of_slope = (point.scaled**2).sum(axis=1) / 2
        if not of_slope > max(_MEAN_LEFT * of_precision, enough(point.found.bound) / 2):
            break
        slope = point.wanted[1]
        solved = solve(noise * slope)
        move = noise * (slope - solved)
        new = with_mean(point.found.mean + length * move, point.found.slope + length * solved)
        secant = length * (slope @ move) / ((slope - new.wanted[1]) @ move)
        if new.found.bound > point.found.bound - point.rounding:
            point, length = new, float(np.clip(secant, 0.1, 3)) if secant > 0 else 1.0
        else:
            length /= 4
    return point


class _Climb(NamedTuple):
    """The best point so far, the sites to try next, and what the last steps have shown.

    Attributes:
        trial: Precisions, and slopes at the best point's mean, (2, N).
        moves, changes: The last differences of the sites and of what is `wanted`, (H, 2, N), with
            slopes at that mean too.
        length: The share of what is wanted that a step takes.
    """

    best: _Point
    trial: Array
    moves: Array
    changes: Array
    length: Array
    steps: Array
    running: Array


def _shifted(sites: Array, distance: Array) -> Array:
    """Precisions and slopes, (..., 2, N), with the slopes taken so much further on, (N,)."""
    precision, slope = sites[..., 0, :], sites[..., 1, :]
    distance = distance.reshape(*[1] * (precision.ndim - 1), -1)
    return namespace(sites, distance).stack([precision, slope - precision * distance], axis=-2)


def _step(problem: Problem, tolerance: Callable[[Array], Array], now: _Climb) -> _Climb:
    old, xp = now.best, namespace(now)
    new = problem.at(*now.trial, old.found.mean, old.found.slope, tolerance)
    if xp is np: STATS[0] += 1
    gain, is_first = new.found.bound - old.found.bound, now.steps == 0
    better, distance = gain > -xp.minimum(new.rounding, old.rounding), new.found.mean - old.found.mean
    move = _shifted(xp.stack(new.found[:2]), -distance) - xp.stack(old.found[:2])
    change = _shifted(new.wanted, -distance) - old.wanted
    remembered = [
        _shifted(xp.concatenate([last[None], earlier[:-1]]), distance)
        for last, earlier in ((move, now.moves), (change, now.changes))
    ]
    moves, changes = select(better & ~is_first, remembered, [0 * now.moves] * 2)
    shorter = xp.where(now.moves.any(), now.length, now.length / 3)  # first try without the mixing
    length = xp.where(better, xp.minimum(1.5 * now.length, 1), shorter)
    best = select(better | is_first, new, old)

    wanted, earlier = best.scaled.ravel(), (best.units[None] * changes).reshape(_MEMORY, -1)
    gram = earlier @ earlier.T
    ridge = np.finfo(gram.dtype).eps ** 0.5 * gram.diagonal() + (gram.diagonal() == 0)
    weights = xp.linalg.solve(gram + xp.diag(ridge), earlier @ wanted)
    step = length * best.wanted - xp.tensordot(weights, moves + length * changes, 1)
    step = xp.where((best.units * step).ravel() @ wanted > 0, step, length * best.wanted)
    precision, slope = xp.stack(best.found[:2]) + step
    least = best.found.precision + xp.minimum(best.wanted[0], 0)
    trial = xp.stack([xp.maximum(precision, least / 2), slope])

    enough = tolerance(best.found.bound)
    done = (wanted @ wanted / 2 < enough) | (length < _SHORTEST) | (now.steps >= _MOST_STEPS)
    running = ~done & (best.found.bound > -np.inf)
    if DEBUG and xp is np: print(int(now.steps), new.found.bound, better, length, wanted@wanted/2, new.rounding)
    return _Climb(best, trial, moves, changes, length, now.steps + 1, running)
DEBUG = False


@compiled_unless_eager
def approximation(
    prior: Prior, data: Data, start: Approximation, tolerance: Array, share: Array
) -> Approximation:
    """The best one, from the sites of `start`. It is not differentiable.

    It ends when what is left to gain is below `tolerance`, or below this share of the difference
    from the start's bound.
    """
    problem = Problem.of(prior, data)
    trial = problem.first_sites(start)
    xp, dtype = namespace(trial), start.bound.dtype
    zeros, zero = xp.zeros((_MEMORY, 2, len(data.y)), dtype), xp.zeros((), dtype)
    nowhere = Approximation(trial[0], zeros[0, 0], problem.mean, zeros[0, 0], zero - np.inf)
    counts = zero + 1, xp.zeros((), np.int32), xp.ones((), bool)
    first = _Climb(_Point(nowhere, zeros[0], zero), xp.stack(trial), zeros, zeros, *counts)

    def enough(bound: Array) -> Array:
        apart = xp.where(start.bound > -np.inf, xp.abs(bound - start.bound), 0)
        return xp.maximum(tolerance, share * apart)

    step = partial(_step, problem, enough)
    STATS[1] += 1
    return while_loop(lambda now: now.running, step, first, traced=not prior.eager).best.found
