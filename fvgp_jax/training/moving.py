"""Learning a solver's own inputs, such as inducing points, together with the params."""

from typing import NamedTuple

import numpy as np

from fvgp_jax._base.arrays import Array, on_host
from fvgp_jax._base.placement import placed_like
from fvgp_jax._base.pytrees import take
from fvgp_jax._base.threads import sharing_cores
from fvgp_jax.inference.gradients import gradients_with
from fvgp_jax.inference.problem import system_of
from fvgp_jax.optimize.lbfgs import LBFGS
from fvgp_jax.optimize.loss import Loss
from fvgp_jax.optimize.search import Limits, running
from fvgp_jax.solvers.exact import solver_of
from fvgp_jax.solvers.prepared import Learned, Prepared, plan_of
from fvgp_jax.solvers.protocol import Movable
from fvgp_jax.training.bound_loss import BoundLoss
from fvgp_jax.training.objective import prior_at, regression_at
from fvgp_jax.training.warm_start import WarmStart

# The search ends when so many losses lie within so many nats a row, which is about the share by
# which those steps have lowered the error of predictions.
_PATIENCE, _WORTHWHILE = 5, 1e-3
_INVERSE_CURVATURE = 0.5  # at first, in spacings squared a nat; a factor of 4 hardly matters


class _Joint(NamedTuple):
    """The loss at a point of its space, followed by each entry's move in units of its spacing.

    It is estimated from a sample of the rows, each of which stands for `weight` of them.
    """

    loss: Loss  # of the sample
    movable: Movable
    weight: float

    def split(self, point: Array) -> tuple[Array, Array]:
        """The point in the space, and the inputs."""
        start, spacing, *_ = self.movable
        own, moves = np.split(point, [len(point) - start.size])
        return own, start + spacing * moves.reshape(start.shape)

    def with_gradient(self, point: Array) -> tuple[Array, Array]:
        own, inputs = self.split(point)
        prior, sample = prior_at(self.loss, own), self.loss.objective.data
        if isinstance(self.loss, BoundLoss):
            planned = Prepared.of(sample, solver_of(prior.model).plan_with(inputs, len(sample.y)))
            found = self.loss.gradients(gradients_with, prior, planned, inputs)
        else:
            found = on_host(gradients_with(prior, sample, inputs))
        value, gradient, d_inputs = (self.weight * part for part in found)
        more, slope = on_host(self.loss.objective.prior.with_gradient(prior.params))
        slopes = (gradient + slope) * self.loss.space.slope(own), d_inputs * self.movable.spacing
        return -(value + more).astype(point.dtype), -np.append(*slopes).astype(point.dtype)

    def limits(self, x: Array, steps: int) -> Limits:
        """The inputs stay within the range of x, where the model's functions are defined."""
        (start, spacing, *_), own = self.movable, Limits.of(self.loss.space, max_steps=steps)
        low, high = (
            (edge[None] - start) / np.where(spacing > 0, spacing, np.inf)
            for edge in (x.min(axis=0), x.max(axis=0))
        )
        return own._replace(lower=np.append(own.lower, low), upper=np.append(own.upper, high))


def with_inputs_learned(warm: WarmStart, max_steps: int) -> WarmStart:
    """After a first search with L-BFGS, move its plan's inputs, in up to half of `max_steps`."""
    rule, steps_left = warm.optimizer, max_steps // 2 - warm.steps
    if not (isinstance(rule, LBFGS) and warm.steps > 0 and steps_left > 0):
        return warm
    loss, rows = warm.loss, warm.loss.objective.data
    if plan_of(rows) is None:
        return warm
    data, solver = on_host(rows.plain()).filled(), solver_of(loss.objective.model)
    prior, regression = regression_at(loss, warm.point)
    sites = on_host(system_of(prior, on_host(regression.plain()).filled())[0])
    movable = solver.movable(prior, on_host(plan_of(rows)), data.x, sites, _WORTHWHILE)
    if movable is None:
        return warm
    sample, count = take(data, movable.rows), int(data.valid.sum())
    joint = _Joint(loss.with_data(sample), movable, count / int(sample.valid.sum()))
    limits, zeros = joint.limits(data.x, min(movable.steps, steps_left)), 0 * movable.start.ravel()
    rule = rule.extended(len(warm.point), zeros + _INVERSE_CURVATURE)
    search, losses = rule.start(np.append(warm.point, zeros)), [np.inf] * _PATIENCE
    with sharing_cores():
        while running(search) and not losses[-_PATIENCE] - losses[-1] < _WORTHWHILE * count:
            search = rule.step(joint, limits, search)
            losses.append(float(search.loss))
    warm = warm._replace(steps=warm.steps + int(search.steps))
    point, inputs = joint.split(search.point)
    if np.array_equal(inputs, movable.start):
        return warm
    plan = placed_like(solver.plan_with(inputs, len(data.y)), rows)
    learned = Learned(inputs, Learned.checksum_of(data))
    return warm._replace(loss=loss.with_data(Prepared.of(rows, plan)), point=point, learned=learned)
