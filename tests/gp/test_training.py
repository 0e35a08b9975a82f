import os
import time

import jax
import numpy as np
import oracles
import pytest
from distributed import Client, LocalCluster
from oracles import assert_close
from scipy import optimize, sparse

from fvgp_jax import ConvergenceWarning
from fvgp_jax.gp import GP

X, Y = oracles.problem(30)
H, BOX = np.ones(3), np.array([[0.01, 100], [0.01, 10], [0.01, 10]])


@pytest.fixture(autouse=True)
def default_precision():
    with jax.enable_x64(False):
        yield


def numpy_kernel(x1, x2, h, obj):
    return oracles.matern32(x1, x2, {"variance": h[0], "lengthscale": h[1:]})


def reference(h, x=X, y=Y, noise=0.01):
    params = {"variance": h[0], "lengthscale": h[1:], "mean": y.mean(), "noise_variance": noise}
    return oracles.log_likelihood(params, x, y)


def best(**options):
    return -optimize.minimize(lambda h: -reference(h), H, bounds=BOX, tol=1e-12, **options).fun


@pytest.mark.parametrize("kernel", [None, numpy_kernel])
@pytest.mark.parametrize("method", ["global", "local", "hgdl"])
def test_methods_reach_the_optimum(kernel, method):
    gp = GP(2, X, Y, H, 0.01, gp_kernel_function=kernel)
    found = gp.train(BOX, method=method, max_iter=2 if method == "hgdl" else 120, pop_size=5)
    np.testing.assert_array_equal(found, gp.hyperparameters)
    assert reference(found) == pytest.approx(best(), abs=1e-3)


@pytest.mark.parametrize("name", ["SLSQP", "TNC", "BFGS", "Nelder-Mead", "trust-exact", "dNewton"])
def test_scipy_optimisers(name):
    found = GP(2, X, Y, H, 0.01).train(BOX, method="local", local_optimizer=name, max_iter=500)
    assert reference(found) == pytest.approx(best(), abs=1e-2)


@pytest.mark.parametrize("method", ["local", "global", "hgdl"])
@pytest.mark.parametrize(
    "constraint",
    [
        optimize.LinearConstraint([[0, 1, 1]], ub=0.7),
        optimize.LinearConstraint(sparse.csr_array([[0, 1, 1]]), ub=0.7),
        optimize.NonlinearConstraint(lambda h: h[1] + h[2], 0.7, 0.7),
        {"type": "ineq", "fun": lambda h, top: top - h[1] - h[2], "args": (0.7,)},
    ],
)
def test_constraints(method, constraint):
    gp = GP(2, X, Y, H, 0.01)
    found = gp.train(
        BOX,
        method=method,
        constraints=(constraint,),
        pop_size=2,
        max_iter=120 if method == "local" else 1,
    )
    assert found[1] + found[2] == pytest.approx(0.7, abs=1e-5)
    limit = optimize.LinearConstraint([[0, 1, 1]], ub=0.7)
    assert reference(found) == pytest.approx(best(constraints=limit), abs=1e-3)


def test_a_constraint_on_the_posterior_mean_holds_with_learned_noise():
    gp, far = GP(2, X, Y, H), np.array([[1.3, 1.3]])
    gp.train(BOX, method="local")
    floor = gp.posterior_mean(far)["f(x)"][0] + 0.3
    rule = optimize.NonlinearConstraint(
        lambda h: gp.posterior_mean_constraint(far, h)["f(x)"], floor, np.inf
    )
    gp.train(BOX, method="local", constraints=rule)
    assert gp.posterior_mean(far)["f(x)"][0] == pytest.approx(floor, abs=1e-4)


def test_the_default_noise_level_is_learned_and_kept():
    x, y = oracles.problem(70, noise=0.3)
    gp = GP(2, x, y, H)
    assert len(gp.train(BOX, method="local")) == 3
    joint = optimize.minimize(
        lambda u: -reference(np.exp(u[:3]), x, y, np.exp(u[3])), [0, -1, -1, -2]
    )
    level = gp.variances[0]
    assert level == pytest.approx(np.exp(joint.x[3]), rel=0.01)
    gp.update_gp_data(X, Y)
    np.testing.assert_array_equal(gp.variances, np.full(30, level))


@pytest.mark.parametrize("size, kernel", [(30, None), (300, numpy_kernel)])
def test_mcmc_gives_the_posterior_mean(size, kernel):
    x, y = oracles.problem(size)
    box = np.array([[0.05, 5], [0.5, 0.5], [0.8, 0.8]])
    gp = GP(
        2, x, y, H, 0.01, gp_kernel_function=kernel and (lambda a, b, h, gp: kernel(a, b, h, gp))
    )
    chains, draws = (1, 20) if kernel else (2, 200)
    found = gp.train(box, method="mcmc", pop_size=chains, max_iter=draws)
    grid = np.geomspace(0.05, 5, 60)
    log_density = np.array([reference(np.r_[v, 0.5, 0.8], x, y) for v in grid])
    assert found[0] == pytest.approx(
        np.average(grid, weights=np.exp(log_density - log_density.max())), rel=0.15
    )


def test_mcmc_warns_its_caller_of_chains_that_disagree(monkeypatch):
    monkeypatch.setattr("fvgp_jax.training.mcmc._MAX_R_HAT", 0.5)  # which no chains meet
    gp = GP(2, X, Y, H, 0.01)
    with pytest.warns(ConvergenceWarning, match="R-hat .* larger max_iter") as caught:
        gp.train([[0.05, 5], [0.5, 0.5], [0.8, 0.8]], method="mcmc", max_iter=200)
    assert caught[0].filename == __file__


def test_a_function_as_the_method_and_never_a_worse_model():
    gp = GP(2, X, Y, H, 0.01)
    good = gp.train(
        BOX,
        method=lambda gp: (
            optimize.minimize(gp.neg_log_likelihood, gp.hyperparameters, bounds=BOX).x
        ),
    )
    assert reference(good) == pytest.approx(best(), abs=1e-3)
    assert_close(gp.train(BOX, method=lambda gp: H), good, 0)
    for method in ("local", "global"):
        assert reference(gp.train(BOX, method=method, max_iter=1)) >= reference(good) - 1e-9


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("method", ["local", "global", "hgdl"])
def test_an_interrupt_or_error_leaves_the_object_as_it_was(error, method):
    calls = []

    def kernel(x1, x2, h, gp):
        matrix = numpy_kernel(x1, x2, h, gp)
        calls.append(h)
        if gp.args and len(calls) > 130:
            raise error
        return matrix

    gp = GP(2, X, Y, H, 0.01, gp_kernel_function=kernel, args=True)
    before = gp.posterior_mean(X)["f(x)"]
    with pytest.raises(error):
        gp.train(BOX, method=method, pop_size=4)
    gp.args = False
    np.testing.assert_array_equal(gp.posterior_mean(X)["f(x)"], before)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"hyperparameter_bounds": BOX[:2]}, "for each of the 3"),
        ({"init_hyperparameters": [1, 1, 11]}, r"init_hyperparameters\[2\] is 11.0, outside"),
        ({"method": lambda gp: H, "max_iter": 5}, "max_iter has no meaning"),
        ({"method": "adam"}, "method must be"),
        ({"method": "local", "deflation_radius": 1}, "deflation_radius has no meaning"),
        ({"method": "mcmc", "constraints": optimize.LinearConstraint(H)}, "constraints has no"),
        ({"method": "local", "local_optimizer": "nope"}, "local_optimizer must be"),
        ({"method": "hgdl", "global_optimizer": "nope"}, "Restarts are"),
        ({"method": "local", "constraints": optimize.LinearConstraint(H, ub=-1)}, "constraints"),
    ],
)
def test_bad_options(arguments, message):
    with pytest.raises(ValueError, match=message):
        GP(2, X, Y, H, 0.01).train(**({"hyperparameter_bounds": BOX} | arguments))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_background_training_while_the_object_is_in_use():
    gp = GP(2, X[:29], Y[:29], H, 0.01)
    training = gp.train_async(BOX)
    gp.update_gp_data(X, Y, 0.01)
    assert np.isfinite(gp.posterior_mean(X)["f(x)"]).all()
    wait_until(training.get_latest)
    gp.stop_training(training)
    assert not training.running
    assert reference(gp.update_hyperparameters(training)) > best() - 0.2
    assert training.get_latest()[0]["f(x)"] == pytest.approx(
        -reference(gp.hyperparameters, X[:29], Y[:29])
    )
    better = gp.train(BOX, method="local")
    np.testing.assert_array_equal(gp.update_hyperparameters(training), better)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning:distributed")
def test_walkers_on_a_cluster_survive_a_killed_worker():
    with LocalCluster(
        n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1"
    ) as cluster:
        client, gp = Client(cluster), GP(2, X, Y, H, 0.01)
        victim = next(iter(client.run(os.getpid).values()))
        training = gp.train_async(BOX, max_iter=2, dask_client=client)
        wait_until(lambda: all(client.processing().values()))
        os.kill(victim, 9)
        assert -training.get_final()[0]["f(x)"] == pytest.approx(best(), abs=1e-3)
        assert_close(
            reference(gp.update_hyperparameters(training)), -training.get_latest()[0]["f(x)"]
        )
        assert client.status == "running"
        gp.kill_training(training)
        assert client.status == "closed"


def test_pop_size_is_the_number_of_local_starts():
    gp, poor, box = GP(2, X, Y, H, 0.01), [1, 0.002, 0.002], BOX * [[0.1, 1]]
    assert reference(gp.train(box, poor, "local")) < best() - 10
    assert reference(gp.train(box, poor, "local", pop_size=8)) == pytest.approx(best(), abs=1e-3)


def test_a_subclass_has_its_own_defaults_but_not_its_own_objective():
    class Own(GP):
        def default_kernel(self, x1, x2, hyperparameters, obj):
            return 2 * super().default_kernel(x1, x2, hyperparameters)

        def default_mean_function(self, x, hyperparameters, gp_obj):
            return np.full(len(x), 7.0)

        def neg_log_likelihood(self, hyperparameters):
            return super().neg_log_likelihood(hyperparameters) + hyperparameters[0]

    gp, params = Own(2, X, Y, H, 0.01), {"variance": 2, "lengthscale": 1, "noise_variance": 0.01}
    expected = oracles.posterior(params | {"mean": 7}, X, Y, X + 1)[0]
    assert_close(gp.posterior_mean(X + 1)["f(x)"], expected)
    with pytest.raises(TypeError, match="Own overrides neg_log_likelihood"):
        gp.train(BOX)
