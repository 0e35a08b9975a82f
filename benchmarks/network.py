"""A mixture density network: two tanh layers of 64, full covariances, Adam on minibatches."""

import functools

import numpy as np

WIDTH, BATCH, CHECK_EVERY = 64, 256, 50


@functools.cache
def _trainer(components, p, steps):
    import jax
    import jax.numpy as jnp
    import optax

    def mixture(layers, x):
        for w, b in layers[:-1]:
            x = jnp.tanh(x @ w + b)
        out = (x @ layers[-1][0] + layers[-1][1]).reshape(len(x), components, -1)
        root = out[..., 1 + p :].reshape(len(x), components, p, p)  # of the precision
        root = jnp.tril(root, -1) + jnp.eye(p) * jnp.exp(root + 1)
        return jax.nn.log_softmax(out[..., 0]), out[..., 1 : 1 + p], root

    def loss(layers, x, y):
        log_weights, means, root = mixture(layers, x)
        z = (root * (y[:, None] - means)[:, :, None]).sum(-1)
        log_scale = jnp.log(jnp.diagonal(root, axis1=2, axis2=3)).sum(-1)
        return -jax.nn.logsumexp(log_weights + log_scale - (z**2).sum(-1) / 2, axis=1).mean()

    @jax.jit
    def train(key, rate, x, y, x_test, validation):
        optimizer = optax.adam(lambda step: rate * optax.cosine_decay_schedule(1.0, steps)(step))
        sizes = (x.shape[1], WIDTH), (WIDTH, WIDTH), (WIDTH, components * (1 + p + p * p))
        keys = jax.random.split(key, 3 + steps)
        layers = [
            (jax.random.normal(k, s, np.float32) / s[0] ** 0.5, jnp.zeros(s[1], np.float32))
            for k, s in zip(keys[:3], sizes, strict=True)
        ]

        def step(carry, key):
            rows = jax.random.randint(key, (BATCH,), 0, len(x))
            update, state = optimizer.update(jax.grad(loss)(carry[0], x[rows], y[rows]), carry[1])
            return (optax.apply_updates(carry[0], update), state), None

        def stretch(carry, keys):
            layers, _ = carry = jax.lax.scan(step, carry, keys)[0]
            return carry, (layers, 0.0 if validation is None else loss(layers, *validation))

        start = layers, optimizer.init(layers)
        history, losses = jax.lax.scan(stretch, start, keys[3:].reshape(-1, CHECK_EVERY))[1]
        best = -1 if validation is None else jnp.nanargmin(losses)
        return mixture(jax.tree.map(lambda a: a[best], history), x_test)

    return train


def network_mixture(x, y, x_test, components, *, steps=4000, rate=0.01, validation=0):
    """Weights (M, K), means (M, K, P) and covariances (M, K, P, P) at `x_test`.

    x, (N, D), is standardised, and y is (N, P). The first `validation` rows are not trained on:
    they choose the step to stop at.
    """
    import jax

    centre, scale = y.mean(0), y.std(0)
    x, z, x_test = (a.astype(np.float32) for a in (x, (y - centre) / scale, x_test))
    held = (x[:validation], z[:validation]) if validation else None
    with jax.enable_x64(False):
        train = _trainer(components, y.shape[1], steps)
        out = train(jax.random.key(0), rate, x[validation:], z[validation:], x_test, held)
    log_weights, means, root = (np.asarray(a, float) for a in out)
    covariances = np.linalg.inv(root.mT @ root) * np.outer(scale, scale)
    return np.exp(log_weights), centre + scale * means, covariances
