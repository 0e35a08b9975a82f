"""A form's moving terms, packed into n blocks of b numbers, so that one product moves them all."""

import jax.numpy as jnp
import numpy as np

from fvgp_jax._base.arrays import Array
from fvgp_jax.kernels.markov import Term
from fvgp_jax.solvers.form import Form


def _blocks(form: Form) -> tuple[int, list[list[tuple[Term, Array, int]]]]:
    """b, the largest order; and for each block its terms, their variances and where they start."""
    width = max((term.order for term, _ in form.moving), default=1)
    blocks: list[list[tuple[Term, Array, int]]] = [[] for _ in form.moving]
    used = [0] * len(blocks)
    for term, variance in sorted(form.moving, key=lambda pair: -pair[0].order):
        i = next(i for i, start in enumerate(used) if start + term.order <= width)
        blocks[i].append((term, variance, used[i]))
        used[i] += term.order
    return width, [block for block in blocks if block] or [[]]


def observed(form: Form) -> np.ndarray:
    """Which entries add up to the function, (n, b). Without a term there is one, which is 0."""
    width, blocks = _blocks(form)
    return np.array([np.isin(range(width), [start for *_, start in block]) for block in blocks])


def variances(form: Form) -> Array:
    """Of the entries, (n, b)."""
    (width, blocks), zeros = _blocks(form), np.zeros((), form.origin.dtype)

    def spread(term: Term, variance: Array, start: int) -> Array:
        return variance * np.isin(range(width), range(start, start + term.order))

    return jnp.stack(
        [sum((spread(*own) for own in block), zeros.repeat(width)) for block in blocks]
    )


def changes(form: Form, lag: Array) -> Array:
    """A - I of each block: (T, W) to (T, n, b, b, W)."""
    (width, blocks), parts = _blocks(form), []
    for block in blocks:
        change = jnp.zeros((len(lag), 1, width, width, lag.shape[1]), lag.dtype)
        for term, _, start in block:
            for coefficient, matrix in term.summands(form.params, lag):
                matrix = jnp.pad(matrix.astype(lag.dtype), (start, width - start - term.order))
                change += matrix[None, None, :, :, None] * coefficient[:, None, None, None]
        parts.append(change)
    return jnp.concatenate(parts, axis=1)
