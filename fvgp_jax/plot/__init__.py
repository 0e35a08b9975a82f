"""Pictures of fits; needs the `plot` extra. Each function takes or makes axes, and returns them."""

from fvgp_jax.plot.fits import curve, surface, traces
from fvgp_jax.plot.mixtures import calibration, centiles, distribution, statistic_map

__all__ = ["calibration", "centiles", "curve", "distribution", "statistic_map", "surface", "traces"]
