"""`StateSpace` against the exact solver, and against algebra in extended precision."""

import jax
import numpy as np
import numpyro
import pytest
from oracles import assert_close, flat
from scipy.special import ive

import fvgp_jax as fv
from fvgp_jax import kernels as k
from fvgp_jax.inference.problem import check_problem
from fvgp_jax.numpyro import GaussianProcess
from fvgp_jax.solvers import lanes, state_space

SOLVER, REST = fv.StateSpace(), {"mean": 0.3, "noise_variance": 0.04}
SLOW, ROUGH = {"variance": 1.3, "lengthscale": 4.0}, {"variance": 0.2, "lengthscale": 0.7}
SWING = {"variance": 0.6, "period": 2.5, "quality": 6.0}
CYCLE = {"variance": 0.8, "period": 3.1, "lengthscale": 0.9}
SUM = k.Sum(rough=k.exponential, slow=k.matern52, swing=k.Product(a=k.matern32, b=k.oscillator))
OF_SUM = {"rough": ROUGH, "slow": SLOW, "swing": {"a": ROUGH, "b": SWING}}
SEASONAL, OF_SEASONAL = k.Sum(a=k.matern32, b=k.periodic), {"a": SLOW, "b": CYCLE}


def series(size=90, seed=0):
    """Unsorted and uneven, with repeated times, a gap, masks and known noise."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 20, size)
    x[x > 12] += 6
    x[5:9] = x[4]
    valid = rng.uniform(size=size) > 0.1
    y = np.where(valid, np.sin(x) + 0.2 * rng.normal(size=size), np.nan)
    return fv.Data(x, y, noise_variance=rng.uniform(0, 0.02, size), valid=valid)


DATA = series()
NEW = np.r_[40, -3, 15, 15, np.asarray(DATA.x)[:5, 0], np.linspace(26, 0, 7)]


@pytest.fixture
def in_lanes(monkeypatch):
    """Short series are then cut as long ones are, into several groups of lanes."""
    monkeypatch.setattr(lanes, "_layout", lambda size, _: (2, 8, -(-size // 16)))


def both(answers, *pieces, solver=SOLVER, **named):
    return [answers(fv.Model(*pieces, solver=s, **named)) for s in (solver, fv.Exact())]


def assert_alike(pair, tolerance=1e-8):
    for got, expected in zip(*pair, strict=True):
        assert_close(flat(got), flat(expected), tolerance)


def likelihood_and_gradient(model, params, data=DATA):
    return jax.jit(jax.value_and_grad(lambda p, d: fv.log_likelihood(model, p, d)))(params, data)


@pytest.mark.parametrize(
    ("kernel", "params", "harmonics", "tolerance"),
    [
        (SUM, OF_SUM, 32, 1e-10),
        (SEASONAL, OF_SEASONAL, 14, 1e-9),
        (k.periodic, CYCLE, 14, 1e-9),
        (k.Product(a=k.exponential, b=k.periodic), {"a": SLOW, "b": CYCLE}, 14, 1e-9),
    ],
    ids=["sum", "season", "only a season", "changing season"],
)
def test_it_agrees_with_the_exact_solver(kernel, params, harmonics, tolerance, in_lanes):
    def answers(model):
        prediction = fv.predict(fv.condition(model, REST | params, DATA), NEW)
        return *likelihood_and_gradient(model, REST | params), *prediction

    assert_alike(both(answers, kernel, solver=fv.StateSpace(harmonics)), tolerance)


@pytest.mark.parametrize(
    ("kernel", "params", "error"),
    [
        (k.periodic, CYCLE | {"lengthscale": 5.2 / 32}, 1e-6),
        (k.quasi_periodic, CYCLE | {"decay": 2.0}, 3e-7),
    ],
)
def test_periodic_kernels_have_the_stated_accuracy(kernel, params, error):
    x = np.linspace(0, 12, 400)[:, None]
    form = state_space.Form.of(kernel.state_space((0,)), 32, params, x)

    def column(form):
        after, before = form.after(x[:, 0], 0.0), form.before(x[:1, 0], 0.0)
        return after @ (before + form.static[None] * after[:1]).T

    assert_close(jax.jit(column)(form), kernel(x, x[:1], params), error)


def test_the_gradient_of_a_drifting_cycle():
    params = REST | CYCLE | {"decay": 4.0, "lengthscale": 1.5}
    pair = both(
        lambda m: likelihood_and_gradient(m, params), k.quasi_periodic, solver=fv.StateSpace(8)
    )
    assert_alike(pair, 1e-5)


def test_too_few_harmonics_give_a_warning_and_count_as_noise():
    model, params = (
        fv.Model(k.periodic, solver=fv.StateSpace(2)),
        CYCLE | REST | {"lengthscale": 0.5},
    )
    with pytest.warns(UserWarning, match=r"than 2 harmonics.*StateSpace\(harmonics=4\)"):
        post = fv.condition(model, params, DATA)
    assert (fv.predict(post, NEW).variance > 0.8 * 2 * ive(np.arange(3, 40), 4).sum()).all()


def extended_precision(x, y, new, lengthscale, noise):
    """Matérn-5/2 by Gaussian elimination in long doubles: the likelihood, means and variances."""
    points = np.r_[x, new].astype(np.longdouble)
    r, size = np.sqrt(np.longdouble(5)) * abs(points[:, None] - points) / lengthscale, len(x)
    matrix, values = (1 + r + r**2 / 3) * np.exp(-r), np.r_[y, 0 * new].astype(np.longdouble)
    matrix[np.diag_indices(size)] += noise + 1e-22 / (noise + 1e-11)  # with the noise's floor
    total = 0
    for i in range(size):
        total -= (np.log(2 * np.pi * matrix[i, i]) + values[i] ** 2 / matrix[i, i]) / 2
        gain = matrix[i] / matrix[i, i]
        values, matrix = values - gain * values[i], matrix - gain[:, None] * matrix[i]
    return total, -values[size:], matrix.diagonal()[size:]


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="needs long doubles")
@pytest.mark.parametrize("noise", [1e-4, 1e-8])
def test_tiny_noise_and_close_points(noise, in_lanes):
    rng = np.random.default_rng(1)
    x = (rng.uniform(0, 20, (15, 1)) + np.array([[0, 0, 1e-12, 1e-8, 1e-5, 1e-3]])).ravel()
    y, new = np.sin(x) + noise**0.5 * rng.normal(size=90), np.r_[x[:6], NEW[:10]]
    model, data = fv.Model(k.matern52, solver=SOLVER), fv.Data(x, y)
    params = {"variance": 1.0, "lengthscale": 2.0, "mean": 0.0, "noise_variance": noise}

    def slope(at):
        step = np.longdouble(2e-3)
        ends = [at(np.exp(i * step))[0] for i in (1, -1, 2, -2)]
        return (8 * (ends[0] - ends[1]) - ends[2] + ends[3]) / (12 * step)

    value, gradient = likelihood_and_gradient(model, params, data)
    expected, mean, variance = extended_precision(x, y, new, 2.0, noise)
    slopes = (
        slope(lambda by: extended_precision(x, y, new, 2.0 * by, noise)),
        slope(lambda by: extended_precision(x, y, new, 2.0, noise * by)),
    )
    assert_close(value, float(expected))
    assert_close(
        np.r_[2 * gradient["lengthscale"], noise * gradient["noise_variance"]], np.float64(slopes)
    )
    got = fv.predict(fv.condition(model, params, data), new)
    assert_close(got.mean, np.float64(mean))
    assert_close(got.variance, np.float64(variance))


def as_fitted(params):
    """What `condition` reads of a fit: every parameter is uncertain, and has a firm prior."""
    spread = np.split(
        0.1 * np.eye(len(flat(params))),
        np.cumsum([np.size(a) for a in jax.tree.leaves(params)])[:-1],
        axis=1,
    )
    return fv.Fit(*[None] * len(fv.Fit._fields))._replace(params=params, prior_spread=spread)


def test_all_that_a_fitted_posterior_answers():
    def answers(model):
        post = fv.condition(model, as_fitted(OF_SEASONAL | REST), DATA)
        return (
            post.log_likelihood,
            *fv.predict_term(post, NEW, "b"),
            np.array(fv.leave_one_out(post))[:, DATA.valid],
            fv.covariance(post, NEW),
        )

    assert_alike(both(answers, SEASONAL, solver=fv.StateSpace(14)))


def test_features_a_mean_and_slopes_in_the_inputs():
    def warp(x, params):
        return x[:, 1] + params["bend"] * jax.numpy.sin(x[:, 1])  # it turns back, so order changes

    x, new = (np.c_[np.cos(3 * a), a] for a in (np.asarray(DATA.x)[:, 0], NEW[:4]))
    data, pieces = DATA.unchecked(x=x), (k.matern32, fv.means.linear)
    line = {"slope": np.array([0.2, -0.1]), "origin": np.zeros(2)}
    found = as_fitted(SLOW | REST | line | {"bend": 1.5})

    def answers(model):
        post = fv.condition(model, found, data)
        slopes = jax.jit(jax.grad(lambda at: sum(fv.predict(post, at)).sum()))(new)
        draw = fv.sample_function(jax.random.key(0), post, frequencies=8)(new)
        return *likelihood_and_gradient(model, found.params, data), slopes, draw

    pair = both(answers, *pieces, features=warp)
    assert_alike(pair)


def test_batches_and_second_derivatives():
    batch, params = fv.stack([series(40, seed) for seed in range(2)]), ROUGH | REST

    def answers(model):
        def one(data):
            curvature = jax.hessian(lambda p: fv.log_likelihood(model, p, data))(params)
            slopes = jax.grad(lambda p: fv.predict(fv.condition(model, p, data), NEW).std.sum())
            return curvature, slopes(params)

        return jax.jit(jax.vmap(one))(batch)

    assert_alike(both(answers))


def test_a_single_point():
    def likelihood(y):
        return fv.log_likelihood(fv.Model(solver=SOLVER), ROUGH | REST, fv.Data(np.ones(1), y))

    assert_close(jax.jit(jax.grad(likelihood))(np.ones(1)), -(np.ones(1) - 0.3) / 0.24)


def test_numpyro_draws_have_the_covariance():
    x, model, params = np.asarray(DATA.x)[:40], fv.Model(solver=SOLVER), ROUGH | REST
    latent = numpyro.handlers.substitute

    def values(white):
        return latent(fv.numpyro.latent_gp, {"f_white": white})("f", model, params, x)

    root, matrix = jax.jit(jax.vmap(values))(np.eye(40)) - 0.3, k.matern32(x, x, params)
    assert_close(root.T @ root, matrix + 0.04 * np.eye(40))
    densities = both(lambda m: GaussianProcess(m, params, x).log_prob(root[:2]))
    assert_close(*densities)


def test_the_default_is_chosen_by_size_and_kernel():
    def chosen(size, kernel=k.matern32, columns=1, **named):
        data = fv.Data(np.ones((size, columns)), np.ones(size))
        return check_problem(fv.Model(kernel, **named), data).solver

    assert chosen(1501) == chosen(1501, SUM) == chosen(1501, k.OnColumns(SUM, 1), 3) == SOLVER
    assert chosen(1501, solver=fv.Exact()) == fv.Exact()
    for kernel in (k.periodic, k.matern32 + k.squared_exponential, lambda *a: k.matern32(*a)):
        assert chosen(1501, kernel) is None
    assert chosen(1500) is chosen(1501, columns=2) is chosen(1501, features=lambda x, p: x) is None


def test_a_long_series_needs_no_setting(tmp_path):
    """40,000 points are more than the exact solver takes, and have an offset like a timestamp."""
    rng, model = np.random.default_rng(0), fv.Model()
    x = rng.permutation(40_000) + 1.7e9
    y = np.sin(x / 30) + 0.1 * rng.normal(size=len(x))
    data, new = fv.Data(x, y), 1.7e9 + np.arange(5.5, 200, 20)
    found = fv.fit(model, data)
    assert found.converged and abs(found.params["noise_variance"] / 0.01 - 1) < 0.1
    assert_close(
        jax.jit(fv.log_likelihood, static_argnums=0)(model, found.params, data),
        found.log_likelihood,
    )

    is_near = x < 1.7e9 + 1000  # the rest is too far away to matter
    near = fv.condition(model, found.params, fv.Data(x[is_near], y[is_near]))
    fv.save(tmp_path / "post.npz", fv.append(near, fv.Data(x[~is_near], y[~is_near])))
    assert_alike([fv.predict(post, new) for post in (fv.load(tmp_path / "post.npz"), near)])


def test_a_mixture_takes_it():
    rng = np.random.default_rng(0)
    x = rng.permutation(np.linspace(0, 6, 24).repeat(20))
    stations = fv.Stations.from_samples(x, np.sin(x) + 0.3 * rng.normal(size=480))

    def answers(model):
        mixture = fv.predict_mixture(fv.fit_mixture(stations, 1, model=model, rounds=4), NEW / 5)
        return mixture.mean, mixture.variance

    assert_alike(both(answers), 1e-7)


def test_single_precision():
    data = jax.tree.map(lambda a: a.astype(np.float32) if a.dtype == float else a, DATA)
    model = fv.Model(solver=SOLVER)
    got, expected = (
        (
            *likelihood_and_gradient(model, ROUGH | REST, d),
            *fv.predict(fv.condition(model, ROUGH | REST, d), NEW),
        )
        for d in (data, DATA)
    )
    assert got[0].dtype == got[2].dtype == np.float32
    assert_alike((got, expected), 1e-3)


@pytest.mark.parametrize(
    ("kernel", "columns", "message"),
    [
        (k.matern32 + k.squared_exponential, 1, "squared_exponential has no .* Exact.* Vecchia"),
        (k.matern32, 2, "sees 2 columns.* Exact"),
        (k.OnColumns(k.matern32, 0) * k.OnColumns(k.matern32, 1), 2, "not all the same one"),
        (k.periodic * k.periodic * k.matern32, 1, "state of 8,450 numbers.* fewer harmonics"),
    ],
)
def test_refusals(kernel, columns, message):
    data = fv.Data(np.arange(3000.0 * columns).reshape(-1, columns), np.arange(3000.0))
    with pytest.raises(ValueError, match=message):
        fv.fit(fv.Model(kernel, solver=SOLVER), data)
    with pytest.raises(ValueError, match="harmonics"):
        fv.StateSpace(0)
