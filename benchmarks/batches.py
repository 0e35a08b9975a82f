"""Many small fits, and NUTS inside numpyro. The model is that of `Model()`, on D = 2.

Peers get the same start and bounds in log space. scikit-learn cannot learn the mean.
"""

import numpy as np

from benchmarks.harness import arguments, at_its_best, digits, header, isolated, once, row, timed


def problems(count, sizes):
    rng, sets = np.random.default_rng(count), []
    for size in rng.integers(sizes[0], sizes[1] + 1, count):
        x = rng.uniform(size=(size, 2))
        y = np.sin(x * rng.uniform(3, 9, 2) + rng.uniform(0, 6, 2)).sum(axis=1)
        sets.append((x, y + rng.uniform(0.1, 0.4) * rng.normal(size=size)))
    return sets


START = np.array([0, -1.2, -1.2, -2.3, 0])  # logs of variance, length scales and noise; the mean
BOX = [(-18, 14), (-12, 10), (-12, 10), (-23, 7), (None, None)]


def under_vmap(sets):
    import jax

    import fvgp_jax as fv

    fit = jax.jit(jax.vmap(lambda data: fv.fit(fv.Model(), data)))
    return lambda: np.asarray(fit(fv.stack([fv.Data(*s) for s in sets])).log_likelihood)


def fit_many(sets):
    import fvgp_jax as fv

    return lambda: np.asarray(fv.fit_many(fv.Model(), [fv.Data(*s) for s in sets]).log_likelihood)


def tinygp_likelihood(u, x, y):
    import jax.numpy as jnp
    from tinygp import GaussianProcess, kernels, transforms

    shape = transforms.Linear(jnp.exp(-u[1:3]), kernels.Matern32(distance=kernels.L2Distance()))
    return GaussianProcess(jnp.exp(u[0]) * shape, x, diag=jnp.exp(u[3]), mean=u[4]).log_probability(
        y
    )


def tinygp_loop(sets):
    import jax
    from scipy.optimize import minimize

    loss = jax.jit(jax.value_and_grad(lambda *args: -tinygp_likelihood(*args)))

    def fit(data):
        data = jax.device_put(data)
        return -minimize(lambda u: jax.device_get(loss(u, *data)), START, jac=True, bounds=BOX).fun

    return lambda: np.array([fit(data) for data in sets])


def sklearn_loop(sets):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = 1.0 * kernels.Matern(np.exp(START[1:3]), nu=1.5) + kernels.WhiteKernel(
        0.1, (1e-10, 1e3)
    )
    fits = (GaussianProcessRegressor(kernel).fit(x, y - y.mean()) for x, y in sets)
    return lambda: np.array([gp.log_marginal_likelihood_value_ for gp in fits])


def gpjax_vmap(sets):
    import gpjax as gpx
    import jax
    import jax.numpy as jnp
    import optax

    def fit(x, y):
        def loss(u):
            kernel = gpx.kernels.Matern32(lengthscale=jnp.exp(u[1:3]), variance=jnp.exp(u[0]))
            prior = gpx.gps.Prior(mean_function=gpx.mean_functions.Zero(), kernel=kernel)
            noise = gpx.likelihoods.Gaussian(obs_stddev=jnp.exp(u[3] / 2))
            return -gpx.objectives.conjugate_mll(prior * noise, gpx.Dataset(x, y[:, None] - u[4]))

        optimizer, with_slope = optax.lbfgs(), optax.value_and_grad_from_state(loss)

        def step(carry, _):
            u, state = carry
            value, slope = with_slope(u, state=state)
            update, state = optimizer.update(
                slope, state, u, value=value, grad=slope, value_fn=loss
            )
            return (u + update, state), None

        start = jnp.asarray(START)
        return -loss(jax.lax.scan(step, (start, optimizer.init(start)), length=20)[0][0])

    fit_all = jax.jit(jax.vmap(fit))
    return lambda: np.asarray(fit_all(*map(np.array, zip(*sets, strict=True))))


def gpytorch_batch(sets):
    import gpytorch as gp
    import torch

    x, y = (torch.tensor(np.array(part)) for part in zip(*sets, strict=True))
    shape = torch.Size([len(x)])

    def call():
        base = gp.kernels.MaternKernel(1.5, ard_num_dims=2, batch_shape=shape)
        kernel, mean = (
            gp.kernels.ScaleKernel(base, batch_shape=shape),
            gp.means.ConstantMean(batch_shape=shape),
        )
        noise = gp.likelihoods.GaussianLikelihood(batch_shape=shape)
        modules = torch.nn.ModuleList([kernel, mean, noise]).double()
        kernel.outputscale, base.lengthscale, noise.noise = 1.0, 0.3, 0.1
        optimizer = torch.optim.Adam(modules.parameters(), 0.2, (0.8, 0.9))
        for _ in range(60):
            optimizer.zero_grad()
            values = noise(gp.distributions.MultivariateNormal(mean(x), kernel(x))).log_prob(y)
            (-values.sum()).backward()
            optimizer.step()
        return values.detach().numpy()

    return call


def measure(library, count, sizes):
    first, values = once(library(problems(count, sizes)))
    return {"first": first, "later": first, "values": values}


def measure_twice(library, count, sizes):
    call = library(problems(count, sizes))
    times = timed(call, seconds=1, least=1)
    return times | {"values": times["result"]}


def nuts(ours):
    import jax
    import jax.numpy as jnp
    import numpyro
    from numpyro import diagnostics, distributions, infer

    import fvgp_jax as fv
    from fvgp_jax.numpyro import GaussianProcess

    x = np.random.default_rng(0).uniform(size=(500, 2))
    y = np.sin(9 * x).sum(axis=1) + 0.2 * np.random.default_rng(1).normal(size=500)

    def model():
        u = numpyro.sample("u", distributions.Normal(START, 1).to_event(1))
        e = jnp.exp(u)
        params = {"variance": e[0], "lengthscale": e[1:3], "noise_variance": e[3], "mean": u[4]}
        if ours == "fvgp_jax":
            numpyro.sample("y", GaussianProcess(fv.Model(), params, x), obs=y)
        elif ours == "tinygp":
            numpyro.factor("y", tinygp_likelihood(u, x, y))
        else:
            matrix = fv.kernels.matern32(x, x, params) + e[3] * jnp.eye(500)
            numpyro.sample(
                "y", distributions.MultivariateNormal(u[4] * jnp.ones(500), matrix), obs=y
            )

    kernel = infer.NUTS(
        model, dense_mass=True, max_tree_depth=4, init_strategy=infer.init_to_median
    )
    mcmc = infer.MCMC(kernel, num_warmup=60, num_samples=100, progress_bar=False)
    seconds, draws = once(
        lambda: (mcmc.run(jax.random.key(0)), np.asarray(mcmc.get_samples()["u"]))[1]
    )
    size = diagnostics.effective_sample_size(draws[None]).mean()
    return {"later": seconds, "rate": size / seconds, "mean": draws.mean(axis=0)}


def table(title, results):
    header(title, "first, s", "later, s", "peak GB", "mean log p, less ours")
    reference = results["fit_many"]["values"]
    for name, result in results.items():
        gap = np.mean(result["values"] - reference[: len(result["values"])])
        row(name, *(digits(result[key]) for key in ("first", "later", "peak_gb")), f"{gap:+.3f}")


def main():
    args = arguments(__doc__, parts=["small", "equal", "ragged", "nuts"])
    for part, count, sizes in (("small", 200, (48, 60)), ("equal", 256, (64, 64))):
        if part in args.parts:
            ours, equal = (under_vmap, fit_many), part == "equal"  # peers' batches have no masks
            results = {f.__name__: isolated(measure_twice, f, count, sizes) for f in ours}
            for peer in (tinygp_loop, gpjax_vmap)[: 1 + equal]:
                results[peer.__name__] = at_its_best(measure_twice, peer, count, sizes)
            for peer in (sklearn_loop, gpytorch_batch)[: 1 + equal]:
                results[peer.__name__] = at_its_best(measure, peer, count, sizes)
            table("{} fits, N = {} to {}".format(count, *sizes), results)
    if "ragged" in args.parts:
        results = {"fit_many": isolated(measure, fit_many, 4096, (10, 200))}
        for peer in (tinygp_loop, sklearn_loop):
            results[peer.__name__] = isolated(measure, peer, 4096, (10, 200), threads=1)
        table("4,096 fits, N = 10 to 200", results)
    if "nuts" in args.parts:
        header("NUTS in numpyro, N = 500", "seconds", "effective samples per second")
        results = {
            name: isolated(nuts, name) for name in ("fvgp_jax", "tinygp", "MultivariateNormal")
        }
        for name, result in results.items():
            np.testing.assert_allclose(result["mean"], results["fvgp_jax"]["mean"], atol=0.4)
            row(name, digits(result["later"]), digits(result["rate"]))


if __name__ == "__main__":
    main()
