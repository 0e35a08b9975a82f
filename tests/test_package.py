import ast
from pathlib import Path

import pytest
from oracles import run_python

import fvgp_jax as fv
from fvgp_jax.demo import flights

ROOT = Path(fv.__file__).parent
LAYERS = [
    {"_base"},
    {"data"},
    {"parameters"},
    {"optimize", "kernels", "means", "noise", "likelihoods"},
    {"model"},
    {"solvers"},
    {"inference"},
    {"training"},
    {"mixture"},
]  # everything else is a shell, above these


def layer(name):
    return next((i for i, names in enumerate(LAYERS) if name in names), len(LAYERS))


def test_imports_point_down_the_layers():
    checked = 0
    for path in ROOT.rglob("*.py"):
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fvgp_jax"):
                parts = node.module.split(".")
                for target in parts[1:2] or [alias.name for alias in node.names]:
                    assert layer(target) <= layer(own), f"{path.name} imports {target}"
                    checked += 1
    assert checked > 100


def test_import_changes_nothing_and_starts_nothing():
    run_python("""
import sys, jax, fvgp_jax
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert not {"blackjax", "numpyro", "optax", "matplotlib", "sklearn", "dask"} & set(sys.modules)
assert jax.random.normal(jax.random.key(0)).dtype == "float32"
""")


def test_demo_beats_one_gaussian_and_draws(tmp_path, capsys):
    flights.run(tmp_path / "figure.png")
    lines = capsys.readouterr().out.splitlines()
    single, mixture = (float(line.split()[-3]) for line in lines if line.endswith("points"))
    assert mixture < single - 0.3
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    assert flights.flight_delays()[2].sum() == pytest.approx(327_346)
