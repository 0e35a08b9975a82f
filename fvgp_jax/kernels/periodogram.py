"""Periods that the data suggest. The likelihood has an optimum at every alias, so a search must
start close to the right one.
"""

from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from fvgp_jax._base.arrays import Array, is_traced, namespace
from fvgp_jax._base.control import map_rows, repeat, select
from fvgp_jax._base.pytrees import pytree, stack_trees
from fvgp_jax.parameters.ranges import Clues

_CELLS = 2**14  # the fewest that the inputs are binned on, so that a transform serves any sampling
_OVERSAMPLING = 8  # frequencies tried per cycle over the span of the inputs
_ALIASED = 0.9  # the height of the sampling's own spectrum at which it repeats like a grid's
# A fundamental replaces its harmonic if it explains this share of what the harmonic does, and this
# many times the residual variance, which noise alone (χ² with 2 degrees) does once in 20,000.
_FUNDAMENTAL_SHARE, _FUNDAMENTAL_CHI2 = 0.02, 20
_HARMONICS = 3  # that are removed with a cycle. A week's seventh is a day, which is another cycle.
_SIGNIFICANT = 3.0  # nats beyond what the best of so many frequencies gains on noise
_BACKGROUND = 0.3, 6  # the share of a frequency each way, and cycles, that its background spans
_SLOW_WAVES = 12  # half cycles over the span
_SAME = 0.5  # cycles over the span, within which two periods lead to one optimum
_RIDGE = 1e-6  # for a sine that vanishes at every input
_DAMPING = 1.01  # keeps the power finite where the sampling cannot tell sine from cosine


class Sampling(NamedTuple):
    """One column of the inputs, as Lomb and Scargle's periodogram needs it for F frequencies."""

    position: Array  # from 0 to 1, (N,)
    series: Array  # (T, N)
    span: Array
    window: Array  # the transform of each series' mask at twice each frequency, (T, F)
    allowed: Array  # (F,)
    shortest: Array  # period that it resolves

    @staticmethod
    def of(x: Array, series: Array, low: Array, high: Array) -> Sampling:
        """For x, (N,), and periods from `low` to `high`."""
        xp = namespace(x, series, low, high)
        span = xp.where(xp.ptp(x) > 0, xp.ptp(x), 1)
        position = (x - x.min()) / span
        window = _transform(position, series.astype(x.dtype))
        cycles = _cycles(window.shape[1] // 2 + 1, x.dtype)

        # Even sampling repeats every peak past its Nyquist frequency. Uneven sampling sees further.
        gaps = xp.diff(xp.sort(position), append=2.0)
        nyquist = xp.maximum(0.5 / xp.nanmedian(xp.where(gaps > 0, gaps, np.nan)), 2)
        repeats = xp.abs(window[:, : len(cycles)]).sum(axis=0) > _ALIASED * series.sum()
        alias = xp.where(repeats & (cycles > nyquist), cycles, cycles[-1]).min()
        most = xp.maximum(nyquist, xp.minimum(alias / 2, 8 * nyquist))

        wanted = (cycles >= span / high) & (cycles * low <= span)
        resolved = wanted & (cycles >= 1) & (cycles <= most)
        allowed = xp.where(resolved.any(), resolved, wanted)
        return Sampling(position, series, span, window[:, ::2], allowed, span / most)

    @property
    def cycles(self) -> np.ndarray:
        """Of each frequency over the span, (F,)."""
        return _cycles(len(self.allowed), self.position.dtype)

    def period(self, peak: Array) -> Array:
        return self.span / (
            namespace(peak).maximum(peak, 1).astype(self.span.dtype) / _OVERSAMPLING
        )

    def without(self, basis: Array, y: Array) -> Array:
        """What least squares on the rows of `basis`, (B, N), leaves of each series, (T, N)."""
        xp, basis = namespace(basis, y), basis[None] * self.series[:, None]
        spectrum, axes = xp.linalg.eigh(basis @ basis.mT)  # which compiles faster than a solve
        basis = axes.mT @ basis / xp.sqrt(xp.abs(spectrum) + _RIDGE)[:, :, None]
        return y - ((basis * y[:, None]).sum(axis=2, keepdims=True) * basis).sum(axis=1)

    def without_cycle(self, y: Array, peak: Array, harmonics: int = 1) -> Array:
        xp, turns = namespace(y, peak), np.arange(1, harmonics + 1, dtype=y.dtype)[:, None]
        phase = 2 * np.pi * turns * (self.span / self.period(peak)) * self.position[None]
        return self.without(xp.vstack([xp.sin(phase), xp.cos(phase)]), y)

    def detrended(self, y: Array) -> Array:
        """Values, (N,), as series less a parabola, (T, N)."""
        xp, z = namespace(self, y), 2 * self.position - 1
        y = xp.where(self.series, (y - xp.asarray(y)[self.series.any(axis=0).argmax()])[None], 0)
        return self.without(xp.stack([1 + 0 * z, z, z * z]), y)

    def high_passed(self, y: Array) -> Array:
        """Series, (T, N), less their slowest waves, which leak to every frequency."""
        turns = np.arange(_SLOW_WAVES, dtype=y.dtype)[:, None]
        return self.without(namespace(self, y).cos(np.pi * turns * self.position[None]), y)

    def power(self, y: Array) -> Array:
        """The share of the variance of the series, (T, N), that each frequency explains, (F,)."""
        xp, count = namespace(self, y), self.window[:, :1].real
        signal = _transform(self.position, y)[:, : len(self.allowed)]
        explained = count * xp.abs(signal) ** 2 - (signal**2 * self.window.conj()).real
        power = 2 * explained / (_DAMPING * count**2 - xp.abs(self.window) ** 2 + _RIDGE)
        return xp.clip(power.sum(axis=0) / ((y**2).sum() + np.finfo(y.dtype).tiny), 1e-12, 0.999)

    def strength(self, power: Array) -> Array:
        """The log-likelihood that each sine gains over white noise, (F,)."""
        return -self.series.sum().astype(power.dtype) / 2 * namespace(power).log1p(-power)

    def sharpness(self, power: Array) -> Array:
        """The same over noise of the level at nearby frequencies, which a trend raises, (F,)."""
        xp, index = namespace(power), np.arange(len(power))
        reach = (_BACKGROUND[0] * index).astype(int) + _BACKGROUND[1] * _OVERSAMPLING
        first, last = np.maximum(index - reach, 0), np.minimum(index + reach, len(index) - 1)
        sums = xp.log(power).cumsum()
        level = xp.exp(
            (sums[last] - sums[first]) / (last - first).astype(power.dtype) + np.euler_gamma
        )
        return power / level

    def best(self, y: Array, gain: Array) -> tuple[Array, Array]:
        """The fundamental of the highest peak, and by how many nats that peak is significant."""
        xp = namespace(self, y, gain)
        gain = xp.where(self.allowed, gain - np.log1p(self.cycles), -np.inf)
        peak = gain.argmax()
        # A cycle that is not a sine may be strongest at a harmonic: try a half and a third of its
        # frequency. Subtract the harmonic first: uneven sampling leaks it to all others.
        rest, lower = self.without_cycle(y, peak), (peak + 1) // np.array([2, 3])
        left, traced = (rest**2).sum(), is_traced(rest)
        explained = left - map_rows(
            lambda i: (self.without_cycle(rest, i) ** 2).sum(), lower, traced=traced
        )
        significant = xp.maximum(
            _FUNDAMENTAL_SHARE * ((y**2).sum() - left), _FUNDAMENTAL_CHI2 * left / self.series.sum()
        )
        real = (
            (explained > significant)
            & xp.asarray(self.allowed)[lower]
            & (lower >= 2 * _OVERSAMPLING)
        )
        return xp.where(real, lower, peak).min(), gain.max() - _SIGNIFICANT

    def strongest(self, y: Array, rank: int) -> Array:
        """The period of the `rank`-th cycle in the values, (N,), or of the last significant one."""
        y = self.detrended(y)
        first: tuple[Array, Array] = y, np.zeros((), np.int32)

        def find(i: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
            peak, evidence = self.best(found[0], self.strength(self.power(found[0])))
            peak = select((evidence > 0) | (i == 0), peak.astype(np.int32), found[1])
            return self.without_cycle(found[0], peak, _HARMONICS) if rank else y, peak

        return self.period(repeat(range(rank + 1), find, first, traced=is_traced(self, y))[1])

    def suggestions(self, residuals: Array, y: Array, period: Array) -> tuple[Array, Array]:
        """The six periods of `OtherPeriods` and their evidence; none for `period` or a repeat."""
        xp, traced = namespace(self, residuals, y, period), is_traced(self, residuals, y)

        def peaks(values: Array) -> tuple[Array, Array]:
            power = self.power(values)
            gains = xp.stack([self.strength(power), self.sharpness(power)])
            return map_rows(partial(self.best, values), gains, traced=traced)

        left, whole = map_rows(self.detrended, xp.stack([residuals, y]), traced=traced)
        found = map_rows(peaks, xp.stack([left, whole, self.high_passed(whole)]), traced=traced)
        peak, evidence = map(xp.ravel, found)
        cycles = peak / _OVERSAMPLING
        earlier = np.tri(len(peak), k=-1, dtype=bool) & (evidence > 0)[None]
        repeats = (earlier & (xp.abs(cycles[None] - cycles[:, None]) < _SAME)).any(axis=1)
        is_new = ~repeats & (xp.abs(cycles - self.span / period) >= _SAME)
        return self.period(peak), xp.where(is_new, evidence, 0)


@pytree
class OtherPeriods:
    """A `Seeker` of periods. Each clue changes the column that has the most evidence.

    They are of the strongest and the sharpest peak: in the residuals, and in the values y, (N,),
    with and without their trend, since another term may have taken up a cycle, and fit it poorly.
    """

    columns: list[Sampling]
    y: Array
    count: ClassVar[int] = 6
    factors: ClassVar[tuple[float, ...]] = 1 / 2, 1 / 3, 1 / 5, 2, 3

    def __call__(self, residuals: Array, value: Array) -> Clues:
        xp, columns, y = namespace(self, residuals, value), self.columns, self.y
        found = [
            c.suggestions(residuals[: len(y)], y, value[d % len(value)])
            for d, c in enumerate(columns)
        ]
        periods, evidence = (part.T for part in stack_trees(found))
        best = xp.arange(len(columns))[None] == evidence.argmax(axis=1)[:, None]
        if len(value) < len(columns):  # one period for all columns
            return Clues((best * periods).sum(axis=1, keepdims=True), evidence.max(axis=1))
        return Clues(xp.where(best, periods, value[None]), evidence.max(axis=1))


def _cycles(count: int, dtype: np.dtype) -> np.ndarray:
    return np.arange(count, dtype=dtype) / _OVERSAMPLING


def _transform(position: Array, values: Array) -> Array:
    """The Fourier transform of each row of values, (T, N), binned at its position."""
    xp, cells = namespace(position, values), max(_CELLS, 2 << len(position).bit_length())
    size = cells * _OVERSAMPLING
    cell = xp.round(position * cells).astype(np.int32)
    if xp is np:
        binned = np.stack([np.bincount(cell, row, size) for row in values]).astype(values.dtype)
    else:
        binned = xp.zeros((len(values), size), values.dtype).at[:, cell].add(values)
    return xp.fft.rfft(binned)
