"""When a result is known not to be finite: find the cause, and raise it."""

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_traced, on_host
from fvgp_jax.data.data import Data
from fvgp_jax.data.inputs import refuse_rows
from fvgp_jax.data.readings import as_readings
from fvgp_jax.likelihoods.base import as_likelihood
from fvgp_jax.model.model import Model
from fvgp_jax.model.prior import Prior
from fvgp_jax.model.slopes import point_of, require_smooth
from fvgp_jax.parameters.trees import Params, require_finite_params

_ROWS_TRIED = 64  # of the kernel's matrix: all might not fit the memory


def require_factorized(usable: Array, model: Model, params: Params, data: Data) -> None:
    """If a factorisation is known to have failed, raise the cause."""
    if is_traced(usable) or usable:
        return
    require_finite_params(params)
    require_sound(model, params, as_readings(data).filled().x)
    if model.likelihood is not None:
        _explain_sites(model, params, on_host(data.plain()).filled())
    raise np.linalg.LinAlgError(
        f"The covariance matrix is not positive definite at params = {_show(params)}. Add noise, "
        "or test a kernel of your own with kernels.check_kernel."
    )


def _explain_sites(model: Model, params: Params, data: Data) -> None:
    likelihood = as_likelihood(model.likelihood)
    own = likelihood.own(params)

    def at_peak(y: Array, size: Array) -> Array:
        return likelihood.log_prob(y, likelihood.peak(y, size, own).centre, size, own)

    shown = _show(params).replace("{", "{{").replace("}", "}}")
    message = f"The model's likelihood is NaN or infinite for y in {{row}}, at params = {shown}."
    refuse_rows(~np.isfinite(jax.vmap(at_peak)(data.y, data.size)), data.valid, message)
    raise np.linalg.LinAlgError(
        f"No normal approximation to the posterior was found at params = {_show(params)}. A "
        "likelihood of your own must be finite and smooth for every f, so put its link inside it. "
        "Test a kernel of your own with kernels.check_kernel."
    )


def require_finite_at(values: PyTree, prior: Prior, x: Array) -> None:
    """If concrete values at x, each (M, ...), are not all finite, raise the cause."""
    leaves = jax.tree.leaves(values)
    if is_traced(leaves) or (finite := np.isfinite(sum(map(np.asarray, leaves)))).all():
        return
    row = np.asarray(x)[np.argwhere(~finite)[0, 0]]
    point = point_of(prior.model, row)
    try:
        require_sound(prior.model, prior.params, row[None])
    except ValueError as error:
        raise ValueError(f"Cannot predict at {point}. {error}") from None
    raise ValueError(
        f"The prediction at {point} is not finite. If this posterior was made under a transform, "
        "call condition outside it to see why."
    )


@np.errstate(all="ignore")
def require_sound(model: Model, params: Params, x: Array) -> None:
    """Raise an error that names the piece of the model that is not finite at x, (N, D), if any."""
    prior, x = Prior(model, on_host(params)), on_host(x)
    require_smooth(model, prior.params, x)
    points = prior.points(x)
    parts = {
        "features": points,
        "mean": prior.mean(x),
        "noise": prior.noise(x),
        "kernel's variance": prior.variance(points),
        "kernel": prior.covariance(points[:_ROWS_TRIED], points),
    }
    for role, values in on_host(parts).items():
        if not np.isfinite(values).all():
            raise ValueError(f"The model's {role} is NaN or infinite at params = {_show(params)}.")
        if role in ("noise", "kernel's variance") and values.min() < 0:
            raise ValueError(
                f"The model's {role} is negative ({values.min():.3g}) at params = {_show(params)}. "
                "Variances must be zero or more."
            )


def _show(params: Params) -> str:
    return str(jax.tree.map(lambda a: a.tolist() if a.size < 20 else "...", on_host(params)))
