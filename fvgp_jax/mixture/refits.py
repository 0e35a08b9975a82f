"""Carrying the joint EM on from an earlier fit, on stations that may be others."""

from functools import partial
from typing import Any

import jax
import numpy as np

from fvgp_jax._base.arrays import Array, PyTree, namespace, on_host
from fvgp_jax._base.blocks import map_points
from fvgp_jax._base.pytrees import take
from fvgp_jax.mixture.components import Channels
from fvgp_jax.mixture.fields import fields_at, log_spread
from fvgp_jax.mixture.joint_em import JointEM, Member
from fvgp_jax.mixture.scales import Scale
from fvgp_jax.mixture.selection import blended
from fvgp_jax.optimize.space import Space, split
from fvgp_jax.parameters.ranges import Parameter


def search_of(space: Space) -> Array:
    """What a fit keeps of its `Space`, (5, P): the fields of each entry's `Parameter`."""
    space, xp = on_host(space), namespace(on_host(space))
    step = space.unit * xp.where(space.log, space.start, 1)
    return xp.stack([space.start, space.low, space.high, step, space.log.astype(step.dtype)])


def parameters_of(earlier: Any) -> PyTree:
    """The tree of `Parameter`s that a `MixtureFit` was searched over."""
    leaves, structure = jax.tree.flatten(take(earlier.gps.params, (0, 0)))
    parts = zip(split(np.asarray(earlier.search), map(np.shape, leaves)), leaves, strict=True)
    return jax.tree.unflatten(
        structure,
        [Parameter(np.asarray(a[0], leaf.dtype), a[1], a[2], a[3], a[4] > 0) for a, leaf in parts],
    )


def resumed(
    em: JointEM, earlier: Any, centre: Array, scale: Array, value_scale: Scale | None
) -> tuple[list[Member], np.ndarray]:
    """The mixtures of a `MixtureFit`, trained on stations in these units; and their shares."""
    fields, uncertainty = _predicted(earlier, np.asarray(em.stations.x))
    old, new = on_host(((earlier.centre, earlier.scale), (centre, scale)))
    scales = (Scale.of() if s is None else on_host(s) for s in (earlier.value_scale, value_scale))
    fields, uncertainty = _converted(fields, uncertainty, old, new, *scales)
    points = em.smoother.clipped(_points(earlier, on_host(em.smoother.space)))
    em, edges = em.for_blend() if len(earlier.sizes) > 1 else em, np.cumsum(earlier.sizes)
    members = [
        em.run(em.resume(fields[:, own], uncertainty[:, own], points[own])).member
        for own in map(slice, edges - earlier.sizes, edges, strict=True)
    ]
    return members, blended(em, members)[0]


def _predicted(earlier: Any, x: np.ndarray) -> tuple[Array, Array]:
    """The earlier fields at x and their variances, (N, K, C). A known station keeps its own."""
    parts = earlier.snapshot, earlier.gps, earlier.state, earlier.typical_log_variance
    predicted = on_host(map_points(partial(fields_at, *parts), x, len(earlier.x), earlier))
    known_x, valid, *own = on_host(
        (earlier.x, earlier.valid, earlier.station_fields, earlier.station_uncertainty)
    )
    numbers = {known_x[i].tobytes(): i for i in np.flatnonzero(valid)}
    station = np.array([numbers.get(row.tobytes(), -1) for row in x])
    fields, uncertainty = (
        np.where(station[:, None, None] >= 0, a[station], b)
        for a, b in zip(own, predicted, strict=True)
    )
    return fields, uncertainty


def _converted(
    fields: Array, uncertainty: Array, old: Any, new: Any, before: Scale, now: Scale
) -> tuple[Array, Array]:
    """Fields in other units, by where the values one standard deviation from each mean now lie."""
    channels, variances = Channels.of(fields), Channels.of(uncertainty)
    std = np.exp(channels.log_variance / 2)
    values = before.from_latent(
        old[0] + old[1] * np.array([channels.mean - std, channels.mean + std])
    )
    low, high = (now.to_latent(values) - new[0]) / new[1]
    # A component that lies out of the new scale's range stays where it is.
    moves = np.isfinite(high - low) & (high > low)
    stretch = np.where(moves, (high - low) / (2 * std), 1)
    rows, columns = np.tril_indices(std.shape[-1], -1)
    ratio = stretch[..., rows] / stretch[..., columns]
    channels = channels._replace(
        mean=np.where(moves, (low + high) / 2, channels.mean),
        log_variance=channels.log_variance + 2 * np.log(stretch),
        coupling=channels.coupling * ratio,
    )
    variances = variances._replace(mean=variances.mean * stretch**2)
    return channels.joined().astype(fields.dtype), variances.joined().astype(fields.dtype)


def _points(earlier: Any, space: Space) -> np.ndarray:
    """Of the earlier GPs, (K, C, Q)."""
    gps, fields, typical, valid = on_host(
        (earlier.gps, earlier.station_fields, earlier.typical_log_variance, earlier.valid)
    )
    params = [a.reshape(*gps.centre.shape, -1) for a in jax.tree.leaves(gps.params)]
    spread = log_spread(fields, typical).transpose(1, 2, 0)
    own = gps.power_and_shift(spread, valid)
    return np.concatenate([space.coordinates(np.concatenate(params, axis=-1)), own], axis=-1)
