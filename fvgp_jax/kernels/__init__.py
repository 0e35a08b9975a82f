"""Kernels: functions `kernel(x1, x2, params) -> (N1, N2)` of inputs (N1, D) and (N2, D).

The built-in ones combine with `+` and `*`, also with functions of your own.
"""

from fvgp_jax.kernels import (
    composed,
    coregional,
    formulas,
    nonstationary,
    oscillation,
    profiles,
    seasonal,
    spatial,
    stationary,
)
from fvgp_jax.kernels.base import Kernel
from fvgp_jax.kernels.composed import *  # noqa: F403
from fvgp_jax.kernels.conformance import check_kernel
from fvgp_jax.kernels.coregional import *  # noqa: F403
from fvgp_jax.kernels.distance import distance, squared_distance
from fvgp_jax.kernels.nonstationary import *  # noqa: F403
from fvgp_jax.kernels.oscillation import *  # noqa: F403
from fvgp_jax.kernels.seasonal import *  # noqa: F403
from fvgp_jax.kernels.spatial import *  # noqa: F403
from fvgp_jax.kernels.stationary import *  # noqa: F403

# Each family lists its own kernels. What is exported here can be saved.
__all__ = ["Kernel", "check_kernel", "distance", "formulas", "profiles", "squared_distance"]
__all__ += composed.__all__
__all__ += coregional.__all__
__all__ += nonstationary.__all__
__all__ += oscillation.__all__
__all__ += seasonal.__all__
__all__ += spatial.__all__
__all__ += stationary.__all__
