"""`python -m fvgp_jax`: the demo."""

import argparse
from pathlib import Path

from fvgp_jax.demo import flights

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m fvgp_jax", description=flights.__doc__)
    parser.add_argument(
        "--figure", type=Path, default=Path("flight_delays.png"), help="where to write the figure"
    )
    figure = parser.parse_args().figure
    if not figure.parent.is_dir():
        parser.error(f"the folder {figure.parent} does not exist")
    flights.run(figure)
