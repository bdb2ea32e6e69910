PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadscope

# `make install CPU_ONLY=1` takes PyTorch's CPU wheels, which spares 4 GB of CUDA libraries.
CPU_WHEELS ?= https://download.pytorch.org/whl/cpu

.PHONY: install demo test test-real test-unit lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
ifdef CPU_ONLY
	$(BIN)/python -m pip install --no-deps --constraint constraints.txt --index-url $(CPU_WHEELS) torch torchvision
endif
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/otx-opt demo

test: install
	$(PYTEST)

test-unit: install
	$(PYTEST) tests/unit

# OTX_OPT_DATA names the folder with the datasets of docs/benchmarks.md.
test-real: install
	$(BIN)/pytest -m real_data

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=api:tasks $(BIN)/lint-imports
