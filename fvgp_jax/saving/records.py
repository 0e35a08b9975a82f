"""What is written of each kind of object, and how the object is rebuilt.

These names are the file format: changing one needs a new version and a migration. Nothing is
written that can be recomputed, such as a factorisation, so the solvers are free to change.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from fvgp_jax import kernels, means, noise
from fvgp_jax.data import Data
from fvgp_jax.ggmp import GGMP, NormalLikelihood, constant_mean, hyperparameters
from fvgp_jax.gp import GP, fvGP
from fvgp_jax.inputs import require_precision
from fvgp_jax.mixture import Mixture, MixtureFit, VectorMixture
from fvgp_jax.mixture.fields import FieldPosterior, refactorised
from fvgp_jax.model import Model
from fvgp_jax.parameters import Bounds
from fvgp_jax.posterior import Posterior, condition
from fvgp_jax.solvers import Exact, Vecchia
from fvgp_jax.training import Fit, Samples


class Record(NamedTuple):
    kind: type
    fields: Callable[[Any], dict[str, Any]]
    build: Callable[..., Any]


def _plain(kind: type, names: str, build: Callable[..., Any] | None = None) -> Record:
    return Record(kind, lambda value: {n: getattr(value, n) for n in names.split()}, build or kind)


def _likelihood(conditioned: Posterior | FieldPosterior) -> Any:
    """The likelihood in a solver's state; None if the solver keeps none."""
    return getattr(conditioned.state, "log_likelihood", None)


def _require_same(saved: Any, rebuilt: Any) -> None:
    """A likelihood is saved to notice a function passed again that is not the one from before."""
    if saved is not None and not np.allclose(saved, rebuilt, rtol=1e-3, atol=1e-2):
        raise ValueError(
            "The loaded model's likelihood differs from the saved one's. Pass the same functions "
            "that it was saved with."
        )


def _posterior_fields(post: Posterior) -> dict[str, Any]:
    likelihood = _likelihood(post)
    return {"model": post.model, "params": post.params, "data": post.data, "check": likelihood}


def _posterior(model: Model, params: Any, data: Data, check: Any) -> Posterior:
    one: Callable[..., Posterior] = partial(condition, model)
    for _ in range(data.x.ndim - 2):
        one = jax.vmap(one)
    post = one(params, data)
    _require_same(check, _likelihood(post))
    return post


def _mixture_fit(model: Model, gps: FieldPosterior, x: Any, valid: Any, **rest: Any) -> MixtureFit:
    require_precision(x.dtype)
    rebuilt = refactorised(model, gps, x, valid)
    _require_same(gps.state, _likelihood(rebuilt))
    return MixtureFit(model=model, gps=rebuilt, x=x, valid=valid, **rest)


def _field_fields(gp: FieldPosterior) -> dict[str, Any]:
    names = "params", "centre", "scale", "power", "y", "noise_variance"
    return {n: getattr(gp, n) for n in names} | {"check": _likelihood(gp)}


def _gp_record(kind: type[GP]) -> Record:
    def build(check: float, **description: Any) -> GP:
        gp = kind.from_description(**description)
        _require_same(check, gp.log_likelihood(gp.hyperparameters))
        return gp

    return Record(
        kind, lambda gp: gp.description() | {"check": gp.log_likelihood(gp.hyperparameters)}, build
    )


FUNCTIONS = {
    **{
        f"kernels.{name}": getattr(kernels, name)
        for name in (
            *("squared_exponential", "exponential", "matern32", "matern52"),
            *("rational_quadratic", "compact", "periodic", "quasi_periodic"),
        )
    },
    **{f"means.{name}": getattr(means, name) for name in ("zero", "constant", "linear")},
    "noise.constant": noise.constant,
    "ggmp.constant_mean": constant_mean,
}

RECORDS = {
    "Sum": _plain(kernels.Sum, "terms", lambda terms: kernels.Sum(**dict(terms))),
    "Product": _plain(kernels.Product, "terms", lambda terms: kernels.Product(**dict(terms))),
    "OnColumns": Record(
        kernels.OnColumns,
        lambda k: {"inner": k.kernel, "columns": k.columns},
        lambda inner, columns: kernels.OnColumns(inner, columns),
    ),
    "NonStationary": Record(
        kernels.NonStationary,
        lambda k: {"inner": k.kernel, "bumps": int(k.bumps)},
        lambda inner, bumps: kernels.NonStationary(inner, bumps),
    ),
    "Coregional": Record(
        kernels.Coregional,
        lambda k: {"outputs": int(k.outputs), "inner": k.kernel, "rank": int(k.rank)},
        lambda outputs, inner, rank: kernels.Coregional(outputs, inner, rank),
    ),
    "Polynomial": _plain(kernels.Polynomial, "degree"),
    "means.PerOutput": _plain(means.PerOutput, "outputs"),
    "noise.PerOutput": _plain(noise.PerOutput, "outputs"),
    "Exact": _plain(Exact, "max_points"),
    "Vecchia": _plain(Vecchia, "neighbors"),
    "Model": _plain(Model, "kernel mean noise features solver"),
    "Data": _plain(
        Data,
        "columns x y noise_variance valid neighbors",
        lambda columns, **leaves: Data.tree_unflatten(columns, list(leaves.values())),
    ),
    "Bounds": _plain(Bounds, "low high"),
    "Fit": _plain(Fit, "params log_likelihood converged status steps bounds"),
    "Samples": _plain(Samples, "params r_hat effective_size divergences"),
    "Posterior": Record(Posterior, _posterior_fields, _posterior),
    "Field": Record(
        FieldPosterior, _field_fields, lambda check, **f: FieldPosterior(state=check, **f)
    ),
    "MixtureFit": _plain(
        MixtureFit,
        "model sizes columns shares gps x valid station_fields station_uncertainty "
        "typical_log_variance centre scale lower upper",
        _mixture_fit,
    ),
    "Mixture": _plain(
        Mixture, "weights component_means component_variances component_uncertainty lower upper"
    ),
    "VectorMixture": _plain(
        VectorMixture, "weights component_means component_covariances component_uncertainty"
    ),
    "GP": _gp_record(GP),
    "fvGP": _gp_record(fvGP),
    "GGMP": Record(GGMP, GGMP.description, GGMP.from_description),
    "hyperparameters": _plain(hyperparameters, "weights weights_bounds hps hps_bounds"),
    "NormalLikelihood": _plain(NormalLikelihood, "mean variance weight"),
}

# Fields that may hold something of the user's own, and the name under which `load` takes it.
GIVEN_AGAIN = {
    name: name
    for name in (
        *("kernel", "mean", "noise", "features", "solver", "params", "args"),
        *("gp_kernel_function", "gp_kernel_function_grad", "gp_mean_function"),
        *("gp_mean_function_grad", "gp_kernel_functions", "gp_mean_functions", "gp_init_kwargs"),
    )
} | {"r_hat": "params", "effective_size": "params", "low": "params", "high": "params"}
