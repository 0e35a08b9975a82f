"""One of every kind of thing that can be saved, and the numbers that each answers with.

Run as a program, it writes them to the path given. Each released format keeps such a file.
"""

import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import fvgp_jax as fv
from fvgp_jax import kernels as k
from fvgp_jax.ggmp import GGMP, hyperparameters
from fvgp_jax.gp import GP, fvGP

RNG = np.random.default_rng(0)
X, NEW = RNG.uniform(size=(2000, 2)), RNG.uniform(size=(4, 2))
Y = np.sin(9 * X).sum(axis=1) + 0.1 * RNG.normal(size=2000)
PARAMS = {"variance": 1.3, "lengthscale": [0.4, 0.7], "mean": 0.2, "noise_variance": 0.05}
DAYS = pd.date_range("2024-03-01", periods=24, freq="19h", tz="Europe/Berlin")


class Gain(NamedTuple):
    factor: float


def ramp(x, params):
    return params["gain"].factor * x[:, 0]


def cauchy(x1, x2, params):
    return params["variance"] / (1 + k.squared_distance(x1, x2, params["lengthscale"]))


def on_host(x1, x2, h, gp):
    return gp.args["gain"] * gp.default_kernel(x1, x2, h)


def slope(x, h):
    return h[-1] * jnp.asarray(x)[:, 0]


OWN = {
    "mean": ramp,
    "kernel": cauchy,
    "params": PARAMS | {"lengthscale": 0, "gain": Gain(0)},
    "gp_kernel_function": on_host,
    "gp_mean_function": slope,
}


def everything():
    x, y, near = X[:12], Y[:12], fv.Model(solver=fv.Vecchia(10))
    small, frame = fv.Data(x, y), pd.DataFrame({"t": DAYS, "load": X[:24, 0]})
    line, seasons = np.linspace(0, 1, 12), fv.Model(k.OnColumns(k.quasi_periodic, 0))
    values = np.random.default_rng(1).normal(line[:, None], 1, (12, 40))
    vectors = np.stack([values, values[:, ::-1] + values / 2], axis=2)
    mixture = fv.fit_mixture(fv.Stations.from_groups(line, values), 2, model=near, rounds=8)
    grid = np.linspace(-5, 5, 30)
    box = [[0.01, 10]] * 3 + [[-5, 5]]
    hps = hyperparameters([0.5, 0.5], [[0, 1]] * 2, [[1, 1, 1, 0]] * 2, [box] * 2)
    pairs = [(grid, np.exp(-((grid - value) ** 2))) for value in y]
    ggmp = GGMP(pd.DataFrame(x, columns=["a", "b"]), pairs, hps_obj=hps, likelihood_terms=2)
    ggmp.initLikelihoods()
    ggmp.initGPs()
    ggmp.train()
    batch = fv.stack([small, fv.Data(X[20:29], Y[20:29])])
    timed = fv.Data(frame, Y[:24])
    return {
        "vecchia": fv.condition(near, PARAMS, fv.Data(X, Y)),
        "prepared": fv.condition(near, PARAMS, fv.prepare(near, PARAMS, fv.Data(X[:50], Y[:50]))),
        "own": fv.condition(fv.Model(cauchy, ramp), PARAMS | {"gain": Gain(2.0)}, small),
        "times": fv.condition(seasons, fv.init_params(seasons, timed), timed),
        "single": fv.condition(fv.Model(), PARAMS, fv.Data(x, y, dtype=np.float32)),
        "batch": jax.vmap(lambda data: fv.condition(fv.Model(), PARAMS, data))(batch),
        "fits": fv.fit_many(fv.Model(), [small, small]),
        "mixture": mixture,
        "vectors": fv.fit_mixture(fv.Stations.from_groups(line, vectors), 1, rounds=8),
        "distribution": fv.predict_mixture(mixture, [0.3, 0.5]),
        "gp": GP(2, x, y, [1, 1, 1, 2], 0.1, "cpu", on_host, None, slope, args={"gain": 2.0}),
        "fvgp": fvGP(2, 1, 2, x, np.c_[y, -y], np.ones(4), np.tile([[0.0], [0.4]], (12, 1, 1))),
        "ggmp": ggmp,
    }


def answers(saved):
    """For each kind, one vector."""
    later = pd.DataFrame({"load": [0.2, 0.4], "t": DAYS[:2] + pd.Timedelta(hours=5)})
    mixture, vectors = (fv.predict_mixture(saved[n], [0, 0.41]) for n in ("mixture", "vectors"))
    results = {
        **{n: fv.predict(saved[n], NEW) for n in ("vecchia", "prepared", "own", "single")},
        "times": fv.predict(saved["times"], later),
        "batch": jax.vmap(lambda post: fv.predict(post, NEW))(saved["batch"]),
        "fits": saved["fits"][:6],  # the fields that every version has
        "mixture": (mixture.sf(0), mixture.variance),
        "vectors": (vectors.mean, vectors.covariance),
        "distribution": saved["distribution"].quantile(0.3),
        "gp": saved["gp"].posterior_mean(NEW)["f(x)"],
        "fvgp": saved["fvgp"].posterior_covariance(np.c_[NEW, [0, 0.4, 0, 0.4]])["S"],
        "ggmp": saved["ggmp"].posterior_variance(pd.DataFrame(NEW, columns=["b", "a"])),
    }
    return {
        name: np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(result)])
        for name, result in results.items()
    }


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    made = everything()
    fv.save(sys.argv[1], [made, answers(made)])
