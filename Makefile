PYTHON ?= python3
VENV ?= .venv
# Extra arguments for pip, such as PINS="jax==0.10.2".
PINS ?=
BIN := $(VENV)/bin
# The compilers change how JAX starts, so they get an environment of their own.
COMPILERS_VENV ?= $(VENV)-compilers

.PHONY: demo test test-compilers accelerator-check lint bench docs notebooks check-notebooks \
	check-examples check-install

demo: $(VENV)/.base
	$(BIN)/jmp-scale demo --policy mixed $(ARGS)

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n 2 $(ARGS)

test-compilers: $(COMPILERS_VENV)/.gpu-compiler
	bash .ci/test-compilers $(COMPILERS_VENV)/bin/python $(ARGS)

# Installs nothing, as a GPU machine may have no network. PYTHON must have JAX, Flax and optax.
accelerator-check:
	$(PYTHON) -m benchmarks.accelerator $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/mkdocs build --strict

check-examples: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 tests/examples $(ARGS)

RUN_NOTEBOOKS := jupyter nbconvert --to notebook --execute notebooks/*.ipynb \
	--ExecutePreprocessor.record_timing=False

# Runs the notebooks at full size, where one needs the GPU compiler, and stores their outputs.
notebooks: $(COMPILERS_VENV)/.gpu-compiler
	$(COMPILERS_VENV)/bin/python -m pip install -q -e ".[notebooks]"
	JAX_PLATFORMS=cpu $(COMPILERS_VENV)/bin/$(RUN_NOTEBOOKS) --inplace

check-notebooks: $(VENV)/.dev
	JMP_SCALE_SMALL=1 $(BIN)/$(RUN_NOTEBOOKS) --output-dir $(VENV)/notebooks

check-install:
	bash .ci/check-install $(PYTHON)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e . $(PINS)
	touch $@

$(VENV)/.test $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]" $(PINS)
	touch $@ $(VENV)/.base $(VENV)/.test

$(COMPILERS_VENV)/.gpu-compiler: pyproject.toml
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -e ".[test,gpu-compiler]" $(PINS)
	touch $@
