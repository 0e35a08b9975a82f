"""`fit_global` and `find_optima`: searches of the whole range of the parameters."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax.data.data import Data
from fvgp_jax.data.inputs import as_key
from fvgp_jax.model.model import Model
from fvgp_jax.optimize import implicit
from fvgp_jax.optimize.evolution import Evolution
from fvgp_jax.optimize.hgdl import HGDL, Restarts
from fvgp_jax.optimize.search import Limits
from fvgp_jax.parameters.trees import Params
from fvgp_jax.training.defaults import resolve
from fvgp_jax.training.objective import Fit, Steps, loss_of, result, training_loss
from fvgp_jax.training.priors import LogPrior, Priors
from fvgp_jax.training.retries import Retries
from fvgp_jax.training.settling import settle
from fvgp_jax.training.warm_start import warm_start


def fit_global(
    key: Array,
    model: Model,
    data: Data,
    *,
    params: Params = None,
    bounds: Any = None,
    fixed: Any = None,
    priors: Priors = True,
    log_prior: LogPrior | None = None,
    population: int = 20,
    generations: int = 120,
    tolerance: float = 1e-5,
) -> Fit:
    """Maximise the posterior over the whole range of the parameters.

    Never worse than `fit` from the same start. Every parameter needs finite bounds. Works under
    jit, vmap and grad. The other arguments are those of `fit`.

    Args:
        key: A JAX random key.
        population: The number of candidates, at least 4.
        generations: The most that are bred. It stops once 30 in a row gain under one nat.
    """
    key = as_key(key)
    parameters = resolve(model, data, params, bounds, fixed, priors)
    loss = loss_of(parameters, model, data, priors, log_prior, Steps.THOUSANDS)
    loss.space.require_bounded("fit_global")
    method, limits = Evolution(population, generations), Limits.of(loss.space, tolerance)
    again = Retries.of(parameters, loss)
    warm = warm_start(loss, data, retries=again)
    again = replace(again, loss=warm.loss, most=0 if warm.steps else again.most)  # 0: they are done
    ended = implicit.solve(method, warm.loss, limits, key, again, warm.point)
    warm, outcome = settle(warm, ended, data, partial(again.search_alone, warm.optimizer), limits)
    return warm.finished(result(warm.loss, outcome, data))


class Optimum(NamedTuple):
    """A local maximum of the posterior.

    Attributes:
        params: Where it is.
        log_likelihood: The likelihood there, without any prior.
        hessian_eigenvalues: Of minus the objective, in natural units, over the entries that are
            neither frozen nor on a bound; ascending. One near 0 marks a flat direction.
        log_posterior: The objective, by which the optima are ranked.
        prior_spread, column_checksums: As in a `Fit`, so that `condition` takes an `Optimum` too.
    """

    params: Params
    log_likelihood: Array
    hessian_eigenvalues: np.ndarray
    log_posterior: Array
    prior_spread: list[Array]
    column_checksums: Array


def find_optima(
    key: Array,
    model: Model,
    data: Data,
    *,
    params: Params = None,
    bounds: Any = None,
    fixed: Any = None,
    priors: Priors = True,
    log_prior: LogPrior | None = None,
    walkers: int = 10,
    rounds: int = 20,
    restarts: Restarts = "genetic",
    deflation_radius: float | None = None,
    tolerance: float = 1e-5,
    client: Any = None,
) -> list[Optimum]:
    """Distinct local maxima of the posterior, best first.

    Every parameter needs finite bounds. The length of the result depends on the data, so this
    does not work under jit or vmap. The other arguments are those of `fit`.

    Args:
        key: A JAX random key.
        walkers: Local searches per round, run in parallel.
        rounds: The most that are run. It stops once 5 in a row bring nothing better.
        restarts: "genetic", "random", or `f(optima, losses, bounds, count) -> (count, P)` on flat
            vectors in natural units, (F, P), (F,) and (P, 2).
        deflation_radius: Optima closer than this, in natural units, are one. Left out, each has
            the region in which the likelihood is within about half a nat of it.
        client: A Dask client whose workers run the walkers.
    """
    key = as_key(key)
    loss = training_loss(
        model, data, params, bounds, fixed, log_prior, Steps.THOUSANDS, priors=priors
    )
    loss = warm_start(loss, data).loss
    if loss.is_traced():
        raise TypeError("find_optima cannot run under a transform. Use fit_global there.")
    search = HGDL(walkers, rounds, restarts, deflation_radius, client=client)
    optima = search.finish(key, loss, Limits.of(loss.space, tolerance))
    fits = (result(loss, found.outcome, data) for found in optima)
    return [
        Optimum(
            f.params,
            f.log_likelihood,
            o.eigenvalues,
            f.log_posterior,
            f.prior_spread,
            f.column_checksums,
        )
        for f, o in zip(fits, optima, strict=True)
    ]
