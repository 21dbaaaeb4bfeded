PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: install demo test test-cluster lint

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/ds-latent demo

test: install
	$(BIN)/pytest

# Needs root and the Debian packages that .ci/run installs.
test-cluster: install
	$(BIN)/pip install --quiet mpi4py mpich
	$(BIN)/pytest tests/cluster

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
