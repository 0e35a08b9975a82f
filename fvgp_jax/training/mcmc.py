"""`sample_params`: the posterior of the parameters, by the No-U-Turn sampler."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax

from fvgp_jax._base.arrays import Array, is_traced
from fvgp_jax._base.devices import as_devices
from fvgp_jax._base.placement import placed_like
from fvgp_jax.data.data import Data
from fvgp_jax.data.inputs import as_key
from fvgp_jax.model.model import Model
from fvgp_jax.optimize import nuts
from fvgp_jax.optimize.sampling import Samples, sample_loss
from fvgp_jax.parameters.trees import Params
from fvgp_jax.training.objective import (
    ConvergenceWarning,
    Steps,
    explain_failure,
    training_loss,
)
from fvgp_jax.training.priors import LogPrior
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
    log_prior: LogPrior | None = None,
    chains: int = 4,
    draws: int = 500,
    warmup: int = 150,
    target_acceptance: float = 0.8,
    devices: Sequence[Any] | None = None,
) -> Samples:
    """Draw from the posterior of the parameters, within their bounds. Works under jit and vmap.

    Chains start around the optimum that `fit` finds. The other arguments are those of `fit`.

    Args:
        key: A JAX random key.
        log_prior: A log density of params in natural units; it is flat, in those units, for any
            entry that it ignores. Without one, a parameter whose range is above zero gets a
            log-uniform prior, and any other a uniform one.
        chains, draws: How many chains, and how many draws to keep of each.
        warmup: Steps per chain in which the step size and the mass matrix adapt.
        target_acceptance: Nearer 1, steps are shorter: slower, with fewer divergences.
        devices: JAX devices to shard the chains over.
    """
    key = as_key(key)
    loss = training_loss(model, data, params, bounds, fixed, log_prior, Steps.COMPILED)
    loss = warm_start(loss, data).loss
    plan = nuts.Plan(chains, draws, warmup, target_acceptance, as_devices(devices))
    samples = sample_loss(key, loss, log_prior is not None, plan, explain_failure)
    if is_traced(samples):
        return samples
    worst = max(leaf.max(initial=1) for leaf in jax.tree.leaves(samples.r_hat))
    if not worst < _MAX_R_HAT or samples.divergences.sum() > _MAX_DIVERGENT * chains * draws:
        warnings.warn(
            f"The chains may not have converged: R-hat reaches {worst:.2f}, with "
            f"{samples.divergences.sum()} divergences. A log_prior, tighter bounds or a higher "
            "target_acceptance usually help.",
            ConvergenceWarning,
            2,
        )
    return placed_like(samples, data)
