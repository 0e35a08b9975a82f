"""The methods of `GP` that train it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, on_host
from fvgp_jax._base.snapshots import is_built_in
from fvgp_jax.data import inputs
from fvgp_jax.data.data import Data
from fvgp_jax.gp.background import Training
from fvgp_jax.gp.guards import in_float64, locked, scoped
from fvgp_jax.gp.likelihood import Likelihood
from fvgp_jax.gp.scipy_search import Constraint, ScipySearch
from fvgp_jax.inference.likelihood import log_likelihood_of
from fvgp_jax.inference.problem import check_problem, posed, prepared
from fvgp_jax.noise import noise_default
from fvgp_jax.optimize.evolution import Evolution
from fvgp_jax.optimize.hgdl import HGDL
from fvgp_jax.optimize.lbfgs import LBFGS
from fvgp_jax.optimize.multistart import spread_starts
from fvgp_jax.optimize.nuts import Plan
from fvgp_jax.optimize.search import Limits, minimize
from fvgp_jax.optimize.space import Space
from fvgp_jax.parameters.hints import Hints
from fvgp_jax.parameters.ranges import Bounds
from fvgp_jax.parameters.trees import Params
from fvgp_jax.training.mcmc import posterior_samples, warn_unless_mixed
from fvgp_jax.training.objective import Steps, loss_in
from fvgp_jax.training.overrides import overridden
from fvgp_jax.training.settling import settle
from fvgp_jax.training.warm_start import WarmStart, warm_start

_EVALUATIONS_PER_ITERATION = 2  # an iteration of L-BFGS includes its line search
_WARMUP = 20, 150  # steps: the fewest that adapt at all, and as many as `sample_params` takes
_NOISY_START = 1e3  # times the default level, which makes it a tenth of y's variance
_ROUNDS_OF_GLOBAL = 3  # of HGDL, where it stands in for evolution to honour a local optimiser

# The options that each method has no use for. Changing one from its default is refused.
_HGDL_ONLY = ("global_optimizer", "deflation_radius", "dask_client")
_UNUSED = {
    "hgdl": (),
    "global": _HGDL_ONLY,
    "local": _HGDL_ONLY,
    "mcmc": (*_HGDL_ONLY, "local_optimizer", "constraints"),
    "a function": (
        *_HGDL_ONLY,
        "local_optimizer",
        "constraints",
        "pop_size",
        "tolerance",
        "max_iter",
        "seed",
    ),
}
_POPULATION = {"global": 20, "hgdl": 20, "local": 1, "mcmc": 2}
_OBJECTIVES = ("log_likelihood", "neg_log_likelihood", "neg_log_likelihood_gradient")


@dataclass(frozen=True)
class Options:
    """The checked options of `GP.train`."""

    method: Any = "global"
    pop_size: Any = None
    tolerance: float = 1e-4
    max_iter: int = 120
    local_optimizer: Any = "L-BFGS-B"
    global_optimizer: Any = "genetic"
    constraints: Any = ()
    deflation_radius: float | None = None
    dask_client: Any = None
    seed: int | None = 0

    def __post_init__(self) -> None:
        name = "a function" if callable(self.method) else self.method
        if name not in _UNUSED:
            raise ValueError(
                f'method must be "global", "local", "hgdl", "mcmc" or a function, not {name!r}.'
            )
        given = self.constraints or ()
        given = given if isinstance(given, list | tuple) else [given]
        object.__setattr__(self, "constraints", tuple(map(Constraint.of, given)))
        for option in _UNUSED[name]:
            usual = (
                (None, _POPULATION["global"])
                if option == "pop_size"
                else (getattr(Options, option),)
            )
            if getattr(self, option) not in usual:
                raise ValueError(
                    f"{option} has no meaning when the method is {name}. Leave it out."
                )
        size = _POPULATION.get(name, 1) if self.pop_size is None else self.pop_size
        object.__setattr__(self, "pop_size", inputs.require_count(size, "pop_size"))
        inputs.require_count(self.max_iter, "max_iter")

    @property
    def own_local_search(self) -> bool:
        """Whether our L-BFGS does the local searches, and not SciPy."""
        return self.local_optimizer in ("L-BFGS-B", "dNewton") and not self.constraints

    @property
    def steps(self) -> Steps:
        return {"local": Steps.FEW, "mcmc": Steps.COMPILED}.get(self.method, Steps.THOUSANDS)

    def local_search(self) -> Any:
        if self.own_local_search:
            return partial(minimize, LBFGS())
        default = self.local_optimizer in ("L-BFGS-B", "dNewton")
        return ScipySearch("SLSQP" if default else self.local_optimizer, self.constraints)

    def limits(self, space: Space) -> Limits:
        if self.method != "local":
            return Limits.of(space, self.tolerance)
        steps = self.max_iter * (_EVALUATIONS_PER_ITERATION if self.own_local_search else 1)
        return Limits.of(space, self.tolerance, steps)

    def key(self) -> Array:
        seed = np.random.default_rng(self.seed).integers(2**31)
        return jax.random.key(seed, impl=inputs.GENERATOR)

    def hgdl(self) -> HGDL:
        rounds = self.max_iter if self.method == "hgdl" else min(self.max_iter, _ROUNDS_OF_GLOBAL)
        restarts = self.global_optimizer
        if callable(restarts):
            restarts = partial(_restarts_without_noise, restarts)
        return HGDL(
            self.pop_size,
            rounds,
            restarts,
            self.deflation_radius,
            self.local_search(),
            self.dask_client,
        )

    def evolution(self) -> Evolution:
        return Evolution(max(self.pop_size, 4), self.max_iter)


def _restarts_without_noise(
    restarts: Any, optima: Array, losses: Array, box: Array, count: int
) -> Array:
    chosen = np.asarray(restarts(optima[:, :-1], losses, box[:-1], count))
    return np.column_stack([chosen, np.full(len(chosen), optima[0, -1])])


class Trainable(Likelihood):
    """Where no variances were given, the built-in methods also learn the one noise level."""

    def _space(self, hyperparameter_bounds: Any, init_hyperparameters: Any) -> Space:
        box = np.asarray(inputs.as_floats(hyperparameter_bounds, "hyperparameter_bounds"))
        if box.shape != (len(self._h), 2) or not (box[:, 0] <= box[:, 1]).all():
            raise ValueError(
                f"hyperparameter_bounds must hold a pair (low, high) for each of the "
                f"{len(self._h)} hyperparameters, with low ≤ high. Got {box.tolist()}."
            )
        h = self._h.clip(*box.T)
        if init_hyperparameters is not None:
            h = self._as_hyperparameters(init_hyperparameters, "init_hyperparameters")
            for i in np.flatnonzero(h != h.clip(*box.T)):
                raise ValueError(
                    f"init_hyperparameters[{i}] is {h[i]}, outside its bounds {box[i].tolist()}. "
                    "Move the start or widen the bounds."
                )
        data, level = self._observed.data, self._observed.level
        usual = noise_default(Hints(data.x, data.y, data.valid))
        noise = Bounds(min(usual.low, level), max(usual.high, level)) if level else Bounds(0.0, 0.0)
        bounds = on_host({"h": Bounds(*box.T), "noise_variance": noise})
        return Space.of(overridden(None, self._params(h), bounds, None), np.float64)

    def _require_own_objective(self) -> None:
        for name in (name for name in _OBJECTIVES if not is_built_in(getattr(self, name))):
            raise TypeError(
                f"{type(self).__name__} overrides {name}, which the built-in methods would not "
                "call. Pass a function that optimises it as train(method=...)."
            )

    def _warm(self, space: Space, steps: Steps) -> tuple[WarmStart, Data]:
        """What training minimises, with the functions as they are now; and its data."""
        now = self._read()
        model = check_problem(now.model, now.data, compiled=steps is Steps.COMPILED)
        return warm_start(loss_in(space, model, now.data, None, steps), now.data), now.data

    def _search(self, space: Space, options: Options) -> Params:
        """The best params that a built-in method finds."""
        limits, origin = options.limits(space), np.zeros(len(space.lower))
        warm, data = self._warm(space, options.steps)
        loss = warm.loss
        if options.method == "mcmc":
            draws = max(options.max_iter, 8)
            plan = Plan(options.pop_size, draws, int(np.clip(draws, *_WARMUP)))
            samples = posterior_samples(options.key(), loss, plan, options.tolerance)
            warn_unless_mixed(samples, "Tighter bounds or a larger max_iter", 4)
            return jax.tree.map(lambda leaf: leaf.mean(axis=(0, 1)), samples.params)
        if options.method == "local":
            starts = list(spread_starts(space, options.pop_size))
            if self._observed.level and not self._observed.learned:
                # From the tiny default level, noisy data is explained as a rough function.
                starts.append(np.r_[origin[:-1], np.log(_NOISY_START)])
            outcomes = [options.local_search()(loss, limits, start) for start in starts]
        elif options.method == "global" and options.own_local_search:
            space.require_bounded('The method "global"')
            outcomes = [options.evolution()(loss, limits, options.key())]
        else:
            optima = options.hgdl().finish(options.key(), loss, limits)
            outcomes = [found.outcome for found in optima]
        best = min(on_host(outcomes), key=lambda outcome: outcome.loss)
        if not np.isfinite(best.loss):
            also = " and meet the constraints" if options.constraints else ""
            raise ValueError(f"Training found no hyperparameters that have a likelihood{also}.")
        return space.params(settle(warm, best, data, options.local_search(), limits)[1].point)

    @locked
    def _take(self, params: Params, *, learned: bool = True) -> np.ndarray:
        observed = self._observed
        if observed.level and params["noise_variance"] and learned:
            observed = replace(observed, level=float(params["noise_variance"]), learned=True)
        self._adopt(observed, self._as_hyperparameters(params["h"], "The trained hyperparameters"))
        return self._h.copy()

    @in_float64
    def train(
        self,
        hyperparameter_bounds: Any,
        init_hyperparameters: Any = None,
        method: str | Callable[..., Any] = "global",
        pop_size: int | None = None,
        tolerance: float = 1e-4,
        max_iter: int = 120,
        local_optimizer: Any = "L-BFGS-B",
        global_optimizer: Any = "genetic",
        constraints: Any = (),
        deflation_radius: float | None = None,
        dask_client: Any = None,
        *,
        seed: int | None = 0,
    ) -> np.ndarray:
        """Maximise the likelihood, adopt the result and return it, (H,).

        The result is never worse than the start, except that "mcmc" gives the posterior mean, and
        that `Vecchia` may end on a closer likelihood than its usual one. An error or an interrupt
        leaves the object as it was.

        Args:
            hyperparameter_bounds: (H, 2). Equal ends freeze an entry.
            init_hyperparameters: The start, (H,); by default the current ones, within the bounds.
            method: "global", "local", "hgdl", "mcmc", or a function of the GP that returns (H,).
            pop_size: The population of "global" or the walkers of "hgdl", 20 by default; the
                chains of "mcmc", 2; the starts of "local", 1.
            tolerance: Local searches stop when no step would gain more log-likelihood than this.
            max_iter: The most generations, iterations or rounds; for "mcmc", draws per chain.
            local_optimizer: Any name but the default, or a callable, goes to SciPy's `minimize`.
            global_optimizer: How "hgdl" restarts: "genetic", "random", or a function.
            constraints: SciPy constraints on the hyperparameters.
            deflation_radius: For "hgdl", optima closer than this are one.
            dask_client: For "hgdl", a client whose workers run the walkers. It is left open.
            seed: Of the random methods; None for a fresh one.
        """
        options = Options(
            method,
            pop_size,
            tolerance,
            max_iter,
            local_optimizer,
            global_optimizer,
            constraints,
            deflation_radius,
            dask_client,
            seed,
        )
        # The search holds no lock, so that other threads can predict, as its constraints may.
        with self._lock:
            space, trial = self._space(hyperparameter_bounds, init_hyperparameters), copy.copy(self)
        if not callable(method):
            self._require_own_objective()
            return self._take(trial._search(space, options))
        start = space.params(0 * space.start)["h"]
        trial.hyperparameters = start
        trial.hyperparameter_bounds = np.column_stack([space.low, space.high])[:-1]  # type: ignore[attr-defined]
        found = self._as_hyperparameters(method(trial), "What the method returned")
        return self._take(self._params(max(found, start, key=trial.log_likelihood)), learned=False)

    @scoped
    def train_async(
        self,
        hyperparameter_bounds: Any,
        init_hyperparameters: Any = None,
        max_iter: int = 10000,
        local_optimizer: Any = "L-BFGS-B",
        global_optimizer: Any = "genetic",
        constraints: Any = (),
        deflation_radius: float | None = None,
        dask_client: Any = None,
        *,
        seed: int | None = 0,
    ) -> Training:
        """Start "hgdl" on the present data in the background; the arguments are those of `train`.

        The object keeps predicting and taking data. Pass the result to `update_hyperparameters`.
        """
        options = Options(
            "hgdl",
            20,
            1e-4,
            max_iter,
            local_optimizer,
            global_optimizer,
            constraints,
            deflation_radius,
            dask_client,
            seed,
        )
        space, hgdl = self._space(hyperparameter_bounds, init_hyperparameters), options.hgdl()
        space.require_bounded("train_async")
        self._require_own_objective()
        loss = copy.copy(self)._warm(space, options.steps)[0].loss  # callbacks see the present data
        search = hgdl.run(options.key(), loss, options.limits(space))
        return Training(search, space, hgdl.stop, dask_client)

    @scoped
    def update_hyperparameters(self, opt_obj: Training) -> np.ndarray:
        """Adopt the best so far, unless it is worse on the present data. Returns (H,)."""
        params, now = opt_obj.best_params(), self._read()
        if params is not None:
            if not (self._observed.level and params["noise_variance"]):
                params["noise_variance"] = self._params()["noise_variance"]
            data = prepared(now.model, params, now.data)
            new, old = (
                log_likelihood_of(*posed(now.model, p, data)) for p in (params, self._params())
            )
            if new > old:
                self._take(params)
        return self._h.copy()

    def stop_training(self, opt_obj: Training) -> None:
        """Stop background training. Its Dask client stays open."""
        opt_obj.cancel_tasks()

    def kill_training(self, opt_obj: Training) -> None:
        """Stop background training and close its Dask client."""
        opt_obj.kill_client()
