"""`Filtered`: the factor of the state-space solver. A prediction reads one block of the data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, on_host
from fvgp_jax._base.blocks import map_blocks
from fvgp_jax._base.precision import jit
from fvgp_jax._base.pytrees import pytree, take
from fvgp_jax._base.tuning import STATE_ENTRIES
from fvgp_jax.kernels.base import state_space
from fvgp_jax.model.prior import Prior
from fvgp_jax.parameters.varied import Varied
from fvgp_jax.solvers import panels
from fvgp_jax.solvers.form import Form
from fvgp_jax.solvers.gaussian import floored_noise, remaining_variance, white_log_density
from fvgp_jax.solvers.panels import Block, Panel, Weights
from fvgp_jax.solvers.protocol import Factor, Sensitivity, Sites
from fvgp_jax.solvers.triangular import whiten, with_diagonal

_MOST_LEFT_OUT = 0.05  # of the noise, which the harmonics beyond the last may add without a warning


class _Ties(NamedTuple):
    """How the function at a new time bears on the data, in three steps.

    Attributes:
        seen, known: How the state at its block's start shows in it, (d,); and E times that.
        white: Its covariance with the block's innovations, (B,).
        ahead, weighed: Its covariance with the state at the block's end, given the data so far,
            (d,); and N times that.
    """

    seen: Array
    known: Array
    white: Array
    ahead: Array
    weighed: Array

    def sides(self) -> tuple[Array, Array]:
        """The data explain the first of one time times the second of another in its block."""
        left, right = (self.seen, self.white, self.ahead), (self.known, self.white, self.weighed)
        return jnp.concatenate(left, axis=-1), jnp.concatenate(right, axis=-1)


@pytree
class _Shown:
    """What is predicted, as booleans: for each of the form's terms, and for the prior's mean."""

    prior: Prior
    terms: Array
    has_mean: Array

    def mean(self, x: Array) -> Array:
        return jnp.where(self.has_mean, self.prior.mean(x), 0)


@pytree
class Filtered(Factor):
    """The sites in the order of time, as G blocks of B, and the panels of their Cholesky factor.

    Attributes:
        rows: Which site each entry of the blocks is, (G, B); N for padding.
        information: See `panels.information`.
    """

    sites: Sites
    form: Form
    rows: Array
    blocks: Block
    panels: Panel
    information: Array
    variance: Array
    left_out: Array
    usable: Array

    @staticmethod
    def of(form: Form, sites: Sites, order: Array, times: Array, noise: Array) -> Filtered:
        """For the times and all the noise of the sites, both in this order."""
        blocks = Block.cut(form, times, sites.valid[order])
        found = panels.factorized(form, blocks, panels.in_blocks(form, noise, 0))
        rows, later = (
            panels.in_blocks(form, order, len(order)),
            panels.information(form, blocks, found),
        )
        variance, usable = jnp.full_like(times, form.variance), jnp.isfinite(found.upper).all()
        return Filtered(sites, form, rows, blocks, found, later, variance, form.left_out, usable)

    @property
    def _factor(self) -> tuple[Form, Block, Panel]:
        return self.form, self.blocks, self.panels

    @property
    def _pivots(self) -> Array:
        return self.panels.upper.diagonal(axis1=1, axis2=2)

    def _sorted(self, columns: Array) -> Array:
        """(N, K) to (G, B, K), with zeros in masked rows."""
        return jnp.where(
            self.blocks.valid[..., None], jnp.take(columns, self.rows, 0, mode="clip"), 0
        )

    def _unsorted(self, values: Array) -> Array:
        """(G, B, ...) to (N, ...)."""
        zeros = jnp.zeros((len(self.variance), *values.shape[2:]), values.dtype)
        return zeros.at[self.rows].set(values, mode="drop")

    def _weights(self, columns: Array) -> tuple[Weights, Array]:
        """For columns in blocks; and L⁻¹ times them."""
        white = panels.whitened(*self._factor, columns)
        return panels.unwhitened(*self._factor, white), white

    def absorb(self, residual: Array) -> tuple[Weights, Array]:
        weights, white = self._weights(self._sorted(residual[:, None]))
        return weights, white_log_density(white[..., 0], self._pivots, self.blocks.valid)

    @jit
    def solved_residual(self, prior: Prior, weights: Weights) -> Array:
        return self._unsorted(weights.own[..., 0])

    @jit
    def solve(self, prior: Prior, vector: Array) -> Array:
        return self.solved_residual(prior, self.absorb(vector)[0])

    def log_det(self, prior: Prior) -> Array:
        return 2 * jnp.log(self._pivots).sum()

    def inverse_diagonal(self, prior: Prior) -> Array:
        diagonal = self._each(panels.inverse_diagonal, self.panels, self.information)
        return self._unsorted(diagonal * self.blocks.valid)

    def colour(self, white: Array) -> Array:
        draws = panels.coloured(*self._factor, self._sorted(white[:, None]))
        return jnp.where(self.sites.valid, self._unsorted(draws[..., 0]), white)

    def caveat(self) -> str | None:
        sites, left_out = on_host((self.sites, self.left_out))
        if left_out <= 0:
            return None
        noise = floored_noise(np.asarray(self.variance), sites.finite_noise)[sites.valid]
        if not noise.size or left_out < _MOST_LEFT_OUT * np.median(noise):
            return None
        return (
            f"A periodic kernel has more detail than {self.form.harmonics} harmonics hold. The "
            f"rest, of variance {left_out:.3g}, counts as noise, beside {np.median(noise):.3g} of "
            f"the data's own. Fit with StateSpace(harmonics={2 * self.form.harmonics})."
        )

    def _each[T](self, function: Callable[..., T], *rows: PyTree) -> T:
        """A function that needs about one panel's memory, for each entry of the rows."""
        count, entries = len(jax.tree.leaves(rows)[0]), (self.rows.shape[1] + self.form.size) ** 2
        size = max(STATE_ENTRIES // entries, 1)
        if count <= size:
            return jax.vmap(function)(*rows)
        return map_blocks(jax.vmap(lambda row: function(*row)), rows, size, traced=True)

    def _located(self, new: Array) -> tuple[Array, Array]:
        """The times of points, and the numbers of their blocks."""
        times = self.form.times(new)
        return times, jnp.maximum(jnp.searchsorted(self.blocks.start, times, side="right") - 1, 0)

    def _ties(self, form: Form, time: Array, k: Array) -> _Ties:
        block, panel, later = take((self.blocks, self.panels, self.information), k)
        (seen,), (ahead,) = block.generators(form, time[None])
        known, cross = panel.explained @ seen, form.covariance(time[None], block.times)[0]
        white = whiten(panel.upper, cross * block.valid) - panel.seen @ known
        ahead -= block.moved(form, known[:, None])[:, 0] + white @ panel.gain
        return _Ties(seen, known, white, ahead, later @ ahead)

    def _product(self, form: Form, weights: Weights, time: Array, k: Array) -> Array:
        """K(time, sites) times the vectors, (K,), given their part in its block."""
        return weights.product(form, take(self.blocks, k), time[None])[0]

    def _variance(self, form: Form, ties: _Ties) -> Array:
        explained = jnp.sum(jnp.multiply(*ties.sides()), -1) + ties.seen**2 @ form.static
        return remaining_variance(form.variance, explained)

    def as_term(self, prior: Prior, term: Prior | None) -> _Shown:
        own = self.form.terms
        if term is not None:
            own = state_space(term.model.kernel, tuple(range(self.sites.points.shape[1])))
        terms = np.array([each in own for each in self.form.terms])
        return _Shown(prior, terms, np.array(term is None))

    def moments(
        self, prior: Prior, weights: Weights, new: Array, term: Any = None
    ) -> tuple[Array, Array]:
        form = self.form.showing(term and term.terms)

        def one(time: Array, k: Array) -> tuple[Array, Array]:
            shift = self._product(form, take(weights, k), time, k)[0]
            return shift, self._variance(form, self._ties(form, time, k))

        return self._each(one, *self._located(new))

    def covariance(self, prior: Prior, new: Array) -> Array:
        """Between blocks, the earlier time's tie to the state is carried on to the later one."""
        form, (times, numbers) = self.form, self._located(new)
        identity: Array = jnp.eye(form.size, dtype=new.dtype)
        ties = self._each(lambda *at: self._ties(form, *at), times, numbers)

        def bridge(so_far: Array, row: tuple[Block, Panel, Array]) -> tuple[Array, Array]:
            block, panel, is_asked = row
            return jnp.where(is_asked, identity, panel.carried(form, block, so_far)), so_far

        is_asked = jnp.zeros(len(self.rows), bool).at[numbers].set(True)
        bridges = jax.lax.scan(bridge, identity, (self.blocks, self.panels, is_asked))[1]

        def row_of(carry: tuple[Array, Array], i: Array) -> PyTree:
            (carried, last), k, own = carry, numbers[i], take(ties, i)

            def onwards() -> Array:
                block, panel = take((self.blocks, self.panels), last)
                through = panel.carried(form, block, carried)
                return bridges[k] @ jnp.where(numbers[None] == last, ties.ahead.T, through)

            carried = jax.lax.cond(k > last, onwards, lambda: carried)
            block, panel = take((self.blocks, self.panels), k)
            later = panel.carried(form, block, own.weighed[:, None], back=True)[:, 0]
            return (carried, k), (own.seen - own.white @ panel.seen - later) @ carried

        order = jnp.argsort(numbers)
        apart = jax.lax.scan(row_of, (0 * ties.ahead.T, numbers.min()), order)[1][
            jnp.argsort(order)
        ]
        left, right = ties.sides()
        near = form.covariance(times, times) - (left @ right.T + right @ left.T) / 2
        near += form.left_out * (times[:, None] == times[None])
        matrix = jnp.where(numbers[:, None] == numbers[None], near, apart + apart.T)
        return with_diagonal(matrix, self._variance(form, ties))

    def _retimed(self, prior: Prior, x: Array, blocks: Block, rows: Array) -> Block:
        """Blocks whose times follow the prior's features, which may have parameters."""
        if prior.model.features is None:
            return blocks
        times = self.form.times(prior.points(jnp.take(x, rows.ravel(), 0, mode="clip")))
        moves = times - jax.lax.stop_gradient(times)
        return blocks._replace(times=blocks.times + moves.reshape(rows.shape))

    def sensitivity(self, prior: Prior, varied: Varied, x: Array, weights: Weights) -> Sensitivity:
        """It keeps C⁻¹ [D, S], and the slopes of the weights' sums."""

        def at(change: Array) -> PyTree:
            moved = prior.moved(varied, change)
            form = self.form.at(moved.params)
            blocks = self._retimed(moved, x, self.blocks, self.rows).at(form)
            summed = Weights.of(form, blocks, weights.own)
            product = self._each(
                lambda w, block: w.product(form, block, block.times), summed, blocks
            )
            product += self._sorted((moved.noise(x) + form.left_out)[:, None]) * weights.own
            return moved.mean(x), product[..., 0] * blocks.valid, summed[1:]

        count = sum(varied.sizes)
        trend, stretched, sums = jax.jacfwd(at)(jnp.zeros(count, x.dtype))
        slopes = jnp.concatenate([self._sorted(trend), stretched], axis=2)
        solved, white = self._weights(slopes)
        mean, covariance = jnp.split(white.reshape(-1, 2 * count), 2, axis=1)
        score, stretch = jnp.sum(weights.own * slopes, axis=(0, 1)).reshape(2, count)
        informations = mean.T @ mean, covariance.T @ covariance / 2
        trend *= self.sites.valid[:, None]
        return Sensitivity(trend, *informations, score, stretch, (solved, sums))

    def solved_slopes(self, kept: Any) -> Array:
        return self._unsorted(kept[0].own)

    def moments_and_slopes(
        self,
        prior: Prior,
        varied: Varied,
        x: Array,
        weights: Weights,
        kept: Any,
        new: Array,
        term: Any = None,
    ) -> tuple[Array, Array, Array]:
        points, (solved, d_sums) = prior.points(new), kept
        part = term or self.as_term(prior, None)
        shown = self.form.showing(part.terms)

        def one(row: Array, time: Array, k: Array) -> tuple[Array, Array, Array]:
            own = take(weights, k)

            def mean_at(changes: Array) -> tuple[Array, Array]:
                trend = prior.moved(varied, changes[0]).mean(row[None])[0] * part.has_mean
                moved = prior.moved(varied, changes[1])
                form, times = shown.at(moved.params), shown.times(moved.points(row[None]))
                earlier, later = (slopes[k] @ changes[1] for slopes in d_sums)
                summed = Weights(own.own, own.earlier + earlier, own.later + later)
                block = self._retimed(moved, x, *take((self.blocks, self.rows), k))
                shift = summed.product(form, block, times)[0, 0]
                return trend + shift, shift

            still = jnp.zeros((2, sum(varied.sizes)), new.dtype)
            slopes, shift = jax.grad(mean_at, has_aux=True)(still)
            slopes = slopes.ravel() - self._product(shown, take(solved, k), time, k)
            return shift, self._variance(shown, self._ties(shown, time, k)), slopes

        return self._each(one, new, *self._located(points))
