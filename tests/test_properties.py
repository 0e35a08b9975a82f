"""Properties that hold for any data, and costs that must not grow."""

import gc
import multiprocessing
import os
import signal
import threading

import jax
import numpy as np
import oracles
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import PARAMS, assert_close, compilations, flat

import fvgp_jax as fv
from fvgp_jax._base.padding import capacity
from fvgp_jax.gp import GP

MODEL, NEW = fv.Model(), oracles.problem(4, seed=99)[0]
seeded = settings(max_examples=20, derandomize=True, deadline=None, database=None)
seeds, powers = st.integers(0, 2**16), st.integers(-9, 9)


def predictions(x, y, x_new, **options):
    data = fv.Data(x, y, **options)
    got = fv.predict(fv.condition(MODEL, fv.fit(MODEL, data).params, data), x_new)
    return np.array([got.mean, got.std])


@seeded
@given(seeds, powers, powers, st.floats(-1e4, 1e4))
def test_units_and_offsets(seed, x_power, y_power, offset):
    (x, y), a, b = oracles.problem(30, seed), np.array([10.0**x_power, -3]), 10.0**y_power
    got = predictions((x + offset) * a, (y - offset) * b, (NEW + offset) * a)
    assert_close(got / b + [[offset], [0]], predictions(x, y, NEW), 1e-4)


@seeded
@given(seeds, st.integers(0, 40))
def test_order_and_padding(seed, padding):
    x, y = oracles.problem(30, seed)
    order = np.random.default_rng(seed).permutation(30 + padding)
    mixed = (
        np.r_[x, np.full((padding, 2), np.nan)][order],
        np.r_[y, np.full(padding, np.nan)][order],
    )
    assert_close(predictions(*mixed, NEW, valid=order < 30), predictions(x, y, NEW), 1e-6)
    masked = fv.log_likelihood(MODEL, PARAMS, fv.Data(*mixed, valid=order < 30))
    assert_close(masked, oracles.log_likelihood(PARAMS, x, y), 1e-10)


@seeded
@given(seeds, st.integers(1, 40))
def test_append_against_conditioning_anew(seed, size):
    x, y = oracles.problem(size + 2, seed)
    post = fv.append(fv.condition(MODEL, PARAMS, fv.Data(x[:-2], y[:-2])), fv.Data(x[-2:], y[-2:]))
    assert_close(fv.covariance(post, NEW), oracles.posterior(PARAMS, x, y, NEW)[1])


@seeded
@given(st.integers(1, 10**7))
def test_padding_is_small_and_stable(size):
    assert size <= capacity(size) < size + max(64, size / 15)
    assert capacity(capacity(size)) == capacity(size)


def test_growing_data_compiles_a_few_times():
    x, y = oracles.problem(200)
    with compilations() as compiled:
        for size in range(10, 201):
            fv.log_likelihood(MODEL, PARAMS, fv.Data(x[:size], y[:size]))
    assert len(compiled) <= 4


def test_repeated_fits_keep_nothing():
    def use(seed):
        predictions(*oracles.problem(30, seed), NEW)
        GP(2, *oracles.problem(30, seed), [1, 1, 1]).posterior_mean(NEW)

    def held():
        gc.collect()
        return np.array([len(jax.live_arrays()), len(gc.get_objects())])

    use(0)
    before = held()
    with compilations() as compiled:
        for seed in range(100):
            use(seed)
    assert compiled == [] and (held() - before < [5, 500]).all()


def test_columns_for_vectors_everywhere():
    x, y = oracles.problem(11)
    model = fv.Model(mean=lambda x, p: p["mean"] + 0 * x[:, :1])
    got = fv.log_likelihood(
        model, PARAMS, fv.Data(x, y[:, None], noise_variance=np.full((11, 1), 0.1))
    )
    assert_close(got, oracles.log_likelihood(PARAMS, x, y, 0.1))


def test_integers_are_not_truncated():
    x, options = np.arange(10), {"params": {"variance": 1, "lengthscale": 1}}
    runs = [
        flat(fv.fit(MODEL, fv.Data(*data), **options))
        for data in ((x, x**2), (x / 1, x**2 / 1), (x.astype(np.float32), x**2 / 1))
    ]
    np.testing.assert_array_equal(runs[1:], [runs[0]] * 2)


def test_a_start_at_the_optimum_stays_there():
    data = fv.Data(*oracles.problem(30))
    found = fv.fit(MODEL, data, tolerance=1e-12)
    again = fv.fit(MODEL, data, params=found.params)
    assert (
        again.converged
        and again.steps <= 3
        and again.log_likelihood >= found.log_likelihood - 1e-12
    )


def test_ctrl_c_stops_a_fit():
    import optax

    data, crawling = fv.Data(*oracles.problem(30)), optax.sgd(1e-12)
    with pytest.warns(fv.ConvergenceWarning):
        fv.fit(MODEL, data, optimizer=crawling, max_steps=2)
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            fv.fit(MODEL, data, optimizer=crawling, max_steps=10**9)  # would take days
    finally:
        signal.signal(signal.SIGINT, previous)


def test_spawned_workers_keep_float64():
    gp = GP(2, *oracles.problem(), [1, 1, 1], 0.01)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(gp.log_likelihood, ([2, 1, 1],)) == pytest.approx(
            gp.log_likelihood([2, 1, 1]), 1e-13
        )
