"""Likelihoods: functions `likelihood(y, f, params)` that give log p(y | f) of one observation."""

from fvgp_jax.likelihoods.counts import bernoulli, binomial, negative_binomial, poisson
from fvgp_jax.likelihoods.student import student_t

__all__ = ["bernoulli", "binomial", "negative_binomial", "poisson", "student_t"]
