"""Log-likelihood and its gradient: Matérn-3/2 with one length scale per dimension, float64.

Every library returns the value and the gradient in (variance, noise, length scales).
"""

import numpy as np

from benchmarks.harness import arguments, at_its_best, digits, header, isolated, row, timed


def problem(size, dimension):
    rng = np.random.default_rng(size)
    x = rng.uniform(size=(size, dimension))
    y = np.sin(4 * x).sum(axis=1) + 0.3 * rng.normal(size=size)
    return x, y - y.mean(), np.r_[1.3, 0.1, rng.uniform(0.2, 0.5, dimension) * dimension**0.5]


def compiled(log_likelihood, theta, *data):
    import jax

    call, args = jax.jit(jax.value_and_grad(log_likelihood)), jax.device_put((theta, *data))
    return lambda: jax.device_get(call(*args))


def fvgp_jax(x, y, theta):
    import fvgp_jax as fv

    def value(theta, data):
        params = {"variance": theta[0], "noise_variance": theta[1], "lengthscale": theta[2:]}
        return fv.log_likelihood(fv.Model(mean=fv.means.zero), params, data)

    return compiled(value, theta, fv.Data(x, y))


def tinygp(x, y, theta):
    from tinygp import GaussianProcess, kernels, transforms

    def value(theta, x, y):
        shape = kernels.Matern32(distance=kernels.L2Distance())
        kernel = theta[0] * transforms.Linear(1 / theta[2:], shape)
        return GaussianProcess(kernel, x, diag=theta[1]).log_probability(y)

    return compiled(value, theta, x, y)


def gpjax(x, y, theta):
    import gpjax as gpx

    def value(theta, x, y):
        kernel = gpx.kernels.Matern32(lengthscale=theta[2:], variance=theta[0])
        prior = gpx.gps.Prior(mean_function=gpx.mean_functions.Zero(), kernel=kernel, jitter=0.0)
        noise = gpx.likelihoods.Gaussian(obs_stddev=theta[1] ** 0.5)
        return gpx.objectives.conjugate_mll(prior * noise, gpx.Dataset(x, y[:, None]))

    return compiled(value, theta, x, y)


def gpytorch(x, y, theta):
    import gpytorch as gp
    import torch

    x, y = torch.tensor(x), torch.tensor(y)
    kernel = gp.kernels.ScaleKernel(gp.kernels.MaternKernel(1.5, ard_num_dims=x.shape[1])).double()
    noise = gp.likelihoods.GaussianLikelihood().double()
    kernel.outputscale, noise.noise = torch.tensor(theta[0]), torch.tensor(theta[1])
    kernel.base_kernel.lengthscale = torch.tensor(theta[2:])
    raw = [kernel.raw_outputscale, noise.raw_noise, kernel.base_kernel.raw_lengthscale]

    def call():
        with gp.settings.fast_computations(False, False, False):
            prior = gp.distributions.MultivariateNormal(torch.zeros_like(y), kernel(x))
            value = noise(prior).log_prob(y)
        slopes = torch.autograd.grad(value, raw)
        natural = [(g / r.detach().sigmoid()).ravel() for g, r in zip(slopes, raw, strict=True)]
        return value.item(), torch.cat(natural).numpy()

    return call


def sklearn(x, y, theta):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = theta[0] * kernels.Matern(theta[2:], nu=1.5) + kernels.WhiteKernel(theta[1])
    gp = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(x, y)

    def call():
        value, slopes = gp.log_marginal_likelihood(kernel.theta, True, clone_kernel=False)
        return value, np.r_[slopes[0], slopes[-1], slopes[1:-1]] / theta

    return call


def fvgp(x, y, theta):
    from fvgp import GP

    # Its fastest form: the built-in kernel and known noise, so no slope in the noise.
    gp = GP(x, y, np.delete(theta, 1), noise_variances=np.full(len(y), theta[1]))

    def call():
        slopes = -gp.neg_log_likelihood_gradient(np.delete(theta, 1))
        return gp.log_likelihood(np.delete(theta, 1)), np.insert(slopes, 1, np.nan)

    return call


def lapack(x, y, theta):
    from scipy.linalg.lapack import dpotrf, dpotri

    matrix = np.asfortranarray(x @ x.T + np.eye(len(x)))
    return lambda: dpotri(dpotrf(matrix, lower=True)[0], lower=True, overwrite_c=True)[1]


def measure(library, size, dimension):
    return timed(library(*problem(size, dimension)), least=5 if size < 2000 else 2)


def peak_arrays(size, dimension):
    """How far one gradient raises the peak memory of the process, in N×N arrays."""
    import resource

    fvgp_jax(*problem(1000, dimension))()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    fvgp_jax(*problem(size, dimension))()
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return {"arrays": growth * 1024 / (8 * size**2)}


def main():
    peers = {peer.__name__: peer for peer in (gpytorch, gpjax, tinygp, sklearn, fvgp)}
    args = arguments(__doc__, sizes=[200, 1000, 4000], dimensions=[3], peers=list(peers))
    header("N", "D", "fvgp_jax, ms", *args.peers, "speed-up", "potrf + potri", "first call, s")
    for size in args.sizes:
        for dimension in args.dimensions:
            ours = isolated(measure, fvgp_jax, size, dimension)
            theirs = [at_its_best(measure, peers[name], size, dimension) for name in args.peers]
            for peer in theirs:
                got, expected = (np.r_[r["result"][0], r["result"][1]] for r in (peer, ours))
                np.testing.assert_allclose(np.where(np.isnan(got), expected, got), expected, 1e-4)
            floor = at_its_best(measure, lapack, size, dimension)["later"]
            times = [digits(1e3 * r["later"]) for r in (ours, *theirs)]
            gain = min((r["later"] for r in theirs), default=np.nan) / ours["later"]
            row(size, dimension, *times, f"{gain:.1f}x", digits(1e3 * floor), digits(ours["first"]))
    header("N", "D", "peak memory, N×N arrays")
    for dimension in (3, 30):
        row(4000, dimension, f"{isolated(peak_arrays, 4000, dimension)['arrays']:.1f}")


if __name__ == "__main__":
    main()
