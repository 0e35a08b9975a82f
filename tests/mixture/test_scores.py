import numpy as np
import pytest
import scoringrules
from oracles import assert_close
from scipy import stats

import fvgp_jax as fv

W, MEANS, STDS = np.array([0.3, 0.7]), np.array([-1.0, 2.0]), np.array([0.5, 1.5])
RNG = np.random.default_rng(0)


def twice(**limits):
    return fv.Mixture(*(np.tile(a, (2, 1)) for a in (W, MEANS, STDS**2)), **limits)


def cdf(y):
    return stats.norm.cdf(np.asarray(y)[..., None], MEANS, STDS) @ W


def draw(count):
    which = (RNG.uniform(size=count) > W[0]).astype(int)
    return RNG.normal(MEANS[which], STDS[which])


def test_scores_match_scoringrules():
    samples = [draw(40), draw(7)]
    scores = fv.score_mixture(twice(), fv.Stations.from_groups([0, 1], samples, resolution=0))
    for i, y in enumerate(samples):
        mixture = [np.tile(a, (len(y), 1)) for a in (MEANS, STDS, W)]
        assert_close(scores.log_loss[i], scoringrules.logs_mixnorm(y, *mixture).mean())
        assert_close(scores.crps[i], scoringrules.crps_mixnorm(y, *mixture).mean())
    assert_close(
        scores.coverage(0.5), np.mean([np.mean(np.abs(cdf(y) - 0.5) < 0.25) for y in samples])
    )


def test_ties_bins_and_limits_are_calibrated_under_the_truth():
    values, edges = draw(40_000).reshape(2, -1), [-np.inf, -1, 0, 0.5, 3, np.inf]
    histograms = [np.histogram(y, edges) for y in values]
    binned = fv.score_mixture(twice(), fv.Stations.from_histograms([0, 1], histograms))
    assert_close(binned.log_loss[0], -histograms[0][0] @ np.log(np.diff(cdf(edges))) / 20_000)
    for scores in (
        binned,
        fv.score_mixture(twice(), fv.Stations.from_groups([0, 1], values.round())),
        fv.score_mixture(twice(lower=0.0), fv.Stations.from_groups([0, 1], values.clip(0))),
    ):
        np.testing.assert_allclose(scores.pit.mean(axis=0), np.linspace(0, 1, 201), atol=0.008)
    assert (
        fv.score_mixture(twice(), fv.Stations.from_groups([0, 1], 2 * values)).coverage(0.9) < 0.7
    )


@pytest.mark.parametrize("lower", [-np.inf, 0.0])
def test_wasserstein_matches_scipy(lower):
    values, weights = draw(9), RNG.uniform(size=9)
    grid = np.linspace(-8, 14, 400_001)
    mass = np.diff(cdf(grid))
    expected = stats.wasserstein_distance(
        ((grid[1:] + grid[:-1]) / 2).clip(lower), values, mass, weights
    )
    assert fv.wasserstein(twice(lower=lower)[1], values, weights) == pytest.approx(
        expected, rel=1e-6
    )
    with pytest.raises(ValueError, match="one location"):
        fv.wasserstein(twice(), values)


def test_kl_matches_scipy():
    counts, edges = np.array([3, 0, 9, 5]), [-np.inf, -1, 0, 2, np.inf]
    expected = stats.entropy(counts, np.diff(cdf(edges)))
    assert fv.histogram_kl(twice()[0], counts, edges) == pytest.approx(expected, rel=1e-10)


def test_cross_validation_scores_each_station_unseen():
    x = np.linspace(0, 1, 30)
    values = RNG.normal(np.sin(4 * x)[:, None], 0.3, (30, 160))
    values[11] += 3  # a fit that had seen this station would predict it well
    scores = fv.cross_validate(fv.Stations.from_groups(x, values), 1, folds=3)
    assert scores.log_loss.shape == (30,) and scores.log_loss.argmax() == 11
    assert scores.log_loss[11] > 20 and np.median(scores.log_loss) < 1
