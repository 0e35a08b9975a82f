"""From a model, its parameters and data to what a solver takes."""

import math
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_eager, is_traced, namespace, on_host
from fvgp_jax._base.placement import on_cpu
from fvgp_jax._base.tuning import COMPILED_UP_TO
from fvgp_jax.data.data import Data, at_capacity, require_single
from fvgp_jax.data.inputs import refuse_rows
from fvgp_jax.data.readings import as_readings, row_count
from fvgp_jax.data.schema import Schema
from fvgp_jax.kernels.base import as_kernel
from fvgp_jax.likelihoods.base import as_likelihood, require_sizes
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior, is_rowwise
from fvgp_jax.model.slopes import for_observed_slopes
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.parameters.trees import Params, as_params, nested
from fvgp_jax.solvers.exact import solver_of
from fvgp_jax.solvers.prepared import Learned, Prepared, plan_of
from fvgp_jax.solvers.protocol import Sites
from fvgp_jax.solvers.state_space import with_default_solver


def runs_eagerly(model: Model, size: int, *arrays: PyTree, above: int = COMPILED_UP_TO) -> bool:
    """Whether the algebra for so many points is NumPy's and LAPACK's, so no size compiles."""
    pays = size > above or not is_rowwise(model)
    return pays and solver_of(model).eager and is_eager() and on_cpu(arrays)


def check_problem(model: Model, data: Data, *, compiled: bool = False) -> Model:
    """Refuse a model and data that do not make a problem; else the model, ready for this data.

    `compiled` says that the caller compiles the algebra even in an eager call.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must be a Model(...), not a {type(model).__name__}.")
    size = row_count(require_single(data))
    if data.slopes is not None:
        model = for_observed_slopes(model, data)
    else:
        model = model_for(model, data.schema, data.x)
    _require_suitable(model, data)
    in_place = not compiled and is_rowwise(model) and runs_eagerly(model, size, data.x)
    in_place = in_place and model.likelihood is None  # whose iterations keep K beside the factor
    solver_of(model).check(size, plan_of(data), eager=in_place)
    return model


def _require_suitable(model: Model, data: Data) -> None:
    """Refuse values that the model's likelihood cannot have, and a solver that cannot take it."""
    require_sizes(model.likelihood, data.sizes, "Data")
    if model.likelihood is None:
        return
    if data.slopes is not None:
        model.require_gaussian("Data with slopes")
    if not solver_of(model).takes_sites:
        raise ValueError(
            f"{model.solver} is not accurate with a likelihood, where each row says little. "
            "Use solver=Inducing(500), or for one input StateSpace()."
        )
    if not is_traced(data):
        likelihood, rows = as_likelihood(model.likelihood), on_host(data.plain()).filled()
        for rule, broken in likelihood.impossible(rows.y, rows.size).items():
            y = rows.y[np.argmax(broken & rows.valid)]
            message = f"y is {y:.15g} in {{row}}, but a value of {likelihood.name} {rule}."
            refuse_rows(np.asarray(broken), rows.valid, message)


def model_for(model: Model, schema: Schema, x: Array) -> Model:
    """The model for these inputs, (N, D): it knows their columns, and has its default solver."""
    return with_default_solver(model.with_column_numbers(schema, x.shape[1]), *x.shape)


def read_params(model: Model, params: Params, data: Data, name: str = "params") -> Params:
    """`as_params` for this problem, where a name such as "trend.variance" reaches into a term."""
    params = as_params(params, data.x.dtype, name, data.parameter)
    if type(params) is not dict or not any("." in str(key) for key in params):
        return params
    terms = as_kernel(model.kernel).term_names()
    return nested(params, lambda key: key.split(".")[0] in terms)


def for_solver[T](model: Model, arrays: T) -> T:
    """Arguments of the likelihood: off their one device, if the solver shards it over several."""
    return on_host(arrays) if solver_of(model).devices else arrays


def prepare(model: Model, params: Any, data: Data) -> Data:
    """The data with the solver's host step done: `Vecchia` finds neighbours, `StateSpace` sorts.

    Eager calls do this themselves. Call it before passing the data into jit, vmap or grad.
    `params` sets the metric of the search. Prepared data keeps its neighbours in every call.
    If `params` is a whole `Fit`, they are the neighbours or inducing points that it ended with.
    """
    data = require_single(data).plain()
    model = check_problem(model, data)
    if is_fit(params):
        params, data = planning_params(params), as_fitted(model, params, data)
    return prepared(model, read_params(model, params, data), data)


def is_fit(value: Any) -> bool:
    """Whether this is a whole `Fit`, and no plain params."""
    return "prior_spread" in getattr(value, "_fields", ())


def planning_params(fitted: Any) -> Params:
    """The params for which a `Fit` or a `Posterior` was last planned."""
    leaves, structure = jax.tree.flatten(fitted.params)
    return jax.tree.unflatten(structure, getattr(fitted, "planned_at", None) or leaves)


def as_fitted(model: Model, found: Any, data: Data) -> Data:
    """The data with what a fit has `Learned`, if on these inputs: others may lie elsewhere."""
    learned = getattr(found, "learned", None)
    if learned is None or plan_of(data) is not None or is_traced(learned, data.x, data.valid):
        return data
    if not np.array_equal(learned.checksum, Learned.checksum_of(data)):
        return data
    model = check_problem(model, data)
    if learned.inputs is None:
        return settled(model, planning_params(found), data) or data
    return Prepared.of(data, solver_of(model).plan_with(learned.inputs, len(data.y)))


def settled(model: Model, params: Params, data: Data) -> Data | None:
    """The data with the solver's `settled` plan for these params, if it has one."""
    plan = solver_of(model).settled(Prior(model, params), *_host_rows(data))
    return None if plan is None else Prepared.of(data, plan)


def continued(model: Model, params: Params, old: Data, data: Data) -> Data:
    """Data that begins with the `old`, and has what still holds of its plan in an eager call."""
    if plan_of(old) is None or not is_eager():
        return data
    solver = solver_of(model)
    return Prepared.of(
        data, solver.continued(Prior(model, params), plan_of(old), *_host_rows(data))
    )


def _host_rows(data: Data) -> tuple[Array, Array, Array]:
    return on_host((data.x, data.valid, data.filled().noise_variance))


def prepared(model: Model, params: Params, data: Data) -> Data:
    """`prepare` for checked arguments, unless that has been done."""
    if plan_of(data) is not None:
        return data
    return Prepared.of(data, solver_of(model).plan(Prior(model, params), data.x, data.valid))


def posed(model: Model, params: Params, data: Data, *context: PyTree) -> tuple[Prior, Data]:
    """The prior and the data, in the form that the algebra of this call takes."""
    data = as_readings(data)
    if runs_eagerly(model, len(data.y), params, data, context):
        return Tiled(model, on_host(params)), on_host(data)
    return Prior(model, params), for_compiled(model, data)


def for_compiled(model: Model, data: Data) -> Data:
    """`at_capacity`, unless the model's functions must see the data as it is."""
    return at_capacity(data) if is_rowwise(model) else data.unlabelled()


def system_of(prior: Prior, data: Data) -> tuple[Sites, Array]:
    """The Gaussian that the model says the values of `filled` data follow."""
    noise = data.noise_variance + prior.noise(data.x)
    xp = namespace(noise)
    noise = xp.where(noise < math.inf, noise, math.nan)  # an overflow must not pass for a mask
    sites = Sites(prior.points(data.x), xp.where(data.valid, noise, math.inf))
    return sites, data.y - prior.mean(data.x)
