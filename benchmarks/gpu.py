"""On a GPU, in float64: the likelihood's gradient beside GPyTorch's on the same card; and fits."""

from benchmarks.batches import problems, under_vmap
from benchmarks.harness import digits, header, isolated, require_same, row, timed
from benchmarks.libraries import Problem
from benchmarks.libraries.ours import Functions, Jitted
from benchmarks.libraries.peers import Gpytorch

SIZES = 1000, 4000, 12000


def gpytorch():
    import torch

    torch.set_default_device("cuda")
    return {size: timed(Gpytorch(Problem.of(size, 3)).gradient(), 0.3) for size in SIZES}


def ours():
    import jax

    assert jax.default_backend() == "gpu"
    small, large = Functions(Problem.of(100, 3)), Functions(Problem.of(8000, 3))
    calls = {size: Jitted(Problem.of(size, 3)).gradient() for size in SIZES} | {
        "`fit`, N = 100": small.fit(),
        "`fit`, N = 8,000": large.fit(),
        "`predict` 10,000 points, N = 8,000": large.predict(large.problem.points(10_000)),
        "`vmap` of 200 fits, N = 48 to 60": under_vmap(problems(200, (48, 60))),
    }
    return {name: timed(call, 0.3) for name, call in calls.items()}


def main():
    results, peer = isolated(ours), isolated(gpytorch)
    header("job", "first call, s", "later, ms", "GPyTorch, ms", "speed-up")
    for name, result in results.items():
        if name == "peak_gb":
            continue
        cells = "", ""
        if name in SIZES:
            require_same(peer[name]["result"], result["result"], "GPyTorch")
            later = peer[name]["later"]
            cells = digits(1e3 * later), f"{later / result['later']:.1f}x"
            name = f"likelihood and gradient, N = {name:,}"
        row(name, digits(result["first"]), digits(1e3 * result["later"]), *cells)


if __name__ == "__main__":
    main()
