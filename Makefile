PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-real lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/otx-opt demo

test: install
	$(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadscope

# OTX_OPT_DATA names the folder with the datasets of docs/benchmarks.md.
test-real: install
	$(BIN)/pytest -m real_data

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=api:tasks $(BIN)/lint-imports
