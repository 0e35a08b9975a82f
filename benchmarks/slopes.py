"""Hartmann-6 with observed slopes, against GPyTorch's gradient kernels, in float64.

Both models have a constant mean, one length scale per column, and a noise for the values and for
the slopes along each column. GPyTorch uses Cholesky, and SciPy's L-BFGS-B on its gradient. Both
fits maximise the plain likelihood from our start and within our bounds.
"""

import numpy as np
import scipy.optimize
from threadpoolctl import threadpool_info

from benchmarks.harness import (
    arguments,
    at_its_best,
    digits,
    header,
    isolated,
    once,
    require_same,
    row,
    timed,
)

HEIGHTS = np.array([1.0, 1.2, 3.0, 3.2])
RATES = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)
# A flat vector holds the mean, then the logs of the variance, the 6 lengths and the 7 noises.
NAMES = "mean", "variance", "lengthscale", "noise_variance", "slope_noise_variance"
FIXED = np.concatenate([[-0.2], np.log([0.3, *np.linspace(0.3, 0.6, 6), *[1e-3] * 7])])
NEW = np.random.default_rng(1).uniform(size=(1000, 6))


def hartmann(x):
    """Values, (N,), and slopes, (N, 6)."""
    apart = x[:, None] - CENTRES
    bumps = HEIGHTS * np.exp(-np.sum(RATES * apart**2, axis=2))
    return -bumps.sum(axis=1), np.sum(2 * bumps[..., None] * RATES * apart, axis=1)


def observations(size):
    x = np.random.default_rng(0).uniform(size=(size, 6))
    return x, *hartmann(x)


def flat(params):
    mean, *scales = (np.ravel(params[name]) for name in NAMES)
    return np.concatenate([mean, *map(np.log, scales)])


class Ours:
    def __init__(self, kernel, size):
        import jax

        import fvgp_jax as fv

        jax.devices()
        x, y, slopes = observations(size)
        self.jax, self.fv, self.data = jax, fv, fv.Data(x, y, slopes=slopes)
        self.model = fv.Model(getattr(fv.kernels, kernel))

    def params(self, vector):
        scales = self.jax.numpy.exp(vector)
        parts = vector[0], scales[1], scales[2:8], scales[8], scales[9:]
        return dict(zip(NAMES, parts, strict=True))

    def box(self):
        bounds = self.fv.default_bounds(self.model, self.data)
        ends = (flat({n: getattr(b, end) for n, b in bounds.items()}) for end in ("low", "high"))
        return flat(self.fv.init_params(self.model, self.data)), list(zip(*ends, strict=True))

    def gradient(self):
        def value(vector):
            return self.fv.log_likelihood(self.model, self.params(vector), self.data)

        both = self.jax.jit(self.jax.value_and_grad(value))
        return lambda: tuple(map(np.asarray, both(FIXED)))

    def fit(self, start, bounds):
        return float(self.fv.fit(self.model, self.data, priors=False).log_likelihood)

    def values(self):
        post = self.fv.condition(self.model, self.params(FIXED), self.data)
        return lambda: np.array(self.fv.predict(post, NEW))

    def slopes(self):
        post = self.fv.condition(self.model, self.params(FIXED), self.data)
        return lambda: np.array(self.fv.predict_slopes(post, NEW))


class Gpytorch:
    def __init__(self, kernel, size):
        import gpytorch as gp
        import torch

        torch.set_num_threads(min(pool["num_threads"] for pool in threadpool_info()))
        torch.set_default_dtype(torch.float64)
        for exact in gp.settings.fast_computations(False, False, False), gp.settings.debug(False):
            exact.__enter__()
        x, y, slopes = observations(size)
        self.gp, self.torch = gp, torch
        self.x, self.y = torch.tensor(x), torch.tensor(np.column_stack([y, slopes]))

        def in_logs():
            return gp.constraints.Positive(torch.exp, torch.log)

        class Process(gp.models.ExactGP):
            def forward(self, x):
                return gp.distributions.MultitaskMultivariateNormal(self.mean(x), self.kernel(x))

        self.noise = gp.likelihoods.MultitaskGaussianLikelihood(
            7, has_global_noise=False, noise_constraint=in_logs()
        )
        shape = gp.kernels.Matern52KernelGrad if kernel == "matern52" else gp.kernels.RBFKernelGrad
        shape = shape(ard_num_dims=6, lengthscale_constraint=in_logs())
        self.model = model = Process(self.x, self.y, self.noise)
        model.mean = gp.means.ConstantMeanGrad()
        model.kernel = gp.kernels.ScaleKernel(shape, outputscale_constraint=in_logs())
        scales = model.kernel.raw_outputscale, shape.raw_lengthscale, self.noise.raw_task_noises
        self.raw = [model.mean.constant, *scales]

    def assign(self, vector):
        self.torch.nn.utils.vector_to_parameters(self.torch.tensor(vector), self.raw)

    def with_gradient(self, vector):
        self.assign(vector)
        value = self.noise(self.model(self.x)).log_prob(self.y)
        gradient = self.torch.autograd.grad(value, self.raw)
        return value.item(), np.concatenate([part.numpy().ravel() for part in gradient])

    def gradient(self):
        return lambda: self.with_gradient(FIXED)

    def fit(self, start, bounds):
        def loss(vector):
            return tuple(-part for part in self.with_gradient(vector))

        return -scipy.optimize.minimize(loss, start, jac=True, bounds=bounds).fun

    def moments(self, outputs, block=50):
        """It predicts values and slopes together, and is fastest in blocks of about this size."""
        self.assign(FIXED)
        model = self.model.requires_grad_(False).eval()

        def call():
            with (
                self.gp.settings.fast_pred_var()
            ):  # with Cholesky it caches an exact inverse factor
                parts = [model(x) for x in self.torch.tensor(NEW).split(block)]
                both = [np.array([part.mean.numpy(), part.variance.numpy()]) for part in parts]
            return np.concatenate(both, axis=1)[..., outputs]

        return call

    def values(self):
        return self.moments(0)

    def slopes(self):
        return self.moments(slice(1, None))


def box(kernel, size):
    return {"box": Ours(kernel, size).box()}


def measure(library, kernel, size, task, start_and_bounds):
    problem = library(kernel, size)
    if task != "fit":
        return timed(getattr(problem, task)(), seconds=0.5)
    (first, result), (later, _) = (once(lambda: problem.fit(*start_and_bounds)) for _ in range(2))
    return {"first": first, "later": later, "result": result}


def main():
    args = arguments(
        __doc__,
        sizes=[40, 100],
        kernels=["squared_exponential", "matern52"],
        tasks=["gradient", "fit", "values", "slopes"],
    )
    header("N", "kernel", "task", "ours, ms", "GPyTorch", "speed-up", "first call", "GPyTorch", "")
    for size in args.sizes:
        for kernel in args.kernels:
            shared = isolated(box, kernel, size)["box"] if "fit" in args.tasks else None
            for task in args.tasks:
                ours = isolated(measure, Ours, kernel, size, task, shared)
                peer = at_its_best(measure, Gpytorch, kernel, size, task, shared)
                if task != "fit":
                    require_same(peer["result"], ours["result"], "GPyTorch", floor=1e-6)
                note = f"log p {ours['result'] - peer['result']:+.3f}" if task == "fit" else ""
                later, first = (
                    [digits(1e3 * r[k]) for r in (ours, peer)] for k in ("later", "first")
                )
                row(
                    size,
                    kernel,
                    task,
                    *later,
                    f"{peer['later'] / ours['later']:.1f}x",
                    *first,
                    note,
                )


if __name__ == "__main__":
    main()
