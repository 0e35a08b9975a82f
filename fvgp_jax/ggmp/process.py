"""`GGMP`: one GP per component mean, shared weights, and one mean variance per component."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from fvgp_jax._base.limits import points_for, require_memory
from fvgp_jax._base.pytrees import read_only
from fvgp_jax.data import inputs
from fvgp_jax.data.schema import Schema
from fvgp_jax.data.tables import Table
from fvgp_jax.ggmp.components import as_gp_callback, gpu_names, train_all
from fvgp_jax.ggmp.containers import NormalLikelihood, as_array, constant_mean, hyperparameters
from fvgp_jax.gp import GP
from fvgp_jax.gp.guards import Guarded, locked
from fvgp_jax.gp.observations import normalization
from fvgp_jax.mixture import Mixture, Stations
from fvgp_jax.mixture.arguments import grid_masses, per_station
from fvgp_jax.mixture.selection import mixing_weights
from fvgp_jax.mixture.starts import station_mixtures
from fvgp_jax.model.model import Model
from fvgp_jax.solvers.exact import solver_of

_GP_OPTIONS = ("compute_device", "use_inv", "ram_economy", "args", "normalize_y", "solver")


class GGMP(Guarded):
    """A GP for data with a whole density at each of N stations, with fvGP's interface.

    Call `initLikelihoods`, `initGPs` and `train`, in that order. `fit_mixture` is the richer
    model, in which weights and variances vary too.

    Args:
        x_data: (N, D).
        y_data: N pairs `(domain, density)` of vectors.
        hps_obj: The hyperparameters of K components. With the default kernel and mean each has
            D + 2: a variance, D length scales and the mean.
        gp_kernel_functions: K functions `f(x1, x2, hyperparameters)`; None for the default.
        gp_mean_functions: K functions `f(x, hyperparameters)`; by default `constant_mean`. An
            entry None is the mean of the data. One more parameter, in either, receives `args`.
        likelihood_terms: K.
        gp_init_kwargs: `compute_device`, `use_inv`, `ram_economy`, `args`, `normalize_y` or
            `solver`, for each `GP`.
        gp_device_ids: GPU numbers, used in turn, or "auto" for all. Without a GPU, no effect.
        gp_eval_parallel: Train components that do not share functions in parallel threads.
    """

    _SET_ONCE = (
        "x_data",
        "y_data",
        "len_data",
        "likelihood_terms",
        "station_means",
        "station_vars",
    )

    def __init__(
        self,
        x_data: Any,
        y_data: Sequence[Any],
        *,
        hps_obj: hyperparameters,
        gp_kernel_functions: Sequence[Any] | None = None,
        gp_mean_functions: Sequence[Any] | None = None,
        likelihood_terms: int = 5,
        gp_init_kwargs: dict[str, Any] | None = None,
        gp_device_ids: Any = None,
        gp_eval_parallel: bool = False,
    ) -> None:
        y_data = per_station(x_data, y_data, "y_data")
        with jax.enable_x64(True):
            table = inputs.as_numeric_locations(x_data, "x_data")
            self.x_data = read_only(np.asarray(inputs.rounded(table, "x_data", np.float64)))
            inputs.require_finite(self.x_data, "x_data", cure="Remove that station.")
            self._masses = [grid_masses(pair, f"y_data[{i}]") for i, pair in enumerate(y_data)]
            pairs = ([np.array(inputs.as_floats(part, "y_data")) for part in p] for p in y_data)
            self.y_data = read_only(tuple(map(tuple, pairs)))
        self._schema, self.len_data, self.hps_obj = table.schema, len(self.x_data), hps_obj
        if len(y_data) != self.len_data:
            raise ValueError(
                f"y_data has {len(y_data)} entries but x_data has shape {self.x_data.shape}."
            )
        self.likelihood_terms = size = inputs.require_count(likelihood_terms, "likelihood_terms")
        self._per_component(hps_obj.hps, "hps_obj.hps")
        self._per_component(hps_obj.weights, "hps_obj.weights")
        self.gp_kernel_functions = self._per_component(gp_kernel_functions, "gp_kernel_functions")
        means = [constant_mean] * size if gp_mean_functions is None else gp_mean_functions
        self.gp_mean_functions = self._per_component(means, "gp_mean_functions")
        self.gp_init_kwargs = dict(gp_init_kwargs or {})
        for name in self.gp_init_kwargs.keys() - _GP_OPTIONS:
            raise TypeError(f"gp_init_kwargs has {name!r}, which is not one of {_GP_OPTIONS}.")
        gpu_names(gp_device_ids)
        self.gp_device_ids, self.gp_eval_parallel = gp_device_ids, gp_eval_parallel
        self.station_means = np.array([mass @ grid for grid, mass in self._masses])
        apart = zip(self._masses, self.station_means, strict=True)
        self.station_vars = np.array([mass @ (grid - mean) ** 2 for (grid, mass), mean in apart])
        read_only((self.station_means, self.station_vars))
        self.likelihoods: list[NormalLikelihood] = []
        self.gps: list[GP] = []
        self._followed: list[np.ndarray] = []  # the moments of the likelihoods that the GPs have

    def _require_room(self) -> None:
        """At the first step that does work, and not in the constructor, which `load` calls too."""
        count, size = self.likelihood_terms, self.len_data
        solver = solver_of(Model(solver=self.gp_init_kwargs.get("solver")))
        gradient, kept = solver.memory(size)
        numbers = (gradient + count * (6 if self.gp_eval_parallel else 3) * kept) / 8
        enough = points_for(8 * numbers)
        advice = (
            'Pass gp_init_kwargs={"solver": fvgp_jax.Vecchia(neighbors=20)}; or if you have the '
            f"memory, fvgp_jax.Exact(max_points={enough})."
        )
        require_memory(
            numbers, f"A GGMP of {count} GPs on {size:,} stations", advice, solver.max_memory
        )

    @locked
    def description(self) -> dict[str, Any]:
        """Everything that `from_description` needs, which is what `save` writes."""
        names = ["x_data", "hps_obj", "gp_kernel_functions", "gp_mean_functions", "likelihoods"]
        names += ["likelihood_terms", "gp_init_kwargs", "gp_device_ids", "gp_eval_parallel"]
        given = [(gp._observed.as_given(), gp.hyperparameters) for gp in self._current_gps()]
        return {name: getattr(self, name) for name in names} | {
            "y_data": list(self.y_data),
            "schema": self._schema,
            "components": [(data.y, h, data.noise_variance) for data, h in given],
        }

    @classmethod
    def from_description(
        cls, x_data: Any, schema: Schema, likelihoods: Any, components: Any, **arguments: Any
    ) -> Self:
        """The object that `description` describes."""
        self = cls(Table(x_data, schema), **arguments)
        self.likelihoods = likelihoods
        self._follow([self._component(k, *described) for k, described in enumerate(components)])
        return self

    def readings(self) -> list[np.ndarray]:
        """Values of the user's own kernels and means, by which `load` knows them again."""
        return [values for gp in self.gps for values in gp.readings()]

    def _follow(self, gps: list[GP]) -> None:
        self.gps, self._followed = gps, [each.unravel() for each in self.likelihoods]

    def _current_gps(self) -> list[GP]:
        """The GPs, given the moments of any likelihood that has been edited since."""
        for k, (gp, each) in enumerate(zip(self.gps, self.likelihoods, strict=False)):
            if not np.array_equal(moments := each.unravel(), self._followed[k]):
                gp.update_gp_data(self.x_data, each.mean, each.variance)
                self._followed = [*self._followed[:k], moments, *self._followed[k + 1 :]]
        return self.gps

    def _component(self, k: int, y: np.ndarray, h: np.ndarray, variances: np.ndarray) -> GP:
        options = self.gp_init_kwargs | {
            "gp_kernel_function": as_gp_callback(self.gp_kernel_functions[k], 3),
            "gp_mean_function": as_gp_callback(self.gp_mean_functions[k], 2),
        }
        if devices := gpu_names(self.gp_device_ids):
            options["compute_device"] = devices[k % len(devices)]
        return GP(
            self.x_data.shape[1], Table(self.x_data, self._schema), y, h, variances, **options
        )

    def _per_component(self, entries: Any, name: str) -> list[Any]:
        if entries is None:
            return [None] * self.likelihood_terms
        if not hasattr(entries, "__len__") or len(entries) != self.likelihood_terms:
            raise ValueError(
                f"{name} must have likelihood_terms = {self.likelihood_terms} entries."
            )
        return list(entries)

    def _require(self, step: str) -> None:
        if not (self.gps if step == "initGPs" else self.likelihoods):
            raise ValueError(f"Call {step}() first.")

    def _weights(self) -> np.ndarray:
        weights = np.array([likelihood.weight for likelihood in self.likelihoods])
        return weights / weights.sum()

    @locked
    @jax.enable_x64(True)
    def initLikelihoods(
        self, init_mean: Any = None, init_std: Any = None, weights: Any = None
    ) -> list[NormalLikelihood]:
        """Set the K components at every station, and return them.

        Args:
            init_mean: K vectors (N,). Left out, a mixture is fitted at each station, with the
                components in the order of their means.
            init_std: K vectors (N,). Left out, they come from that fit; or, if `init_mean` is
                given, are the standard deviation of each station.
            weights: (K,); uniform by default. That fit holds to them only if they are given.
        """
        self._require_room()
        size, shape, given = self.likelihood_terms, (self.len_data,), weights is not None
        weights = (
            np.full(size, 1 / size) if weights is None else as_array(weights, "weights", (size,))
        )
        if (weights < 0).any() or not weights.any():
            raise ValueError(f"weights must be zero or more, and not all zero, not {weights}.")

        def vectors(parts: Any, name: str) -> np.ndarray:
            return np.array([as_array(v, name, shape) for v in self._per_component(parts, name)])

        if init_mean is None:
            stations = Stations.from_densities(np.arange(self.len_data), self.y_data)
            fitted = station_mixtures(stations, size, weights if given else None)
            means, variances = (part.T for part in fitted)
        else:
            means, variances = (
                vectors(init_mean, "init_mean"),
                np.tile(self.station_vars, (size, 1)),
            )
        if init_std is not None:
            inputs.require_non_negative(vectors(init_std, "init_std"), "init_std")
            variances = vectors(init_std, "init_std") ** 2
        self.likelihoods = [
            NormalLikelihood(*parts) for parts in zip(means, variances, weights, strict=True)
        ]
        self.gps = []
        return self.likelihoods

    @locked
    def initGPs(self) -> None:
        """Build one GP per component, on its means and with its variances as noise."""
        self._require("initLikelihoods")
        gps = []
        for k, likelihood in enumerate(self.likelihoods):
            h, mean = self.hps_obj.hps[k].copy(), self.gp_mean_functions[k]
            kernel, dimension = self.gp_kernel_functions[k], self.x_data.shape[1]
            if mean is constant_mean:
                if kernel is None and len(h) < dimension + 2:
                    raise ValueError(
                        f"hps_obj.hps[{k}] has {len(h)} entries. The default kernel and mean need "
                        f"{dimension + 2}: a variance, {dimension} length scales, and the mean."
                    )
                normalize = self.gp_init_kwargs.get("normalize_y", False)
                offset, scale = normalization(likelihood.mean, normalize)
                level = (likelihood.mean.mean() - offset) / scale
                h[-1] = np.clip(level, *self.hps_obj.hps_bounds[k][-1])
            gps.append(self._component(k, likelihood.mean, h, likelihood.variance))
        self._follow(gps)
        self.hps_obj.set(self._weights(), [gp.hyperparameters for gp in gps])

    def train(
        self,
        hyperparameter_bounds: Any = None,
        init_hyperparameters: Any = None,
        method: Any = "local",
        max_iter: int = 120,
        train_weights: bool = True,
        weight_method: str = "density",
        weight_max_iter: int = 200,
        weight_tol: float = 1e-10,
        weight_floor: float = 1e-9,
        y_samples: Any = None,
        **kwargs: Any,
    ) -> list[np.ndarray]:
        """Train each component's GP, then the weights by EM. Returns the K hyperparameter vectors.

        Args:
            hyperparameter_bounds: K arrays (H_k, 2); by default those of `hps_obj`.
            init_hyperparameters: K vectors (H_k,); by default the current ones.
            method, max_iter, kwargs: As for `GP.train`.
            train_weights: Whether to train the weights.
            weight_method: Fit them to the "density" in `y_data`, or to the "samples".
            weight_max_iter, weight_tol: Stop after so many steps, or at so small an L1 change.
            weight_floor: The least weight.
            y_samples: For "samples", N arrays (T_n,) or (T_n, 1).
        """
        self._require("initGPs")
        observed = self._weight_data(weight_method, y_samples)
        weighing = weight_method, weight_max_iter, weight_tol, weight_floor
        if not train_weights and weighing != ("density", 200, 1e-10, 1e-9):
            raise ValueError("The weight_ options have no meaning with train_weights=False.")
        inputs.require_count(weight_max_iter, "weight_max_iter")
        bounds = self.hps_obj.hps_bounds if hyperparameter_bounds is None else hyperparameter_bounds
        bounds = self._per_component(bounds, "hyperparameter_bounds")
        starts = self._per_component(init_hyperparameters, "init_hyperparameters")
        with self._lock:  # copies, so that an error leaves every component as it was
            gps = [copy.copy(gp) for gp in self._current_gps()]
        train_all(
            gps, bounds, starts, self.gp_eval_parallel, method=method, max_iter=max_iter, **kwargs
        )
        weights = self._weights()
        if train_weights:
            station = np.repeat(np.arange(self.len_data), [len(values) for values, _ in observed])
            values, counts = (np.concatenate(parts) for parts in zip(*observed, strict=True))
            means, variances = (part[station] for part in _moments(gps, self.x_data))
            variances += np.transpose([each.variance for each in self.likelihoods])[station]
            log_densities = -((values[:, None] - means) ** 2 / variances + np.log(variances)).T / 2
            limits: dict[str, Any] = {
                "steps": weight_max_iter,
                "tolerance": weight_tol,
                "floor": weight_floor,
            }
            weights, _ = mixing_weights(
                np.ascontiguousarray(log_densities), counts, weights, **limits
            )
        with self._lock:
            for gp, trained, each, weight in zip(
                self.gps, gps, self.likelihoods, weights, strict=True
            ):
                with gp._lock:
                    gp.__setstate__(trained.__getstate__())
                each.set_weight(weight)
            self.hps_obj.set(weights, [gp.hyperparameters for gp in gps])
            return [h.copy() for h in self.hps_obj.hps]

    def _weight_data(
        self, weight_method: str, y_samples: Any
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        if weight_method not in ("density", "samples"):
            raise ValueError(
                f'weight_method must be "density" or "samples", not {weight_method!r}.'
            )
        if (weight_method == "samples") != (y_samples is not None):
            raise ValueError(
                'y_samples and weight_method="samples" go together: give both or neither.'
            )
        if y_samples is None:
            return self._masses
        y_samples = per_station(None, y_samples, "y_samples")
        if len(y_samples) != self.len_data:
            raise ValueError(
                f"y_samples has {len(y_samples)} entries for {self.len_data} stations."
            )
        samples = [as_array(values, f"y_samples[{i}]") for i, values in enumerate(y_samples)]
        return [(values, np.ones(len(values))) for values in samples]

    @locked
    def posterior_mixture(self, x_pred: Any) -> Mixture:
        """The whole predicted distribution at `x_pred`, (M, D). Its methods need x64 to be on."""
        x = self._points(x_pred)
        means, uncertainty = _moments(self.gps, x)
        within = np.array([likelihood.variance.mean() for likelihood in self.likelihoods])
        return Mixture(
            np.tile(self._weights(), (len(means), 1)), means, uncertainty + within, uncertainty
        )

    def _points(self, x_pred: Any) -> Table:
        self._require("initGPs")
        with jax.enable_x64(True):
            return Table(self._current_gps()[0]._points(x_pred), self._schema)

    @locked
    def posterior_mean(self, x_pred: Any) -> np.ndarray:
        """The mean of the mixture at `x_pred`: (M, D) to (M,)."""
        x = self._points(x_pred)
        return self._weights() @ [gp.posterior_mean(x)["f(x)"] for gp in self.gps]

    @jax.enable_x64(True)
    def posterior_variance(self, x_pred: Any) -> np.ndarray:
        """The variance of the mixture at `x_pred`, by the law of total variance: (M, D) to (M,)."""
        return np.array(self.posterior_mixture(x_pred).variance)

    def build_pairwise_data_generating_normals(
        self, idx_a: int, idx_b: int
    ) -> list[dict[str, Any]]:
        """Each component's `"mean"`, (2,), `"cov"`, (2, 2), and `"weight"` at two stations."""
        self._require("initLikelihoods")
        pair = [idx_a, idx_b]
        if not all(0 <= index < self.len_data for index in pair):
            raise IndexError(f"Stations are numbered from 0 to {self.len_data - 1}, not {pair}.")
        return [
            {"mean": each.mean[pair], "cov": np.diag(each.variance[pair]), "weight": each.weight}
            for each in self.likelihoods
        ]


def _moments(gps: Sequence[GP], x: Any) -> tuple[np.ndarray, np.ndarray]:
    """The posterior means and variances of the component means, both (M, K)."""
    means = [gp.posterior_mean(x)["f(x)"] for gp in gps]
    variances = [gp.posterior_covariance(x, variance_only=True)["v(x)"] for gp in gps]
    return np.transpose(means), np.transpose(variances)
