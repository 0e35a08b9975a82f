"""`Inducing` on power_plant and on simulated waves, beside the sparse GPs of GPJax and GPyTorch.

All have Matérn-3/2, a constant mean and the same bound, in float64. Times run from arrays to
predictions, with compilation. The peers start from k-means on standardised inputs and use L-BFGS-B:
with the points held, or for so many steps with the points learned too.
"""

from itertools import product

import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.optimize import minimize

from benchmarks.harness import arguments, header, isolated, load, once
from benchmarks.large import report

TOLERANCE = 1e-2  # nats, for every search
REACH = 3  # the peers search their points in this unit. Of 1, 3 and 10, and Adam, it is the best


def fvgp_jax(x, y, x_test, points, steps):
    import fvgp_jax as fv

    def call():
        model, data = fv.Model(solver=fv.Inducing(points, steps)), fv.Data(x, y)
        found = fv.fit(model, data, tolerance=TOLERANCE)
        post = fv.condition(model, found, data)
        return np.array(fv.predict(post, x_test, with_noise=True)), float(found.log_likelihood)

    seconds, (prediction, likelihood) = once(call)
    return {"later": seconds, "prediction": prediction, "likelihood": likelihood}


def gpjax():
    import gpjax as gpx
    import jax

    def problem(x, y, start):
        def family(theta, z):
            scales = jax.numpy.exp(theta[1:])
            kernel = gpx.kernels.Matern32(lengthscale=scales[2:], variance=scales[0])
            prior = gpx.gps.Prior(
                mean_function=gpx.mean_functions.Constant(theta[0]), kernel=kernel
            )
            joint = prior * gpx.likelihoods.Gaussian(obs_stddev=scales[1] ** 0.5)
            return gpx.variational_families.CollapsedVariationalGaussian(joint, z)

        data = gpx.Dataset(jax.numpy.array(x), jax.numpy.array(y[:, None]))

        @jax.jit
        @jax.value_and_grad
        def loss(free, data):
            z = free[1].reshape(start.shape) if free[1].size else start
            return -gpx.objectives.collapsed_elbo(family(free[0], z), data)

        @jax.jit
        def predict(theta, z, new, data):
            got = family(theta, z).predict(new, data)
            return got.mean, got.variance + jax.numpy.exp(theta[2])

        return lambda free: jax.device_get(loss(free, data)), lambda *a: predict(*a, data)

    return problem


def gpytorch():
    import gpytorch as gp
    import torch

    torch.set_default_dtype(torch.float64)
    gp.settings.debug(False).__enter__()

    class Process(gp.models.ExactGP):
        def forward(self, x):
            return gp.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    def problem(x, y, start):
        x, y, positive = torch.tensor(x), torch.tensor(y), gp.constraints.Positive
        logs = {"transform": torch.exp, "inv_transform": torch.log}
        noise = gp.likelihoods.GaussianLikelihood(noise_constraint=positive(**logs))
        shape = gp.kernels.MaternKernel(
            1.5, ard_num_dims=x.shape[1], lengthscale_constraint=positive(**logs)
        )
        scaled = gp.kernels.ScaleKernel(shape, outputscale_constraint=positive(**logs))
        model = Process(x, y, noise)
        model.mean = gp.means.ConstantMean()
        model.kernel = gp.kernels.InducingPointKernel(scaled, torch.tensor(start), noise)
        leaves = [model.mean.raw_constant, scaled.raw_outputscale, noise.raw_noise]
        leaves += [shape.raw_lengthscale, model.kernel.inducing_points]
        bound = gp.mlls.ExactMarginalLogLikelihood(noise, model)

        def assign(theta, z):
            learned = leaves[: 4 + bool(z.size)]
            leaves[-1].requires_grad_(bool(z.size))
            torch.nn.utils.vector_to_parameters(torch.tensor(np.r_[theta, z.ravel()]), learned)
            return learned

        def loss(free):
            learned = assign(*free)
            value = -len(y) * bound(model(x), y)
            return value.item(), [g.numpy().ravel() for g in torch.autograd.grad(value, learned)]

        def predict(theta, z, new):
            assign(theta, z)
            with torch.no_grad():
                got = noise.eval()(model.eval()(torch.tensor(new)))
                return got.mean.numpy(), got.variance.numpy()

        return loss, predict

    return problem


def peer(library, x, y, x_test, points, steps):
    problem = library()

    def call():
        z, z_test = ((each - x.mean(0)) / x.std(0) for each in (x, x_test))
        start = kmeans2(z, points, minit="points", seed=0)[0]
        loss, predict = problem(z, (y - y.mean()) / y.std(), start)
        theta = np.r_[0, 0, np.log(0.1), np.full(x.shape[1], np.log(1.4))]

        def flat(free):
            value, slopes = loss(np.split(units * free, [len(theta)]))
            return value, units * np.concatenate(slopes)

        first = np.r_[theta, start.ravel()] if steps else theta
        units = np.where(np.arange(len(first)) < len(theta), 1, REACH)
        options = {"maxiter": steps or 200, "ftol": TOLERANCE / len(y)}
        found = minimize(flat, first / units, jac=True, method="L-BFGS-B", options=options)
        theta, moved = np.split(units * found.x, [len(theta)])
        mean, variance = predict(theta, moved.reshape(start.shape) if steps else start, z_test)
        prediction = np.array([y.mean() + y.std() * mean, y.var() * variance])
        return prediction, -found.fun - len(y) * np.log(y.std())

    seconds, (prediction, likelihood) = once(call)
    return {"later": seconds, "prediction": prediction, "likelihood": likelihood}


def waves():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10_000, 4))
    y = np.sin(2 * x[:, 0] * x[:, 1]) + np.cos(2 * x[:, 2]) * x[:, 3]
    return x, y + 0.2 * rng.normal(size=len(y))


def fastest(results):
    return min(results, key=lambda result: result["later"])


def main():
    args = arguments(
        __doc__,
        data=True,
        sets=["power_plant", "waves"],
        points=[200],
        steps=[0, 10, 20, 50],
        peers=["gpjax", "gpytorch"],
        peer_steps=[0, 10, 30, 60, 100],
        threads=[1, 2],
    )
    for name in args.sets:
        x, y = waves() if name == "waves" else load(args.data, "regression", name)
        test, train = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) // 10])
        arrays, scores = (x[train], y[train], x[test]), ("bound", "RMSE", "CRPS", "95% coverage")
        header(f"{name}, N = {len(train):,}", "seconds", "peak GB", *scores)
        for points, steps in product(args.points, args.steps):
            results = [isolated(fvgp_jax, *arrays, points, steps) for _ in args.threads]  # as often
            report(f"Inducing({points}, steps={steps})", fastest(results), y[test])
        for library, points, steps in product(args.peers, args.points, args.peer_steps):
            job = peer, globals()[library], *arrays, points, steps
            results = [isolated(*job, threads=threads) for threads in args.threads]
            how = f"learned for {steps} steps" if steps else "held"
            report(f"{library}, {points} {how}", fastest(results), y[test])


if __name__ == "__main__":
    main()
