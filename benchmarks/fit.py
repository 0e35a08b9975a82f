"""Maximum likelihood on raw data, in a new process, against scikit-learn on standardised data.

The model is Matérn-3/2 with one length scale per dimension, a constant mean and learned noise.
"""

import numpy as np

from benchmarks.harness import arguments, at_its_best, digits, header, isolated, load, once, row


def fvgp_jax(x, y):
    import fvgp_jax as fv

    def call():
        return fv.fit(fv.Model(), fv.Data(x, y), priors=False)

    first, found = once(call)
    return {"first": first, "later": once(call)[0], "likelihood": float(found.log_likelihood)}


def sklearn(x, y):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    noise = kernels.WhiteKernel(0.1, (1e-10, 1e3))
    gp = GaussianProcessRegressor(1.0 * kernels.Matern(np.ones(x.shape[1]), nu=1.5) + noise)
    first, _ = once(lambda: gp.fit((x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()))
    raw_units = gp.log_marginal_likelihood_value_ - len(y) * np.log(y.std())
    return {"first": first, "likelihood": raw_units}


def main():
    sets = ["concrete", "airfoil", "mauna_loa_co2", "power_plant"]
    args = arguments(__doc__, data=True, sets=sets)
    header("set", "N", "first fit, s", "later", "scikit-learn", "speed-up", "ours less its log p")
    for name in args.sets:
        x, y = load(args.data, "regression", name)
        x, y = (x[:2000], y[:2000]) if name == "power_plant" else (x, y)
        ours, peer = isolated(fvgp_jax, x, y), at_its_best(sklearn, x, y, key="first")
        times = map(digits, (ours["first"], ours["later"], peer["first"]))
        gain = ours["likelihood"] - peer["likelihood"]
        row(name, len(y), *times, f"{peer['first'] / ours['first']:.1f}x", f"{gain:+.3f}")


if __name__ == "__main__":
    main()
