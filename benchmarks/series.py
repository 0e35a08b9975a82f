"""The state-space solver: gradients against tinygp and celerite2, two seasons, a million points.

All three libraries get sorted times as arguments of a compiled function, and the peers are told
that they are sorted.
"""

from functools import reduce
from operator import add

import numpy as np

from benchmarks.harness import arguments, digits, header, isolated, once, require_same, row, timed

KERNELS = {
    "one": ["matern32"],
    "three": ["matern32", "exponential", "oscillator"],
    "small": ["oscillator", "exponential", "exponential"],
}


def params_of(terms):
    """The noise's variance; and of each term the variance, the length or period, and a quality."""
    return np.array(0.1), np.array([[1.0, 2.0, 4.0], [0.5, 5.0, 4.0], [0.8, 3.0, 4.0]])[
        : len(terms)
    ]


def series(size):
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, size / 10, size))
    return x, np.sin(x) + 0.3 * rng.normal(size=size)


def fvgp_jax(terms):
    import fvgp_jax as fv

    kernel = fv.kernels.Sum(**{f"term{i}": getattr(fv.kernels, t) for i, t in enumerate(terms)})
    model = fv.Model(kernel, fv.means.zero, solver=fv.StateSpace())

    def likelihood(p, x, y):
        params = {
            name: {"variance": v, "lengthscale": length, "period": length, "quality": q}
            for name, (v, length, q) in zip(kernel.term_names(), p[1], strict=True)
        }
        return fv.log_likelihood(model, params | {"noise_variance": p[0]}, fv.Data(x, y))

    return likelihood


def summed(makers, terms, rows):
    return reduce(add, (makers[term](*own) for term, own in zip(terms, rows, strict=True)))


def tinygp(terms):
    from tinygp import GaussianProcess
    from tinygp.kernels import quasisep

    makers = {
        "matern32": lambda v, length, _: quasisep.Matern32(length, v**0.5),
        "exponential": lambda v, length, _: quasisep.Exp(length, v**0.5),
        "oscillator": lambda v, period, q: quasisep.SHO(2 * np.pi / period, q, v**0.5),
    }

    def likelihood(p, x, y):
        kernel = summed(makers, terms, p[1])
        return GaussianProcess(kernel, x, diag=p[0], assume_sorted=True).log_probability(y)

    return likelihood


def celerite2(terms):
    from celerite2.jax import GaussianProcess
    from celerite2.jax.terms import Matern32Term, RealTerm, UnderdampedSHOTerm

    makers = {
        "matern32": lambda v, length, _: Matern32Term(sigma=v**0.5, rho=length, eps=1e-3),
        "exponential": lambda v, length, _: RealTerm(a=v, c=1 / length),
        "oscillator": lambda v, period, q: UnderdampedSHOTerm(sigma=v**0.5, rho=period, Q=q),
    }

    def likelihood(p, x, y):
        process = GaussianProcess(summed(makers, terms, p[1]))
        process.compute(x, diag=p[0], check_sorted=False)
        return process.log_likelihood(y)

    return likelihood


def gradient(library, terms, size):
    import jax

    call = jax.jit(jax.value_and_grad(library(terms)))
    given = jax.device_put((params_of(terms), *series(size)))
    return timed(lambda: tuple(jax.tree.leaves(jax.device_get(call(*given)))), seconds=0.5)


def compared(peer, ours, name):
    """celerite2 0.3.3's gradient disagrees with its own differences for states of five or more."""
    require_same(peer["result"][0], ours["result"][0], name)
    cell = f"{digits(1e3 * peer['later'])} ({peer['later'] / ours['later']:.1f}x)"
    try:
        require_same(peer["result"], ours["result"], name)
    except AssertionError:
        return f"{cell}, another gradient"
    return cell


def two_seasons(size=20_000, ahead=168):
    """Hourly values with a drift, a day and a week, neither of them a sine."""
    rng, x = np.random.default_rng(0), np.arange(size + ahead, dtype=float)
    waves = zip(rng.normal(size=30) / 400, rng.uniform(0, 7, 30), strict=True)
    y = sum(np.cos(x * speed + phase) for speed, phase in waves) / 15**0.5
    y += np.exp(np.sin(2 * np.pi * x / 24)) + np.tanh(3 * np.sin(2 * np.pi * x / 168) + 1.5)
    y += 0.3 * rng.normal(size=len(x))
    return x[:size], y[:size], x[size:], y[size:]


def seasons(subset=4000):
    import fvgp_jax as fv

    k, (x, y, x_new, y_new) = fv.kernels, two_seasons()
    kernel = k.Sum(trend=k.matern32, day=k.periodic, week=k.periodic)
    model, data = fv.Model(kernel, solver=fv.StateSpace()), fv.Data(x, y)
    fit, found = once(lambda: fv.fit(model, data, params={"day.period": 24, "week.period": 168}))
    condition, post = once(lambda: fv.condition(model, found, data))
    forecast, mean = once(lambda: np.asarray(fv.predict(post, x_new).mean))
    terms, _ = once(lambda: [fv.predict_term(post, x_new, name) for name in kernel.term_names()])

    last = fv.Data(x[-subset:], y[-subset:])
    ours, exact = (
        np.asarray(fv.predict(fv.condition(m, found.params, last), x_new).mean)
        for m in (model, fv.Model(kernel))
    )
    times = fit, condition + forecast, terms, fit + condition + forecast + terms
    errors = [np.sqrt(np.mean((each - y_new) ** 2)) for each in (mean, exact)]
    return {"times": times, "errors": errors, "apart": np.abs(ours - exact).max()}


def million():
    import fvgp_jax as fv

    x, y = np.random.default_rng(0).permutation(series(10**6), axis=1)
    model, data = fv.Model(), fv.Data(x, y)
    fit, found = once(lambda: fv.fit(model, data))
    condition, post = once(lambda: fv.condition(model, found, data))
    return {"times": (fit, condition, once(lambda: np.asarray(fv.predict(post, x + 0.01)))[0])}


def main():
    args = arguments(
        __doc__,
        parts=["gradient", "seasons", "million"],
        sizes=[1000, 100_000, 1_000_000],
        kernels=list(KERNELS),
        peers=["tinygp", "celerite2"],
    )
    if "gradient" in args.parts:
        header("kernel", "N", "first, s", "later, ms", *(f"{peer}, ms" for peer in args.peers))
        for terms, size in ((KERNELS[name], size) for name in args.kernels for size in args.sizes):
            ours = isolated(gradient, fvgp_jax, terms, size)
            peers = {name: isolated(gradient, globals()[name], terms, size) for name in args.peers}
            times = digits(ours["first"]), digits(1e3 * ours["later"])
            cells = (compared(peer, ours, name) for name, peer in peers.items())
            row(" + ".join(terms), f"{size:,}", *times, *cells)
    if "seasons" in args.parts:
        result = isolated(seasons)
        header(
            "fit, s", "forecast", "terms", "all", "RMSE", "exact, on 4,000", "largest difference"
        )
        row(*map(digits, (*result["times"], *result["errors"])), f"{result['apart']:.0e}")
    if "million" in args.parts:
        result = isolated(million)
        header("fit, s", "condition", "predict as many", "peak GB")
        row(*map(digits, (*result["times"], result["peak_gb"])))


if __name__ == "__main__":
    main()
