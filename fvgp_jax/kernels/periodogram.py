"""A start value for a period: the likelihood has an optimum at every alias, so it must be close."""

import jax.numpy as jnp

from fvgp_jax._base.arrays import Array
from fvgp_jax._base.precision import jit

_CELLS = 2**14  # the inputs are binned on this many cells, so the cost does not grow with N
_OVERSAMPLING = 8  # frequencies tried per cycle over the span of the inputs
# A fundamental replaces its harmonic if it explains this share of what the harmonic does, and this
# many times the residual variance, which noise alone (χ² with 2 degrees) does once in 20,000.
_FUNDAMENTAL_SHARE, _FUNDAMENTAL_CHI2 = 0.05, 20
_RIDGE = 1e-6  # for a sine that vanishes at every input
_DAMPING = 1.01  # keeps the power finite where the sampling cannot tell sine from cosine


@jit(static_argnames="rank")
def strongest_period(
    x: Array, y: Array, valid: Array, low: Array, high: Array, rank: int
) -> tuple[Array, Array]:
    """The period in [low, high] of the `rank`-th peak, and the span of x. All inputs are (N,)."""
    span = jnp.where(jnp.ptp(x) > 0, jnp.ptp(x), 1)
    position = (x - x.min()) / span
    y = _residual(jnp.vander(2 * position - 1, 3), y - y[jnp.argmax(valid)], valid)
    cycles, power = _lomb_scargle(position, y, valid)

    def without_sine(y: Array, index: Array) -> Array:
        phase = 2 * jnp.pi * cycles[index] * position
        return _residual(jnp.stack([jnp.sin(phase), jnp.cos(phase)], axis=1), y, valid)

    # Past the Nyquist frequency of the typical spacing every peak has an alias just as high.
    gaps = jnp.diff(jnp.sort(position), append=1.0)
    nyquist = jnp.maximum(0.5 / jnp.nanmedian(jnp.where(gaps > 0, gaps, jnp.nan)), 2)
    wanted = (cycles >= span / high) & (cycles <= span / low)
    resolved = wanted & (cycles >= 1) & (cycles <= nyquist)
    allowed = jnp.where(resolved.any(), resolved, wanted)

    power = jnp.where(allowed, power, 0)
    for _ in range(rank + 1):
        peak = jnp.argmax(power)
        # A cycle that is not a sine may be strongest at a harmonic: try a half and a third
        # of its frequency. Subtract the harmonic first: uneven sampling leaks it to all others.
        rest = without_sine(y, peak)
        significant = jnp.maximum(
            _FUNDAMENTAL_SHARE * (y @ y - rest @ rest),
            _FUNDAMENTAL_CHI2 * rest @ rest / valid.sum(),
        )
        for candidate in ((peak + 1) // 2, (peak + 1) // 3):
            gain = rest @ rest - jnp.sum(without_sine(rest, candidate) ** 2)
            real = (gain > significant) & (power[candidate] > 0) & (cycles[candidate] >= 2)
            peak = jnp.where(real, candidate, peak)
        # Remove this peak and its harmonics, so that the next rank finds another cycle.
        harmonic = cycles / jnp.maximum(cycles[peak], 1)
        power = jnp.where(jnp.abs(harmonic - harmonic.round()) * cycles[peak] < 1, 0, power)
    return jnp.clip(span / jnp.maximum(cycles[peak], 1 / _OVERSAMPLING), low, high), span


def _residual(basis: Array, y: Array, valid: Array) -> Array:
    """The residual of least squares on the columns of `basis`, (N, B); 0 in masked rows."""
    basis, y = basis * valid[:, None], jnp.where(valid, y, 0)
    ridge = _RIDGE * jnp.eye(basis.shape[1], dtype=y.dtype)
    return y - basis @ jnp.linalg.solve(basis.T @ basis + ridge, basis.T @ y)


def _lomb_scargle(position: Array, y: Array, valid: Array) -> tuple[Array, Array]:
    """Cycles per span, and the variance that a sine of that frequency explains."""
    cell = jnp.round(position * _CELLS).astype(jnp.int32)
    series = jnp.stack([y, valid.astype(y.dtype)])
    binned = jnp.zeros((2, _CELLS * _OVERSAMPLING), y.dtype).at[:, cell].add(series)
    signal, window = jnp.fft.rfft(binned)
    window = window[::2]  # at twice each frequency
    signal, count = signal[: len(window)], window[0].real
    explained = count * jnp.abs(signal) ** 2 - (signal**2 * window.conj()).real
    power = explained / (_DAMPING * count**2 - jnp.abs(window) ** 2)
    return jnp.arange(len(window), dtype=y.dtype) / _OVERSAMPLING, power
