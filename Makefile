PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
OLDEST := build/oldest
# A file's tests share their fixtures, so each file stays on one worker.
PARALLEL ?= -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: install demo docs gpu-check test test-fast test-cluster test-oldest lint

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/ds-latent demo

docs: install
	$(BIN)/python tools/settings_page.py

# It installs nothing, since a GPU's host may have no network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) tools/gpu_check.py

test: install
	$(BIN)/pytest $(PARALLEL)

test-fast: install
	$(BIN)/pytest $(PARALLEL) tests/distributed/test_stored.py tests/unit

# Needs root and the Debian packages that .ci/run installs.
test-cluster: install
	$(BIN)/pip install --quiet mpi4py mpich
	$(BIN)/pytest tests/cluster

# The lower bounds in pyproject.toml, but torch's. TESTS picks some files.
test-oldest:
	$(PYTHON) -m venv $(OLDEST)
	grep -oE '[a-z0-9-]+>=[0-9.]+' pyproject.toml | grep -vE '^(torch|setuptools)>' | sed 's/>=/==/' >$(OLDEST)/pins.txt
	$(OLDEST)/bin/pip install --quiet "$(TORCH)"
	$(OLDEST)/bin/pip install --quiet --constraint $(OLDEST)/pins.txt ".[dev]"
	$(OLDEST)/bin/pytest $(TESTS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
