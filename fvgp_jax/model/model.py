"""`Model`: the functions that make up a Gaussian process."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from fvgp_jax import kernels, means
from fvgp_jax import noise as noises
from fvgp_jax._base.arrays import Array, namespace, on_host
from fvgp_jax._base.snapshots import few_rows, is_built_in, looks_across_rows, snapshot
from fvgp_jax.data.levels import Categories, without_codes
from fvgp_jax.data.schema import Column, Schema, categories_of, describe_category
from fvgp_jax.kernels.base import Columns, Kernel, parts_of, walk
from fvgp_jax.kernels.categories import for_columns, frozen_along, without_categories
from fvgp_jax.likelihoods.base import Likelihood, LogProb, as_likelihood
from fvgp_jax.parameters.hints import Defaults, Hints, defaults_of, name_clash
from fvgp_jax.parameters.trees import Params

type PointFunction = Callable[[Array, Params], Array]

_USUAL: Any = sentinel("USUAL")
_READ_BESIDE_TERMS = ("mean", "slope", "origin", "noise_variance")  # by the built-in mean and noise


@dataclass(frozen=True)
class Model:
    """A Gaussian-process prior and its noise. Static and hashable: the numbers are in `params`.

    The default is Matérn-3/2 with one length scale per dimension, a constant mean and
    learned noise. All pieces read the same `params`. They must be pure functions that treat
    each row on its own.

    Attributes:
        kernel: `kernel(x1, x2, params) -> (N1, N2)`, on the features.
        mean: `mean(x, params) -> (N,)`, on the raw inputs.
        noise: `noise(x, params) -> (N,)`, variances on the raw inputs, added to the data's
            known noise. None leaves the known noise alone. The default is `noise.constant`, or with
            a `likelihood` None; there, noise is added to the function before the likelihood.
        features: `features(x, params) -> (N, F)`, applied to each row before the kernel.
        solver: How the linear algebra is done. None is `Exact()`, or `StateSpace()` for a series of
            over 1,500 points if that is exact for the kernel.
        likelihood: One of `likelihoods`, or `likelihood(y, f, params)`, the log of p(y | f) for one
            observation. None takes y for the function plus its noise.
    """

    kernel: Kernel = kernels.matern32
    mean: PointFunction = means.constant
    noise: PointFunction | None = _USUAL
    features: PointFunction | None = None
    solver: Any = None
    likelihood: LogProb | None = None
    # Which columns of x hold codes. The library sets it from the data.
    categories: Categories = field(default=(), repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.noise is _USUAL:
            vars(self)["noise"] = noises.constant if self.likelihood is None else None
        if isinstance(self.kernel, Likelihood):
            raise TypeError(f"The first argument is the kernel. Pass likelihood={self.kernel}.")
        if not (self.likelihood is None or callable(self.likelihood)):
            raise TypeError(
                f"likelihood must be a function, as likelihoods.poisson is, not "
                f"{self.likelihood!r}."
            )
        for name in ("kernel", "mean", "noise", "features"):
            piece = getattr(self, name)
            if not callable(piece) and (piece is not None or name in ("kernel", "mean")):
                raise TypeError(
                    f"{name} must be a function, not {piece!r}. Numbers belong in params, known "
                    "noise in Data(noise_variance=), and no mean is mean=means.zero."
                )
        is_solver = hasattr(self.solver, "factor") and not isinstance(self.solver, type)
        if self.solver is not None and not is_solver:
            raise TypeError(
                f"solver must be one such as Exact() or Vecchia(), not {self.solver!r}."
            )

    def with_column_numbers(self, schema: Schema, width: int) -> Model:
        """The same model for data of this schema: it picks columns by number, and knows codes."""
        if hasattr(self.mean, "for_columns"):
            mean = self.mean.for_columns(schema.of_width(width))
            if mean != self.mean:
                return replace(self, mean=mean).with_column_numbers(schema, width)
        if categories := categories_of(schema.columns):
            return self._for_categories(schema.of_width(width), categories)
        if not schema.names or self.features is not None:
            return self
        kernel = for_columns(self.kernel, schema.of_width(width))
        return self if kernel is self.kernel else replace(self, kernel=kernel)

    def _for_categories(self, columns: Columns, categories: Categories) -> Model:
        for role in ("features", "mean", "noise"):
            piece = getattr(self, role)
            if isinstance(piece, means.PerOutput | noises.PerOutput):
                if len(columns) - 1 in categories:
                    raise ValueError(
                        f"The model's {role} reads output numbers in the last column of x, but "
                        f"{describe_category(columns, -1)}. Give each output a column of y in "
                        "Data.from_outputs."
                    )
            elif not is_built_in(piece):
                raise ValueError(
                    f"The model's {role} is a function of numbers, but "
                    f"{describe_category(columns, categories[0])}, whose levels have no order. "
                    "Give each level a column of 0 and 1, as pandas.get_dummies does, or keep to "
                    "the built-in pieces."
                )
        mean = _LinearInNumbers(categories) if self.mean is means.linear else self.mean
        kernel = for_columns(self.kernel, columns)
        return replace(self, kernel=kernel, mean=mean, categories=categories)

    def require_gaussian(self, call: str) -> Model:
        """This model, if it has no likelihood; else a refusal in the name of the call."""
        if self.likelihood is not None:
            raise ValueError(f"{call} needs Gaussian noise, but the model has a likelihood.")
        return self

    def snapshot(self, params: Params, x: Array) -> Model:
        """The same model, with the user's functions frozen as they compute now on x, (N, D)."""
        pieces = {name: getattr(self, name) for name in ("mean", "noise", "features")}
        parts, model = (part for part, _, _ in parts_of(self.kernel)), self
        if not is_built_in(self.likelihood):
            one, size = np.ones((), x.dtype), as_likelihood(self.likelihood).size
            frozen = snapshot(self.likelihood, one, one, params, **{size: one} if size else {})
            model = replace(self, likelihood=frozen)
        if all(map(is_built_in, (*pieces.values(), *parts))):
            return model
        rows = few_rows(x)
        model = replace(model, **{n: snapshot(f, rows[:1], params) for n, f in pieces.items()})
        features = on_host(model.features_at(params, rows))

        def of_part(part: Kernel, own: Params, columns: Columns) -> Kernel:
            point = jax.ShapeDtypeStruct((1, len(columns)), x.dtype)
            return snapshot(part, point, point, own)

        kernel = walk(of_part, self.kernel, params, (Column(),) * features.shape[1])
        model = replace(model, kernel=kernel)
        for role in (*pieces, "kernel"):
            piece, inputs = getattr(model, role), (features,) * 2 if role == "kernel" else (rows,)
            is_new = piece != getattr(self, role)
            if is_new and looks_across_rows(piece, inputs, params):
                raise ValueError(
                    f"The model's {role} gives a row other values among other rows than alone, as "
                    "x.mean() or an identity matrix would. Compute such numbers once, outside it; "
                    "noise belongs in noise=."
                )
        return model

    def features_at(self, params: Params, x: Array) -> Array:
        """What the kernel sees of x: (N, D) to (N, F)."""
        if self.features is None:
            return x
        features = _call("features", self.features, params, x).astype(x.dtype)
        if features.ndim not in (1, 2) or len(features) != len(x):
            raise ValueError(
                f"features returned shape {features.shape} for x of shape {x.shape}. "
                "It must return one row per point."
            )
        return features.reshape(len(x), -1)

    def mean_at(self, params: Params, x: Array) -> Array:
        """The prior mean: (N, D) to (N,)."""
        return _per_point("mean", self.mean, params, x)

    def noise_at(self, params: Params, x: Array) -> Array:
        """The model's noise variance: (N, D) to (N,)."""
        return _per_point("noise", self.noise or means.zero, params, x)

    def covariance(self, params: Params, features1: Array, features2: Array) -> Array:
        """The prior covariance: features (N1, F) and (N2, F) to (N1, N2)."""
        matrix = _call("kernel", self.kernel, params, features1, features2)
        if matrix.shape != (len(features1), len(features2)):
            raise ValueError(
                f"kernel returned shape {matrix.shape} for inputs of shapes {features1.shape} and "
                f"{features2.shape}. It must return {(len(features1), len(features2))}."
            )
        return matrix.astype(features1.dtype)

    def variance(self, params: Params, features: Array) -> Array:
        """The prior variance: features (N, F) to (N,)."""
        return jax.vmap(lambda row: self.covariance(params, row, row)[0, 0])(features[:, None])


@dataclass(frozen=True)
class _LinearInNumbers:
    """`means.linear` without a slope along the categories."""

    categories: Categories

    def __call__(self, x: Array, params: Params) -> Array:
        return means.linear(without_codes(x, self.categories), params)

    def defaults(self, hints: Hints) -> Defaults:
        own = defaults_of(means.linear, without_categories(hints, self.categories))
        return own | {"slope": frozen_along(own["slope"], self.categories, hints)}


def _call(role: str, piece: Callable[..., Array], params: Params, *inputs: Array) -> Array:
    if hasattr(piece, "defaults") and piece is not means.zero and not isinstance(params, dict):
        raise TypeError(
            f"The model's {role} reads its parameters by name, but params is not a dict. For a "
            "flat vector, pass your own functions, or mean=means.zero and noise=None."
        )
    try:
        result = piece(*inputs, params)
    except KeyError as missing:
        raise ValueError(
            f"The model's {role} reads {missing}, which params does not have. Add it to params."
        ) from missing
    except TypeError as error:
        for name in _READ_BESIDE_TERMS if role != "kernel" and is_built_in(piece) else ():
            if isinstance(params.get(name), dict):
                raise name_clash(name) from error
        if isinstance(error, jax.errors.JAXTypeError):
            error.add_note(f"The model's {role} is compiled, so it must be written in jax.numpy.")
        raise
    return namespace(result).asarray(result)


def _per_point(role: str, piece: PointFunction, params: Params, x: Array) -> Array:
    values = _call(role, piece, params, x).astype(x.dtype)
    if values.shape not in ((), (len(x),), (len(x), 1)):
        raise ValueError(
            f"{role} returned shape {values.shape} for x of shape {x.shape}. "
            "It must return one value per point."
        )
    values = values.reshape(-1)
    return values if len(values) == len(x) else namespace(values).broadcast_to(values, (len(x),))
