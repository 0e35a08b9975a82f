"""The likelihood of a small state and its gradient: Kalman's filter and smoother, vectorised.

A step of a filter is too little work for XLA. So the sorted series is cut into lanes, which are
the last axis of every array and step side by side. A first pass sums up what each lane does to a
state that is given. A short loop over those summaries finds what every lane starts from, forwards
and backwards. The filter and the smoother then run in all lanes at once.

The state is (n, b, ...), as `packing` lays it out. Terms with a constant state,
the periodic ones, stay out of it: their harmonics are filtered as further columns of the values.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree
from fvgp_jax._base.control import tight_scan
from fvgp_jax._base.placement import on_cpu
from fvgp_jax._base.tuning import (
    LANE_GROUP,
    LANE_GROUP_WITH_CYCLES,
    LANE_STEPS_PER_ROOT,
    LANES_UP_TO_STATE,
    ONE_LANE_UP_TO,
    WHOLE_LOOP_ENTRIES,
)
from fvgp_jax.solvers import packing
from fvgp_jax.solvers.form import Form
from fvgp_jax.solvers.strips import System
from fvgp_jax.solvers.triangular import cholesky, inverse


class _Rows(NamedTuple):
    """Of a group of W lanes of T steps, all (T, W). G groups are stacked."""

    times: Array
    lag: Array
    noise: Array
    residual: Array


def takes(form: Form) -> bool:
    """Whether the state that moves is small, and observed alike at all times."""
    is_plain = not any(term.cycles for term, _ in form.moving)
    return is_plain and packing.observed(form).size <= LANES_UP_TO_STATE


def log_density(system: System) -> Array:
    """For `closed_form`. The system's `strips` are a `Form` and the sorted times."""
    return log_density_and_gradient(system)[0]  # XLA drops the smoother


def log_density_and_gradient(system: System) -> tuple[Array, Any]:
    """With harmonics Φ, C = C₀ + Φ Φᵀ, and the log density is the maximum over β and R of

    -½ log det C₀ - ½ |C₀^-½ [y - Φ β, Φ R]|² - ½ |[β, R]|² + log det R + constants.

    So its gradient is that of a Gaussian with the covariance C₀, at the best β and R.
    """
    valid, size = system.valid, len(system.valid)
    form = system.strips[0]
    shape = _layout(size, form)

    def in_lanes(values: Array, fill: Array | float = 0) -> Array:
        values = jnp.pad(values, (0, math.prod(shape) - size), constant_values=fill)
        return values.reshape(shape).swapaxes(1, 2)

    def rows_of(strips: Any, noise: Array, residual: Array) -> tuple[Form, _Rows]:
        form, times = strips
        lag, noise = jnp.pad(jnp.diff(times), (1, 0)), jnp.where(valid, noise, jnp.inf)
        residual = jnp.where(valid, residual, 0)
        parts = in_lanes(times), in_lanes(lag), in_lanes(noise, jnp.inf), in_lanes(residual)
        return form, _Rows(*parts)

    (form, rows), pull_back = jax.vjp(rows_of, *system[:3])
    ends, mixing = _ends(form, rows), None
    value = -math.log(2 * math.pi) / 2 * valid.sum(dtype=rows.lag.dtype)
    if _columns(form) > 1:
        mixing = _best_mixing(form, rows, ends[0])
        ends = [(_mixed(vectors, mixing), matrices) for vectors, matrices in ends]
        value += jnp.log(mixing.diagonal()).sum() - (jnp.sum(mixing**2) - len(mixing)) / 2
    parts = jax.lax.map(lambda group: _gaussian(form, mixing, *group), (rows, *ends))
    more, d_form = jax.tree.map(lambda leaf: leaf.sum(axis=0), parts[:2])
    value = jnp.where(jnp.isfinite(value + more), value + more, -jnp.inf)
    return value, pull_back((d_form, parts[2]))


def _columns(form: Form) -> int:
    """K: the values, and the harmonics."""
    return 1 + form.size - sum(term.order for term, _ in form.moving)


def _layout(size: int, form: Form) -> tuple[int, int, int]:
    """G, W and T. Many lanes make the steps few, but lengthen the loop that joins them."""
    (blocks, order), columns = packing.observed(form).shape, _columns(form)
    stored = size * blocks * order * max(order, columns)  # the changes, or the means
    if size <= ONE_LANE_UP_TO and stored <= WHOLE_LOOP_ENTRIES and on_cpu():
        return 1, 1, size
    count, groups = math.ceil(size**0.5 / LANE_STEPS_PER_ROOT), 1
    if on_cpu():
        steps, most = LANE_GROUP_WITH_CYCLES if columns > 1 else LANE_GROUP
        count = max(count, size // steps)
        groups = -(-count // most)
    width = -(-count // (8 * groups)) * 8
    return groups, width, -(-size // (groups * width))


def _values(form: Form, rows: _Rows) -> Array:
    """[y, Φ], (T, K, W)."""
    columns = [rows.residual[None]]
    for term, weights in zip(form.terms, form.weights, strict=True):
        if term.is_static:  # a weight of 0 must keep its slope
            root = jnp.sqrt(weights + (weights == 0) * np.finfo(weights.dtype).tiny ** 0.5)
            columns.append(root[:, None, None] * form.features(term, rows.times))
    return jnp.concatenate(columns).swapaxes(0, 1)


def _mixed(values: Array, mixing: Array | None) -> Array:
    return values if mixing is None else jnp.einsum("...kw,kl->...lw", values, mixing)


def _best_mixing(form: Form, rows: _Rows, starts: PyTree) -> Array:
    """[[1, 0], [-β, R]], (K, K), with β the harmonics' posterior mean and R Rᵀ their covariance."""

    seen = packing.observed(form)

    def gram(total: Array, group: PyTree) -> tuple[Array, None]:
        own, start = group
        *_, precision, errors = _filtered(seen, *_steps(form, own), own.noise, start)
        white = (errors * jnp.sqrt(precision)[:, None]).swapaxes(0, 1).reshape(len(total), -1)
        return total + white @ white.T, None

    identity: Any = jnp.eye(starts[0].shape[-2], dtype=rows.lag.dtype)
    total = jax.lax.scan(gram, identity, (rows, starts))[0]
    root = inverse(cholesky(total[1:, 1:]))
    return identity.at[1:].set(jnp.hstack([-root @ (root.T @ total[1:, :1]), root]))


def _gaussian(
    form: Form, mixing: Array | None, rows: _Rows, start: PyTree, end: PyTree
) -> tuple[Array, Form, _Rows]:
    """A group's part of -½ log det C₀ - ½ tr(valuesᵀ C₀⁻¹ values), and of its gradient."""
    steps, pull_back = jax.vjp(functools.partial(_steps, mixing=mixing), form, rows)
    seen = packing.observed(form)
    filtered = *_, precision, errors = _filtered(seen, *steps, rows.noise, start)
    *d_steps, d_noise = _smoothed(seen, *steps[:2], filtered, end)
    d_form, d_rows = pull_back(tuple(d_steps))
    value = jnp.log(jnp.where(rows.noise == jnp.inf, 1, precision)).sum()
    value -= jnp.sum(errors**2 * precision[:, None])
    return value / 2, d_form, d_rows._replace(noise=d_noise)


def _steps(form: Form, rows: _Rows, mixing: Array | None = None) -> tuple[Array, Array, Array]:
    """What the filter reads: the changes, the variances and the values."""
    values = _mixed(_values(form, rows), mixing)
    return packing.changes(form, rows.lag), packing.variances(form), values


def _sum(values: Array, axis: int) -> Array:
    """A sum that XLA keeps in memory. If it fused it into its users, each would compute it anew."""
    if values.shape[axis] > LANES_UP_TO_STATE:
        return values.sum(axis)
    return jax.lax.optimization_barrier(functools.reduce(jnp.add, jnp.unstack(values, axis=axis)))


def _observed(seen: np.ndarray, states: Array) -> Array:
    """The sum of the entries that are `seen`: (n, b, ...) to (...)."""
    last = 1 + max(np.nonzero(seen)[1], default=0)
    mask = np.expand_dims(seen[:, :last].ravel(), tuple(range(1, states.ndim - 1)))
    return _sum(states[:, :last].reshape(-1, *states.shape[2:]) * mask, 0)


def _constants(change: Array) -> tuple[Array, Array]:
    """The identity of one block, (1, b, b, 1), and which blocks lie on the diagonal."""
    count, order = change.shape[:2]
    identity = np.eye(order, dtype=change.dtype)[None, :, :, None]
    return identity, np.eye(count, dtype=change.dtype)[:, None, :, None, None]


def _left(blocks: Array, states: Array) -> Array:
    """The block-diagonal matrix (n, b, b, W) times states, (n, b, ..., W)."""
    return _sum(jnp.expand_dims(blocks, range(3, states.ndim)) * states[:, None], 2)


def _right(matrix: Array, blocks: Array) -> Array:
    """A matrix (n, b, n, b, W) times the transpose of a block-diagonal one."""
    return _sum(matrix[:, :, :, None] * blocks[None, None], 4)


def _step(
    seen: np.ndarray, state: PyTree, change: Array, variances: Array, noise: Array, values: Array
) -> PyTree:
    """The state after one more point; and its gain, precision and errors of prediction."""
    (mean, covariance), (identity, diagonal) = state, _constants(change)
    transition, square = identity + change, _sum(change[:, :, None] * change[:, None], 3)
    gained = -variances[:, :, None, None] * (change + change.swapaxes(1, 2) + square)
    mean = _left(transition, mean)
    covariance = _right(_left(transition, covariance), transition) + diagonal * gained[:, :, None]
    cross = _observed(seen, covariance)
    precision = 1 / (_observed(seen, cross) + noise)
    gain, errors = cross * precision[None, None], values - _observed(seen, mean)
    mean += gain[:, :, None] * errors[None, None]
    covariance -= gain[:, :, None, None] * cross[None, None]
    return (mean, covariance), (gain, precision, errors)


def _filtered(
    seen: np.ndarray, changes: Array, variances: Array, values: Array, noise: Array, start: PyTree
) -> tuple[Array, ...]:
    """At each step, the mean and the covariance before it, and what `_step` says of it."""

    def step(state: PyTree, row: PyTree) -> PyTree:
        after, found = _step(seen, state, row[0], variances, *row[1:])
        return after, (*state, *found)

    return tight_scan(step, start, (changes, noise, values))[1]


def _smoothed(
    seen: np.ndarray, changes: Array, variances: Array, filtered: PyTree, end: PyTree
) -> PyTree:
    """The slopes in the changes, the variances, the values and the noise.

    Bryson and Frazier's smoother carries r and N: the slope in the state's mean is r, and in its
    covariance (r rᵀ - N) / 2.
    """
    identity, diagonal = _constants(changes[0])
    stationary = diagonal * (variances[:, :, None, None] * identity)[:, :, None]
    seen = seen[:, :, None].astype(changes.dtype)

    def step(carry: PyTree, row: PyTree) -> PyTree:
        (r, n, d_variances), (change, (mean, covariance, gain, precision, errors)) = carry, row
        weights = errors * precision[None] - _sum(_sum(gain[:, :, None] * r, 0), 0)
        pulled = _sum(_sum(gain[:, :, None, None] * n, 0), 0)
        inverse = precision + _sum(_sum(gain * pulled, 0), 0)  # the diagonal of C⁻¹
        d_noise = (_sum(weights**2, 0) - inverse) / 2
        d_variances += d_noise[None, None] + _sum(r * weights[None, None], 2) + pulled
        half = seen * inverse[None, None] / 2 - pulled
        r += seen[:, :, None] * weights[None, None]
        n += seen[:, :, None, None] * half[None, None] + half[:, :, None, None] * seen[None, None]

        back, explained = (identity + change).swapaxes(1, 2), stationary - covariance
        earlier, moved = _left(back, r), _right(n, back)
        mean -= _sum(_sum(explained[:, :, :, :, None] * earlier[None, None], 2), 2)
        d_change = _sum(r[:, :, None] * mean[:, None], 3)
        d_change += _sum(_sum(moved[:, :, None] * explained[:, None], 4), 3)
        return (earlier, _left(back, moved), d_variances), (d_change, -weights, d_noise)

    start = *end, jnp.zeros_like(changes[0, :, 0])
    last, (d_changes, *others) = tight_scan(step, start, (changes, filtered), reverse=True)
    return d_changes, (seen * last[2]).sum(axis=2), *others


def _summary(form: Form, rows: _Rows) -> tuple[Array, Array, Array]:
    """Given the state z before it, a lane ends at N(F z + b, P), and its values have the log
    density η · z - ½ zᵀ J z plus a constant. The result is [F, b], P and [J, -η]: (n b, ..., W).
    """
    (changes, variances, values), seen = _steps(form, rows), packing.observed(form)
    shape, (_, columns, width) = seen.shape, values.shape
    size, dtype = math.prod(shape), rows.lag.dtype

    def step(carry: PyTree, row: PyTree) -> PyTree:
        (*state, information), (change, noise, values) = carry, row
        values = jnp.pad(values, [(size, 0), (0, 0)])
        state, (_, precision, errors) = _step(seen, state, change, variances, noise, values)
        information += (errors[:size] * precision[None])[:, None] * errors[None]
        return (*state, information), None

    zeros = jnp.zeros((size, size + columns, width), dtype)
    moved = zeros + np.eye(size, size + columns, dtype=dtype)[..., None]
    start = moved.reshape(*shape, -1, width), jnp.zeros((*shape, *shape, width), dtype), zeros
    end = tight_scan(step, start, (changes, rows.noise, values))[0]
    return jax.tree.map(lambda part: part.reshape(size, -1, width), end)


def _ends(form: Form, rows: _Rows) -> PyTree:
    """Of each lane: the mean and the covariance before it, and r and N after it."""
    shape, (groups, _, width) = packing.observed(form).shape, rows.lag.shape
    size, columns, dtype = math.prod(shape), _columns(form), rows.lag.dtype

    def product(left: Array, right: Array) -> Array:
        return (left[:, :, None] * right[None]).sum(axis=1)

    def forwards(state: PyTree, summary: PyTree) -> PyTree:
        (mean, covariance), (moved, gained, information) = state, summary
        f, j = moved[:, :size], information[:, :size]
        sides = jnp.hstack([f.T, j, -information[:, size:] - product(j, mean)])
        solved = jnp.linalg.solve(jnp.eye(size, dtype=dtype) + product(j, covariance), sides)
        spread = product(product(f, covariance), solved)
        mean = moved[:, size:] + product(f, mean) + spread[:, 2 * size :]
        covariance = gained + spread[:, :size]
        return (mean, (covariance + covariance.T) / 2), (state, solved)

    def backwards(after: PyTree, solved: Array) -> PyTree:
        back, n, r = jnp.split(solved, [size, 2 * size], axis=1)
        n += product(product(back, after[1]), back.T)
        return (r + product(back, after[0]), (n + n.T) / 2), after

    def in_lanes(vectors: Array, matrices: Array) -> tuple[Array, Array]:
        vectors = vectors.reshape(groups, width, *shape, columns)
        matrices = matrices.reshape(groups, width, *shape, *shape)
        return jnp.moveaxis(vectors, 1, -1), jnp.moveaxis(matrices, 1, -1)

    zeros, stationary = jnp.zeros((size, columns), dtype), jnp.diag(packing.variances(form).ravel())
    if groups == width == 1:
        return in_lanes(zeros, stationary), in_lanes(zeros, 0 * stationary)
    summaries = jax.lax.map(lambda own: _summary(form, own), rows)
    summaries = jax.tree.map(lambda a: jnp.moveaxis(a, 3, 1).reshape(-1, *a.shape[1:3]), summaries)
    starts, solved = jax.lax.scan(forwards, (zeros, stationary), summaries)[1]
    ends = jax.lax.scan(backwards, (zeros, jnp.zeros_like(stationary)), solved, reverse=True)[1]
    return in_lanes(*starts), in_lanes(*ends)
