"""Every feature of exact regression, through each interface, beside the fastest peer that has it.

Calls inside jit meet all peers. Plain calls and the class, which convert and check NumPy input each
time, meet the peers that do not need jit. Each of our rows comes from a new process.
"""

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness import arguments, digits, header, isolated, require_same, row, timed
from benchmarks.libraries import Problem
from benchmarks.libraries.ours import Class, Functions, Jitted
from benchmarks.libraries.peers import PEERS, Lapack

# name: (method, kernel, number of new points)
FEATURES = {
    "likelihood": ("likelihood", "matern", 0),
    "gradient": ("gradient", "matern", 0),
    "gradient, sum kernel": ("gradient", "sum", 0),
    "gradient, own kernel": ("gradient", "own", 0),
    "fit": ("fit", "matern", 0),
    "condition": ("condition", "matern", 0),
    "predict 1": ("predict", "matern", 1),
    "predict 1,000": ("predict", "matern", 1000),
    "predict 100,000": ("predict", "matern", 100_000),
    "mean's slope at 100": ("mean_gradient", "matern", 100),
    "covariance of 300": ("covariance", "matern", 300),
    "10 draws at 300": ("sample", "matern", 300),
    "leave one out": ("leave_one_out", "matern", 0),
    "append 1, predict 1": ("append", "matern", 1),
}
INTERFACES = {"jit": Jitted, "plain": Functions, "class": Class}
KERNELS = {"sum": {"jit", "gpytorch", "gpjax", "tinygp", "sklearn"}, "own": {"jit", "tinygp"}}
LIBRARIES = INTERFACES | PEERS | {"lapack": Lapack}


def applies(library, feature, size):
    method, kernel, count = FEATURES[feature]
    # Cases that take minutes. `fit` and `likelihood` time the large sizes.
    if size > 1000 and (count > 1000 or method == "fit"):
        return False
    if library in ("fvgp", "gpytorch") and count > 1000:  # far behind at 1,000 points already
        return False
    if library == "fvgp" and size > 1000 and method == "gradient":
        return False
    return hasattr(LIBRARIES[library], method) and library in KERNELS.get(kernel, LIBRARIES)


def measure(library, feature, size, dimension):
    method, kernel, count = FEATURES[feature]
    problem = Problem.of(size, dimension, kernel)
    call = getattr(LIBRARIES[library](problem), method)(*[problem.points(count)][: count > 0])
    return timed(call, seconds=0.3, least=1)


def measure_peer(library, features, *shape):
    """Each feature with one BLAS thread or with all, whichever is faster."""

    def with_threads(feature, threads):
        with threadpool_limits(threads):
            return measure(library, feature, *shape)

    tries = {name: [with_threads(name, threads) for threads in (1, None)] for name in features}
    return {name: min(both, key=lambda r: r["later"]) for name, both in tries.items()}


def check(feature, result, expected, library):
    method = FEATURES[feature][0]
    if method == "fit":
        assert expected > result - 0.01, f"{library} fits better: {result} against {expected}"
    elif method == "sample":  # other random numbers
        assert np.shape(result) == np.shape(expected) and np.isfinite(result).all()
    else:
        require_same(result, expected, f"{library}, {feature}", floor=1e-5)


def fastest(rivals):
    """The least time among peers' results, and a cell that names the peer."""
    if not rivals:
        return np.nan, ""
    name = min(rivals, key=lambda peer: rivals[peer]["later"])
    return rivals[name]["later"], f"{name} {digits(1e3 * rivals[name]['later'])}"


def cell(result, peer_seconds):
    if result is None:
        return ""
    gain = f" ({peer_seconds / result['later']:.1f}x)" if peer_seconds > 0 else ""
    return digits(1e3 * result["later"]) + gain


def survey(features, peers, *shape):
    theirs = {
        peer: isolated(
            measure_peer, peer, [f for f in features if applies(peer, f, shape[0])], *shape
        )
        for peer in (*peers, "lapack")
    }
    columns = "jit", "fastest peer", "plain", "class", "fastest without jit", "LAPACK"
    header("N = {:,}, D = {}".format(*shape), *columns, "first call, s", "GB")
    for feature in (f for f in features if applies("jit", f, shape[0])):
        rivals = {peer: theirs[peer][feature] for peer in peers if feature in theirs[peer]}
        ours = {
            name: isolated(measure, name, feature, *shape)
            for name in INTERFACES
            if applies(name, feature, shape[0])
        }
        expected = ours["jit"]["result"]
        for library, other in (rivals | ours).items():
            check(feature, other["result"], expected, library)
        worse = feature == "fit" and all(r["result"] < expected - 1 for r in rivals.values())
        unjitted = {
            p: r for p, r in rivals.items() if p not in ("tinygp", "gpjax") and len(ours) > 1
        }
        (best, named), (best_plain, named_plain) = fastest(rivals), fastest(unjitted)
        row(
            feature + " (peers end in a worse optimum)" * worse,
            cell(ours["jit"], best),
            named,
            cell(ours.get("plain"), best_plain),
            cell(ours.get("class"), best_plain),
            named_plain,
            cell(theirs["lapack"].get(feature), np.nan),
            " / ".join(f"{result['first']:.1f}" for result in ours.values()),
            f"{max(result['peak_gb'] for result in ours.values()):.1f}",
        )


def main():
    shapes = ["30x1", "300x5", "300x30", "3000x5"]
    args = arguments(__doc__, shapes=shapes, features=list(FEATURES), peers=list(PEERS))
    for shape in args.shapes:
        survey(args.features, args.peers, *map(int, shape.split("x")))


if __name__ == "__main__":
    main()
