"""Draw the README's chart from the first table of docs/benchmarks.md."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"


def main():
    table = (DOCS / "benchmarks.md").read_text().split("\n| JAX | N |")[1].split("\n\n")[0]
    head, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    names = [name.removesuffix(", ms") for name in head[:4]]
    figure = Figure(figsize=(2.3 * len(rows), 2.6), layout="constrained")
    for ax, (version, size, *cells) in zip(
        figure.subplots(1, len(rows), sharey=True), rows, strict=True
    ):
        times = [float(cell.replace(",", "") or 0) for cell in cells[:4]]
        bars = ax.barh(names[::-1], times[::-1], color=["0.7"] * 3 + ["C0"])
        ax.bar_label(bars, [cell or "not run" for cell in cells[3::-1]], padding=2, fontsize=8)
        ax.set(title=f"N = {size}, JAX {version}", xlim=(0, 1.35 * max(times)), xticks=[])
        ax.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Log-likelihood and gradient, in milliseconds on two CPU cores")
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
