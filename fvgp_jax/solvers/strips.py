"""The compiled log density of a Gaussian, and its gradient, from strips of the lower triangle.

Factorising strip by strip skips the kernel's upper triangle, and leaves most of the work to matrix
products, which XLA does fast.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import jax.numpy as jnp

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.placement import on_cpu
from fvgp_jax._base.tuning import (
    STRIPS_ELSEWHERE,
    STRIPS_ON_CPU,
    for_size,
)
from fvgp_jax.model.prior import OnHost, Prior
from fvgp_jax.solvers.gaussian import floored_noise, pull_diagonal, white_log_density
from fvgp_jax.solvers.protocol import Sites
from fvgp_jax.solvers.triangular import cholesky, inverse, unwhiten, whiten, with_diagonal


class System(NamedTuple):
    """residual ~ N(0, K + diag(noise)) over the valid rows.

    `strips` are K[s:, s:t] for consecutive ranges s:t; a whole K is one strip. The rest are (N,).
    """

    strips: tuple[Any, ...]
    noise: Array
    residual: Array
    valid: Array

    @staticmethod
    def of(prior: Prior, sites: Sites, residual: Array, *, whole: bool = False) -> System:
        points = sites.points
        whole = whole or isinstance(prior.model.kernel, OnHost)
        edges = [0, len(points)] if whole else strip_edges(len(points))
        pairs = [(points[s:], points[s:t]) for s, t in pairwise(edges)]
        strips = tuple(prior.block(*pair) for pair in pairs)
        return System(strips, sites.finite_noise, residual, sites.valid)


def strip_edges(size: int) -> list[int]:
    """Where to cut K. More strips save arithmetic, but each adds to the time to compile."""
    count = for_size(STRIPS_ON_CPU if on_cpu() else STRIPS_ELSEWHERE, size)
    width = size // count // 16 * 16 + 8  # rows of 2ᵏ numbers would collide in the cache
    return [width * i for i in range(count)] + [size]


def _prior_variance(system: System) -> Array:
    return jnp.concatenate([jnp.diagonal(strip) for strip in system.strips])


class Panel(NamedTuple):
    """Columns s:t of the Cholesky factor L, and the same rows of L⁻¹ residual."""

    upper: Array  # L[s:t, s:t]ᵀ
    below: Array  # L[t:, s:t]
    white: Array


def eliminate(system: System) -> tuple[list[Panel], Array]:
    """The panels of the factor, and the log density."""
    valid = system.valid
    diagonal = jnp.where(valid, floored_noise(_prior_variance(system), system.noise), 1)
    residual = jnp.where(valid, system.residual, 0)
    panels: list[Panel] = []
    for strip in system.strips:
        height, width = strip.shape
        rows = valid[-height:]
        strip = jnp.where(rows[:, None] & rows[None, :width], strip, 0)
        for below in (panel.below[-height:] for panel in panels):
            strip -= below @ below[:width].T
        own = jnp.where(jnp.eye(width, dtype=bool), diagonal[None, -height:][:, :width], 0)
        upper = cholesky(strip[:width] + own)
        below = whiten(upper, strip[width:]) if height > width else strip[width:]
        panels.append(Panel(upper, below, whiten(upper, residual[:width])))
        residual = residual[width:] - below @ panels[-1].white
    pivots = jnp.concatenate([jnp.diagonal(panel.upper) for panel in panels])
    return panels, white_log_density(
        jnp.concatenate([panel.white for panel in panels]), pivots, valid
    )


def log_density(system: System) -> Array:
    """The log density; -inf if the matrix is not positive definite."""
    return eliminate(system)[1]


def _invert(panels: list[Panel]) -> tuple[list[Array], Array]:
    """The strips of C⁻¹, from the last one back by Takahashi's recursion, and C⁻¹ residual."""
    strips: list[Array] = []
    trailing, weights = None, panels[0].white[:0]  # C⁻¹[t:, t:] and the weights from t on
    for upper, below, white in reversed(panels):
        weights = jnp.concatenate([unwhiten(upper, white - weights @ below), weights])
        root = inverse(upper)
        strip = root @ root.T
        if trailing is None:
            trailing = strip
        else:
            coupling = below @ root.T
            side = -trailing @ coupling
            strip = jnp.concatenate([strip - coupling.T @ side, side])
            trailing = jnp.concatenate([strip, jnp.concatenate([side.T, trailing])], axis=1)
        strips.insert(0, strip)
    return strips, weights


def log_density_and_gradient(
    system: System,
) -> tuple[Array, tuple[tuple[Array, ...], Array, Array]]:
    """The log density, and its gradient in the strips, the noise and the residual.

    In closed form, d log p = ½ tr((w wᵀ - C⁻¹) dC) - wᵀ d residual, with w = C⁻¹ residual.
    """
    panels, value = eliminate(system)
    precisions, weights = _invert(panels)
    precision = jnp.concatenate([jnp.diagonal(strip) for strip in precisions])
    d_diagonal = jnp.where(system.valid, weights**2 - precision, 0) / 2
    d_variance, d_noise = pull_diagonal(_prior_variance(system), system.noise, d_diagonal)
    d_strips = []
    for strip in precisions:
        height, width = strip.shape
        rows = weights[-height:]
        # Entries below the diagonal block stand for their mirror images too.
        share = jnp.where(jnp.arange(height) < width, 0.5, 1).astype(strip.dtype)
        d_strip = share[:, None] * (rows[:, None] * rows[None, :width] - strip)
        d_strips.append(with_diagonal(d_strip, d_variance[-height:][:width]))
    return value, (tuple(d_strips), d_noise, -weights)
