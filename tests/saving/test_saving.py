import json
import pickle
import subprocess
import sys
import tracemalloc
import zipfile
from collections import namedtuple
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import oracles
import pandas as pd
import pytest
import saved_kinds
from oracles import PARAMS, assert_close, flat, run_python

import fvgp_jax as fv
from fvgp_jax import kernels as k
from fvgp_jax.ggmp import GGMP, hyperparameters
from fvgp_jax.gp import GP, fvGP

X, Y = oracles.problem(12)
NEW = oracles.problem(3, seed=1)[0]


def everything():
    """One of each thing that can be saved. `version_1.npz` holds these and their `outputs`."""
    data = fv.Data(
        pd.DataFrame(X, columns=["a", "b"]), Y, noise_variance=0.01, valid=np.arange(12) != 2
    )
    kernel = k.Sum(
        a=k.OnColumns(k.matern52, 1), b=k.Product(c=k.linear, d=k.NonStationary(bumps=2))
    )
    composed, line = fv.Model(kernel, fv.means.linear), np.linspace(0, 1, 30)
    several = fv.Model(k.Coregional(2), fv.means.PerOutput(2), fv.noise.PerOutput(2))
    outputs = fv.Data.from_outputs(X[:, 0], np.c_[Y, -Y])
    values = np.random.default_rng(0).normal(line[:, None], 1, (30, 160)).clip(0)
    gp = GP(2, X, Y, [1, 1, 1], normalize_y=True, args={"note": "kept", 3: [1.5]})
    gp.train([[0.01, 10]] * 3, method="local")
    grid = np.linspace(-5, 5, 30)
    hps = hyperparameters([1], [[0, 1]], [[1, 1, 1, 0]], [[[0.01, 10]] * 3 + [[-5, 5]]])
    ggmp = GGMP(X, [(grid, np.exp(-((grid - y) ** 2))) for y in Y], hps_obj=hps, likelihood_terms=1)
    ggmp.initLikelihoods([Y], [0.5 + 0 * Y])
    ggmp.initGPs()
    return {
        "posterior": fv.condition(composed, fv.init_params(composed, data), data),
        "outputs": fv.condition(several, fv.init_params(several, outputs), outputs),
        "vecchia": fv.condition(fv.Model(solver=fv.Vecchia(5)), PARAMS, data),
        "fit": fv.fit(fv.Model(), data),
        "samples": fv.Samples({"mean": X}, {"mean": Y[0]}, {"mean": Y[1]}, np.arange(2)),
        "mixture": fv.fit_mixture(fv.Stations.from_groups(line, values), 2),
        "vector": fv.VectorMixture(np.ones((1, 1)), np.ones((1, 1, 2)), np.eye(2)[None, None]),
        "gp": gp,
        "fvgp": fvGP(1, 1, 2, X[:, 0], np.c_[Y, -Y], [1, 1, 1]),
        "ggmp": ggmp,
    }


def outputs(saved):
    swapped = pd.DataFrame(NEW[:, ::-1], columns=["b", "a"])
    dist = fv.predict_mixture(saved["mixture"], [0, 0.41])
    return {
        "posterior": fv.predict(saved["posterior"], swapped),
        "outputs": fv.predict(saved["outputs"], [[0.3, 1]]),
        "vecchia": fv.predict(saved["vecchia"], NEW),
        "plain": [saved["fit"][:6], saved["samples"], saved["vector"]],  # as in every version
        "mixture": (dist.sf(0), dist.mean),
        "gp": (saved["gp"].posterior_mean(NEW)["f(x)"], saved["gp"].variances, saved["gp"].args[3]),
        "fvgp": (saved["fvgp"].posterior_mean([0.3, 1])["f(x)"], saved["fvgp"].output_num),
        "ggmp": saved["ggmp"].posterior_variance(NEW),
    }


def test_everything_comes_back(tmp_path):
    saved = everything()
    fv.save(tmp_path / "all", saved)
    loaded = fv.load(tmp_path / "all")
    np.testing.assert_allclose(flat(outputs(loaded)), flat(outputs(saved)), rtol=1e-10)
    assert loaded["posterior"].model == saved["posterior"].model
    assert [path.name for path in tmp_path.iterdir()] == ["all"]


def test_version_1_still_opens():
    saved, expected = fv.load(Path(__file__).with_name("version_1.npz"))
    np.testing.assert_allclose(flat(outputs(saved)), expected, rtol=1e-8)


@pytest.mark.parametrize("version", [1, 2])
def test_every_kind_of_each_version_gives_the_same_answers(version, tmp_path):
    path = Path(__file__).with_name(f"version_{version}_kinds.npz")
    saved, expected = fv.load(path, **saved_kinds.OWN)
    fv.save(tmp_path / "again", saved)
    for loaded in (saved, fv.load(tmp_path / "again", **saved_kinds.OWN)):
        for name, got in saved_kinds.answers(loaded).items():
            if name in ("vecchia", "prepared"):  # other neighbours, but the same problem
                post, (mean, variance) = loaded[name], np.split(expected[name], 2)
                size = len(post.data.y)
                assert post.model == fv.Model(solver=fv.Vecchia(10))
                problem = PARAMS, saved_kinds.X[:size], saved_kinds.Y[:size]
                assert_close(flat([post.params, post.data.x, post.data.y]), flat(problem), 0)
                assert (abs(np.split(got, 2)[0] - mean) < 0.6 * variance**0.5).all()
                np.testing.assert_allclose(np.split(got, 2)[1], variance, rtol=0.25)
            else:
                assert_close(got, expected[name], 1e-4 if name == "single" else 1e-8)
    for wrong in ({"mean": fv.means.zero}, {"gp_mean_function": lambda x, h: 0 * x[:, 0]}):
        with pytest.raises(ValueError, match="the same functions"):
            fv.load(path, **saved_kinds.OWN | wrong)


class Scale(NamedTuple):
    factor: float


def test_own_functions_and_structures_are_passed_again(tmp_path):
    def stretch(x, params):
        return params["scale"].factor * x

    path, params = tmp_path / "post", PARAMS | {"scale": Scale(2.0)}
    fv.save(path, fv.condition(fv.Model(features=stretch), params, fv.Data(X, Y)))
    example = params | {"scale": Scale(0.0)}
    got = fv.predict(fv.load(path, features=stretch, params=example), NEW).mean
    assert_close(got, oracles.posterior(PARAMS, 2 * X, Y, 2 * NEW)[0])
    with pytest.raises(TypeError, match=r"load\(path, features=...\)"):
        fv.load(path)
    with pytest.raises(TypeError, match="needs no kernel="):
        fv.load(path, features=stretch, params=example, kernel=k.linear)
    with pytest.raises(ValueError, match="the same functions"):
        fv.load(path, features=lambda x, p: x, params=example)


def test_damaged_foreign_and_newer_files(tmp_path):
    path = tmp_path / "file.npz"
    fv.save(path, {"x": X})
    whole = path.read_bytes()
    flipped = whole.replace(X.tobytes()[:8], bytes(8))
    np.savez(path, header=np.array([print], object))
    for content in (
        b"",
        b"x,y\n1,2\n",
        whole[: len(whole) // 2],
        flipped,
        pickle.dumps(X),
        path.read_bytes(),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="cut short or damaged"):
            fv.load(path)
    np.savez(
        path,
        header=np.frombuffer(json.dumps({"format": "fvgp_jax", "version": 3}).encode(), np.uint8),
    )
    with pytest.raises(ValueError, match="format version 3"):
        fv.load(path)


def test_a_failed_or_killed_save_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "file"
    fv.save(path, [1, 2])
    with pytest.raises(TypeError, match="A set cannot be saved"):
        fv.save(path, [X, set()])
    code = """
import os, sys, numpy as np, fvgp_jax as fv
write = np.lib.format.write_array
def dying(file, array, **options):
    write(file, array, **options)
    if array.size > 1000:
        os.kill(os.getpid(), 9)
np.lib.format.write_array = dying
fv.save(sys.argv[1], [np.ones(10**6), np.ones(5)])
"""
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -9
    assert fv.load(path) == [1, 2]


def test_a_pickled_posterior_stays_float64_in_a_new_process(tmp_path):
    post = fv.condition(fv.Model(), PARAMS, fv.Data(X, Y))
    (tmp_path / "post").write_bytes(pickle.dumps((post, NEW)))
    code = """
import pickle, sys, jax, fvgp_jax as fv
post, x = pickle.load(open(sys.argv[1], "rb"))
jax.config.update("jax_enable_x64", True)
print(*fv.predict(post, x).mean.tolist())
"""
    got = np.array(run_python(code, tmp_path / "post").split(), float)
    assert_close(got, jax.device_get(fv.predict(post, NEW).mean), 1e-13)


def rising(x, params):
    return 3 * x[:, 0]


def falling(x, params):
    return -3 * x[:, 0]


def rough(x1, x2, params):
    return k.matern32(x1, x2, params)


def smooth(x1, x2, params):
    return k.matern52(x1, x2, params)


def test_wrong_functions_are_noticed_with_any_solver_and_in_any_class(tmp_path):
    path, model = tmp_path / "file", fv.Model(rough, rising, solver=fv.Vecchia(5))
    data, short = fv.Data(*oracles.problem(300)), PARAMS | {"lengthscale": 0.01}
    fitted = fv.fit_mixture(fv.Stations.from_samples(X, Y), 1, model=model, params=short, rounds=2)
    for value in (fv.condition(model, short, data), fitted):
        fv.save(path, value)
        assert fv.load(path, kernel=rough, mean=rising).model == model
        for kernel, mean in ((smooth, rising), (rough, falling), (rough, lambda x, p: p["nope"])):
            with pytest.raises(ValueError, match="the same functions"):
                fv.load(path, kernel=kernel, mean=mean)
    hps = hyperparameters([1], [[0, 1]], [[1, 1, 1]], [[[0, 9]] * 3])
    ggmp = GGMP(X, [(Y, Y**2)] * 12, hps_obj=hps, likelihood_terms=1, gp_mean_functions=[rising])
    ggmp.initLikelihoods([Y])
    ggmp.initGPs()
    fv.save(path, ggmp)
    assert_close(
        fv.load(path, gp_mean_functions=[rising]).posterior_mean(NEW), ggmp.posterior_mean(NEW)
    )
    with pytest.raises(ValueError, match="the same functions"):
        fv.load(path, gp_mean_functions=[falling])


def test_different_functions_of_one_name_are_passed_as_a_list(tmp_path):
    path, means = tmp_path / "file", (rising, falling, rising)
    fv.save(path, [fv.condition(fv.Model(mean=mean), PARAMS, fv.Data(X, Y)) for mean in means])
    for post, mean in zip(fv.load(path, mean=[rising, falling]), means, strict=True):
        shift = oracles.posterior(PARAMS | {"mean": 0}, X, Y - mean(X, None), NEW)[0]
        assert_close(fv.predict(post, NEW).mean, mean(NEW, None) + shift)
    with pytest.raises(TypeError, match=r"mean=\[..., ...\]"):
        fv.load(path)
    for wrong in (rising, [falling, rising]):
        with pytest.raises(ValueError, match="the same functions"):
            fv.load(path, mean=wrong)


def test_what_is_saved_comes_back_as_it_was(tmp_path):
    path, masked = tmp_path / ("long" * 60), np.ma.masked_less(X, 0.5)
    times = np.array(["2024-01-01", "NaT"], "datetime64[ms]")
    model = fv.Model(k.OnColumns(k.matern32, "t"), solver=fv.Vecchia(np.int64(3)))
    zoned = pd.DataFrame({"t": pd.date_range("2024", periods=12, tz="Asia/Tokyo")})
    post = fv.condition(model, PARAMS | {"lengthscale": 1e5}, fv.Data(zoned, Y))
    fv.save(path, {"masked": masked, "times": times, np.int64(3): np.float32(2), "post": post})
    got = fv.load(path)
    assert got["masked"].tolist() == masked.tolist() and type(got[3]) is np.float32
    np.testing.assert_array_equal(got["times"], times, strict=True)
    assert got["post"].model == model and got["post"].data.schema == post.data.schema
    for foreign in (jax.random.key(0), np.array([None]), pd.Series(Y), X.view(np.matrix)):
        with pytest.raises(TypeError, match="cannot be saved"):
            fv.save(path, foreign)


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    path = tmp_path / "file"
    fv.save(path, 1)
    for mode in (0o600, 0o664):
        path.chmod(mode)
        fv.save(path, mode)
        assert path.stat().st_mode & 0o777 == fv.load(path) == mode
    with pytest.raises(PermissionError, match="no ordinary file"):
        fv.save(tmp_path, 1)


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = change({name: archive.read(name) for name in archive.namelist()})
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda m: {name: content for name, content in m.items() if name != "2.npy"},
        lambda m: m | {"2.npy": m["2.npy"][:-3]},
        lambda m: m | {"2.npy": m["2.npy"] + bytes(8)},
        lambda m: m | {"2.npy": m["3.npy"]},
        lambda m: m | {"header.npy": m["header.npy"].replace(b"Posterior", b"Posterier")},
        lambda m: m | {"header.npy": m["header.npy"].replace(b'"valid"', b'"vaild"')},
        lambda m: m | {"header.npy": m["header.npy"].replace(b"matern32", b"matern33")},
    ],
)
def test_a_damaged_member_gives_a_message(damage, tmp_path):
    fv.save(path := tmp_path / "file", fv.condition(fv.Model(), PARAMS, fv.Data(X, Y)))
    rewritten(path, damage)
    with pytest.raises(ValueError, match="cut short or damaged"):
        fv.load(path)


def test_only_what_the_header_names_is_read(tmp_path):
    fv.save(path := tmp_path / "file", [X])
    rewritten(path, lambda members: members | {"unused.npy": bytes(10**8)})
    tracemalloc.start()
    try:
        np.testing.assert_array_equal(fv.load(path)[0], X)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()
    rewritten(path, lambda members: members | {"0.npy": members["unused.npy"]})
    with pytest.raises(ValueError, match="inflates"):
        fv.load(path)


def test_a_large_offset_or_another_order_of_fields_hides_no_wrong_argument(tmp_path):
    def line(slope):
        return lambda x, params: 1e9 + slope * x[:, 0]

    fv.save(path := tmp_path / "file", fv.condition(fv.Model(mean=line(1)), PARAMS, fv.Data(X, Y)))
    assert fv.load(path, mean=line(1)).data.y.tolist() == Y.tolist()
    with pytest.raises(ValueError, match="the same functions"):
        fv.load(path, mean=line(2))
    fv.save(path, fv.Samples(namedtuple("Own", "a b")(X, Y), None, None, None))
    with pytest.raises(ValueError, match=r"params= has the arrays \['params.b', 'params.a'\]"):
        fv.load(path, params=namedtuple("Own", "b a")(0, 0))
