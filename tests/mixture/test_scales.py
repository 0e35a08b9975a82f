"""Reading a scale from the values, and a `Mixture` that answers on it."""

import re

import jax
import numpy as np
import pandas as pd
import pytest
from oracles import assert_close, differences, flat
from scipy import integrate, special, stats

import fvgp_jax as fv
from fvgp_jax.mixture.scales import Scale

RNG = np.random.default_rng(0)
X = np.arange(3000) % 30
NORMAL = RNG.normal(size=3000)
VALUES = {
    "temperature": (25 + 5 * NORMAL.clip(-3.6, 3.6), "real numbers"),
    "output": (420 + 75 * RNG.beta(2, 4, 3000), "real numbers"),
    "rounded": (np.round(9 * NORMAL), "real numbers"),
    "heavy": (RNG.standard_t(2, 3000), "real numbers"),
    "wage": (np.exp(6 + 0.7 * NORMAL).round(2), r"positive, on a log scale well below \S+"),
    "rain": (np.exp(NORMAL) * (X % 2), "positive, on a log .*; a point mass at 0"),
    "share": (RNG.beta(2, 3, 3000), "shares from 0 to 1, on a logit scale"),
    "percent": ((80 + 20 * NORMAL).clip(0, 100), "shares from 0 to 100.*; a point mass at 100"),
    "poisson": (RNG.poisson(1, 3000), "whole numbers from 0, on a log .*"),
    "rare": (RNG.choice(4, 3000, p=[0.86, 0.11, 0.025, 0.005]), "whole numbers from 0, on a .*"),
    "rating": (np.round(5.2 + 1.8 * NORMAL).clip(1, 6), "whole numbers from 1 up to 6"),
    "stars": (np.round(6 + 3 * NORMAL).clip(1, 10) / 2, r"multiples of 0\.5 from 0\.5 up to 5"),
    "births": (RNG.poisson(9000, 3000), "whole numbers from 0"),
}


def read(values, **options):
    return fv.Stations.from_samples(X[: len(values)], values, **options)


@pytest.mark.parametrize("name", VALUES)
def test_the_scale_is_read_from_the_values(name):
    values, words = VALUES[name]
    assert re.fullmatch(words, read(values).assumptions)
    assert read(values, scale="real").scale is None


@pytest.mark.parametrize(
    "name, odd",
    [
        *((name, -999) for name in VALUES if name != "heavy"),
        *[("wage", -5), ("rain", -0.5), ("share", 1.3), ("temperature", 9999)],
        *[("poisson", 2.5), ("poisson", -1), ("rating", 7), ("rating", 0), ("stars", 2.2)],
    ],
)
def test_one_odd_value_flips_nothing(name, odd):
    values = VALUES[name][0]
    clean, spoiled = read(values), read(np.r_[odd, values[1:]])
    assert spoiled.assumptions.endswith("; 1 stray value set aside") and clean.strays == 0
    assert (spoiled.lower, spoiled.upper) == (clean.lower, clean.upper)
    assert (spoiled.scale and spoiled.scale.step) == (clean.scale and clean.scale.step)
    assert spoiled.latent().moments().count.sum() == pytest.approx(2999)


def test_a_warp_follows_the_spread_and_the_units():
    x = RNG.uniform(size=3000)
    level = np.exp(4 * x)
    relative, absolute = level * np.exp(0.1 * NORMAL), level + 0.2 * NORMAL
    assert fv.Stations.from_samples(x, relative).scale.unit > relative.max()
    assert fv.Stations.from_samples(x, absolute).scale.unit < 2
    rain = VALUES["rain"][0]
    assert_close(flat(read(1e-6 * rain).latent().points), flat(read(rain).latent().points))


def test_codes_for_missing_values_are_strays_however_many():
    assert read(np.where(X == 3, -999, NORMAL)).strays == 100
    assert read(np.where(X == 3, 0, 900 + NORMAL)).assumptions == "real numbers; a point mass at 0"
    assert read(np.c_[np.r_[500, NORMAL[1:]], NORMAL**2]).latent().moments().count.sum() == 2999
    assert read(np.r_[0, np.ones(299)]).assumptions == "whole numbers from 0 up to 1"


def test_latent_stations_are_the_same_under_vmap():
    members = [read(np.r_[-999, VALUES[name][0][1:]]) for name in ("poisson", "births", "output")]
    members += [read(VALUES["rain"][0].round(1)), read(NORMAL[:40], censored=NORMAL[:40] > 1)]
    batched = jax.jit(jax.vmap(lambda s: s.latent().moments()))(fv.stack(members))
    for i, member in enumerate(members):
        assert_close(flat([part[i] for part in batched]), flat(member.latent().moments()))


def test_a_table_of_single_values_is_not_padded():
    stations = fv.Stations.from_samples(np.arange(3000), np.r_[-999, NORMAL[1:]])
    assert stations.points.weights.size == 3000
    assert stations.latent().valid.tolist() == [False] + [True] * 2999


@pytest.mark.parametrize(
    "options, message",
    [
        ({"scale": "log"}, "scale must be one of"),
        ({"scale": "positive"}, "beyond the limits"),
        ({"scale": "count"}, "multiples of a step"),
        ({"scale": "share", "upper": np.inf}, "finite limits"),
        ({"censored": X}, "True or False"),
        ({"censored": X >= 0}, "Every value is censored"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        read(NORMAL, **options)


def test_joined_stations_equal_those_of_the_whole_table(tmp_path):
    x = pd.DataFrame({"hour": X % 5, "town": np.array(["Ely", "Rye", "Ayr"])[X % 3]})
    values, censored = VALUES["poisson"][0], NORMAL > 2

    def build(rows, columns=("hour", "town"), **options):
        table = x[rows][list(columns)]
        return fv.Stations.from_samples(table, values[rows], censored=censored[rows], **options)

    first, rest = slice(10), slice(10, None)
    fv.save(tmp_path / "rest.npz", build(rest, ("town", "hour")))
    joined = fv.Stations.join([build(first), fv.load(tmp_path / "rest.npz")])
    assert build(first).scale is None and repr(joined) == repr(build(slice(None)))
    assert repr(joined).startswith("Stations(15 stations, 3,000 values; whole numbers from 0")
    assert_close(np.sort(joined.moments().mean.T), np.sort(build(slice(None)).moments().mean.T))
    assert fv.Stations.join([build(first, upper=50), build(rest)]).upper == 50
    with pytest.raises(ValueError, match="Pass upper= to join"):
        fv.Stations.join([build(first, upper=50), build(rest, upper=60)])


W, MEANS = np.array([[0.3, 0.7], [0.95, 0.05]]), np.array([[-3.0, -0.5], [-1.0, 0.5]])
STDS = np.array([[1.5, 0.3], [0.05, 2.0]])


def softplus_inverse(origin, unit):
    return lambda y: np.log(np.expm1((y - origin) / unit))


def on(scale, lower, upper=np.inf):
    return fv.Mixture(W, MEANS, STDS**2, STDS**2 / 4, lower, upper, scale)


def latent_cdf(z):
    return (W * special.ndtr((np.asarray(z)[..., None] - MEANS) / STDS)).sum(axis=-1)


def integral(f, a, b):
    points = np.geomspace(1e-4, 0.9, 12) * (b - a) + a
    return integrate.quad_vec(f, a, b, epsabs=1e-9, points=points)[0]


@pytest.mark.parametrize(
    "dist, to_latent",
    [
        (on(Scale.of(0, 2), 0.0), softplus_inverse(0, 2)),
        (on(Scale.of(-0.1, 2), 0.0, 3.0), softplus_inverse(-0.1, 2)),
        (on(Scale.of(0, 1.2, bounded=True), 0.0, 1.0), lambda y: special.logit(y / 1.2)),
    ],
)
def test_a_warped_mixture_matches_scipy(dist, to_latent):
    def cdf(y):
        return latent_cdf(to_latent(np.asarray(y)))

    y, top = np.array([[0.05], [0.5], [0.9]]), min(dist.upper, 50)
    assert_close(dist.cdf(y), cdf(y))
    assert_close(dist.sf(y), 1 - cdf(y))
    assert_close(dist.pdf(y), (cdf(y + 1e-6) - cdf(y - 1e-6)) / 2e-6, 1e-6)
    assert_close(dist.pmf([[0], [0.5], [top]]), [cdf(1e-200), [0, 0], 1 - cdf(top)])
    assert_close(cdf(dist.quantiles([0.4, 0.8])), [[0.4, 0.4], [0.8, 0.8]])
    mean = integral(lambda t: 1 - cdf(t), 0, top)
    assert_close(dist.mean, mean, 1e-5)
    assert_close(dist.std**2, integral(lambda t: 2 * t * (1 - cdf(t)), 0, top) - mean**2, 1e-4)
    below = integral(lambda t: cdf(t) ** 2, 0, 0.6)
    above = integral(lambda t: (1 - cdf(t)) ** 2, 0.6, top)
    assert_close(dist.crps(0.6), below + above, 1e-4)
    assert_close(dist.crps(-1), dist.crps(0) + 1)
    assert np.all(np.asarray(dist.log_prob(-y)) == -np.inf) and min(dist.uncertainty) > 0


@pytest.mark.parametrize("unit, step", [(4, 1), (3000, 1), (1, 0.1)])
def test_counts_match_sums_over_their_values(unit, step):
    dist = on(Scale.of(-step / 2, unit, step=step), 0.0)
    k = np.arange(20 * unit / step)[:, None] * step
    cdf = latent_cdf(softplus_inverse(-step / 2, unit)(k + step / 2))
    pmf, y = np.diff(cdf, axis=0, prepend=0), np.round(k[:3], 1)
    assert_close(dist.pmf(y), pmf[:3])
    assert_close(dist.pdf(y + 0.3 * step), pmf[:3] / step)
    assert_close([dist.cdf(y), dist.cdf(y + 0.99 * step)], [cdf[:3]] * 2)
    assert not np.any(np.asarray([dist.pmf(y + 0.3 * step), dist.cdf(y - 2.01 * step)]))
    assert_close(dist.interval(0.8), [k[(cdf >= q).argmax(axis=0), 0] for q in (0.1, 0.9)])
    mean = (k * pmf).sum(axis=0)
    assert_close(dist.mean, mean, 1e-5)
    assert_close(dist.variance, ((k - mean) ** 2 * pmf).sum(axis=0), 1e-4)
    pairs = step * (cdf * (1 - cdf)).sum(axis=0)
    for at in (0, 0.5 * unit, 0.5 * unit + 0.3 * step):
        assert_close(dist.crps(at), (np.abs(k - at) * pmf).sum(axis=0) - pairs, 1e-4)
    values = k[[0, 3, 3, 7], 0]
    expected = stats.wasserstein_distance(k[:, 0], values, pmf[:, 0])
    assert fv.wasserstein(dist[0], values) == pytest.approx(expected, rel=1e-4)
    shares = pmf[0, 0], pmf[1:4, 0].sum()
    expected = 0.25 * np.log(0.25 / shares[0]) + 0.75 * np.log(0.75 / shares[1])
    assert fv.histogram_kl(dist[0], [1, 3], k[[0, 1, 3], 0]) == pytest.approx(expected)


def test_draws_of_counts_are_whole_and_calibrated():
    dist = on(Scale.of(-0.5, 4, step=1), 0.0)
    draws = np.asarray(dist.sample(jax.random.key(0), 20_000))
    assert (draws == draws.round()).all() and draws.min() == 0
    scores = fv.score_mixture(dist, fv.Stations.from_groups([0, 1], [draws[:, 0], draws[:9000, 1]]))
    np.testing.assert_allclose(scores.pit, np.tile(np.linspace(0, 1, 201), (2, 1)), atol=0.012)
    assert scores.counts.tolist() == [20_000, 9000]
    edges = softplus_inverse(-0.5, 4)(np.arange(draws.max() + 1)[:, None] + 0.5)
    pmf = np.diff(latent_cdf(edges), axis=0, prepend=0)
    losses = -np.log(np.take_along_axis(pmf, draws.astype(int), 0))
    assert_close(scores.mean().log_loss, np.r_[losses[:, 0], losses[:9000, 1]].mean())
    assert_close(
        scores.mean("station").log_loss, (losses[:, 0].mean() + losses[:9000, 1].mean()) / 2
    )


def test_answers_on_a_warped_scale_are_differentiable():
    @jax.jit
    @jax.value_and_grad
    def summary(means):
        dist = fv.Mixture(W, means, STDS**2, None, 0.0, np.inf, Scale.of(0, 2))
        return (dist.mean + dist.crps(0.4) + dist.median + dist.log_prob(0.4) + dist.sf(0)).sum()

    slopes = differences(lambda means: summary(means)[0], MEANS)
    assert_close(np.ravel(summary(MEANS)[1]), slopes, 1e-3)


AT = np.linspace(0, 1, 30)


def fitted_to(values, components=3, **options):
    """Values, (T, 30), to the fit's prediction at the stations."""
    stations = fv.Stations.from_samples(np.resize(AT, values.size), values.ravel(), **options)
    return fv.predict_mixture(fv.fit_mixture(stations, components), AT)


def test_a_fit_to_counts_puts_its_mass_on_them(tmp_path):
    truth, k = stats.poisson(np.exp(2 * AT - 1)), np.arange(25)[:, None]
    dist = fitted_to(truth.rvs((160, 30), np.random.default_rng(0)))
    fv.save(tmp_path / "counts.npz", dist)
    pmf = np.diff(fv.load(tmp_path / "counts.npz").cdf(k), axis=0, prepend=0)
    assert not np.any(dist.cdf(k - 25.0)) and np.array_equal(dist.cdf(k + 0.5), dist.cdf(k))
    assert_close(pmf.sum(axis=0), np.ones(30), 1e-4)
    assert stats.entropy(truth.pmf(k[:10]), pmf[:10]).mean() < 0.005
    assert repr(dist).startswith("Mixture(shape (30,), 3 components; whole numbers from 0")


def test_a_fit_to_rounded_rain_has_its_tail_and_no_spike():
    rng, amount = np.random.default_rng(0), stats.genpareto(0.15, scale=6)
    rain = np.round(amount.rvs((600, 30), rng) * (rng.uniform(size=(600, 30)) < 0.5))
    rain[:20] = 1  # traces, all recorded as one step
    dist = fitted_to(rain / 4)
    beyond = 1 - np.asarray(dist.cdf(np.linspace(56, 80, 25)[:, None] / 4))[-1].mean()
    assert 1 / 2 < beyond / (amount.sf(80) / 2) < 2
    masses = np.diff(dist.cdf(np.linspace(0, 1.5 / 4, 25)[:, None]), axis=0)
    assert masses.max() < 3 * masses.mean()


def test_a_fit_to_heaped_wages_is_positive_and_has_no_spike():
    rng, truth = np.random.default_rng(0), stats.lognorm(0.7, scale=300 * 2**AT)
    wages = truth.rvs((160, 30), rng)
    wages[::2] = np.maximum(wages[::2].round(-2), 100)
    wages[0, 0], grid = -5, np.arange(100, 2600, 100)[:, None]
    dist = fitted_to(wages)
    on_heaps = np.subtract(dist.cdf(grid + 1), dist.cdf(grid - 1))
    assert not np.any(dist.cdf(0 * grid)) and on_heaps.max() < 4 * truth.pdf(grid).max()
    assert np.abs(dist.cdf(grid + 50) - truth.cdf(grid + 50)).max() < 0.04


def test_a_fit_to_censored_times_goes_on_beyond_them():
    rng, truth = np.random.default_rng(0), stats.lognorm(1.8, scale=120)
    times, end = truth.rvs((50, 30), rng), rng.uniform(70, 81, (50, 30))
    dist = fitted_to(np.minimum(times, end), censored=(times > end).ravel())
    survival = 1 - np.mean(np.asarray(dist.cdf(np.arange(0, 250, 10)[:, None])), axis=1)
    assert survival[6] == pytest.approx(truth.sf(60), abs=0.03)
    assert survival[12] == pytest.approx(truth.sf(120), abs=0.12)
    assert survival[24] == pytest.approx(truth.sf(240), abs=0.2)


def test_a_stray_leaves_two_modes_apart():
    rng = np.random.default_rng(0)
    train, test = rng.normal(rng.choice([-2, 2], (2, 160, 30)) + AT[None, None], 0.35)
    train[0, 0] = -999
    assert (
        -np.mean(fitted_to(train).log_prob(test)) < np.log(2) + stats.norm.entropy(0, 0.35) + 0.03
    )
