"""The Cholesky factorisation of a sorted series, a block of B points at a time.

All that the blocks before a time say of those after it passes through the state there. So below
its diagonal block, a block column of the factor is a matrix (d, B) times transitions. This is
Kalman's filter with B observations in a step, whose work is matrix products for any size of state.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fvgp_jax._base.arrays import Array, PyTree
from fvgp_jax._base.tuning import STATE_BLOCKS, for_size
from fvgp_jax.solvers.form import Form
from fvgp_jax.solvers.gaussian import white_log_density
from fvgp_jax.solvers.strips import System
from fvgp_jax.solvers.triangular import cholesky, inverse, unwhiten, whiten


class Block(NamedTuple):
    """Sorted times, (B,), up to where the next block starts. Stacked, G of them are the series.

    `changes` are the form's from start to end, which every pass would otherwise compile anew.
    """

    times: Array
    valid: Array
    start: Array
    end: Array
    changes: PyTree = None

    @staticmethod
    def cut(form: Form, times: Array, valid: Array) -> Block:
        times = in_blocks(form, times, times[-1])
        edges = jax.lax.stop_gradient(jnp.append(times[:, 0], times[-1, -1]))
        return Block(times, in_blocks(form, valid, False), edges[:-1], edges[1:]).at(form)

    def at(self, form: Form) -> Block:
        """The same stacked blocks, for this form's parameters."""
        return self._replace(changes=form.changes(self.end - self.start))

    def generators(self, form: Form, times: Array) -> tuple[Array, Array]:
        """What ties times in this block, (M,), to the states at its start and its end: (M, d)."""
        return form.after(times, self.start), form.before(times, self.end)

    def moved(self, form: Form, states: Array, *, transposed: bool = False) -> Array:
        """The transition A over this block, or its transpose, times states (d, K)."""
        return form.moved(self.changes, states, transposed=transposed)


class Panel(NamedTuple):
    """A block's part of the factor. Its innovations are its values given the past, whitened.

    Attributes:
        upper: U, (B, B), where UᵀU is the covariance of its values given the past.
        explained: E, (d, d): by how much the past lessens the covariance of the state at its start.
            `Form.covariance` leaves out the static entries, so for those E is minus the covariance.
        seen: H, (B, d): how that state shows in the innovations.
        gain: W, (B, d): the covariance of the innovations with the state at its end.
    """

    upper: Array
    explained: Array
    seen: Array
    gain: Array

    def carried(self, form: Form, block: Block, errors: Array, *, back: bool = False) -> Array:
        """Φ = A - WᵀH, which takes the error of the filtered state through the block; or Φᵀ."""
        first, second = (self.gain, self.seen) if back else (self.seen, self.gain)
        return block.moved(form, errors, transposed=back) - second.T @ (first @ errors)


class Weights(NamedTuple):
    """K vectors in blocks, (G, B, K). All that a block's part of a product with the kernel's matrix
    needs of the blocks before it, and of those after it, are two sums, (G, d, K).
    """

    own: Array
    earlier: Array
    later: Array

    @staticmethod
    def of(form: Form, blocks: Block, own: Array) -> Weights:
        def step(later: Array, row: tuple[Block, Array]) -> tuple[Array, Array]:
            block, values = row
            more = form.after(block.times, block.start).T @ values
            return block.moved(form, later, transposed=True) + more, later

        total, later = jax.lax.scan(step, _zeros(form, own.shape[2]), (blocks, own), reverse=True)
        return Weights(own, _earlier(form, blocks, own, total), later)

    def product(self, form: Form, block: Block, times: Array) -> Array:
        """Of one block's part: K(times in the block, the series) times the vectors, (M, K)."""
        after, before = block.generators(form, times)
        near = form.covariance(times, block.times) @ self.own
        return near + after @ self.earlier + before @ self.later


def _earlier(form: Form, blocks: Block, own: Array, total: Array) -> Array:
    """The first sums of `Weights`, given the second over all blocks."""

    def step(earlier: Array, row: tuple[Block, Array]) -> tuple[Array, Array]:
        block, values = row
        return block.moved(form, earlier) + form.before(block.times, block.end).T @ values, earlier

    return jax.lax.scan(step, form.static[:, None] * total, (blocks, own))[1]


def in_blocks(form: Form, values: Array, fill: Array | float) -> Array:
    """(N,) to (G, B)."""
    size = min(for_size(STATE_BLOCKS, form.size), len(values))
    return jnp.pad(values, (0, -len(values) % size), constant_values=fill).reshape(-1, size)


def _panel(form: Form, explained: Array, block: Block, noise: Array) -> tuple[Array, Panel]:
    """E at the block's end, and the panel."""
    valid, own = block.valid, form.covariance(block.times, block.times)
    seen, before = (part * valid[:, None] for part in block.generators(form, block.times))
    known = explained @ seen.T
    own = own * (valid[:, None] & valid[None]) - seen @ known
    upper = cholesky(own + jnp.diag(jnp.where(valid, noise, 1)))
    seen, gain = jnp.split(
        whiten(upper, jnp.vstack([seen.T, before.T - block.moved(form, known)])), 2
    )
    after = block.moved(form, block.moved(form, explained).T) + gain @ gain.T
    return (after + after.T) / 2, Panel(upper, explained, seen.T, gain.T)


def _zeros(form: Form, columns: int) -> Array:
    return jnp.zeros((form.size, columns), form.origin.dtype)


def factorized(form: Form, blocks: Block, noise: Array) -> Panel:
    """The panels, for the noise (G, B)."""
    start: Array = -jnp.diag(form.static)
    return jax.lax.scan(lambda e, row: _panel(form, e, *row), start, (blocks, noise))[1]


def information(form: Form, blocks: Block, panels: Panel) -> Array:
    """N, (G, d, d): the precision that all later blocks have for the state at a block's end."""

    def step(later: Array, row: tuple[Block, Panel]) -> tuple[Array, Array]:
        block, panel = row
        half = panel.carried(form, block, later, back=True)
        return panel.carried(form, block, half.T, back=True) + panel.seen.T @ panel.seen, later

    return jax.lax.scan(step, _zeros(form, form.size), (blocks, panels), reverse=True)[1]


def _innovations(form: Form, mean: Array, block: Block, panel: Panel, values: Array) -> PyTree:
    white = whiten(panel.upper, values.T).T - panel.seen @ mean
    return block.moved(form, mean) + panel.gain.T @ white, white


def whitened(form: Form, blocks: Block, panels: Panel, values: Array) -> Array:
    """L⁻¹ values, for C = L Lᵀ and values (G, B, K)."""
    start = _zeros(form, values.shape[2])
    return jax.lax.scan(
        lambda m, row: _innovations(form, m, *row), start, (blocks, panels, values)
    )[1]


def unwhitened(form: Form, blocks: Block, panels: Panel, white: Array) -> Weights:
    """L⁻ᵀ white."""

    def step(later: Array, row: tuple[Block, Panel, Array]) -> PyTree:
        block, panel, own = row
        own -= panel.gain @ later
        earlier = block.moved(form, later, transposed=True) + panel.seen.T @ own
        return earlier, (unwhiten(panel.upper, own.T).T, later)

    start = _zeros(form, white.shape[2])
    total, (solved, later) = jax.lax.scan(step, start, (blocks, panels, white), reverse=True)
    return Weights(solved, _earlier(form, blocks, solved, total), later)


def coloured(form: Form, blocks: Block, panels: Panel, white: Array) -> Array:
    """L white."""

    def step(mean: Array, row: tuple[Block, Panel, Array]) -> PyTree:
        block, panel, own = row
        return block.moved(form, mean) + panel.gain.T @ own, panel.upper.T @ (
            own + panel.seen @ mean
        )

    return jax.lax.scan(step, _zeros(form, white.shape[2]), (blocks, panels, white))[1]


def inverse_diagonal(panel: Panel, later: Array) -> Array:
    """A block's part of the diagonal of C⁻¹, (B,), from its `information`."""
    root = inverse(panel.upper)
    gain = root @ panel.gain
    return jnp.sum(root**2, axis=1) + jnp.sum(gain @ later * gain, axis=1)


def log_density(system: System) -> Array:
    """For `closed_form`. The system's `strips` are a `Form` and the sorted times."""
    (form, times), noise, residual, valid = system
    values = (in_blocks(form, jnp.where(valid, part, 0), 0) for part in (noise, residual))

    @jax.checkpoint  # a gradient keeps only the state between the blocks
    def step(carry: tuple[Array, Array], row: tuple[Block, Array, Array]) -> PyTree:
        block, noise, residual = row
        explained, panel = _panel(form, carry[0], block, noise)
        mean, white = _innovations(form, carry[1], block, panel, residual[:, None])
        return (explained, mean), white_log_density(
            white[:, 0], panel.upper.diagonal(), block.valid
        )

    start = -jnp.diag(form.static), _zeros(form, 1)
    return jax.lax.scan(step, start, (Block.cut(form, times, valid), *values))[1].sum()


def log_density_and_gradient(system: System) -> tuple[Array, PyTree]:
    valid = system.valid
    return jax.value_and_grad(lambda parts: log_density(System._make((*parts, valid))))(system[:3])
