PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0

# Of all that is installed, only what gets imported is compiled, and only once.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test test-all releases corners lint api bench bench-all clean

# Finds the bug in an example model. Status 3 is opscope's "a fault was found".
demo: $(VENV)/.demo
	$(BIN)/opscope run examples/detector.py; test $$? -eq 3

quick: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pytest --quick -n 2 --dist worksteal

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

test-all: lint
	$(BIN)/pytest --thorough -n 2 --dist worksteal
	OPSCOPE_TAP=python $(BIN)/pytest --thorough -n 2 --dist worksteal -m torch --ignore tests/test_cases.py

# Takes hours. It ends with the table for docs/support.md.
releases: $(VENV)/.dev
	rm -rf build/releases
	$(BIN)/nox

# Side by side, as most of the time goes on installing.
corners: $(VENV)/.dev
	$(BIN)/nox -s 'corners(old)' & $(BIN)/nox -s 'corners(new)'; new=$$?; wait $$! && exit $$new

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

api: $(VENV)/.dev
	$(BIN)/python docs/make_api.py

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/overhead.py

bench-all: bench
	for name in memory startup reading findings ranks diff report tfdbg sweep libraries; do $(BIN)/python benchmarks/$$name.py || exit; done

clean:
	rm -rf $(VENV) .nox build opscope-runs

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/pip
	$(INSTALL) $(TORCH) --editable .
	touch $@

# pip picks PyTorch's build as it does for the demo. uv installs the rest in a quarter of pip's time.
$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) $(TORCH) uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[dev]'
	touch $@
