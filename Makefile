PYTHON ?= python3
VENV ?= .venv
# Extra arguments for pip, such as PINS="jax==0.10.2".
PINS ?=
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.base
	$(BIN)/jmp-scale demo $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e . $(PINS)
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[dev]" $(PINS)
	touch $@ $(VENV)/.base
