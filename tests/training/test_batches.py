import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from distributed import Client, LocalCluster
from oracles import PARAMS, assert_close, compilations, flat

import fvgp_jax as fv

MODEL, KEY = fv.Model(), jax.random.key(0)
MEMBERS = [fv.Data(*oracles.problem(size, size)) for size in (30, 12, 45, 26, 19, 60, 23)]
BATCH = fv.stack([MEMBERS[0], MEMBERS[3]])
two_devices = pytest.mark.skipif(jax.device_count() != 2, reason="a CPU is split in two for these")


@pytest.fixture(scope="module")
def lone():
    return flat([fv.fit(MODEL, data).log_posterior for data in MEMBERS])


def test_fit_many_keeps_the_order_and_matches_lone_fits(lone):
    found = fv.fit_many(MODEL, MEMBERS * 30)  # more members than slots, in several chunks
    assert found.converged.all() and found.params["lengthscale"].shape == (210, 2)
    np.testing.assert_allclose(found.log_posterior, np.tile(lone, 30), atol=1e-4, rtol=0)


def test_fit_many_over_devices_with_options():
    small = [data for data in MEMBERS if len(data.y) <= 32]
    for mean in (0.2, 0.1):
        with compilations() as compiled:
            found = fv.fit_many(
                MODEL, small, devices=jax.devices(), fixed={"mean": mean}, max_memory=2e5
            )
    assert compiled == []
    expected = [fv.fit(MODEL, data, fixed={"mean": 0.1}).log_likelihood for data in small]
    np.testing.assert_allclose(found.log_likelihood, expected, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="params names 'nope'"):
        fv.fit_many(MODEL, small, params={"nope": 1})


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning:distributed")
def test_fit_many_loses_no_result_to_a_killed_worker(lone, tmp_path):
    marker = tmp_path / "killed"

    def fatal_once(params):
        if not marker.exists():
            marker.touch()
            os.kill(os.getpid(), 9)
        return 0.0

    options = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        found = fv.fit_many(
            MODEL, MEMBERS[:2] * 2, client=client, log_prior=fatal_once, max_memory=2e5
        )
    assert marker.exists() and found.log_likelihood.dtype == np.float64
    np.testing.assert_allclose(found.log_posterior, np.tile(lone[:2], 2), atol=1e-4, rtol=0)


def test_global_fits_posteriors_and_draws_under_vmap():
    def pipeline(key, data):
        found = fv.fit_global(key, MODEL, data, generations=12)
        post = fv.condition(MODEL, found.params, data)
        answers = fv.predict(post, data.x[:3]).mean, fv.sample(key, post, data.x[:3], 2)
        return found.log_posterior, post, *answers

    best, post, mean, draws = jax.jit(jax.vmap(pipeline))(jax.random.split(KEY), BATCH)
    alone = [fv.fit(MODEL, MEMBERS[i]).log_posterior for i in (0, 3)]
    np.testing.assert_allclose(best, alone, atol=1e-4, rtol=0)
    second = jax.device_get(jax.tree.map(lambda a: a[1], post.params))
    assert_close(
        mean[1], oracles.posterior(second, MEMBERS[3].x, MEMBERS[3].y, MEMBERS[3].x[:3])[0]
    )
    assert draws.shape == (2, 2, 3) and np.abs(draws - mean[:, None]).max() < 0.5


def test_chains_under_vmap_and_over_devices():
    fixed = {name: value for name, value in PARAMS.items() if name != "mean"}

    def draws(key, data):
        return fv.sample_params(
            key, MODEL, data, fixed=fixed, chains=2, draws=200, warmup=60, devices=jax.devices()
        ).params["mean"]

    got = jax.jit(jax.vmap(draws))(jax.random.split(KEY), BATCH)
    for chains, data in zip(got, (MEMBERS[0], MEMBERS[3]), strict=True):
        weights = np.linalg.inv(oracles.noisy_covariance(PARAMS, data.x)).sum(axis=0)
        std = weights.sum() ** -0.5
        assert chains.mean() == pytest.approx(weights @ data.y / weights.sum(), abs=0.25 * std)
        assert chains.std() == pytest.approx(std, rel=0.2)


def test_mixtures_under_vmap_and_over_devices():
    rng = np.random.default_rng(0)

    def stations(size):
        x = np.linspace(0, 1, size)
        return fv.Stations.from_groups(
            x, rng.normal(x[:, None] + rng.choice([-3, 3], (size, 40)), 0.5)
        )

    def quantile(stations, **options):
        return fv.predict_mixture(fv.fit_mixture(stations, 2, **options), [0.33]).quantile(0.2)

    members = [stations(20), stations(13)]
    batched = jax.jit(jax.vmap(quantile))(fv.stack(members))
    assert_close(batched, [quantile(member, devices=jax.devices()) for member in members], 1e-6)


@two_devices
@pytest.mark.parametrize("size", [25, 40])  # compiled, and eager
def test_arrays_stay_on_their_device(size):
    device = jax.devices()[1]
    data = fv.Data(*jax.device_put(oracles.problem(size), device))
    found = fv.fit(MODEL, data)
    post = fv.condition(MODEL, found.params, data)
    results = (
        found,
        post.state,
        fv.predict(post, data.x),
        fv.covariance(post, data.x),
        fv.leave_one_out(post),
    )
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(results))


def test_float32_fits_are_close():
    x, y = oracles.problem(70)
    exact = fv.fit(MODEL, fv.Data(x, y))
    with jax.enable_x64(False):
        found = fv.fit(MODEL, fv.Data(x, y, dtype=jnp.float32))
    assert found.converged and flat(found.params).dtype == np.float32
    assert float(found.log_likelihood) == pytest.approx(float(exact.log_likelihood), abs=0.02)


def test_float32_networks_as_features_and_mean():
    x = np.linspace(-1, 1, 30)[:, None]
    data = fv.Data(x, np.sign(x[:, 0]) + 0.02 * np.random.default_rng(0).normal(size=30))
    network = eqx.nn.MLP(1, 2, 8, 1, jnp.tanh, key=KEY, dtype=jnp.float32)
    weights, structure = eqx.partition(network, eqx.is_array)

    def outputs(x, params):
        return jax.vmap(eqx.combine(params["network"], structure))(x.astype(jnp.float32))

    model = fv.Model(
        features=lambda x, p: outputs(x, p)[:, 0], mean=lambda x, p: outputs(x, p)[:, 1]
    )
    with pytest.warns(fv.ConvergenceWarning):
        found = fv.fit(
            model, data, params={"network": weights}, optimizer=optax.adam(0.03), max_steps=400
        )
    assert found.log_likelihood > fv.fit(MODEL, data).log_likelihood + 30
    slopes = jax.jit(jax.grad(lambda p: fv.log_likelihood(model, p, data)))(found.params)
    assert flat([found.params["network"], slopes["network"]]).dtype == np.float32
    assert slopes["variance"].dtype == np.float64


@two_devices
def test_fit_many_gives_every_device_a_member_and_bounds_all_threads_together(monkeypatch):
    chunks, threads = [], []

    def planned(job, tasks, client, stop, count):
        chunks[:], threads[:] = [(len(members), size) for members, size, *_ in tasks], [count]
        raise KeyboardInterrupt

    monkeypatch.setattr("fvgp_jax.training.many.map_unordered", planned)
    large = [fv.Data(*oracles.problem(size)) for size in (1100, 1100, 1500, 1100)]
    with pytest.raises(KeyboardInterrupt):
        fv.fit_many(MODEL, large, devices=jax.devices())
    assert chunks == [(2, 1504), (2, 1104)]
    for members, max_memory in ((large, 2e8), (large, 1e9), (large, np.inf), (MEMBERS * 99, 1e6)):
        with pytest.raises(KeyboardInterrupt):
            fv.fit_many(MODEL, members, max_memory=max_memory)
        assert threads[0] * max(64 * count * size**2 for count, size in chunks) <= max_memory


@two_devices
def test_a_sharded_solver_takes_placed_data():
    device, model = jax.devices()[1], fv.Model(solver=fv.Vecchia(29, jax.devices()))
    x, y = oracles.problem(30, 30)
    data = fv.Data(*jax.device_put((x, y), device))
    found = fv.fit(model, data)
    value = fv.condition(model, found.params, data).log_likelihood
    assert_close(value, oracles.log_likelihood(jax.device_get(found.params), x, y))
    assert_close(found.log_posterior, fv.fit(MODEL, MEMBERS[0]).log_posterior, 1e-4)
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves((found, value)))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
@two_devices
def test_devices_inside_a_users_mesh(kind, lone):
    model, data = fv.Model(solver=fv.Vecchia(29, jax.devices())), MEMBERS[0]
    with jax.set_mesh(jax.make_mesh((2,), ("mine",), (kind,))):
        assert_close(fv.fit(model, data).log_posterior, lone[0], 1e-4)
        if kind == jax.sharding.AxisType.Explicit:
            found = fv.fit_many(model, [data, data], devices=jax.devices())
            assert_close(found.log_posterior, lone[[0, 0]], 1e-4)
        with pytest.raises(ValueError, match="set_mesh"):
            fv.fit_many(MODEL, [data], devices=jax.devices()[:1])


@two_devices
def test_arrays_that_are_sharded_over_explicit_axes(lone):
    def pipeline(data):
        found = fv.fit(MODEL, data)
        return found.log_posterior, fv.condition(MODEL, PARAMS, data)

    x, y = MEMBERS[0].x, MEMBERS[0].y
    with jax.set_mesh(jax.make_mesh((2,), ("mine",), (jax.sharding.AxisType.Explicit,))):
        batch, data = jax.device_put((BATCH, MEMBERS[0]), jax.P("mine"))
        assert_close(np.asarray(jax.jit(jax.vmap(pipeline))(batch)[0]), lone[[0, 3]], 1e-4)
        got = jax.jit(lambda d: fv.predict(fv.condition(MODEL, PARAMS, d), d.x).mean)(data)
    assert_close(got, oracles.posterior(PARAMS, x, y, x)[0])
