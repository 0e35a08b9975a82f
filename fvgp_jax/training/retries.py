"""Where to search again, when a fit has left structure in its residuals or a scale has collapsed."""

from dataclasses import field

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, is_eager, namespace, on_host
from fvgp_jax._base.padding import capacity, pad_rows
from fvgp_jax._base.pytrees import STATIC, pytree, take
from fvgp_jax.data.inputs import require_count
from fvgp_jax.inference.posterior import state_of
from fvgp_jax.model.prior import Prior
from fvgp_jax.model.tiled import Tiled
from fvgp_jax.optimize.loss import EagerLoss, Loss
from fvgp_jax.parameters.ranges import Parameter, Seeker, is_parameter
from fvgp_jax.solvers.gaussian import floored_noise

RETRIES = 10
_NOISE, _LENGTH = ((jax.tree_util.DictKey(name),) for name in ("noise_variance", "lengthscale"))
_NOISE_LEFT = 0.2  # of the noise, once what the residuals showed is explained
_PROMISING = 3.0  # nats that a multiple may lose at first, since the rest is not fitted to it
_FAR = 7.0  # in log space: a factor of a thousand from the default start


@pytree
class Retries:
    """A `Proposer`. Each clue of a parameter restarts its term of the kernel, with less noise.

    Attributes:
        most: How many retries there may be.
        terms: For each leaf, a number that it shares with the others of its term; -1 for the noise.
        seekers: For each leaf, its `Parameter.seek`.
        usual: The default starts, (P,), or NaN for parameters of the user's own.
    """

    loss: Loss
    most: int = field(metadata=STATIC)
    terms: tuple[int, ...] = field(metadata=STATIC)
    is_length: tuple[bool, ...] = field(metadata=STATIC)
    seekers: list[Seeker | None]
    usual: Array

    @staticmethod
    def of(parameters: PyTree, loss: Loss, most: int = RETRIES) -> "Retries":
        """For a tree of `Parameter`s, and the loss that was made from it."""
        flat = jax.tree.leaves_with_path(on_host(parameters), is_parameter)
        xp, parents = namespace(flat), [path[:-1] for path, _ in flat]
        terms = tuple(-1 if path == _NOISE else parents.index(path[:-1]) for path, _ in flat)
        usual = [xp.broadcast_to(_usual(p), p.start.shape).ravel() for _, p in flat]
        usual = xp.concatenate([loss.space.start[:0], *usual]).astype(loss.space.start.dtype)
        is_length = tuple(path[-1:] == _LENGTH for path, _ in flat)
        seekers = [parameter.seek for _, parameter in flat]
        return Retries(
            loss, require_count(most, "retries", least=0), terms, is_length, seekers, usual
        )

    @property
    def count(self) -> int:
        return 1 + sum(seek.count + len(seek.factors) for seek in self.seekers if seek)

    def _residuals(self, point: Array) -> Array:
        """What the fit leaves of each value, in units of its noise."""
        objective, eager = self.loss.objective, isinstance(self.loss, EagerLoss) and is_eager()
        prior = (Tiled if eager else Prior)(objective.model, self.loss.space.params(point))
        factor, weights, *_ = state_of(prior, objective.data)
        solved, variance, sites = on_host(
            (factor.solved_residual(prior, weights), factor.variance, factor.sites)
        )
        residuals = solved * floored_noise(variance, sites.finite_noise) ** 0.5
        return pad_rows(residuals, capacity(len(residuals)))

    def __call__(self, point: Array) -> tuple[Array, Array]:
        space, now = self.loss.space, self.loss.space.flat(point)
        xp, sizes = namespace(space, self.usual, point), [int(np.prod(s)) for s, _ in space.leaves]
        leaf, term = np.repeat(range(len(sizes)), sizes), np.repeat(self.terms, sizes)
        is_own = xp.isnan(self.usual)
        usual = xp.clip(xp.where(is_own, now, self.usual), space.low, space.high)

        # From the user's start, a scale may get stuck so far out that its gradient vanishes.
        is_far = space.log & (xp.abs(space.unit * (point - space.coordinates(usual))) > _FAR)
        is_warm = (~is_own & (usual != space.start)).any()
        values, evidence = [usual[None]], [(is_warm & is_far.any())[None]]

        cycles = [
            t for t, seek in zip(self.terms, self.seekers, strict=True) if seek and seek.factors
        ]
        quieter = xp.clip(_NOISE_LEFT * now, usual * np.exp(-_FAR), usual)
        residuals = self._residuals(point) if any(self.seekers) else None
        for i, seek in enumerate(self.seekers):
            if seek is not None:
                clues = seek(residuals, now[leaf == i])
                # A trend that has stood in for a cycle must give it up.
                restarted = (term == self.terms[i]) | (bool(seek.factors) & ~np.isin(term, cycles))
                base = xp.where(term == -1, quieter, xp.where(restarted, usual, now))
                place = np.clip(np.arange(len(now)) - sum(sizes[:i]), 0, sizes[i] - 1)
                values.append(xp.where((leaf == i)[None], clues.values[:, place], base[None]))
                frozen = (space.low == space.high)[leaf == i].all()
                evidence.append(clues.evidence * ~frozen)
        rows = take(space, np.newaxis)

        def inside(values: Array) -> Array:
            return rows.coordinates(xp.clip(values, rows.low, rows.high)).astype(now.dtype)

        # A cycle keeps its detail if its length scale, a share of the period, moves the other way.
        is_length = np.repeat(self.is_length, sizes)
        points = [inside(xp.concatenate(values))]
        if multiples := [
            now
            * np.where(
                leaf == i, factor, np.where(is_length & (term == self.terms[i]), 1 / factor, 1)
            )
            for i, seek in enumerate(self.seekers)
            for factor in (seek.factors if seek else ())
        ]:
            points.append(inside(xp.stack(multiples)))
            losses = on_host(self.loss.at(xp.concatenate([point[None], points[-1]])))
            moved = xp.abs(points[-1] - point[None]).max(axis=1) > 1
            evidence.append(moved * (losses[0] + _PROMISING - losses[1:]))
        return xp.concatenate(points), xp.nan_to_num(
            xp.concatenate(evidence).astype(now.dtype), neginf=0
        )


def _usual(parameter: Parameter) -> Array | float:
    if parameter.usual is not None:
        return parameter.usual
    return parameter.start if parameter.prior or parameter.seek else np.nan
