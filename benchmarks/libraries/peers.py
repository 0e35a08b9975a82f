"""The other libraries, each in its fastest exact form."""

import numpy as np

from benchmarks.libraries import compiled, in_blocks
from benchmarks.libraries.ours import Class


class _InJax:
    """A subclass gives `value(theta, x, y)`."""

    def __init__(self, problem):
        self.problem, self.arrays = problem, (problem.theta, problem.x, problem.y)

    def likelihood(self):
        return compiled(self.value, *self.arrays)

    def gradient(self):
        import jax

        return compiled(jax.value_and_grad(self.value), *self.arrays)

    def fit(self):
        import jax
        from scipy.optimize import minimize

        loss = jax.jit(jax.value_and_grad(lambda u, *data: -self.value(jax.numpy.exp(u), *data)))
        start, data = np.log(self.problem.theta), jax.device_put(self.arrays[1:])
        options = {"jac": True, "bounds": [(-12, 12)] * len(start)}
        return lambda: -minimize(lambda u: jax.device_get(loss(u, *data)), start, **options).fun


class Tinygp(_InJax):
    def __init__(self, problem):
        import tinygp

        super().__init__(problem)
        self.tinygp = tinygp

    def process(self, theta, x):
        kernels, scaled = self.tinygp.kernels, self.tinygp.transforms.Linear
        shape = kernels.Matern32(distance=kernels.L2Distance())
        if self.problem.kernel == "sum":
            shape += kernels.ExpSquared(3.0)
        if self.problem.kernel == "own":
            shape = kernels.Exp()  # its default distance is the sum of absolute differences
        return self.tinygp.GaussianProcess(
            theta[0] * scaled(1 / theta[2:], shape), x, diag=theta[1]
        )

    def value(self, theta, x, y):
        return self.process(theta, x).log_probability(y)

    def on_process(self, function, *args):
        import jax

        return compiled(function, jax.jit(self.process)(*self.arrays[:2]), self.problem.y, *args)

    def predict(self, points):
        import jax

        call = jax.jit(lambda gp, y, x: jax.numpy.stack(gp.predict(y, x, return_var=True)))
        gp, y = jax.jit(self.process)(*self.arrays[:2]), jax.device_put(self.problem.y)
        return in_blocks(lambda x: np.asarray(call(gp, y, x)), points)

    def covariance(self, points):
        return self.on_process(lambda gp, y, x: gp.condition(y, x, diag=0.0).gp.covariance, points)

    def sample(self, points):
        import jax

        def draws(gp, y, x, key):
            return gp.condition(y, x).gp.sample(key, (10,))

        return self.on_process(draws, points, jax.random.key(0))

    def mean_gradient(self, points):
        import jax

        return self.on_process(jax.grad(lambda gp, y, x: gp.predict(y, x).sum(), 2), points)


class Gpjax(_InJax):
    def __init__(self, problem):
        import gpjax

        super().__init__(problem)
        self.gpx = gpjax

    def joint(self, theta, x, y):
        gpx = self.gpx
        kernel = gpx.kernels.Matern32(lengthscale=theta[2:], variance=theta[0])
        if self.problem.kernel == "sum":
            kernel += gpx.kernels.RBF(lengthscale=3 * theta[2:], variance=theta[0])
        prior = gpx.gps.Prior(mean_function=gpx.mean_functions.Zero(), kernel=kernel, jitter=0.0)
        noise = gpx.likelihoods.Gaussian(obs_stddev=theta[1] ** 0.5)
        return prior * noise, gpx.Dataset(x, y[:, None])

    def value(self, *arrays):
        return self.gpx.objectives.conjugate_mll(*self.joint(*arrays))

    def leave_one_out(self):
        return compiled(
            lambda *a: self.gpx.objectives.conjugate_loocv(*self.joint(*a)), *self.arrays
        )


class Gpytorch:
    def __init__(self, problem):
        import gpytorch as gp
        import torch

        torch.set_default_dtype(torch.float64)
        for exact in gp.settings.fast_computations(False, False, False), gp.settings.debug(False):
            exact.__enter__()
        self.gp, self.torch = gp, torch
        self.x, self.y, self.theta = map(torch.tensor, problem[:3])
        terms = [(gp.kernels.MaternKernel, {"nu": 1.5}, 1), (gp.kernels.RBFKernel, {}, 3)]
        self.terms = []
        for shape, options, stretch in terms[: 1 + (problem.kernel == "sum")]:
            term = gp.kernels.ScaleKernel(shape(ard_num_dims=self.x.shape[1], **options))
            term.outputscale, term.base_kernel.lengthscale = self.theta[0], stretch * self.theta[2:]
            self.terms.append(term)
        self.noise = gp.likelihoods.GaussianLikelihood()
        self.noise.noise = self.theta[1]

        class Process(gp.models.ExactGP):
            def forward(self, x):
                return gp.distributions.MultivariateNormal(0 * x[..., 0], self.kernel(x))

        self.model = Process(self.x, self.y, self.noise)
        self.model.kernel = sum(self.terms[1:], self.terms[0])

    def value(self):
        return self.noise(self.model(self.x)).log_prob(self.y)

    def frozen(self):
        return self.model.requires_grad_(False).eval()

    def likelihood(self):
        self.model.requires_grad_(False)
        return lambda: self.value().item()

    def gradient(self):
        first = self.terms[0]
        raw = [first.raw_outputscale, self.noise.raw_noise, first.base_kernel.raw_lengthscale]

        def call():
            self.model.zero_grad()
            (value := self.value()).backward()
            natural = self.torch.cat([(r.grad / r.detach().sigmoid()).ravel() for r in raw])
            return value.item(), natural.numpy() * (1 if len(self.terms) == 1 else np.nan)

        return call

    def moments(self, model, x):
        with self.gp.settings.fast_pred_var():  # with Cholesky it caches an exact inverse factor
            posterior = model(self.torch.tensor(x))
            return np.array([posterior.mean.numpy(), posterior.variance.numpy()])

    def predict(self, points):
        model = self.frozen()
        return in_blocks(lambda x: self.moments(model, x), points)

    def covariance(self, points):
        model = self.frozen()

        def call():
            with self.gp.settings.fast_pred_var():
                return model(self.torch.tensor(points)).covariance_matrix.numpy()

        return call

    def leave_one_out(self):
        score = self.gp.mlls.LeaveOneOutPseudoLikelihood(self.noise, self.model)
        self.model.requires_grad_(False)
        return lambda: score(self.model(self.x), self.y).item() * len(self.y)

    def append(self, points):
        model, new = self.frozen(), (self.torch.tensor(points), self.torch.ones(1))
        self.moments(model, points)
        return lambda: self.moments(model.get_fantasy_model(*new), points)


class Sklearn:
    def __init__(self, problem):
        from sklearn.gaussian_process import GaussianProcessRegressor, kernels

        self.problem, theta, self.kind = problem, problem.theta, GaussianProcessRegressor
        self.signal = theta[0] * kernels.Matern(theta[2:], nu=1.5)
        if problem.kernel == "sum":
            self.signal += theta[0] * kernels.RBF(3 * theta[2:])
        self.noisy = self.signal + kernels.WhiteKernel(theta[1])

    def build(self):
        x, y, theta, _ = self.problem
        return self.kind(self.signal, alpha=theta[1], optimizer=None).fit(x, y)

    def likelihood(self):
        gp, at = self.build(), self.signal.theta
        return lambda: gp.log_marginal_likelihood(at, clone_kernel=False)

    def gradient(self):
        x, y, theta, kernel = self.problem
        gp, at = self.kind(self.noisy, alpha=0, optimizer=None).fit(x, y), self.noisy.theta

        def call():
            value, slopes = gp.log_marginal_likelihood(at, True, clone_kernel=False)
            if kernel == "sum":
                return value, np.nan * theta
            return value, np.r_[slopes[0], slopes[-1], slopes[1:-1]] / theta

        return call

    def condition(self):
        return lambda: self.build().log_marginal_likelihood_value_

    def predict(self, points):
        gp = self.build()
        return in_blocks(lambda x: np.array(gp.predict(x, return_std=True)) ** [[1], [2]], points)

    def covariance(self, points):
        gp = self.build()
        return lambda: gp.predict(points, return_cov=True)[1]

    def sample(self, points):
        gp = self.build()
        return lambda: gp.sample_y(points, 10).T

    def fit(self):
        gp = self.kind(self.noisy, alpha=0)
        return lambda: gp.fit(*self.problem[:2]).log_marginal_likelihood_value_


class Fvgp(Class):
    def __init__(self, problem):
        from fvgp import GP

        self.problem, self.kind = problem, GP
        self.h = np.delete(problem.theta, 1)

    def build(self):
        x, y, theta, _ = self.problem
        return self.kind(x, y, self.h, noise_variances=np.full(len(y), theta[1]))

    def predict(self, points):
        gp = self.build()
        return in_blocks(lambda x: np.array([*map(np.ravel, self.moments(gp, x))]), points)

    def append(self, points):
        gp, noise = self.build(), self.problem.theta[1:2]

        def call():  # it has no cheap copy, so its data grows by the few points of a timing
            gp.update_gp_data(points, np.ones(1), noise, append=True)
            return np.nan, np.nan * self.moments(gp, points)[1]

        return call


class Lapack:
    """What the factorisation or the solve costs alone, with no kernel."""

    def __init__(self, problem):
        from scipy.linalg import blas, lapack

        self.lapack, self.blas, x = lapack, blas, problem.x
        self.matrix = np.asfortranarray(x @ x.T + np.eye(len(x)))

    def factor(self):
        return self.lapack.dpotrf(self.matrix, lower=True, clean=False)[0]

    def likelihood(self):
        return lambda: self.factor().size and np.nan

    condition = likelihood

    def gradient(self):
        return lambda: self.lapack.dpotri(self.factor(), lower=True, overwrite_c=True)[1] * np.nan

    def predict(self, points):
        factor, cross = (
            self.factor(),
            np.ones((len(self.matrix), min(len(points), 2000)), order="F"),
        )
        solve = in_blocks(lambda x: self.blas.dtrsm(1, factor, cross, lower=True)[0], points)
        return lambda: solve().size and np.nan


PEERS = {peer.__name__.lower(): peer for peer in (Gpytorch, Gpjax, Tinygp, Sklearn, Fvgp)}
