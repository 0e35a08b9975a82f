PYTHON ?= python3
VENV ?= .venv
# The tests are mostly compilation, and a quarter of that is LLVM's optimiser. `XLA=` keeps it on.
XLA ?= --xla_backend_optimization_level=0
BIN := $(abspath $(VENV))/bin

.PHONY: demo test docs wheel

demo: $(VENV)/plot.installed
	$(BIN)/python -m fvgp_jax

test: $(VENV)/dev.installed $(VENV)/stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=$(VENV)/stubs $(BIN)/mypy
	OPENBLAS_NUM_THREADS=1 XLA_FLAGS=$(XLA) $(BIN)/pytest -n 2 --dist loadfile

# Build the manual, and run the notebooks without changing them.
docs: $(VENV)/docs.installed
	$(BIN)/mkdocs build --strict
	PATH=$(BIN):$$PATH jupyter execute notebooks/*.ipynb

# Build the wheel, and run the demo from it outside the checkout.
wheel: $(VENV)/plot.installed
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .
	away=$$(mktemp -d) && $(BIN)/pip install --quiet --no-deps --target $$away dist/*.whl \
		&& (cd $$away && $(BIN)/python -m fvgp_jax) && rm -r $$away

# mypy reads the types of this NumPy. With later ones, `a + b * c` on an Array takes it minutes.
$(VENV)/stubs: | $(VENV)/dev.installed
	$(BIN)/pip install --quiet --target $@ --only-binary :all: --python-version 3.13 "numpy<2.5"

$(VENV)/%.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
