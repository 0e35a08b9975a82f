"""Text and category columns as inputs, against dense NumPy with a Hamming distance."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from oracles import assert_close
from scipy.stats import multivariate_normal

import fvgp_jax as fv
from fvgp_jax import kernels, plot
from fvgp_jax.gp import GP
from fvgp_jax.kernels import OnColumns, matern32
from fvgp_jax.kernels.categories import for_columns
from fvgp_jax.sklearn import GPRegressor
from fvgp_jax.solvers import metric, neighbors

TOWNS = {"Ely": 0.0, "Rye": 1.5, "Bath": -1.0, "Hull": 0.5}
RENAMED = {"Ely": "z", "Rye": "a", "Bath": "y", "Hull": "b"}
LENGTHS = np.array([0.5, 1.3, 2.0])
PARAMS = {"variance": 1.3, "lengthscale": LENGTHS, "mean": 0.2, "noise_variance": 0.05}
MODEL = fv.Model()


def table(size, seed=0):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(
        {
            "t": rng.uniform(size=size),
            "town": rng.choice(list(TOWNS), size, p=[0.4, 0.3, 0.2, 0.1]),
            "gears": pd.Categorical(rng.choice([3, 4, 6], size)),
        }
    )
    return x, (np.sin(5 * x.t) + x.town.map(TOWNS) + 0.1 * rng.normal(size=size)).to_numpy(float)


def renamed(x):
    town = pd.Categorical(x.town.replace(RENAMED), [*"abyz", "York", "Looe", "unused"], True)
    return x.assign(town=town, gears=x.gears.astype(int).map({3: "c", 4: "a", 6: "b", 5: "new"}))


X, Y = table(40)
DATA = fv.Data(X, Y)
NEW = pd.DataFrame(
    {"t": [0.3, 0.3, 0.3, 0.8], "town": ["Hull", "York", "Looe", "Rye"], "gears": [4, 4, 4, 5]}
)


def unequal(a, b, name):
    return np.array([[p != q for q in b[name]] for p in a[name]], float)


def squares(a, b, lengths=LENGTHS):
    apart = [np.subtract.outer(np.array(a.t), np.array(b.t))]
    apart += [unequal(a, b, "town"), unequal(a, b, "gears")]
    return np.array([(d / length) ** 2 for d, length in zip(apart, lengths, strict=True)])


def matern(a, b, lengths=LENGTHS):
    r = np.sqrt(3 * squares(a, b, lengths).sum(axis=0))
    return 1.3 * (1 + r) * np.exp(-r)


def likelihood(x, y, lengths=LENGTHS):
    return multivariate_normal.logpdf(y - 0.2, cov=matern(x, x, lengths) + 0.05 * np.eye(len(x)))


def posterior(x, y, new, kernel=matern):
    gain = np.linalg.solve(kernel(x, x) + 0.05 * np.eye(len(x)), kernel(x, new)).T
    return 0.2 + gain @ (y - 0.2), kernel(new, new) - gain @ kernel(x, new)


MEAN, COVARIANCE = posterior(X, Y, NEW)


@pytest.fixture(scope="module")
def post():
    return fv.condition(MODEL, PARAMS, DATA)


def as_polars(x):
    columns = {"t": x.t.tolist(), "town": x.town.tolist(), "gears": [str(g) for g in x.gears]}
    return pl.DataFrame(columns, schema_overrides={"gears": pl.Categorical})


def as_words(x):
    return x.assign(gears=[f"{gears} gears" for gears in x.gears])


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        renamed,
        as_polars,
        lambda x: {name: column.array for name, column in x.items()},
        lambda x: as_words(x).to_dict("records"),
        lambda x: as_words(x).to_numpy(),
        lambda x: as_words(x).to_numpy().tolist(),
    ],
)
def test_every_form_of_table_gives_the_hamming_posterior(form):
    post = fv.condition(MODEL, PARAMS, fv.Data(form(X), Y))
    assert_close(post.log_likelihood, likelihood(X, Y))
    assert_close(fv.predict(post, form(NEW)).mean, MEAN)
    assert_close(fv.covariance(post, form(NEW)), COVARIANCE)


def test_new_points_are_matched_by_name_and_by_level(post):
    town = pd.Categorical(NEW.town, ["unused", "York", "Rye", "Looe", "Hull"])
    read_apart = fv.Data(NEW.astype({"gears": "category"}), MEAN).x
    for new in (NEW.assign(town=town)[["gears", "town", "t"]], read_apart):
        assert_close(fv.predict(post, new).mean, MEAN)
    for row in (NEW.iloc[1], [0.3, "York", 4], {"gears": 4, "town": "York", "t": 0.3}):
        assert_close(fv.predict(post, row).mean, MEAN[1:2])


def test_appended_rows_may_bring_new_levels():
    first = (X.town != "Hull").to_numpy()
    post = fv.condition(MODEL, PARAMS, fv.Data(X[first], Y[first]))
    post = fv.append(post, fv.Data(X[~first][["town", "gears", "t"]], Y[~first]))
    assert_close(fv.predict(post, NEW).mean, MEAN)
    assert set(post.data.schema.columns[1].levels) == set(TOWNS)


def test_a_batch_of_members_with_other_levels_has_the_right_gradients():
    members = [(X[:20], Y[:20]), (X[20:].replace({"town": RENAMED}), Y[20:])]
    batch = fv.stack([fv.Data(*member) for member in members])
    slope = jax.value_and_grad(lambda params, data: fv.log_likelihood(MODEL, params, data))
    values, slopes = jax.jit(jax.vmap(slope, (None, 0)))(PARAMS, batch)
    for i, (x, y) in enumerate(members):
        steps = 1e-5 * np.eye(3)
        moved = [likelihood(x, y, LENGTHS + h) - likelihood(x, y, LENGTHS - h) for h in steps]
        assert_close(values[i], likelihood(x, y))
        assert_close(slopes["lengthscale"][i], np.array(moved) / 2e-5)


def test_the_default_length_scale_is_that_of_a_number_with_the_same_spread():
    valid = np.arange(40) >= 5
    data = fv.Data(X.assign(town=X.town.where(valid)), Y, valid=valid)
    shares = [X[name][valid].value_counts(normalize=True) for name in ("town", "gears")]
    spreads = np.array([X.t[valid].std(ddof=0), *(np.sqrt((1 - p @ p) / 2) for p in shares)])
    assert_close(fv.init_params(MODEL, data)["lengthscale"], 0.7 * 3**0.5 * spreads)


def test_a_fit_is_the_same_under_other_names_and_reports_one_length_scale_a_column():
    found, other = fv.fit(MODEL, DATA), GPRegressor().fit(renamed(X), Y)
    np.testing.assert_array_equal(other.fit_.params["lengthscale"], found.params["lengthscale"])
    expected = fv.predict(fv.condition(MODEL, found, DATA), NEW, with_noise=True)
    assert_close(other.predict(renamed(NEW), return_std=True), (expected.mean, expected.std))
    rows = {row.name: row for row in fv.summary(MODEL, found, DATA).rows}
    assert rows["lengthscale[town]"].time is None
    assert rows["lengthscale[town]"].value < rows["lengthscale[gears]"].value


def dot(a, b):
    shared = (1 - unequal(a, b, "town")) / 1.3**2 + (1 - unequal(a, b, "gears")) / 2.0**2
    return 1 + np.outer(a.t, b.t) / 0.5**2 + shared / 2


def amplitude(x):
    return 1 + 0.7 * np.exp(-((np.array([x.t]) - 0.4) ** 2))


@pytest.mark.parametrize(
    "kernel, more, oracle",
    [
        (kernels.Polynomial(2), {}, lambda a, b: 1.3 * dot(a, b) ** 2),
        (
            kernels.NonStationary(bumps=1),
            {"centres": np.array([[0.4, 9, 9]]), "weights": np.array([0.7]), "width": 1.0},
            lambda a, b: amplitude(a).T * amplitude(b) * matern(a, b),
        ),
    ],
)
def test_a_kernel_and_its_random_features_know_only_which_levels_are_equal(kernel, more, oracle):
    x = pd.concat([X[:3], NEW]).astype({"gears": int}).astype({"gears": "category"})
    data, count = fv.Data(x, np.zeros(7)), 20_000
    kernel, expected = for_columns(kernel, data.schema.columns), oracle(x, x)

    @jax.jit
    def both(params, x):
        return kernel(x, x, params), kernel.random_features(jax.random.key(0), params, x, count)

    matrix, features = map(np.asarray, both(PARAMS | more, data.x))
    assert_close(matrix, expected)
    errors = np.sqrt(features**2 @ features.T**2) / count
    assert (np.abs(features @ features.T / count - expected) < 4 * errors).all()


def test_compact_is_a_product_over_the_columns():
    kernel = for_columns(kernels.compact, DATA.schema.columns)
    expected = 1.3 * kernels.profiles.compact(squares(X, X)).prod(axis=0)
    assert_close(kernel(DATA.x, DATA.x, PARAMS), expected)


def test_terms_of_several_outputs_and_a_linear_mean():
    inner = kernels.Sum(all=matern32, town=OnColumns(kernels.squared_exponential, "town"))
    model = fv.Model(kernels.Coregional(1, inner), fv.means.linear)
    data = fv.Data.from_outputs(X, Y[:, None])
    bounds = fv.default_bounds(model, data)["slope"]
    assert (bounds.low == bounds.high).tolist() == [False, True, True, False]
    own = {"all": PARAMS, "town": {"variance": 0.6, "lengthscale": 1.0}}
    coupling = {"mixing": np.zeros((1, 1)), "own_variance": np.ones(1)}
    post = fv.condition(model, PARAMS | own | coupling | {"slope": np.ones(4)}, data)

    def town(a, b):
        return 0.6 * np.exp(-unequal(a, b, "town") / 2)

    weights = np.linalg.solve(matern(X, X) + town(X, X) + 0.05 * np.eye(40), Y - 0.2 - X.t)
    assert_close(fv.predict_term(post, NEW, "town").mean[:, 0], town(NEW, X) @ weights)


def test_a_drawn_function_depends_on_no_name_and_on_no_other_point():
    def drawn(x):
        post = fv.condition(fv.Model(kernels.squared_exponential), PARAMS, fv.Data(x, Y))
        return fv.sample_function(jax.random.key(0), post, frequencies=8)

    values, other = np.asarray(drawn(X)(NEW)), drawn(renamed(X))
    assert_close(other(renamed(NEW)[2::-1]), values[2::-1])
    assert values[1] != values[2]  # two unseen towns


def assert_nearest_earlier_rows(sets, distances):
    order, count = sets[:, -1] - 1, sets.shape[1] - 1
    assert sorted(order) == list(range(len(distances)))
    for i, row in list(enumerate(order))[count:]:
        assert set(sets[i, :-1] - 1) == set(order[np.argsort(distances[row, order[:i]])[:count]])


def test_the_neighbour_search_finds_the_nearest_in_the_hamming_distance():
    rng = np.random.default_rng(0)
    points = np.column_stack([rng.uniform(size=300), rng.integers(0, [3, 40, 7], (300, 3))])
    gaps, apart = np.array([0, 0.3, 0.05, 0.1]), points[:, None] - points[None]
    units = 1 / np.where(gaps > 0, gaps, 1)
    view = metric.View(units, 0 * units, units, gaps > 0, np.zeros(4), np.zeros(6))
    sets = neighbors.conditioning_sets(5, points, np.ones(300, bool), *(a[None] for a in view))
    assert_nearest_earlier_rows(sets, apart[..., 0] ** 2 + (apart != 0) @ gaps**2)


def test_vecchia_keeps_to_a_level_that_matters_and_ignores_one_that_does_not():
    (x, y), lengths = table(70), np.array([1, 1e-3, 1e9])
    model, params = fv.Model(solver=fv.Vecchia(2)), PARAMS | {"lengthscale": lengths}
    data = fv.prepare(model, params, fv.Data(x, y))
    assert_nearest_earlier_rows(data.plan.sets, squares(x, x, lengths).sum(axis=0))
    # Hull has so few rows that all are among the neighbours of a prediction there.
    expected = posterior(x, y, NEW[:2], lambda a, b: matern(a, b, lengths))[0]
    assert_close(fv.predict(fv.condition(model, params, data), NEW[:2]).mean, expected)


def test_stations_are_in_an_order_that_no_name_changes():
    x = X.assign(t=X.t.round())
    first, second = (fv.Stations.from_samples(form, Y) for form in (x, renamed(x)))
    assert len(first.x) == len(x.drop_duplicates())
    np.testing.assert_array_equal(first.moments().mean, second.moments().mean)
    batch = fv.stack([first, fv.Stations.from_samples(x.replace({"town": RENAMED}), Y)])
    assert set(batch.schema.columns[1].levels) == {*TOWNS, *RENAMED.values()}


def test_a_mixture_tells_the_levels_apart():
    x = X[["t", "town"]][:30]
    rng = np.random.default_rng(0)
    stations = fv.Stations.from_groups(x, [rng.normal(TOWNS[town], 0.1, 20) for town in x.town])
    fitted = fv.fit_mixture(stations, 1, rounds=10)
    got = fv.predict_mixture(fitted, {"town": [*TOWNS, "York", "Looe"], "t": 0.5})
    means = np.ravel(got.component_means)
    np.testing.assert_allclose(means[:4], list(TOWNS.values()), atol=0.1)
    assert means[4] == means[5]


def test_levels_survive_pickle_and_save(post, tmp_path):
    fv.save(tmp_path / "post.npz", post)
    for again in (pickle.loads(pickle.dumps(post)), fv.load(tmp_path / "post.npz")):
        assert again.data.schema == DATA.schema
        assert_close(fv.predict(again, NEW).mean, MEAN)


def test_a_date_is_one_level_in_any_unit():
    days = np.array(["2020-01-01", "2020-01-02"], "M8[s]")
    first, second = (fv.Data(pd.Categorical(d), Y[:2]).x for d in (days, days.astype("M8[ns]")))
    np.testing.assert_array_equal(first, second)


def test_a_code_never_changes_since_files_hold_it():
    assert fv.Data(["Ely"], [0.0]).x.item() == -3373930843.6440716


def test_plots_name_the_levels():
    params = PARAMS | {"lengthscale": 1.0}
    post = fv.condition(MODEL, params, fv.Data(X[["town"]], Y))
    ax = plot.curve(post, ["York", "Rye"], ax=Figure().subplots())
    names = [label.get_text() for label in ax.get_xticklabels()]
    dots, means = ax.lines
    assert [names[i] for i in dots.get_xdata()] == list(X.town)
    shown = [names[i] for i in means.get_xdata()]
    assert set(shown) == {"York", "Rye"}
    assert_close(means.get_ydata(), fv.predict(post, shown).mean)


def own(*arguments):
    return arguments[0][:, 0]


@pytest.mark.parametrize(
    "model, message",
    [
        (fv.Model(matern32 + kernels.periodic), "periodic needs numbers, but column 'town'"),
        (fv.Model(OnColumns(own, ["t", "gears"])), "own needs numbers, but column 'gears'"),
        (fv.Model(kernels.Coregional(3)), "output numbers .* column 'gears'"),
        (fv.Model(noise=fv.noise.PerOutput(3)), "output numbers .* column 'gears'"),
        *((fv.Model(**{r: own}), f"{r} .* column 'town'") for r in ("mean", "noise", "features")),
    ],
)
def test_a_piece_that_would_take_codes_for_numbers_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        fv.fit(model, DATA)


@pytest.mark.parametrize(
    "column, message",
    [
        (["1.5", "2e3", "n/a"], "'1.5' in column 'a'. Convert .* category"),
        (["2020-01-01", "2020-01-02 10:00", None], "'2020-01-01' in column 'a'. Convert"),
        ([1.5, "n/a", 2], "'n/a' among other values in column 'a'"),
        (["Ely", None, np.nan], r"NaN or infinite in row 1 \(and 1 more"),
        (pd.Categorical(["Ely", "Rye", None]), "NaN or infinite in row 2"),
    ],
)
def test_ambiguous_text_and_missing_levels_are_refused(column, message):
    with pytest.raises(ValueError, match=message):
        fv.Data({"a": column}, Y[:3])


def test_what_would_pass_for_an_unseen_level_is_refused(post):
    for new, message in [
        (NEW.assign(town=1), "numbers in column 'town'"),
        (NEW.assign(gears="4"), "such as '4' in column 'gears'"),
        (NEW.assign(t="noon"), "such as 'noon' in column 't'"),
        (NEW.assign(town=None), "NaN or infinite"),
    ]:
        with pytest.raises(ValueError, match=message):
            fv.predict(post, new)
    with pytest.raises(ValueError, match="equal in float32"):
        fv.Data(pd.Categorical([2**24, 2**24 + 1]), Y[:2], dtype=np.float32)


def test_values_and_the_classes_take_no_levels():
    with pytest.raises(ValueError, match=r"y must .* found the text"):
        fv.Data(X, X.town)
    with pytest.raises(ValueError, match="column 'gears' is a category"):
        GP(2, X[["t", "gears"]], Y, np.ones(3))


def test_an_extra_category_and_months_in_words_are_named():
    data = fv.Data({"a": [0.0, 1.0], "b": ["up", "down"]}, [1.0, 2.0])
    post = fv.condition(fv.Model(), fv.init_params(fv.Model(), data), data)
    with pytest.raises(ValueError, match=r"has the columns \['c'\]"):
        fv.predict(post, pd.DataFrame({"a": 0.0, "b": "up", "c": pd.Categorical(["north"])}))
    with pytest.raises(ValueError, match="Jan 1920"):
        fv.Data({"month": ["Jan 1920", "Feb 1920"]}, [1.0, 2.0])
