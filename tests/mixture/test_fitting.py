"""Fits to distributions whose true density is known. Most share a shape, and so a compilation."""

import jax
import numpy as np
import pytest
from oracles import assert_close, differences
from scipy import stats

import fvgp_jax as fv
from fvgp_jax.mixture.fields import Observed, Smoother
from fvgp_jax.optimize.space import Space
from fvgp_jax.training.defaults import resolve

X = np.linspace(0, 1, 30)
BETWEEN = (X[1:] + X[:-1]) / 2


def crossing(x):
    return [0.35 + 0 * x, 0.65 + 0 * x], [6 * x - 3, 3 - 6 * x], [0.3 + 0 * x, 0.5 + 0 * x]


def vanishing(x):
    weight = np.clip(1.2 - 2 * x, 0, 0.8)
    return [weight, 1 - weight], [-3 + 0 * x, np.sin(6 * x)], [0.3 + 0 * x, 0.5 + 0 * x]


def hundredfold(x):
    s = 100**x
    return [0.5 + 0 * x] * 2, [s * np.sin(9 * x) / 2, 2 * s], [0.2 * s, 0.4 * s]


def draw(truth, x, count, seed=0):
    """Values, (len(x), count), and their true log densities."""
    rng = np.random.default_rng(seed)
    weights, means, stds = (np.array(part)[..., None] for part in truth(x))
    both = rng.normal(means, stds, (2, len(x), count))
    values = np.where(rng.uniform(size=both.shape[1:]) < weights[0], *both)
    return values, np.log((weights * stats.norm.pdf(values, means, stds)).sum(axis=0))


def regret(fitted, truth):
    """The KL divergence from the truth to the prediction, between the stations."""
    values, log_density = draw(truth, BETWEEN, 1000, seed=1)
    return np.mean(log_density.T - fv.predict_mixture(fitted, BETWEEN).log_prob(values.T))


@pytest.fixture(scope="module")
def stations():
    return fv.Stations.from_groups(X, draw(crossing, X, 160)[0])


@pytest.fixture(scope="module")
def fitted(stations):
    return fv.fit_mixture(stations, components=3)


@pytest.mark.parametrize("truth", [crossing, vanishing, hundredfold])
@pytest.mark.parametrize("components", [3, 10, None])
def test_predicts_nearly_as_well_as_the_truth(truth, components):
    fitted = fv.fit_mixture(fv.Stations.from_groups(X, draw(truth, X, 160)[0]), components)
    assert regret(fitted, truth) < 0.04
    assert fv.predict_mixture(fitted, BETWEEN).weights.shape == (
        29,
        components or fitted.components,
    )


def test_one_gaussian_is_chosen_for_gaussian_data():
    values = np.random.default_rng(0).normal(np.sin(4 * X)[:, None], 0.3, (30, 160))
    assert fv.fit_mixture(fv.Stations.from_groups(X, values)).components == 1


def test_units_offsets_and_order_change_nothing(fitted):
    values = 1e-6 * draw(crossing, X, 160)[0] - 3e-3
    other = fv.fit_mixture(fv.Stations.from_groups(1e9 - 3600 * X, values), components=3)
    got = (fv.predict_mixture(other, 1e9 - 3600 * BETWEEN).quantile(0.3) + 3e-3) / 1e-6
    assert_close(got, fv.predict_mixture(fitted, BETWEEN).quantile(0.3), 1e-5)


def test_uneven_bins_are_respected():
    edges = [-np.inf, -3, -2.5, -2, -1, -0.6, 0, 0.3, 1, 1.5, 2, 3, np.inf]
    histograms = [np.histogram(v, edges) for v in draw(vanishing, X, 2000)[0]]
    fitted = fv.fit_mixture(fv.Stations.from_histograms(X, histograms), components=2)
    assert regret(fitted, vanishing) < 0.02


def test_gridded_densities():
    grid = np.linspace(-6, 6, 160)
    w, means, stds = (np.array(part)[..., None] for part in crossing(X))
    pairs = [(grid, density) for density in (w * stats.norm.pdf(grid, means, stds)).sum(axis=0)]
    assert regret(fv.fit_mixture(fv.Stations.from_densities(X, pairs), 3), crossing) < 0.02


def test_no_component_collapses_on_rounded_values():
    values = np.round(draw(vanishing, X, 160)[0])
    dist = fv.predict_mixture(fv.fit_mixture(fv.Stations.from_groups(X, values), 10), BETWEEN)
    assert dist.component_variances[dist.weights > 0.01].min() > 0.8 / 12


def test_stations_of_one_value_beside_a_huge_one():
    x = np.linspace(0, 1, 190)
    samples = list(draw(vanishing, x, 1)[0])
    samples[100] = draw(vanishing, x[100:101], 100_000)[0][0]
    assert regret(fv.fit_mixture(fv.Stations.from_groups(x, samples), 2), vanishing) < 0.15


def test_rain_has_a_point_mass_and_a_heavy_tail():
    rng = np.random.default_rng(0)

    def wet(x):
        return 0.4 + 0.15 * np.sin(5 * x)

    def amount(x):
        return stats.lognorm(1.1, scale=2 + 3 * x)

    rain = (rng.uniform(size=(1500, 30)) < wet(X)) * amount(X).rvs((1500, 30), rng)
    dist = fv.predict_mixture(fv.fit_mixture(fv.Stations.from_groups(X, rain.T)), BETWEEN)
    assert np.abs(dist.sf(0) - wet(BETWEEN)).max() < 0.02
    assert np.abs(dist.quantile(0.99) / amount(BETWEEN).isf(0.01 / wet(BETWEEN)) - 1).max() < 0.1
    assert (dist.quantile(0.01) == 0).all()


def test_uncertainty_grows_away_from_the_data_and_a_station_keeps_its_own_values():
    rng = np.random.default_rng(0)
    own = np.sin(4 * X) + 0.3 * rng.normal(size=30)
    values = rng.normal(own[:, None], 0.2, (30, 160))
    fitted = fv.fit_mixture(fv.Stations.from_groups(X, values), components=1)
    np.testing.assert_allclose(fv.predict_mixture(fitted, X).mean, values.mean(axis=1), atol=0.01)
    dist = fv.predict_mixture(fitted, [X[9], BETWEEN[9], 3.0])
    assert dist.uncertainty[0] < 0.001 < 0.04 < dist.uncertainty[1] < dist.uncertainty[2] / 2
    np.testing.assert_allclose(dist.variance - dist.uncertainty, 0.04, rtol=0.15)
    draws = fv.sample_mixtures(jax.random.key(0), fitted, [X[9], BETWEEN[9], 3.0], 2000)
    np.testing.assert_allclose(draws.mean.var(axis=0), dist.uncertainty, rtol=0.1)


def test_predictions_are_differentiable_in_x(fitted):
    @jax.jit
    def summary(x):
        dist = fv.predict_mixture(fitted, x)
        return (dist.sf(1.0) + dist.quantile(0.9) + dist.log_prob(0.5) + dist.variance).sum()

    at = np.array([0.31])
    assert_close(jax.grad(summary)(at), differences(summary, at, 1e-5), 1e-6)


def test_vector_values_with_turning_correlations():
    def sample(x, count, seed):
        rng = np.random.default_rng(seed)
        parts = [
            stats.multivariate_normal(c, [[1, r, 0], [r, 1, 0.3], [0, 0.3, 1]])
            for c, r in (([3 * x, 0, -4], 1.6 * x - 0.8), ([-4, 2 * x, 1], 0.5))
        ]
        values = np.concatenate([part.rvs(count // 2, rng) for part in parts])
        return values, np.log((parts[0].pdf(values) + parts[1].pdf(values)) / 2)

    stations = fv.Stations.from_groups(X, [sample(x, 160, i)[0] for i, x in enumerate(X)])
    dist = fv.predict_mixture(fv.fit_mixture(stations, components=2), BETWEEN[::4])
    values, truth = (
        np.stack(a, 1) for a in zip(*(sample(x, 1000, 99) for x in BETWEEN[::4]), strict=True)
    )
    assert np.mean(truth - dist.log_prob(values)) < 0.03


def test_a_users_kernel_with_a_fixed_period():
    def cycle(x):
        return (
            crossing(0.5 + np.sin(2 * np.pi * x) / 8)[0],
            [np.sin(2 * np.pi * x), 3 + 0 * x],
            [0.3 + 0 * x] * 2,
        )

    stations = fv.Stations.from_groups(X + 5, draw(cycle, X, 160)[0])
    model = fv.Model(kernel=fv.kernels.periodic)
    assert regret(fv.fit_mixture(stations, 3, model=model, fixed={"period": 1}), cycle) < 0.02


@pytest.mark.parametrize("x, values", [([0.5], [[1.0, 2.0, 4.0]]), (X, np.full((30, 2), 7.0))])
def test_one_station_and_constant_values(x, values):
    dist = fv.predict_mixture(fv.fit_mixture(fv.Stations.from_groups(x, values), 3), 0.45)
    assert dist.mean == pytest.approx(np.mean(values), abs=0.4)
    assert np.isfinite(dist.log_prob(values[0][0]))


def test_bad_arguments(stations):
    with pytest.raises(ValueError, match="components must be a whole number"):
        fv.fit_mixture(stations, 0)
    with pytest.raises(ValueError, match="components must be given"):
        jax.jit(fv.fit_mixture)(stations)
    with pytest.raises(TypeError, match="must be one Stations"):
        fv.fit_mixture(fv.Data(X, X))


def jump(fitted, x):
    """The most by which a quantile at the stations differs from that just beside them."""
    at, beside = (fv.predict_mixture(fitted, x + step).quantile(0.9) for step in (0, 1e-9))
    return np.abs(at - beside).max()


@pytest.mark.parametrize("count", [1, 2, 160])
def test_predictions_are_continuous_where_stations_have_nothing_of_their_own(count):
    values = np.random.default_rng(count).normal(np.sin(4 * X)[:, None], 0.3, (30, count))
    assert jump(fv.fit_mixture(fv.Stations.from_groups(X, values), 1), X) < 1e-6


def test_neither_heavy_tails_nor_weights_pass_for_something_of_a_stations_own():
    values = np.sin(4 * X)[:, None] + np.random.default_rng(0).laplace(size=(30, 160))
    weighted = fv.Stations.from_samples(X, values[:, 0], weights=50)
    for stations in (fv.Stations.from_groups(X, values), weighted):
        assert jump(fv.fit_mixture(stations, 1), X) < 1e-6


def test_rounds_is_only_the_most(stations):
    enough, more = (fv.fit_mixture(stations, 3, rounds=rounds) for rounds in (200, 10**9))
    np.testing.assert_array_equal(enough.station_fields, more.station_fields)
    assert regret(fv.fit_mixture(stations, 3, rounds=1), crossing) > regret(enough, crossing)


def test_thin_parallel_clusters_along_a_diagonal_are_told_apart():
    along, across = np.array([[1, 1], [-1, 1]]) / 2**0.5
    covariance = 9 * np.outer(along, along) + 0.15**2 * np.outer(across, across)
    parts = [stats.multivariate_normal(side * across, covariance) for side in (-1, 1)]
    rng = np.random.default_rng(0)
    *values, new = np.concatenate([part.rvs((31, 80), rng) for part in parts], axis=1)
    dist = fv.predict_mixture(fv.fit_mixture(fv.Stations.from_groups(X, values), 2), [0.5])
    truth = np.log((parts[0].pdf(new) + parts[1].pdf(new)) / 2)
    assert np.mean(truth - dist.log_prob(new[:, None])[:, 0]) < 0.1  # one cluster loses 1.2


@pytest.mark.parametrize("shift, factor", [(0, 1), (40, 3)])
def test_a_refit_carries_on_at_other_stations(fitted, shift, factor):
    """In two rounds a new fit is far from done. Stations out to one side change the units."""
    x = np.r_[BETWEEN, 1.02]
    values = draw(crossing, x, 160, seed=2)[0]
    values[-1] = shift + factor * values[-1]
    x[-1] += shift
    stations = fv.Stations.from_groups(x, values, scale="real")
    again = fv.fit_mixture(stations, start=fitted, rounds=2)
    assert again.sizes == fitted.sizes and np.array_equal(again.x[:30, 0], x)
    assert regret(again, crossing) < 0.04
    assert regret(again, crossing) < regret(fv.fit_mixture(stations, 3, rounds=2), crossing)


def test_a_refit_follows_the_new_values_and_keeps_what_was_fixed(stations):
    earlier = fv.fit_mixture(stations, 3, fixed={"lengthscale": 0.7})
    moved = fv.Stations.from_groups(X, draw(crossing, X, 160)[0] + 0.2)
    again = fv.fit_mixture(moved, start=earlier)
    np.testing.assert_allclose(again.gps.params["lengthscale"], 0.7)
    before, after = (fv.predict_mixture(each, BETWEEN).mean for each in (earlier, again))
    np.testing.assert_allclose(after - before, 0.2, atol=0.03)


def test_what_a_refit_refuses(stations, fitted):
    for name, value in {"components": 3, "model": fv.Model(), "fixed": "mean"}.items():
        with pytest.raises(ValueError, match=f"start sets {name}"):
            fv.fit_mixture(stations, start=fitted, **{name: value})
    with pytest.raises(ValueError, match="must be the same"):
        fv.fit_mixture(fv.Stations.from_samples(np.c_[X, X], X), start=fitted)
    with pytest.raises(ValueError, match="under jit"):
        jax.jit(lambda stations: fv.fit_mixture(stations, start=fitted))(stations)
    with pytest.raises(TypeError, match="one MixtureFit"):
        fv.fit_mixture(stations, start=stations)


@pytest.mark.parametrize("eager", [False, True])
def test_smoothing_against_dense_algebra_and_finite_differences(eager):
    rng, data = np.random.default_rng(0), fv.Data(X, np.sin(4 * X), noise_variance=0 * X)
    space = Space.of(resolve(fv.Model(), data), float)
    smoother = Smoother(fv.Model(), None, eager, space, jax.device_get(data.unlabelled()))
    values, noise, spread = observed = Observed(*rng.uniform(0.1, 1, (3, 1, 3, 30)))
    points = rng.uniform(0, 0.5, (1, 3, 6))
    gps, smoothed, slope, _ = smoother.smooth(points, observed)

    def dense(point):
        gp = jax.tree.map(lambda a: a[0, 1], smoother.smooth(0 * points + point, observed).gps)
        local, p = gp.scale * np.exp(gp.power * spread[0, 1]), gp.params
        r = 3**0.5 * np.abs(X[:, None] - X) / p["lengthscale"]
        kernel = p["variance"] * (1 + r) * np.exp(-r) + p["noise_variance"] * np.eye(30)
        return gp.centre + local * p["mean"], np.outer(local, local) * kernel

    def log_posterior(point):
        mean, kernel = dense(point)
        normal = stats.multivariate_normal(mean, kernel + np.diag(noise[0, 1]))
        return normal.logpdf(values[0, 1]) - 0.05 * point @ point

    mean, kernel = dense(points[0, 1])
    gain = kernel @ np.linalg.inv(kernel + np.diag(noise[0, 1]))
    assert_close(smoothed.value[0, 1], mean + gain @ (values[0, 1] - mean), 1e-8)
    assert_close(smoothed.variance[0, 1], np.diag(kernel - gain @ kernel), 1e-8)
    assert_close(slope[0, 1], differences(log_posterior, points[0, 1], 1e-5), 1e-6)
    assert_close(gps.power_and_shift(spread, np.ones(30, bool)), points[..., -2:], 1e-10)
