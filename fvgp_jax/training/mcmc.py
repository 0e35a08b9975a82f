"""`sample_params`: the posterior of the parameters, by NUTS and independence steps."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, on_host
from fvgp_jax._base.devices import as_devices
from fvgp_jax._base.placement import on_cpu, placed_like
from fvgp_jax._base.threads import cores
from fvgp_jax._base.tuning import CHAINS_THREADED_UP_TO
from fvgp_jax.data.data import Data
from fvgp_jax.data.inputs import as_key
from fvgp_jax.inference.problem import runs_eagerly
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import is_rowwise
from fvgp_jax.optimize import nuts
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.sampling import Samples, sample_loss
from fvgp_jax.parameters.trees import Params
from fvgp_jax.solvers.exact import solver_of
from fvgp_jax.training.defaults import resolve
from fvgp_jax.training.objective import (
    ConvergenceWarning,
    Steps,
    explain_failure,
    in_place,
    loss_of,
)
from fvgp_jax.training.priors import LogPrior, Priors
from fvgp_jax.training.retries import Retries
from fvgp_jax.training.warm_start import warm_start

_MAX_R_HAT = 1.1  # Gelman and Rubin's limit; the stricter 1.01 would warn of most short runs
_MAX_DIVERGENT = 0.02  # the share of draws; a few divergences are common near a bound


def sample_params(
    key: Array,
    model: Model,
    data: Data,
    *,
    params: Params = None,
    bounds: Any = None,
    fixed: Any = None,
    priors: Priors = True,
    log_prior: LogPrior | None = None,
    chains: int = 4,
    draws: int = 500,
    warmup: int = 150,
    target_acceptance: float = 0.95,
    devices: Sequence[Any] | None = None,
) -> Samples:
    """Draw from the posterior of the parameters, within their bounds. Works under jit and vmap.

    Chains start around the optimum that `fit` finds. The other arguments are those of `fit`.

    Args:
        key: A JAX random key.
        priors: True for the pieces' weak default priors, False for none, or a dict of numpyro
            distributions. An entry without a prior is log-uniform if its range is above zero, and
            else uniform.
        log_prior: A log density, in natural units, of the entries of params that it reads. The
            others keep their priors.
        chains, draws: How many chains, and how many draws to keep of each.
        warmup: Draws per chain in which the sampler adapts, rounded up to a multiple of ten.
        target_acceptance: Of NUTS. Nearer 1, its steps are shorter: slower, with fewer divergences.
        devices: JAX devices to shard the chains over.
    """
    key = as_key(key)
    parameters = resolve(model, data, params, bounds, fixed, priors)
    loss = loss_of(parameters, model, data, priors, log_prior, Steps.COMPILED, density=True)
    retries = Retries.of(parameters, loss)
    loss = warm_start(loss, data, retries=retries).loss
    plan = nuts.Plan(chains, draws, warmup, target_acceptance, as_devices(devices))
    samples = posterior_samples(key, loss, plan, retries=retries)
    if not is_traced(samples):
        warn_unless_mixed(samples, "A log_prior, tighter bounds or a higher target_acceptance", 2)
    return placed_like(samples, data)


def posterior_samples(
    key: Array, loss: Loss, plan: nuts.Plan, tolerance: float = 1e-3, retries: Retries | None = None
) -> Samples:
    """`sample_loss` for a loss of `Steps.COMPILED`, in the fastest way that its model allows."""
    model, data = loss.objective.model, loss.objective.data
    searched = loss
    if runs_eagerly(model, len(data.y), data):  # too few steps to compile for this size
        searched = in_place(on_host(loss.objective), loss.space)
    # A function on the host would hold Python's lock, and need not be safe in threads.
    small = is_rowwise(model) and len(data.y) <= CHAINS_THREADED_UP_TO
    if small and on_cpu(data) and on_cpu() and not (plan.devices or solver_of(model).devices):
        plan = replace(plan, threads=min(cores(), plan.chains))
    return sample_loss(
        key,
        loss,
        searched,
        retries and replace(retries, loss=searched),
        plan,
        explain_failure,
        tolerance,
    )


def warn_unless_mixed(samples: Samples, remedies: str, stacklevel: int) -> None:
    """Warn of chains that disagree or diverge; `stacklevel` is counted from the caller."""
    worst = np.max([leaf.max(initial=1) for leaf in jax.tree.leaves(samples.r_hat)])
    chains, draws, *_ = jax.tree.leaves(samples.params)[0].shape
    divergences = samples.divergences.sum()
    if not worst < _MAX_R_HAT or divergences > _MAX_DIVERGENT * chains * draws:
        warnings.warn(
            f"The chains may not have converged: R-hat reaches {worst:.2f}, with {divergences} "
            f"divergences. {remedies} usually help.",
            ConvergenceWarning,
            stacklevel + 1,
        )
