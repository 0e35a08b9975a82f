import copy
import pickle

import jax
import numpy as np
import oracles
import pytest
from oracles import assert_close
from scipy import optimize, stats

import fvgp_jax as fv
from fvgp_jax.ggmp import GGMP, NormalLikelihood, constant_mean, hyperparameters

X, NEW = np.linspace(0, 1, 20)[:, None], np.array([[0.33], [0.71]])
GRID, WEIGHTS = np.linspace(-9, 9, 150), np.array([0.3, 0.7])
MEANS, STDS = np.array([-4 + np.sin(5 * X[:, 0]), 3 + 2 * X[:, 0] ** 2]), np.array([0.4, 0.7])
DENSITIES = (WEIGHTS * stats.norm.pdf(GRID[:, None], MEANS.T[:, None], STDS)).sum(axis=2)
BOX = np.array([[0.01, 50], [0.05, 5], [-10, 10]])


@pytest.fixture(autouse=True)
def default_precision():
    with jax.enable_x64(False):
        yield


def build(**options):
    hps = hyperparameters([0.5, 0.5], [[0, 1]] * 2, [[1, 1, 0]] * 2, [BOX] * 2)
    return GGMP(X, [(GRID, 3 * d) for d in DENSITIES], hps_obj=hps, likelihood_terms=2, **options)


def ready(**options):
    model = build(**options)
    model.initLikelihoods(MEANS, STDS[:, None] * np.ones(20))
    model.initGPs()
    return model


def params(h):
    return {"variance": h[0], "lengthscale": h[1], "mean": h[2], "noise_variance": 0}


def moments(hps, x):
    parts = [oracles.posterior(params(h), X, MEANS[k], x, STDS[k] ** 2) for k, h in enumerate(hps)]
    return np.array([mean for mean, _ in parts]), np.array([np.diag(c) for _, c in parts])


def kernel_with_args(x1, x2, h, args):
    return args["gain"] * oracles.matern32(x1, x2, params(h))


@pytest.mark.parametrize(
    "options, training",
    [
        ({}, {}),
        ({"gp_device_ids": "auto"}, {"method": "global", "pop_size": 6}),
        ({"gp_eval_parallel": True}, {"method": "hgdl", "max_iter": 1, "pop_size": 3}),
        (
            {
                "gp_kernel_functions": [kernel_with_args, None],
                "gp_init_kwargs": {"args": {"gain": 1}},
            },
            {},
        ),
    ],
)
def test_training_and_predictions_match_numpy(options, training):
    model = ready(**options)
    assert [h[-1] for h in model.hps_obj.hps] == pytest.approx(MEANS.mean(axis=1))
    hps = model.train(**training)
    for k, h in enumerate(hps):

        def loss(h, k=k):
            return -oracles.log_likelihood(params(h), X, MEANS[k], STDS[k] ** 2)

        assert loss(h) == pytest.approx(
            optimize.minimize(loss, [1, 1, 0], bounds=BOX).fun, abs=2e-3
        )
    weights = np.array([likelihood.weight for likelihood in model.likelihoods])
    assert_close(weights, WEIGHTS, 1e-5)
    assert_close(model.hps_obj.vectorized_hps, np.r_[weights, *hps], 0)
    means, doubt = moments(hps, NEW)
    mean = weights @ means
    assert_close(model.posterior_mean(NEW), mean)
    assert_close(
        model.posterior_variance(NEW), weights @ (doubt + STDS[:, None] ** 2 + (means - mean) ** 2)
    )
    assert_close(model.posterior_mixture(NEW).component_means, means.T)
    assert model.posterior_mean(NEW[0]).shape == (1,)


def test_mcmc_and_weights_from_samples():
    model, rng = ready(), np.random.default_rng(0)
    samples = [rng.normal(0, 4, (rng.integers(3, 30), 1)) for _ in X]
    hps = model.train(method="mcmc", weight_method="samples", y_samples=samples)
    means, doubt = moments(hps, X)
    assert np.abs(means - MEANS).max() < 0.5
    densities = np.concatenate(
        [
            stats.norm.pdf(y, means[:, n], (doubt[:, n] + STDS**2) ** 0.5)
            for n, y in enumerate(samples)
        ]
    )
    best = optimize.minimize_scalar(
        lambda w: -np.log(densities @ [w, 1 - w]).sum(), bounds=(0, 1), options={"xatol": 1e-9}
    )
    assert model.likelihoods[0].weight == pytest.approx(best.x, abs=1e-6)


def test_the_default_start_fits_a_mixture_at_each_station():
    model = build()
    likelihoods = model.initLikelihoods(weights=WEIGHTS)
    np.testing.assert_allclose([each.mean for each in likelihoods], MEANS, atol=0.01)
    np.testing.assert_allclose(
        [each.variance**0.5 for each in likelihoods], STDS[:, None] * np.ones(20), rtol=0.02
    )
    assert_close(model.station_means, WEIGHTS @ MEANS, 1e-6)
    low, high = model.initLikelihoods()
    assert (low.mean < high.mean).all() and low.weight == 0.5
    pair = model.build_pairwise_data_generating_normals(3, 5)[1]
    assert_close(
        np.r_[pair["mean"], pair["cov"].ravel()],
        np.r_[high.mean[[3, 5]], high.variance[3], 0, 0, high.variance[5]],
    )
    with pytest.raises(IndexError):
        model.build_pairwise_data_generating_normals(-1, 0)


def test_copies_and_errors_leave_the_original_alone():
    model = ready()
    before = model.posterior_mean(NEW)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.train(train_weights=False)
        assert np.abs(twin.posterior_mean(NEW) - before).max() > 1e-3
        assert twin.likelihoods[0].weight == 0.5
    with pytest.raises(ValueError, match="outside its bounds"):
        model.train(init_hyperparameters=[[1, 1, 0], [1, 1, 99]], local_optimizer="TNC")
    np.testing.assert_array_equal(model.posterior_mean(NEW), before)


def test_refusals():
    for call, error, message in [
        (lambda: build().initGPs(), ValueError, "initLikelihoods"),
        (lambda: build().train(), ValueError, "initGPs"),
        (lambda: build().posterior_meen, AttributeError, "posterior_meen"),
        (lambda: build(gp_init_kwargs={"nope": 1}), TypeError, "nope"),
        (lambda: build(gp_mean_functions=[constant_mean]), ValueError, "must have"),
        (lambda: ready().train(weight_method="samples"), ValueError, "y_samples"),
        (lambda: ready().train(train_weights=False, weight_tol=1), ValueError, "no meaning"),
        (lambda: ready().train(nope=1), TypeError, "nope"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_containers():
    hps = hyperparameters([0.4, 0.6], [[0, 1]] * 2, [[1], [2, 3]], [[[0, 5]], [[0, 6], [0, 7]]])
    assert hps.number_of_hps == [1, 2] and hps.vectorized_bounds[:, 1].tolist() == [1, 1, 5, 6, 7]
    hps.set(*hps.devectorize_hps([0.1, 0.9, 4, 5, 6]))
    assert hps.vectorized_hps.tolist() == [0.1, 0.9, 4, 5, 6] and hps.hps[1].tolist() == [5, 6]
    assert hps.devectorize_bounds(hps.vectorized_bounds)[1][1].tolist() == [[0, 6], [0, 7]]
    likelihood = NormalLikelihood([1, 2], [3, 4], 0.5)
    assert [part.tolist() for part in likelihood.ravel(likelihood.unravel())] == [[1, 2], [3, 4]]
    assert constant_mean(X, np.array([1.0, 7.0])).tolist() == [7] * 20


def test_normalize_y_scales_each_component(tmp_path):
    model = ready(gp_init_kwargs={"normalize_y": True})
    hps = [[np.ptp(means) ** 2, 1, means.mean()] for means in MEANS]
    fv.save(tmp_path / "ggmp", model)
    for twin in (model, fv.load(tmp_path / "ggmp")):
        assert_close(twin.posterior_mixture(NEW).component_means, moments(hps, NEW)[0].T)
