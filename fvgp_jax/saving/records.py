"""What is written of each kind of object, and how the object is rebuilt.

These names are the file format: changing one needs a new version and a migration. Nothing is
written that can be recomputed, such as a factorisation, so the solvers are free to change.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fvgp_jax import kernels, likelihoods, means, noise
from fvgp_jax._base.pytrees import read_only
from fvgp_jax.data.data import Data
from fvgp_jax.data.schema import Column, Schema
from fvgp_jax.data.slopes import SLOPES
from fvgp_jax.ggmp import GGMP, NormalLikelihood, constant_mean, hyperparameters
from fvgp_jax.gp import GP, fvGP
from fvgp_jax.inference import Posterior
from fvgp_jax.inference.conditioned import Conditioned
from fvgp_jax.kernels.base import BaseKernel, Formula
from fvgp_jax.mixture import Mixture, MixtureFit, Stations, VectorMixture
from fvgp_jax.mixture.basis import Basis, Weights
from fvgp_jax.mixture.cells import Cells
from fvgp_jax.mixture.coordinates import Coordinates, Encoded, Warp
from fvgp_jax.mixture.fields import Field
from fvgp_jax.mixture.latent import Treatment
from fvgp_jax.mixture.location import Location
from fvgp_jax.mixture.scales import Scale
from fvgp_jax.mixture.shared import Shared
from fvgp_jax.model.model import Model
from fvgp_jax.parameters.ranges import Bounds
from fvgp_jax.saving.checks import mixture_readings, posterior_readings
from fvgp_jax.solvers import Exact, Inducing, StateSpace, Vecchia
from fvgp_jax.solvers.composite import Neighbors
from fvgp_jax.solvers.groups import Groups
from fvgp_jax.solvers.inducing import Chosen
from fvgp_jax.solvers.prepared import Learned, Prepared, plan_of
from fvgp_jax.training import Fit, Samples


class Record(NamedTuple):
    kind: type
    fields: Callable[[Any], dict[str, Any]]
    build: Callable[..., Any]
    readings: Callable[[Any], list[np.ndarray]] | None = None  # of the functions that it holds


def _plain(kind: type, names: str, build: Callable[..., Any] | None = None) -> Record:
    return Record(kind, lambda value: {n: getattr(value, n) for n in names.split()}, build or kind)


def _conditioned(kind: type[Conditioned], names: str, readings: Callable[..., Any]) -> Record:
    """It is built without its factorisation, which follows when it is first used."""

    def fields(value: Conditioned) -> dict[str, Any]:
        return {name: getattr(value.current(), name) for name in names.split()}

    return Record(kind, fields, lambda **given: kind(**read_only(given)), readings)


def _described(kind: Any) -> Record:
    return Record(kind, kind.description, kind.from_description, kind.readings)


def _data(
    schema: Schema,
    neighbors: Any,
    repeats: Any = None,
    plan: Any = None,
    groups: Any = None,
    **arrays: Any,
) -> Data:
    data = Data.of_arrays(schema, **arrays)
    if unknown := arrays.keys() - set(Data._leaves):
        raise ValueError(f"its data has the unknown arrays {sorted(unknown)}")
    like_x = dict.fromkeys(("x", *SLOPES), data.x.shape)
    if any(a.shape != like_x.get(name, data.x.shape[:-1]) for name, a in arrays.items()):
        raise ValueError("the arrays of its data have unlike lengths")
    if neighbors is not None:  # older plans merged no repeats
        offsets = np.zeros(data.y.shape, np.int32) if repeats is None else repeats
        plan = Neighbors.of(neighbors, offsets, groups)
    return read_only(Prepared.of(data, plan))


def _fit(log_likelihood: Any, **fields: Any) -> Fit:
    """A fit that was saved without priors had no default ones. Its params count as known."""
    later: dict[str, Any] = {
        "log_posterior": log_likelihood,
        "prior_spread": [],
        "column_checksums": None,
    }
    return Fit(log_likelihood=log_likelihood, **later | fields)


def _data_fields(data: Data) -> dict[str, Any]:
    fields = {name: getattr(data, name) for name in ("schema", *Data._leaves)}
    fields = {name: value for name, value in fields.items() if value is not None}
    if isinstance(plan_of(data), Chosen):
        fields["plan"] = plan_of(data)
    names = {"neighbors": "sets", "repeats": "offsets", "groups": "groups"}
    return fields | {saved: getattr(plan_of(data), name, None) for saved, name in names.items()}


_KERNELS = [getattr(kernels, name) for name in kernels.__all__]

FUNCTIONS = {
    **{f"kernels.{k.name}": k for k in _KERNELS if isinstance(k, Formula)},
    **{f"means.{name}": getattr(means, name) for name in ("zero", "constant", "linear")},
    "noise.constant": noise.constant,
    **{f"likelihoods.{name}": getattr(likelihoods, name) for name in likelihoods.__all__},
    "ggmp.constant_mean": constant_mean,
}

RECORDS = {
    **{
        kind.__name__: Record(kind, kind.description, kind.from_description)
        for kind in _KERNELS
        if isinstance(kind, type) and issubclass(kind, BaseKernel)
    },
    "means.Linear": _plain(means.Linear, "columns"),
    "means.PerOutput": _plain(means.PerOutput, "outputs"),
    "noise.PerOutput": _plain(noise.PerOutput, "outputs"),
    "Exact": _plain(Exact, "max_points"),
    "Inducing": _plain(Inducing, "points steps"),
    "Chosen": _plain(Chosen, "points ranks order size sample_size free"),
    "StateSpace": _plain(StateSpace, "harmonics"),
    "Vecchia": _plain(Vecchia, "neighbors memory_limit"),
    "Groups": _plain(Groups, "columns sizes width numbers"),
    "Model": _plain(Model, "kernel mean noise features solver likelihood"),
    "Schema": Record(
        Schema,
        lambda schema: {"columns": list(map(tuple, schema.columns)), "outputs": schema.outputs},
        lambda columns, outputs: Schema(tuple(Column(*fields) for fields in columns), outputs),
    ),
    "Data": Record(Data, _data_fields, _data),
    "Bounds": _plain(Bounds, "low high"),
    "Fit": _plain(
        Fit,
        "params log_likelihood converged status steps bounds "
        "log_posterior prior_spread column_checksums planned_at learned",
        _fit,
    ),
    "Learned": _plain(Learned, "inputs checksum"),
    "Samples": _plain(Samples, "params r_hat effective_size divergences"),
    "Posterior": _conditioned(
        Posterior, "model params data prior_spread planned_at", posterior_readings
    ),
    "Stations": _plain(
        Stations,
        "x valid points bins resolution lower upper schema scale treatment given",
        lambda **fields: read_only(Stations(**fields)),
    ),
    "Cells": _plain(Cells, "station values weights"),
    "Treatment": _plain(Treatment, "least most coarse resolution"),
    "Scale": _plain(Scale, "origin unit bounded step"),
    "Shared": _plain(Shared, "coordinates anchors basis weights location"),
    "Coordinates": _plain(Coordinates, "categories knots heights codes"),
    "Encoded": _plain(Encoded, "places levels"),
    "Warp": _plain(Warp, "log_rate bends embedding log_doubt"),
    "Basis": _plain(Basis, "warp moves"),
    "Weights": _plain(Weights, "mean log_std log_size base trust"),
    "Location": _plain(Location, "post within typical"),
    "Field": _plain(Field, "params centre scale power y noise_variance"),
    "MixtureFit": _conditioned(
        MixtureFit,
        "model sizes schema shares gps x valid station_fields station_uncertainty "
        "typical_log_variance centre scale lower upper value_scale strays resolution shared "
        "continuous search",
        mixture_readings,
    ),
    "Mixture": _plain(
        Mixture,
        "weights component_means component_variances component_uncertainty lower upper scale",
    ),
    "VectorMixture": _plain(
        VectorMixture, "weights component_means component_covariances component_uncertainty names"
    ),
    "GP": _described(GP),
    "fvGP": _described(fvGP),
    "GGMP": _described(GGMP),
    "hyperparameters": _plain(hyperparameters, "weights weights_bounds hps hps_bounds"),
    "NormalLikelihood": _plain(NormalLikelihood, "mean variance weight"),
}

# Fields that may hold something of the user's own, and the name under which `load` takes it.
GIVEN_AGAIN = {
    name: name
    for name in (
        *("kernel", "mean", "noise", "features", "solver", "likelihood", "params", "args"),
        *("gp_kernel_function", "gp_kernel_function_grad", "gp_mean_function"),
        *("gp_mean_function_grad", "gp_kernel_functions", "gp_mean_functions", "gp_init_kwargs"),
    )
} | {"r_hat": "params", "effective_size": "params", "low": "params", "high": "params"}
