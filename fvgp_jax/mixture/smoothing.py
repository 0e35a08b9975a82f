from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fvgp_jax.solvers import solver_of

Array = Any


class Learner(NamedTuple):
    point: Array
    momentum: Array
    size: Array


class Smoothed(NamedTuple):
    value: Array
    variance: Array
    left_out_value: Array
    left_out_variance: Array


def standardised(values, noise, valid):
    weights = valid / (noise + 1)
    weights /= weights.sum()
    centre = weights @ values
    return centre, jnp.sqrt(
        jnp.minimum(weights @ (values - centre) ** 2 + 1 / jnp.sum(valid / noise), 9) + 1e-12
    )


def affine(point, centre, scale, ls):
    return centre + scale * point[-1], scale * jnp.exp(0.3 * point[-2] * ls)


def smooth(model, space, layout, learner, values, noise, ls, rate, age, PRIOR):
    c, s = standardised(values, noise, layout.valid)

    def log_likelihood(point, values, noise):
        centre, scale = affine(point, c, s, ls)
        data = layout.unchecked(y=(values - centre) / scale, noise_variance=noise / scale**2)
        return (
            solver_of(model).log_likelihood(model, space.params(point[:-2]), data)
            - PRIOR * (point**2).sum() / 2
            - jnp.log(scale).sum()
        )

    slope, d_y, d_known = jax.grad(log_likelihood, (0, 1, 2))(learner.point, values, noise)
    precision = jnp.maximum(d_y**2 - 2 * d_known, 1e-30)
    smoothed = Smoothed(
        values + noise * d_y,
        noise * jnp.clip(1 - noise * precision, 0, 1),
        values + d_y / precision,
        jnp.clip(1 / precision - noise, 0, 100),
    )
    momentum = B1 * learner.momentum + (1 - B1) * slope
    size = B2 * learner.size + (1 - B2) * slope**2
    step = rate * (momentum / (1 - B1**age)) / (jnp.sqrt(size / (1 - B2**age)) + 1e-2)
    return Learner(
        jnp.clip(learner.point + step, jnp.r_[space.lower, 0, -30], jnp.r_[space.upper, 4, 30]),
        momentum,
        size,
    ), smoothed


B1, B2 = 0.5, 0.8
