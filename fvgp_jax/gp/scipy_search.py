"""Local searches by `scipy.optimize.minimize`, with constraints, on our exact gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fvgp_jax._base.arrays import Array, on_host
from fvgp_jax._base.threads import imported, sharing_cores
from fvgp_jax.gp.prediction import TRIAL_NOISE
from fvgp_jax.optimize.curvature import hessian
from fvgp_jax.optimize.search import Limits, Outcome, Status

_CONSTRAINED = {"slsqp", "trust-constr", "cobyla", "cobyqa"}
_BOUNDED = _CONSTRAINED | {"l-bfgs-b", "tnc", "nelder-mead", "powell"}
_NO_GRADIENT = {"nelder-mead", "powell", "cobyla", "cobyqa"}
_NEWTON = {"newton-cg", "dogleg", "trust-ncg", "trust-krylov", "trust-exact"}
_SLACK = 1e-6  # by how much a constraint may be missed
_LARGE = 1e15  # for a failed point: SciPy's line searches back away from it, but not from infinity


@dataclass(frozen=True)
class Constraint:
    """low ≤ function(hyperparameters) ≤ high."""

    function: Callable[..., Any]
    jacobian: Any
    low: Any
    high: Any
    args: tuple[Any, ...] = ()
    keep_feasible: Any = False

    @staticmethod
    def of(given: Any) -> Constraint:
        """From any of SciPy's three forms."""
        if isinstance(given, dict) and given.get("type") in ("eq", "ineq") and "fun" in given:
            high = 0 if given["type"] == "eq" else np.inf
            return Constraint(given["fun"], given.get("jac"), 0, high, tuple(given.get("args", ())))
        if hasattr(given, "A"):
            return Constraint(
                given.A.dot, lambda _: given.A, given.lb, given.ub, (), given.keep_feasible
            )
        if hasattr(given, "fun") and hasattr(given, "lb"):
            return Constraint(given.fun, given.jac, given.lb, given.ub, (), given.keep_feasible)
        raise TypeError(
            "constraints must be SciPy's: NonlinearConstraint, LinearConstraint, or dicts with "
            f'"type" and "fun". Got {given!r}.'
        )

    def value(self, params: Any) -> np.ndarray:
        token = TRIAL_NOISE.set(params["noise_variance"])
        try:
            return np.ravel(self.function(params["h"], *self.args)).astype(float)
        finally:
            TRIAL_NOISE.reset(token)

    def holds(self, params: Any) -> bool:
        value = self.value(params)
        slack = _SLACK * np.maximum(1, np.abs(value))
        return bool(np.all((value >= self.low - slack) & (value <= self.high + slack)))


@dataclass(frozen=True)
class ScipySearch:
    """A local search. Its outcome is the best point seen that meets the constraints."""

    method: Any
    constraints: tuple[Constraint, ...]

    def __post_init__(self) -> None:
        imported("scipy.optimize")  # now, and not in a thread that runs beside the user's own code
        name, known = str(self.method).lower(), _BOUNDED | _NEWTON | {"bfgs", "cg"}
        if not callable(self.method) and name not in known:
            raise ValueError(
                f"local_optimizer must be one of {sorted(known)}, not {self.method!r}."
            )
        if self.constraints and not callable(self.method) and name not in _CONSTRAINED:
            raise ValueError(
                f"With constraints, local_optimizer must be one of {sorted(_CONSTRAINED)}."
            )

    def __call__(self, loss: Any, limits: Limits, start: Array) -> Outcome:
        optimize = imported("scipy.optimize")
        space, start, name = loss.space, np.asarray(limits.clip(start)), str(self.method).lower()
        free = np.asarray(limits.lower < limits.upper)
        best, lowest, steps = start, np.inf, 0

        def whole(entries: np.ndarray) -> np.ndarray:
            point = start.copy()
            point[free] = entries
            return point.clip(limits.lower, limits.upper)

        def evaluate(entries: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal best, lowest, steps
            point, steps = whole(entries), steps + 1
            value, gradient = on_host(loss.with_gradient(point))
            if value < lowest and all(c.holds(space.params(point)) for c in self.constraints):
                best, lowest = point, float(value)
            outside = entries - point[free]  # a method without bounds is drawn back into them
            penalised = min(float(value), _LARGE) + outside @ outside
            return penalised, np.where(outside == 0, gradient[free], 2 * outside)

        def constraint(c: Constraint) -> Any:
            def jacobian(entries: np.ndarray) -> np.ndarray:
                point = whole(entries)
                given = c.jacobian(space.params(point)["h"], *c.args)
                natural = np.atleast_2d(given.toarray() if hasattr(given, "toarray") else given)
                return (np.pad(natural, ((0, 0), (0, 1))) * space.slope(point))[:, free]

            exact = callable(c.jacobian)
            return optimize.NonlinearConstraint(
                lambda e: c.value(space.params(whole(e))),
                c.low,
                c.high,
                jacobian if exact else "3-point",
                keep_feasible=c.keep_feasible,
            )

        options: dict[str, Any] = {"jac": True, "fun": evaluate}
        if name in _NO_GRADIENT:
            options = {"fun": lambda entries: evaluate(entries)[0]}
        if name in _NEWTON:
            options["hess"] = lambda e: np.asarray(hessian(loss, limits, whole(e)))[free][:, free]
        if name in _BOUNDED or callable(self.method):
            options["bounds"] = optimize.Bounds(limits.lower[free], limits.upper[free])
        options["constraints"] = [constraint(c) for c in self.constraints]
        options["tol"] = min(float(limits.tolerance), _SLACK if self.constraints else np.inf)
        options["options"] = {"maxfun" if name == "tnc" else "maxiter": int(limits.max_steps)}
        with sharing_cores():
            evaluate(x0 := start[free])
            success = not x0.size or optimize.minimize(x0=x0, method=self.method, **options).success
        status = Status.CONVERGED if success else Status.STALLED
        status = Status.FAILED if lowest == np.inf else status
        return Outcome(best, np.array(lowest), status.array, np.array(steps, np.int32))
