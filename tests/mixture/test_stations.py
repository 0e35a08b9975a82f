import numpy as np
import pandas as pd
import pytest
from oracles import assert_close, flat
from scipy import stats

import fvgp_jax as fv

RNG = np.random.default_rng(0)
GROUPS = [RNG.normal(size=n) for n in (1, 40, 7)]
X = np.array([[0.0, 1.0], [0.0, 2.0], [3.0, 0.0]])
LONG_X, VALUES = np.repeat(X, [1, 40, 7], axis=0), np.concatenate(GROUPS)


def test_equal_rows_are_one_station_in_any_order():
    order = RNG.permutation(48)
    stations = fv.Stations.from_samples(pd.DataFrame(LONG_X[order]), list(VALUES[order]))
    np.testing.assert_array_equal(stations.x, X)
    np.testing.assert_array_equal(flat(stations), flat(fv.Stations.from_groups(X, GROUPS)))
    expected = [[f(g) for g in GROUPS] for f in (len, np.mean, np.var)]
    assert_close(flat(stations.moments()), np.ravel(expected), 1e-12)
    assert_close(stations.subset([2, 0]).moments().count, [7, 1])


def test_weights_are_counts_or_relative():
    repeated = fv.Stations.from_samples(np.repeat(LONG_X, 3, axis=0), np.repeat(VALUES, 3))
    weighted = fv.Stations.from_samples(LONG_X, VALUES, weights=np.full(48, 3))
    np.testing.assert_array_equal(flat(repeated), flat(weighted))
    relative = fv.Stations.from_samples(LONG_X, VALUES, weights=np.full(48, 1e-4))
    assert_close(relative.moments().count, [1, 40, 7])


def test_survey_weights_keep_their_proportions_across_stations():
    survey = fv.Stations.from_samples([0, 1, 2], [0.3, 0.1, 0.7], weights=[0.1, 0.1, 0.2])
    assert_close(survey.moments().count, np.array([1, 1, 2]) * 4 / 6)  # the effective size is 16/6
    expanded = fv.Stations.from_samples([0, 1, 2], [0.3, 0.1, 0.7], weights=[900, 900, 1800])
    assert_close(expanded.moments().count, survey.moments().count)
    tally = fv.Stations.from_samples(
        np.repeat([0, 1, 2], 3), np.tile([1, 2, 3], 3), weights=np.arange(100, 109)
    )
    assert_close(tally.moments().count, [303, 312, 321])
    chances = fv.Stations.from_samples([0, 0, 1], [0.3, 0.1, 0.7], weights=[0.5, 0.5, 1])
    assert_close(chances.moments().count, [2, 1])


def test_storage_follows_the_distinct_values():
    sizes = [1] * 500 + [200_000]
    values = [RNG.integers(0, 1000, size) for size in sizes]
    stations = fv.Stations.from_groups(np.arange(501), values)
    assert stations.points.weights.size < 10_000 and stations.resolution == 1


def test_densities_on_uneven_grids():
    grid = np.sinh(np.linspace(-2.8, 2.8, 300))
    density = 7 * stats.norm.pdf(grid, 0.5, 1.2)
    stations = fv.Stations.from_densities([0, 1], [(grid, density), (grid[::-1], density[::-1])])
    assert_close(flat(stations.moments()[1:]), [0.5, 0.5, 1.44, 1.44], 1e-4)


def test_a_pile_at_an_extreme_is_a_limit():
    x, values = np.arange(2000) % 10, RNG.normal(size=2000)
    assert fv.Stations.from_samples(x, values.clip(0)).lower == 0
    assert fv.Stations.from_samples(x, values.clip(max=1)).upper == 1
    assert fv.Stations.from_samples(x, values.clip(0), lower=-np.inf).lower == -np.inf
    for rounded in (np.round(3 * values), RNG.integers(0, 12, 2000) * 0.7 + 10):
        stations = fv.Stations.from_samples(x, rounded)
        assert np.isinf([stations.lower, stations.upper]).all()


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda s: s.from_samples(X, VALUES), r"values has shape \(48, 1\) but x has shape"),
        (lambda s: s.from_samples([0, 1], [1, np.nan]), "values is NaN or infinite in row 1"),
        (lambda s: s.from_samples([], []), "x is empty"),
        (lambda s: s.from_samples([0, 1], [1, 2], weights=[1, -1]), "weights is negative"),
        (lambda s: s.from_samples([0, 1], [1, 2], weights=[1, 0]), "leaves it empty"),
        (lambda s: s.from_samples([0, 1], [-1, 2], lower=0), "beyond the limits"),
        (lambda s: s.from_samples(X, X, lower=0), "not to vectors"),
        (lambda s: s.from_groups([0, 1], [[1.0], []]), r"samples\[1\] is empty"),
        (lambda s: s.from_groups([0, 1], GROUPS), "samples has 3 entries"),
        (lambda s: s.from_densities([0], [([0, 1], [0, -1])]), r"pairs\[0\] has no mass"),
        (lambda s: s.from_densities([0], [([0, 1], [1])]), r"pairs\[0\] has shapes"),
        (lambda s: s.from_histograms([0], [([1, 1], [0, 2, 1])]), "do not increase"),
    ],
)
def test_bad_input_names_the_argument(build, message):
    with pytest.raises(ValueError, match=message):
        build(fv.Stations)
