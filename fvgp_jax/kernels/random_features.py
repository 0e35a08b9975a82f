"""Random features of the built-in kernels: φ(x) with mean 0 and E[φ(x1) φ(x2)] = k(x1, x2).

Independent features add for a sum of kernels, and multiply for a product.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array
from fvgp_jax.kernels import seasonal, stationary
from fvgp_jax.kernels.composed import OnColumns, Product, Sum
from fvgp_jax.kernels.coregional import Coregional
from fvgp_jax.kernels.nonstationary import NonStationary, Polynomial
from fvgp_jax.parameters.columns import of_output, per_column
from fvgp_jax.parameters.trees import Params

_MATERN = {stationary.exponential: 0.5, stationary.matern32: 1.5, stationary.matern52: 2.5}


def random_features(kernel: Any, key: Array, params: Params, x: Array, count: int) -> Array:
    """`count` independent features at x, (N, D), as (N, count)."""
    key, other = jax.random.split(key)
    if isinstance(kernel, Sum | Product):
        parts = [
            random_features(term, jax.random.fold_in(key, i), params[name], x, count)
            for i, (name, term) in enumerate(kernel.terms)
        ]
        return sum(parts) if isinstance(kernel, Sum) else math.prod(parts)
    if isinstance(kernel, OnColumns):
        return random_features(kernel.kernel, key, params, kernel.chosen(x), count)
    if isinstance(kernel, NonStationary):
        return kernel.amplitude(x, params)[:, None] * random_features(
            kernel.kernel, key, params, x, count
        )
    if isinstance(kernel, Coregional):
        root = jnp.hstack([params["mixing"], jnp.diag(jnp.sqrt(params["own_variance"]))])
        loads = of_output(root, x) @ jax.random.normal(other, (root.shape[1], count), x.dtype)
        return loads * random_features(kernel.kernel, key, params, x[:, :-1], count)
    if isinstance(kernel, Polynomial):
        z = jnp.hstack([jnp.ones_like(x[:, :1]), kernel.scaled(x, params)])
        signs = jax.random.rademacher(key, (kernel.degree, z.shape[1], count), x.dtype)
        return jnp.sqrt(params["variance"]) * math.prod(z @ each for each in signs)
    z, stretch = _as_scale_mixture(kernel, other, params, x, count)
    direction_key, phase_key = jax.random.split(key)
    frequencies = stretch * jax.random.normal(direction_key, (z.shape[1], count), x.dtype)
    phases = 2 * jnp.pi * jax.random.uniform(phase_key, (1, count), x.dtype)
    return jnp.sqrt(2 * params["variance"]) * jnp.cos(z @ frequencies + phases)


def _as_scale_mixture(
    kernel: Any, key: Array, params: Params, x: Array, count: int
) -> tuple[Array, Array]:
    """Inputs z and random scales s, (1, count), such that k = variance E exp(-s² |Δz|² / 2)."""
    if kernel in (seasonal.periodic, seasonal.quasi_periodic):
        z = seasonal.on_circles(x, params)
        if kernel is seasonal.quasi_periodic:
            z = jnp.hstack([z, x / per_column(params["decay"], x, "decay")])
        return z, 1
    if kernel not in (*_MATERN, stationary.squared_exponential, stationary.rational_quadratic):
        kernel = getattr(kernel, "function", kernel)  # of a snapshot
        raise NotImplementedError(
            f"The kernel {getattr(kernel, '__name__', kernel)} has no random features. Pass "
            "anchors=, points that cover the region of interest, and the draw is made from those."
        )
    z = x / per_column(params["lengthscale"], x, "lengthscale")
    if kernel is stationary.squared_exponential:
        return z, 1
    shape = _MATERN[kernel] if kernel in _MATERN else params["alpha"]
    ratio = jax.random.gamma(key, shape, (1, count), x.dtype) / shape
    return z, ratio ** (-0.5 if kernel in _MATERN else 0.5)
