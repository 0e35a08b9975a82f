"""`fit_mixture` with no settings against other models of distributions, over three splits.

Peers that have a setting get the one that is best on the held-out stations.
"""

import numpy as np
from scipy.stats import gaussian_kde, norm

from benchmarks.harness import arguments, digits, header, isolated, once, row
from benchmarks.network import network_mixture
from benchmarks.stations import SETS, fvgp, split


def long_table(data):
    """Standardised inputs and values, (T, D) and (T, P), and the held-out inputs."""
    x, y = np.repeat(data.x, list(map(len, data.samples)), axis=0), np.concatenate(data.samples)
    y = y.reshape(len(y), -1)
    return (x - x.mean(0)) / x.std(0), y, (data.x_test - x.mean(0)) / x.std(0)


def density_network(data, components, step):
    import fvgp_jax as fv

    x, y, x_test = long_table(data)
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.resize(np.arange(len(y)), 200_000))  # one shape, one compilation
    y = y[rows] + step * rng.uniform(-0.5, 0.5, y[rows].shape)
    parts = network_mixture(x[rows], y, np.resize(x_test, (64, 2)), components)
    dist = fv.VectorMixture(*(part[: len(x_test)] for part in parts))
    return dist if y.shape[1] > 1 else dist.marginal(0)


def crps_of_samples(draws, y):
    draws = np.sort(draws)
    below, sums, n = np.searchsorted(draws, y), np.r_[0, np.cumsum(draws)], len(draws)
    distance = (y * (2 * below - n) + sums[-1] - 2 * sums[below]) / n
    return distance - (2 * np.arange(n) - n + 1) @ draws / n**2


def forest_crps(data, leaf):
    from quantile_forest import RandomForestQuantileRegressor

    x, y, x_test = long_table(data)
    forest = RandomForestQuantileRegressor(
        30, min_samples_leaf=leaf, max_features=1, max_samples_leaf=None, random_state=0, n_jobs=-1
    )
    quantiles = forest.fit(x, y[:, 0]).predict(x_test, list((np.arange(200) + 0.5) / 200))
    return data.mean_over_stations(lambda i, y: crps_of_samples(quantiles[i], y))


def nearest_stations(data, count, jittered):
    """Log loss, on plain and jittered values, and CRPS of the pooled nearest stations."""
    scale = data.x.std(axis=0)
    order = np.linalg.norm((data.x_test[:, None] - data.x) / scale, axis=2).argsort(axis=1)
    pools = [np.concatenate([data.samples[j] for j in nearest[:count]]) for nearest in order]
    wide = norm(np.concatenate(data.samples).mean(), 3 * np.concatenate(data.samples).std())
    kdes = [gaussian_kde(pool, 0.5 * len(pool) ** -0.2) for pool in pools]

    def log_loss(data):
        return -data.mean_over_stations(
            lambda i, y: np.log(0.998 * kdes[i](y) + 0.002 * wide.pdf(y))
        )

    crps = data.mean_over_stations(lambda i, y: crps_of_samples(pools[i], y))
    return log_loss(data), log_loss(jittered), crps


def mixture_scores(dist, data, jittered):
    """Log loss on plain and on jittered values, and CRPS."""
    return (
        -data.mean_score(dist.log_prob),
        -jittered.mean_score(dist.log_prob),
        data.mean_score(dist.crps),
    )


def ours(data):
    import fvgp_jax as fv

    return fv.predict_mixture(
        fv.fit_mixture(fv.Stations.from_groups(data.x, data.samples)), data.x_test
    )


def first_fit(data):
    import fvgp_jax  # noqa: F401

    return {"later": once(lambda: ours(data))[0]}


def one_split(folder, name, seed, with_fvgp):
    import fvgp_jax as fv

    data, rng = split(folder, name, seed), np.random.default_rng(seed)
    step = np.diff(np.unique(np.concatenate(data.samples))).min()
    shaken = [y + step * rng.uniform(-0.5, 0.5, len(y)) for y in data.test_samples]
    jittered, dist = data._replace(test_samples=shaken), ours(data)
    scores = {("fit_mixture", 0): mixture_scores(dist, data, jittered)}
    for k in (3, 5, 10):
        scores["density network", k] = mixture_scores(
            density_network(data, k, step), data, jittered
        )
    for count in (2, 4, 8):
        scores["nearest stations", count] = nearest_stations(data, count, jittered)
    for stations_per_leaf in (0.1, 1, 3):
        leaf = int(stations_per_leaf * np.mean(list(map(len, data.samples)))) + 1
        scores["quantile forest", stations_per_leaf] = np.nan, np.nan, forest_crps(data, leaf)
    for start in ("default", "fitted")[: 2 * with_fvgp]:
        mixture = isolated(fvgp, data, start == "fitted", threads=1)["mixture"]
        scores["fvGP", start] = mixture_scores(fv.Mixture(*mixture), data, jittered)
    below = [np.asarray(dist[i].cdf(np.resize(y, 512)))[: len(y)] for i, y in enumerate(shaken)]
    coverage = [
        np.mean([np.mean(np.abs(p - 0.5) < level / 2) for p in below]) for level in (0.5, 0.9)
    ]
    return scores, coverage


def off_the_grid(winds, rng):
    """Winds are reported in whole knots and tens of degrees; spread them over those steps."""
    speed = np.hypot(*winds.T) + 0.5144 * rng.uniform(-0.5, 0.5, len(winds))
    angle = np.arctan2(*winds.T) + np.radians(rng.uniform(-5, 5, len(winds)))
    return speed[:, None] * np.column_stack([np.sin(angle), np.cos(angle)])


def vectors(folder, seed, jittered):
    data, rng = split(folder, "jfk_wind_uv", seed), np.random.default_rng(seed)
    if jittered:
        train, test = ([off_the_grid(y, rng) for y in part] for part in data[1::2])
        data = data._replace(samples=train, test_samples=test)
    parts = [ours(data._replace(samples=[y[:, p] for y in data.samples])) for p in (0, 1)]
    dists = [ours(data), *(density_network(data, k, 0) for k in (3, 5, 10))]

    def loss(dist, columns=slice(None)):
        return -data.mean_over_stations(
            lambda i, y: dist[i].log_prob(np.resize(y, (128, 2))[:, columns])[: len(y)]
        )

    return [*map(loss, dists), loss(parts[0], 0) + loss(parts[1], 1)]


def main():
    import jax

    jax.config.update("jax_enable_x64", True)
    args = arguments(
        __doc__, data=True, sets=[*SETS, "jfk_wind_uv"], seeds=[0, 1, 2], peers=["fvgp"]
    )
    header("set", "model", "log loss", "jittered", "CRPS", "50% and 90% coverage")
    for name in (name for name in args.sets if name in SETS):
        splits = [one_split(args.data, name, seed, "fvgp" in args.peers) for seed in args.seeds]
        means = {
            key: np.mean([scores[key] for scores, _ in splits], axis=0) for key in splits[0][0]
        }
        coverage = " and ".join(f"{c:.1%}" for c in np.mean([c for _, c in splits], axis=0))
        for model in dict.fromkeys(model for model, _ in means):
            plain, jittered, crps = np.min(
                [v for key, v in means.items() if key[0] == model], axis=0
            )
            row(
                name,
                model,
                f"{plain:.3f}",
                f"{jittered:.3f}",
                f"{crps:.4g}",
                coverage * (model == "fit_mixture"),
            )
    if "jfk_wind_uv" in args.sets:
        header("jfk_wind_uv, log loss", "fit_mixture", "density network", "independent coordinates")
        for jittered, name in enumerate(("as reported", "jittered")):
            losses = np.mean([vectors(args.data, seed, jittered) for seed in args.seeds], axis=0)
            row(name, *(f"{loss:.3f}" for loss in (losses[0], losses[1:4].min(), losses[4])))
    seconds = isolated(first_fit, split(args.data, "i94_traffic"))["later"]
    print(f"\nA first fit of i94_traffic: {digits(seconds)} s")


if __name__ == "__main__":
    main()
