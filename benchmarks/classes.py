"""The `GP` class and MCMC against fvGP 4.10: training, sampling, and an add-a-point loop."""

import os
from unittest import mock

import numpy as np

from benchmarks.harness import arguments, at_its_best, digits, header, isolated, once, row

_KEPT = str(2**30)  # bytes
BOX = np.array([[0.01, 100]] + [[0.01, 10]] * 3)


def problem(size):
    rng = np.random.default_rng(size)
    x = rng.uniform(size=(size, 3))
    return x, np.sin(7 * x).sum(axis=1) + 0.1 * rng.normal(size=size)


def numpy_kernel(x1, x2, h):
    from scipy.spatial.distance import cdist

    r = 3**0.5 * cdist(x1 / h[1:4], x2 / h[1:4])
    return h[0] * (1 + r) * np.exp(-r)


def build(ours, x, y, kernel=None):
    noise = np.full(len(y), 0.01)
    if ours:
        from fvgp_jax.gp import GP

        return GP(3, x, y, np.ones(4), noise, gp_kernel_function=kernel)
    from fvgp import GP

    return GP(x, y, np.ones(4), noise_variances=noise, kernel_function=kernel)


def load_library(ours):
    __import__("fvgp_jax.gp" if ours else "fvgp")


def train(ours, size, method):
    load_library(ours)

    def call():
        gp = build(ours, *problem(size))
        gp.train(BOX, method=method, max_iter=120)
        return gp

    first, gp = once(call)
    later = once(call)[0] if ours else first
    return {"first": first, "later": later, "likelihood": gp.log_likelihood(gp.hyperparameters)}


def experiment(ours, kernel):
    load_library(ours)
    (x, y), grid = problem(310), problem(1000)[0]

    def call():
        gp = build(ours, x[:10], y[:10], kernel)
        for n in range(10, 310):
            gp.update_gp_data(x[n : n + 1], y[n : n + 1], np.full(1, 0.01), append=True)
            variance = gp.posterior_covariance(grid, variance_only=True)["v(x)"]
        return variance

    seconds, variance = once(call)
    return {"later": seconds, "variance": variance}


# Variance, three length scales, noise and mean, with a flat prior in this box.
SIX = np.array([[0.1, 30], [0.1, 3], [0.1, 3], [0.1, 3], [1e-3, 0.1], [-5, 5]])
START = np.array([2, 0.7, 0.7, 0.7, 0.01, 0])


def our_chains(seed):
    import jax

    import fvgp_jax as fv

    def kernel(x1, x2, h):
        return fv.kernels.matern32(x1, x2, {"variance": h[0], "lengthscale": h[1:4]})

    model = fv.Model(kernel, lambda x, h: h[5], lambda x, h: h[4])
    options = {"params": START, "bounds": SIX, "log_prior": lambda h: 0 * h.sum(), "chains": 2}

    def call():
        data = fv.Data(*problem(300))
        return np.asarray(fv.sample_params(jax.random.key(seed), model, data, **options).params)

    first, draws = once(call)
    return {"first": first, "later": once(call)[0], "draws": draws}


def their_chain(seed):
    from fvgp import GP

    np.random.seed(seed)  # noqa: NPY002
    gp = GP(
        *problem(300),
        START,
        prior_mean_function=lambda x, h: np.full(len(x), h[5]),
        noise_function=lambda x, h: np.full(len(x), h[4]),
    )
    seconds, _ = once(lambda: gp.train(SIX, method="mcmc", max_iter=8000))
    draws = np.asarray(gp.mcmc_info["x"])
    return {"later": seconds, "draws": draws[None, len(draws) // 4 :]}


def least_effective_size(draws):
    from blackjax.diagnostics import effective_sample_size

    return float(effective_sample_size(draws).min())


def compare_chains(seed):
    """Effective samples per second: ours, first and later, and fvGP's; and how the means differ."""
    ours = isolated(our_chains, seed)
    # fvGP is 1.6 times as fast if glibc keeps the memory of its matrices between steps.
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_=_KEPT, MALLOC_TRIM_THRESHOLD_=_KEPT):
        peer = isolated(their_chain, seed, threads=1)
    size, their_size = (least_effective_size(result["draws"]) for result in (ours, peer))
    apart = ours["draws"].mean(axis=(0, 1)) - peer["draws"].mean(axis=(0, 1))
    worst = np.abs(apart / ours["draws"].std(axis=(0, 1))).max()
    return size / ours["first"], size / ours["later"], their_size / peer["later"], worst


def main():
    args = arguments(__doc__, sizes=[200, 1000], parts=["train", "loop", "mcmc"], seeds=[0, 1, 2])
    if "train" in args.parts:
        header("method", "N", "first, s", "later, s", "fvGP, s", "speed-up", "ours less its log p")
        for size in args.sizes:
            for method in ("local", "global"):
                ours, peer = (
                    isolated(train, True, size, method),
                    at_its_best(train, False, size, method),
                )
                times = map(digits, (ours["first"], ours["later"], peer["later"]))
                gains = " / ".join(
                    f"{peer['later'] / ours[call]:.1f}x" for call in ("first", "later")
                )
                row(method, size, *times, gains, f"{ours['likelihood'] - peer['likelihood']:+.4f}")
    if "loop" in args.parts:
        header("300 updates, kernel", "fvgp_jax, s", "fvGP, s")
        for name, kernel in (("default", None), ("NumPy", numpy_kernel)):
            ours, peer = isolated(experiment, True, kernel), at_its_best(experiment, False, kernel)
            np.testing.assert_allclose(ours["variance"], peer["variance"], rtol=1e-5)
            row(name, digits(ours["later"]), digits(peer["later"]))
    if "mcmc" in args.parts:
        header("effective samples per second", "first", "later", "fvGP", "means apart, in sd")
        results = [compare_chains(seed) for seed in args.seeds]
        for seed, result in zip(args.seeds, results, strict=True):
            row(f"six parameters, N = 300, seed {seed}", *map(digits, result))
        row("mean", *map(digits, np.mean(results, axis=0)))


if __name__ == "__main__":
    main()
