"""What every solver must do. To add one, put it in `SOLVERS` with settings that make it exact."""

import ast
from pathlib import Path

import jax
import numpy as np
import oracles
import pytest
from oracles import PARAMS, assert_close, differences, flat
from scipy.stats import multivariate_normal

import fvgp_jax as fv
from fvgp_jax import solvers
from fvgp_jax.gp import GP
from fvgp_jax.inference.posterior import state_of
from fvgp_jax.model.prior import Prior
from fvgp_jax.parameters.varied import Varied
from fvgp_jax.solvers.prepared import Prepared
from fvgp_jax.solvers.protocol import Sites, Solver

SOLVERS = [fv.Exact(), fv.Inducing(24), fv.StateSpace(), fv.Vecchia(31)]
X, Y = oracles.problem(20)
X[7] = X[3]
KNOWN, NEW, VALID = np.linspace(0, 0.1, 20), oracles.problem(4, seed=1)[0], np.arange(20) % 9 != 0
DATA = fv.Data(X, np.where(VALID, Y, np.nan), noise_variance=KNOWN, valid=VALID)
KEPT = X[VALID], Y[VALID]


@pytest.fixture(params=SOLVERS, ids=lambda solver: type(solver).__name__)
def solver(request, monkeypatch):
    if request.param == fv.StateSpace():  # it gets the first column of the same problem
        x, params = X[:, :1], PARAMS | {"lengthscale": np.array([0.4])}
        series = {"X": x, "NEW": NEW[:, :1], "KEPT": (x[VALID], Y[VALID]), "PARAMS": params}
        for name, value in (series | {"DATA": DATA.unchecked(x=x)}).items():
            monkeypatch.setitem(globals(), name, value)
    return request.param


def test_every_solver_is_listed():
    assert {type(solver) for solver in SOLVERS} == set(Solver.__subclasses__())


def test_nothing_outside_the_solvers_branches_on_one():
    root, seen = Path(fv.__file__).parent, 0
    names = {
        kind.__name__
        for base in (Solver, solvers.protocol.Factor)
        for kind in base.__subclasses__()
    }
    for path in (path for path in root.rglob("*.py") if path.parent.name != "solvers"):
        for node in ast.walk(ast.parse(path.read_text())):
            called = getattr(getattr(node, "func", None), "id", None)
            if isinstance(node, ast.Compare | ast.MatchClass) or called in (
                "isinstance",
                "hasattr",
            ):
                words = {
                    getattr(n, a, None) for n in ast.walk(node) for a in ("id", "attr", "value")
                }
                assert not names & words, f"{path.name}, line {node.lineno}"
                seen += 1
    assert seen > 100 and {"Exact", "Cholesky"} < names


def test_the_factor_is_that_of_the_matrix(solver):
    """With a noise of 0 at some sites, and an infinite one at others."""
    noise, prior = np.where(VALID, KNOWN * (np.arange(20) != 5), np.inf), Prior(fv.Model(), PARAMS)
    matrix = oracles.matern32(KEPT[0], KEPT[0], PARAMS) + np.diag(noise[VALID])

    @jax.jit
    def answers(prior, plan, sites, y, new):
        factor = solver.factor(prior, plan, sites)
        value = solver.log_density(prior, plan, (sites, y), lambda prior, rows: rows)
        moments = factor.moments(prior, factor.absorb(y)[0], new)
        algebra = factor.solve(prior, y), factor.inverse_diagonal(prior), factor.log_det(prior)
        return *algebra, value, moments, factor.usable

    solved, diagonal, log_det, value, moments, usable = answers(
        prior, solver.plan(prior, X, VALID), Sites(X, noise), Y, NEW
    )
    assert usable and not solved[~VALID].any() and not diagonal[~VALID].any()
    assert_close(solved[VALID], np.linalg.solve(matrix, KEPT[1]))
    assert_close(diagonal[VALID], np.linalg.inv(matrix).diagonal())
    assert_close(log_det, np.linalg.slogdet(matrix)[1])
    assert_close(value, multivariate_normal.logpdf(KEPT[1], cov=matrix))
    bare = PARAMS | {"mean": 0, "noise_variance": 0}
    mean, covariance = oracles.posterior(bare, *KEPT, NEW, noise[VALID])
    assert_close(np.r_[moments], np.r_[mean, covariance.diagonal()])


def test_the_likelihood_its_gradient_and_its_failure(solver):
    model = fv.Model(solver=solver)
    data = fv.prepare(model, PARAMS, DATA)
    call = jax.jit(jax.value_and_grad(lambda params: fv.log_likelihood(model, params, data)))

    def expected(params):
        return oracles.log_likelihood(params, *KEPT, KNOWN[VALID])

    assert_close(fv.condition(model, PARAMS, DATA).log_likelihood, expected(PARAMS))
    assert_close(flat(call(PARAMS)), np.r_[expected(PARAMS), differences(expected, PARAMS)])
    for noise in (-1.0, np.inf):
        value, slopes = call(PARAMS | {"noise_variance": noise})
        assert value == -np.inf and not flat(slopes).any()
    with pytest.raises(ValueError, match="noise is negative"):
        fv.condition(model, PARAMS | {"noise_variance": -1.0}, DATA)


def test_the_answers_of_a_posterior(solver):
    model = fv.Model(fv.kernels.Sum(a=fv.kernels.matern32, b=fv.kernels.matern32), solver=solver)
    params = PARAMS | {name: PARAMS | {"variance": v} for name, v in (("a", 1.0), ("b", 0.3))}
    first, rest = (jax.tree.map(lambda a, s=s: a[s], DATA) for s in (slice(17), slice(17, 20)))
    post = fv.append(fv.condition(model, params, first), rest)
    mean, covariance = oracles.posterior(PARAMS, *KEPT, NEW, KNOWN[VALID])
    assert_close(np.r_[fv.predict(post, NEW)], np.r_[mean, covariance.diagonal()])
    assert_close(fv.predict_term(post, NEW, "a").mean, (mean - 0.2) / 1.3)

    left_out, others = fv.leave_one_out(post), VALID & (np.arange(20) != 3)
    mean, own = oracles.posterior(PARAMS, X[others], Y[others], X[[3]], KNOWN[others])
    assert_close(np.array(left_out)[:, 3], [mean[0], own[0, 0] + 0.05 + KNOWN[3]])
    assert np.isnan(np.array(left_out)[:, ~VALID]).all()
    assert_close(fv.covariance(post, NEW), covariance)


def test_the_slopes_in_the_parameters(solver):
    prior, (x, y), known = Prior(fv.Model(), PARAMS), KEPT, KNOWN[VALID]
    at = X.shape[1]  # where the mean stands among the parameters

    @jax.jit
    def answers(prior, plan, data, new):
        state, varied = state_of(prior, Prepared.of(data, plan)), Varied((at, 1, 1, 1))
        found = state.factor.sensitivity(prior, varied, data.x, state.weights)
        arguments = prior, varied, data.x, state.weights, found.kept, new
        return found, state.factor.moments_and_slopes(*arguments)

    found, (shift, _, slopes) = answers(prior, solver.plan(prior, X, VALID), DATA.filled(), NEW)
    inverse = np.linalg.inv(oracles.noisy_covariance(PARAMS, x, known))
    weights, changes = (
        inverse @ (y - 0.2),
        differences(lambda p: oracles.noisy_covariance(p, x), PARAMS),
    )
    expected = differences(lambda p: oracles.posterior(p, x, y, NEW, known)[0], PARAMS).T
    units = flat(PARAMS)
    changes, expected = changes * units[:, None, None], expected * units
    assert_close(shift + 0.2, oracles.posterior(PARAMS, x, y, NEW, known)[0])
    assert_close(sum(np.split(slopes, 2, axis=1)), expected, 1e-7)
    assert_close(found.mean_information[at, at], 0.2**2 * inverse.sum())
    assert_close(found.score, 0.2 * np.eye(at + 3)[at] * weights.sum())
    assert_close(found.stretch, changes @ weights @ weights, 1e-7)
    # Solvers may use other estimates of Fisher's information, so only their size is compared.
    fisher = np.einsum("pij,pji->p", inverse @ changes, inverse @ changes) / 2
    ratio = np.delete(found.covariance_information.diagonal(), at) / np.delete(fisher, at)
    if solver.exact:
        assert_close(
            found.covariance_information,
            changes @ weights @ inverse @ (changes @ weights).T / 2,
            1e-7,
        )
    else:
        assert (ratio > 0.3).all() and (ratio < 2).all()


@pytest.mark.parametrize("kernel", [None, lambda a, b, h: oracles.matern32(a, b, params_of(h))])
def test_the_class_takes_it(solver, kernel):
    if solver == fv.StateSpace() and kernel:  # a plain function has no form
        with pytest.raises(ValueError, match="no state-space form"):
            GP(1, X, Y, np.ones(2), gp_kernel_function=kernel, solver=solver)
        return
    width = X.shape[1]
    h, move = np.array([1.3, 0.4, 0.7])[: width + 1], np.eye(1, width)
    gp = GP(width, X[:19], Y[:19], h, KNOWN[:19] + 0.05, gp_kernel_function=kernel, solver=solver)
    gp.update_gp_data(X[19], Y[19], KNOWN[19] + 0.05, append=True)

    def moments(t):
        mean, covariance = oracles.posterior(params_of(h), X, Y, NEW + t * move, KNOWN)
        return mean, covariance.diagonal()

    def likelihood(h):
        return oracles.log_likelihood(params_of(h), X, Y, KNOWN)

    got = gp.posterior_mean(NEW)["f(x)"], gp.posterior_covariance(NEW, variance_only=True)["v(x)"]
    assert_close(got, moments(0))
    assert_close(gp.posterior_mean_grad(NEW, 0)["df/dx"], differences(moments, 0.0)[0, 0], 1e-7)
    assert_close(-gp.neg_log_likelihood_gradient(h), differences(likelihood, h), 1e-7)
    trained = gp.train(np.array([[0.1, 10]] * len(h)), method="local", tolerance=1e-8)
    slopes = differences(likelihood, trained)  # one column alone looks like noise, at the bound
    assert np.where(np.isclose(trained, 0.1), slopes, np.abs(slopes)).max() < 1e-2


def params_of(h):
    return PARAMS | {"variance": h[0], "lengthscale": h[1:], "mean": Y.mean()}
