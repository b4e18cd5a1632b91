PYTHON ?= python3
RECIPE ?= quick
BIN := .venv/bin
READY := .venv/.ready
# Tiny models gain nothing from threads, and two workers that both use them slow each other down.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: setup study test test-slow test-cuda lint export outputs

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
	$(BIN)/nbdev-export

# Refresh the stored outputs of the library notebooks, or of those in NBS.
outputs: $(READY)
	$(BIN)/python scripts/refresh_outputs.py $(NBS)
