"""After an edit, a copy or a pickle the answer is the fresh one, or the edit is refused."""

import copy
import dataclasses
import functools
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import PARAMS, assert_close, compilations

import fvgp_jax as fv
from fvgp_jax import kernels
from fvgp_jax._base.pytrees import pytree
from fvgp_jax.ggmp import GGMP, hyperparameters
from fvgp_jax.gp import GP

X, Y = oracles.problem(20)
NEW, KEY = oracles.problem(40, seed=1)[0], jax.random.key(0)
DATA, H = fv.Data(X, Y), np.array([1.3, 0.4, 0.7])
SLOPE, STRETCH = 1.0, np.ones(2)


@pytest.fixture
def set_globals(monkeypatch):
    monkeypatch.setitem(globals(), "STRETCH", np.ones(2))

    def set_to(slope, stretch=1.0):
        monkeypatch.setitem(globals(), "SLOPE", slope)
        STRETCH[:] = stretch  # in place

    return set_to


def ramp(x, params):
    return SLOPE * x[:, 0]


def stretched(x1, x2, params):
    return kernels.matern32(x1 * STRETCH[None], x2 * STRETCH[None], params)


def stretched_flat(x1, x2, h):
    return stretched(x1, x2, {"variance": h[0], "lengthscale": h[1:]})


def expected_mean(slope, stretch=1.0, new=NEW, size=20):
    x, y, params = X[:size], Y[:size], PARAMS | {"mean": 0}
    shift = oracles.posterior(params, stretch * x, y - slope * x[:, 0], stretch * new)[0]
    return slope * new[:, 0] + shift


class Ramp:
    def __init__(self, slope):
        self.slope = slope

    def mean(self, x, h):
        return self.slope * x[:, 0]


def test_each_new_gp_reads_its_functions_afresh(set_globals):
    owner, jitted = Ramp(0), jax.jit(ramp)
    for slope, stretch in ((1.0, 1.0), (-1.0, 1.0), (5.0, 2.0)):
        set_globals(slope, stretch)
        owner.slope = slope
        for mean in (ramp, jitted, owner.mean):
            gp = GP(2, X, Y, H, 0.05, gp_kernel_function=stretched_flat, gp_mean_function=mean)
            assert_close(gp.posterior_mean(NEW)["f(x)"], expected_mean(slope, stretch))
    with compilations() as compiled:
        GP(2, X, Y, H, 0.05, gp_kernel_function=stretched_flat, gp_mean_function=owner.mean)
    assert compiled == []


def test_a_gp_reads_them_again_when_given_data_or_trained_and_not_between(set_globals):
    gp = GP(2, X[:19], Y[:19], H, 0.05, gp_kernel_function=stretched_flat, gp_mean_function=ramp)
    set_globals(3.0, 2.0)
    assert_close(gp.posterior_mean(NEW[:1])["f(x)"], expected_mean(1, new=NEW[:1], size=19))
    gp.update_gp_data(X[19], Y[19], 0.05, append=True)
    assert_close(gp.posterior_mean(NEW)["f(x)"], expected_mean(3, 2))
    set_globals(-2.0)
    gp.train(np.c_[H, H], method="local")
    assert_close(gp.posterior_mean(NEW)["f(x)"], expected_mean(-2))


def test_appending_equals_starting_over_for_a_kernel_of_all_its_inputs():
    def kernel(x1, x2, h, gp):
        return gp.default_kernel(x1, x2, h) + (np.eye(len(x1)) if len(x1) == len(x2) else 0)

    gp = GP(2, X[:19], Y[:19], H, 0.05, gp_kernel_function=kernel)
    gp.update_gp_data(X[19], Y[19], 0.05, append=True)
    expected = oracles.posterior(PARAMS | {"mean": Y.mean()}, X, Y, NEW[:3], 1)[0]
    assert_close(gp.posterior_mean(NEW[:3])["f(x)"], expected)


def test_appending_notices_a_change_at_a_single_point():
    def kernel(x1, x2, h, gp):
        at = (x1[:, :1] == gp.args) & (x2[:, 0] == gp.args)
        return gp.default_kernel(x1, x2, h) + at

    gp = GP(2, X[:19], Y[:19], H, 0.05, gp_kernel_function=kernel, args=np.nan)
    gp.args = X[1, 0]
    gp.update_gp_data(X[19], Y[19], 0.05, append=True)
    expected = oracles.posterior(PARAMS | {"mean": Y.mean()}, X, Y, NEW, np.arange(20) == 1)[0]
    assert_close(gp.posterior_mean(NEW)["f(x)"], expected)


@pytest.mark.parametrize("solver", [None, fv.Vecchia(19)])
def test_a_posterior_never_mixes_old_and_new_values(solver, set_globals):
    model, params = (
        fv.Model(kernels.Sum(own=stretched), ramp, solver=solver),
        PARAMS | {"own": PARAMS},
    )
    post = fv.condition(model, params, DATA)
    set_globals(-4.0, 2.0)
    assert_close(fv.predict(post, NEW).mean, expected_mean(1))
    assert_close(post.log_likelihood, oracles.log_likelihood(PARAMS | {"mean": 0}, X, Y - X[:, 0]))
    if solver is None:
        assert_close(fv.predict_term(post, NEW, "own").mean + NEW[:, 0], expected_mean(1))
        assert_close(fv.covariance(post, NEW), oracles.posterior(PARAMS, X, Y, NEW)[1])
        twice = oracles.posterior(PARAMS | {"mean": 0}, X, Y - X[:, 0], NEW, -0.025)[0]
        assert_close(fv.predict(fv.append(post, DATA), NEW).mean, NEW[:, 0] + twice)
    for fresh in (fv.condition(model, params, DATA), pickle.loads(pickle.dumps(post))):
        assert_close(fv.predict(fresh, NEW).mean, expected_mean(-4, 2))


def test_a_wrapper_of_a_built_in_kernel_is_read_afresh(set_globals):
    model = fv.Model(functools.wraps(kernels.matern32)(lambda *args: stretched(*args)), ramp)
    for stretch in (1.0, 3.0):
        set_globals(1.0, stretch)
        post = fv.condition(model, PARAMS, DATA)
        assert_close(fv.predict(post, NEW).mean, expected_mean(1, stretch))


def test_each_fit_reads_the_functions_afresh(set_globals):
    model, fixed = fv.Model(mean=ramp), {k: v for k, v in PARAMS.items() if k != "mean"}
    for slope in (1.0, -3.0):
        set_globals(slope)
        expected = oracles.log_likelihood(PARAMS | {"mean": 0}, X, Y - slope * X[:, 0])
        assert_close(fv.fit(model, DATA, fixed=fixed).log_likelihood, expected)


def test_a_function_draw_pickles_unless_its_function_has_changed(set_globals):
    draw = fv.sample_function(KEY, fv.condition(fv.Model(mean=ramp), PARAMS, DATA), frequencies=16)
    pickled = pickle.dumps(draw)
    assert_close(pickle.loads(pickled)(NEW), draw(NEW), 1e-13)
    set_globals(2.0)
    with pytest.raises(ValueError, match="ramp no longer computes"):
        pickle.loads(pickled)


@pytest.mark.parametrize("solver", [None, fv.Vecchia(19)])
def test_edited_params_are_conditioned_on_anew(solver):
    post = fv.condition(fv.Model(solver=solver), PARAMS, DATA)
    params, through_jit = post.params, jax.jit(lambda post: fv.predict(post, NEW))
    for length in (0.1, [0.2, 3]):
        edited = PARAMS | {"lengthscale": np.array(length)}
        mean, covariance = oracles.posterior(edited, X, Y, NEW)
        replaced = dataclasses.replace(post, params=edited)
        params["lengthscale"] = length
        for got in (fv.predict(post, NEW), fv.predict(replaced, NEW), through_jit(post)):
            assert_close(np.r_[got], np.r_[mean, np.diag(covariance)])
        assert_close(post.log_likelihood, oracles.log_likelihood(edited, X, Y))
    params["variance"] = -1.0
    with pytest.raises(ValueError, match="variance is negative"):
        fv.predict(post, NEW)


def twins(value, path):
    fv.save(path, value)
    copies = copy.copy(value), copy.deepcopy(value), pickle.loads(pickle.dumps(value, 4))
    return value, *copies, fv.load(path)


def assert_read_only(*arrays):
    for array in arrays:
        with pytest.raises((ValueError, TypeError), match="read-only|immutable"):
            array[...] = 5


def test_the_arrays_of_a_posterior_and_its_copies_refuse_edits(tmp_path):
    appended = fv.append(fv.condition(fv.Model(), PARAMS, DATA), DATA)
    for post in twins(appended, tmp_path / "post"):
        assert_read_only(post.params["lengthscale"], post.data.x, post.data.y)
        with jax.checking_leaks():
            got = jax.jit(lambda x, post=post: fv.predict(post, x).mean)(NEW)
        assert_close(got, oracles.posterior(PARAMS, X, Y, NEW, -0.025)[0])


def test_the_arrays_and_settings_of_a_gp_and_its_copies_refuse_edits(tmp_path):
    for gp in twins(GP(2, X, Y, H, 0.05), tmp_path / "gp"):
        assert_read_only(gp.hyperparameters, gp.x_data, gp.y_data, gp.variances)
        assert_read_only(gp.prior_covariance, gp.prior_mean_vec)
        for name in ("normalize_y", "y_data", "variances"):
            with pytest.raises(AttributeError, match=name):
                setattr(gp, name, True)


def test_a_mixture_keeps_its_functions_and_follows_its_params(set_globals):
    stations = fv.Stations.from_samples(X, Y)
    fitted = fv.fit_mixture(stations, 1, model=fv.Model(mean=ramp), rounds=4)
    before = fv.predict_mixture(fitted, NEW[:1]).mean
    set_globals(-4.0)
    assert_close(fv.predict_mixture(fitted, NEW).mean[:1], before)
    set_globals(1.0)
    fitted.gps.params["lengthscale"] *= 0.3
    gp = jax.device_get(jax.tree.map(lambda a: a[0, 0], fitted.gps))
    residual, noise = gp.y[:20] - stations.x[:, 0], gp.noise_variance[:20]
    matrix = oracles.noisy_covariance(gp.params, stations.x, noise)
    assert_close(fitted.state.weights[0, 0, :20], np.linalg.solve(matrix, residual))
    assert abs(fv.predict_mixture(fitted, NEW[:1]).mean - before) > 1e-3
    assert_read_only(stations.x, copy.deepcopy(fitted).gps.y)


def test_a_ggmp_follows_its_likelihoods(tmp_path):
    grid = np.linspace(-4, 4, 9)
    hps = hyperparameters([1], [[0, 1]], [[*H, 0]], [[[0, 9]] * 3 + [[0.2, 0.2]]])
    ggmp = GGMP(X, [(grid, 1 + 0 * grid)] * 20, hps_obj=hps, likelihood_terms=1)
    ggmp.initLikelihoods([Y**2])
    ggmp.initGPs()
    for twin in twins(ggmp, tmp_path / "ggmp"):
        twin.likelihoods[0].set_moments(Y, np.full(20, 0.05))
        assert_close(twin.posterior_mean(NEW), oracles.posterior(PARAMS, X, Y, NEW)[0])
        assert_read_only(twin.x_data, twin.y_data[0][1])


def test_a_prediction_beside_an_update_is_of_one_data_set_or_the_other():
    sets = (X, Y), (NEW, 10 + NEW[:, 0])
    expected = [oracles.posterior(PARAMS | {"mean": y.mean()}, x, y, X[:3])[0] for x, y in sets]
    gp, done = GP(2, X, Y, H, 0.05), threading.Event()

    def update():
        for i in range(200):
            gp.update_gp_data(*sets[i % 2], 0.05)
        done.set()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(1) as pool:
            updates, seen = pool.submit(update), []
            while not updates.done():
                seen.append(gp.posterior_mean(X[:3])["f(x)"])
            updates.result()
    finally:
        sys.setswitchinterval(interval)
    assert done.is_set() and seen
    assert all(any(np.allclose(got, one, rtol=1e-8) for one in expected) for got in seen)


def small_scales(hints):
    return {
        name: fv.Parameter.positive(jnp.array(0.01), 1e-4, 1.0)
        for name in ("variance", "lengthscale")
    }


def test_with_defaults_makes_a_new_kernel():
    before = fv.init_params(fv.Model(), DATA)["variance"]
    mine = pickle.loads(pickle.dumps(fv.with_defaults(small_scales)(kernels.matern32)))
    assert fv.init_params(fv.Model(mine), DATA)["variance"] == 0.01
    assert fv.init_params(fv.Model(), DATA)["variance"] == before
    assert_close(mine(X, X, PARAMS), oracles.matern32(X, X, PARAMS))
    assert pickle.loads(pickle.dumps(kernels.matern32)) is kernels.matern32


def test_a_leaf_that_was_replaced_is_conditioned_on_anew():
    post = jax.jit(fv.condition, static_argnums=0)(fv.Model(), PARAMS, DATA)
    edited = eqx.tree_at(lambda p: (p.params["variance"], p.data.y), post, (9.0, -Y))
    expected = oracles.posterior(PARAMS | {"variance": 9.0}, X, -Y, NEW)[0]
    assert_close(fv.predict(edited, NEW).mean, expected)
    assert post.current() is post and jax.tree.leaves(jax.tree.map(np.ndim, post))


def centred(x, params):
    return x[:, 0] - x[:, 0].mean()


def test_a_function_that_looks_across_rows_is_refused_or_given_whole_inputs():
    def nugget(size):
        return lambda a, b, p: kernels.matern32(a, b, p) + size * jnp.eye(len(a), len(b))

    for role, piece in (
        ("mean", centred),
        ("features", lambda x, p: x / x.std(axis=0, keepdims=True)),
        ("kernel", nugget(0.5)),
    ):
        for call in (fv.fit, fv.condition, fv.log_likelihood):
            with pytest.raises(ValueError, match=f"{role} gives a row other values"):
                call(fv.Model(**{role: piece}), data=DATA, params=PARAMS)
    jittered = fv.condition(fv.Model(nugget(1e-6)), PARAMS, DATA)
    assert_close(jittered.log_likelihood, oracles.log_likelihood(PARAMS, X, Y, 1e-6))
    expected = oracles.log_likelihood(PARAMS | {"mean": 0}, X, Y - centred(X, None))
    assert_close(GP(2, X, Y, H, 0.05, gp_mean_function=centred).log_likelihood(H), expected)


@pytree
class Holder:
    post: fv.Posterior


def test_a_posterior_inside_another_object_pickles_without_float64():
    post = fv.condition(fv.Model(), PARAMS, DATA)
    with jax.enable_x64(False):
        twice = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(Holder(post)))))
    assert_close(fv.predict(twice.post, NEW), fv.predict(post, NEW))
    assert not twice.post.data.x.flags.writeable
