"""The Vecchia solver: satellite temperatures against GPBoost, accuracy, and a million points.

Times run from arrays to predictions, with compilation and the neighbour search.
"""

import numpy as np
from scipy.stats import norm

from benchmarks.harness import arguments, digits, header, isolated, load, once, row


def problem(kind, x, neighbors):
    """A model, and start values."""
    import fvgp_jax as fv

    k, solver = fv.kernels, fv.Vecchia(neighbors) if neighbors else None
    if kind == "exponential":  # one length scale, as in GPBoost
        return fv.Model(k.exponential, solver=solver), {"lengthscale": x.std(0).mean() / 5}
    kernel = {
        "default": k.matern32,
        "anisotropic": k.Anisotropic(k.exponential),
        "two terms": k.Sum(wide=k.Anisotropic(k.exponential), fine=k.Anisotropic(k.matern32)),
    }[kind]
    return fv.Model(kernel, solver=solver), None


def fvgp_jax(x, y, x_test, kind, neighbors):
    import fvgp_jax as fv

    model, params = problem(kind, x, neighbors)

    def call():
        data = fv.Data(x, y)
        found = fv.fit(model, data, params=params, tolerance=1e-2)
        post = fv.condition(model, found, data)
        return np.array(fv.predict(post, x_test, with_noise=True)), float(found.log_likelihood)

    seconds, (prediction, likelihood) = once(call)
    return {"later": seconds, "prediction": prediction, "likelihood": likelihood}


def draws(x, y, x_test, count):
    """The time of the draws alone, and their moments. The memory is that of the fit too."""
    import jax

    import fvgp_jax as fv

    (model, params), data = problem("exponential", x, 20), fv.Data(x, y)
    found = fv.fit(model, data, params=params, tolerance=1e-2)
    post = fv.condition(model, found, data)
    seconds, maps = once(lambda: np.asarray(fv.sample(jax.random.key(0), post, x_test, count)))
    moments = maps.mean(axis=0), maps.var(axis=0, ddof=1) + float(found.params["noise_variance"])
    return {"later": seconds, "prediction": moments, "likelihood": float(found.log_likelihood)}


def gpboost(x, y, x_test):
    import gpboost

    def call():
        model = gpboost.GPModel(
            gp_coords=x, cov_function="exponential", gp_approx="vecchia", num_neighbors=20
        )
        model.fit(y=y, X=np.ones((len(y), 1)))
        got = model.predict(
            gp_coords_pred=x_test, X_pred=np.ones((len(x_test), 1)), predict_var=True
        )
        return np.array([got["mu"], got["var"]]), -model.get_current_neg_log_likelihood()

    seconds, (prediction, likelihood) = once(call)
    return {"later": seconds, "prediction": prediction, "likelihood": likelihood}


def report(name, result, y):
    mean, variance = result["prediction"]
    z = (y - mean) / variance**0.5
    crps = variance**0.5 * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5)
    scores = np.sqrt(np.mean((y - mean) ** 2)), crps.mean(), np.mean(np.abs(z) < 1.96)
    costs = digits(result["later"]), digits(result["peak_gb"])
    row(name, *costs, f"{result['likelihood']:,.0f}", *(f"{score:.3f}" for score in scores))


def main():
    parts = ["satellite", "gpboost", "shuffles", "draws", "models", "power_plant", "million"]
    args = arguments(__doc__, data=True, parts=parts)
    columns = "seconds", "peak GB", "log p", "RMSE", "CRPS", "95% coverage"
    (x, y), (x_test, y_test) = (
        load(args.data, "regression", f"heaton_{s}") for s in ("train", "test")
    )
    header("satellite, N = 105,569", *columns)
    if "satellite" in args.parts:
        report("exponential", isolated(fvgp_jax, x, y, x_test, "exponential", 20), y_test)
    if "gpboost" in args.parts:
        report("GPBoost, the same", isolated(gpboost, x, y, x_test), y_test)
    for seed in range(5 * ("shuffles" in args.parts)):
        order = np.random.default_rng(seed).permutation(len(y))
        result = isolated(fvgp_jax, x[order], y[order], x_test, "exponential", 20)
        report(f"shuffle {seed}", result, y_test)
    if "draws" in args.parts:
        report("100 joint draws", isolated(draws, x, y, x_test, 100), y_test)
    if "models" in args.parts:
        for kind in ("anisotropic", "two terms"):
            report(kind, isolated(fvgp_jax, x, y, x_test, kind, 20), y_test)
    if "power_plant" in args.parts:
        x, y = load(args.data, "regression", "power_plant")
        test, train = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) // 10])
        header("power_plant, N = 8,612", *columns)
        for neighbors in (10, 20, 40, None):
            result = isolated(fvgp_jax, x[train], y[train], x[test], "default", neighbors)
            report(f"{neighbors} neighbours" if neighbors else "exact", result, y[test])
    if "million" in args.parts:
        header("synthetic, 2-D, predicting N / 10", *columns)
        for size in (10**5, 10**6):
            rng = np.random.default_rng(0)
            x = rng.uniform(size=(size + size // 10, 2))
            waves = zip(rng.standard_t(3, (40, 2)) * 40, rng.uniform(0, 7, 40), strict=True)
            y = sum(np.cos(x @ w + phase) for w, phase in waves) / 20**0.5 + 0.1 * rng.normal(
                size=len(x)
            )
            report(
                f"{size:,}",
                isolated(fvgp_jax, x[:size], y[:size], x[size:], "default", 20),
                y[size:],
            )


if __name__ == "__main__":
    main()
