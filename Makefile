PYTHON ?= python3
RECIPE ?= quick
BIN := .venv/bin
READY := .venv/.ready
# Tiny models gain nothing from threads, and two workers that both use them slow each other down.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
# An experiment that is run in JupyterLab writes beside itself.
NOT_RUNS := --skip-folder-re '^[_.]|^runs$$'

.PHONY: setup study test test-slow test-cuda lint export outputs docs

setup: $(READY)

$(READY): settings.ini setup.py pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

study: $(READY)
	$(BIN)/vlm-evo study "$(RECIPE)"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(PYTEST) -m "not slow"

test-slow: $(READY)
	$(PYTEST) -m slow

test-cuda: $(READY)
	$(PYTEST) -m cuda

# After editing a notebook.
export: $(READY)
	$(BIN)/ruff format .
	$(BIN)/nbdev-export $(NOT_RUNS)

# Refresh the stored outputs of the library notebooks, or of those in NBS.
outputs: $(READY)
	$(BIN)/python scripts/refresh_outputs.py $(NBS)

# The notebooks as a site, in _docs. Without the check, nbdev would install Quarto for the whole machine.
docs: $(READY)
	@command -v quarto >/dev/null || { echo "make docs needs Quarto: https://quarto.org/docs/get-started/"; exit 1; }
	$(BIN)/nbdev-docs $(NOT_RUNS)
