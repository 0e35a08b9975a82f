"""fvgp_jax through its three interfaces."""

import numpy as np

from benchmarks.libraries import compiled


def own_kernel(x1, x2, params):
    import jax.numpy as jnp

    apart = jnp.abs(x1[:, None] - x2[None]) / params["lengthscale"]
    return params["variance"] * jnp.exp(-apart.sum(axis=-1))


class Functions:
    """Plain calls on NumPy arrays, with every check."""

    def __init__(self, problem):
        import fvgp_jax as fv

        k, self.fv, self.problem = fv.kernels, fv, problem
        kernels = {"matern": k.matern32, "sum": k.Sum(a=k.matern32, b=k.squared_exponential)}
        self.model = fv.Model(kernels.get(problem.kernel, own_kernel), fv.means.zero)
        self.data = fv.Data(problem.x, problem.y)

    def params(self, theta):
        term = {"variance": theta[0], "lengthscale": theta[2:]}
        if self.problem.kernel == "sum":
            term = {"a": term, "b": term | {"lengthscale": 3 * theta[2:]}}
        return term | {"noise_variance": theta[1]}

    def timed(self, function, *args):
        import jax

        return lambda: jax.tree.map(np.asarray, function(*args))

    def value(self, theta, data):
        return self.fv.log_likelihood(self.model, self.params(theta), data)

    def posterior(self, theta, data):
        return self.fv.condition(self.model, self.params(theta), data)

    def on_posterior(self, function, *args):
        return self.timed(function, self.posterior(self.problem.theta, self.data), *args)

    def likelihood(self):
        return self.timed(self.value, self.problem.theta, self.data)

    def condition(self):
        def call(*args):
            return self.posterior(*args).log_likelihood

        return self.timed(call, self.problem.theta, self.data)

    def predict(self, points):
        return self.on_posterior(self.fv.predict, points)

    def covariance(self, points):
        return self.on_posterior(self.fv.covariance, points)

    def sample(self, points):
        import jax

        def draws(post, key, points):
            return self.fv.sample(key, post, points, 10)

        return self.on_posterior(draws, jax.random.key(0), points)

    def leave_one_out(self):
        def from_scratch(*args):  # as the peers must
            return self.fv.leave_one_out(self.posterior(*args))

        call, y = self.timed(from_scratch, self.problem.theta, self.data), self.problem.y

        def log_density():
            mean, variance = call()
            return -np.sum((y - mean) ** 2 / variance + np.log(2 * np.pi * variance)) / 2

        return log_density

    def append(self, points):
        def then_predict(post, point):
            more = self.fv.append(post, self.fv.Data(point, np.ones(1)))
            return self.fv.predict(more, point)

        return self.on_posterior(then_predict, points)

    def fit(self):
        def likelihood(theta, data):
            start = self.params(theta)  # the peers have no priors either
            return self.fv.fit(self.model, data, params=start, priors=False).log_likelihood

        return self.timed(likelihood, self.problem.theta, self.data)


class Jitted(Functions):
    """The same calls inside `jax.jit`."""

    def timed(self, function, *args):
        return compiled(function, *args)

    def gradient(self):
        import jax

        return compiled(jax.value_and_grad(self.value), self.problem.theta, self.data)

    def condition(self):
        import jax

        call, args = jax.jit(self.posterior), jax.device_put((self.problem.theta, self.data))
        return lambda: np.asarray(jax.block_until_ready(call(*args)).log_likelihood)

    def mean_gradient(self, points):
        import jax

        slope = jax.grad(lambda post, x: self.fv.predict(post, x).mean.sum(), 1)
        return self.on_posterior(slope, points)


class Class:
    """`GP`, with known noise. `Fvgp` shares the methods."""

    def __init__(self, problem):
        from fvgp_jax.gp import GP

        self.problem, self.kind = problem, GP
        self.h = np.delete(problem.theta, 1)

    def build(self):
        x, y, theta, _ = self.problem
        return self.kind(x.shape[1], x, y, self.h, theta[1])

    def likelihood(self):
        gp = self.build()
        return lambda: gp.log_likelihood(self.h)

    def gradient(self):
        gp = self.build()
        return lambda: (np.nan, np.insert(-gp.neg_log_likelihood_gradient(self.h), 1, np.nan))

    def condition(self):
        return lambda: self.build() and np.nan

    @staticmethod
    def moments(gp, x):
        return gp.posterior_mean(x)["m(x)"], gp.posterior_covariance(x, variance_only=True)["v(x)"]

    def predict(self, points):
        gp = self.build()
        return lambda: self.moments(gp, points)

    def covariance(self, points):
        gp = self.build()
        return lambda: gp.posterior_covariance(points)["S"]

    def mean_gradient(self, points):
        gp = self.build()
        return lambda: gp.posterior_mean_grad(points)["dm/dx"]

    def append(self, points):
        import copy

        gp, noise = self.build(), self.problem.theta[1:2]
        self.moments(gp, points)

        def call():
            more = object.__new__(type(gp))
            vars(more).update({name: copy.copy(part) for name, part in vars(gp).items()})
            more.update_gp_data(points, np.ones(1), noise, append=True)
            return np.nan, self.moments(more, points)[1]  # its prior mean moves with the data

        return call
