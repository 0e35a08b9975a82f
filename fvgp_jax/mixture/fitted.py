"""`MixtureFit`: a trained mixture, however it was trained."""

from dataclasses import field, replace

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, is_traced
from fvgp_jax._base.pytrees import STATIC, short_repr, take
from fvgp_jax.data import inputs
from fvgp_jax.data.schema import Schema
from fvgp_jax.inference.conditioned import Conditioned, conditioned_pytree
from fvgp_jax.inference.problem import model_for
from fvgp_jax.mixture.fields import Field, factorized
from fvgp_jax.mixture.scales import Scale, describe
from fvgp_jax.mixture.shared import Shared
from fvgp_jax.model.model import Model
from fvgp_jax.parameters.trees import as_params


@conditioned_pytree
class MixtureFit(Conditioned):
    """A trained mixture, for `predict_mixture`. A pytree.

    It may be a blend of several mixtures, whose K components then stand one after another.
    Fields are in units of the standardised latent values.

    Attributes:
        model: The GP model of every field.
        sizes: The number of components of each mixture in the blend.
        shares: Their weights in the blend.
        gps: The GP of each field; `gps.params` has leading axes (K, C).
        x, valid: The stations, (N, D) and (N,).
        station_fields, station_uncertainty: The fields there and their variances, (N, K, C).
            None for many stations that have nothing of their own.
        typical_log_variance: Each component's average over the stations, (K, P).
        centre, scale: What standardised the values, (P,).
        lower, upper: The hard limits.
        value_scale: How the values follow from latent ones; None if they are the same.
        strays: How many values were set aside.
        resolution: The step to which values were taken as rounded, (P,).
        shared: For many stations, the fields on one basis. Then `gps` is None.
        continuous: False if a prediction at a station's own x is from `station_fields`.
        search: The start and the range of each entry of a GP's params, for a refit.
    """

    model: Model = field(metadata=STATIC)
    sizes: tuple[int, ...] = field(metadata=STATIC)
    schema: Schema = field(metadata=STATIC)
    shares: Array
    gps: Field
    x: Array
    valid: Array
    station_fields: Array
    station_uncertainty: Array
    typical_log_variance: Array
    centre: Array
    scale: Array
    lower: Array
    upper: Array
    value_scale: Scale | None = None
    strays: Array | None = None
    resolution: Array | None = None
    shared: Shared | None = None
    continuous: Array | None = None
    search: Array | None = None

    def __repr__(self) -> str:
        def details() -> str:
            p, count = self.centre.shape[-1], self.components
            size = f"{np.sum(self.valid):,} stations, {count} component{'s' * (count != 1)}"
            return f"{size}; {self.assumptions if p == 1 else f'{p} coordinates'}"

        return short_repr(self, self.x, 2, details)

    @property
    def assumptions(self) -> str:
        """The values' scale, their limits and the strays, in plain words."""
        return describe(self.value_scale, self.lower, self.upper, self.strays)

    @property
    def components(self) -> int:
        """K, the number of components of a prediction."""
        return sum(self.sizes)

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of the columns of x; None if it had none."""
        return self.schema.names

    def conditioned_anew(self) -> MixtureFit:
        if self.x.ndim > 2:
            arrays = {name: getattr(self, name) for name in self._arrays}
            return jax.vmap(lambda member: replace(self, **member).conditioned_anew())(arrays)
        inputs.require_precision(self.x.dtype)
        if self.shared is not None:
            return replace(self).holding(self.model, ())
        params = as_params(self.gps.params, self.x.dtype)
        if any(a.shape[:2] != self.gps.centre.shape for a in jax.tree.leaves(params)):
            raise ValueError(f"Each leaf of gps.params needs the axes {self.gps.centre.shape}.")
        gps, model = self.gps._replace(params=params), model_for(self.model, self.schema, self.x)
        snapshot = model.snapshot(take(params, (0, 0)), self.x)
        state = factorized(snapshot, gps, self.x, self.valid)
        if not is_traced(state) and not np.all(state.usable):
            raise np.linalg.LinAlgError(
                "A field's covariance matrix is not positive definite. Test the model's kernel "
                "with kernels.check_kernel, and check params and bounds."
            )
        return replace(self, gps=gps).holding(snapshot, state)
