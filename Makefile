PYTHON ?= python3
# Unless PYTHON is given, the .venv takes the system's build of that version if it is faster.
VENV_PYTHON = $(if $(filter file,$(origin PYTHON)),$(shell $(PYTHON) .ci/faster_python.py),$(PYTHON))
VENV ?= .venv
BIN := $(VENV)/bin
PINS ?= --constraint constraints.txt
PYTEST := pytest -n 2 --dist worksteal
NO_CARD := CUDA_VISIBLE_DEVICES= $(BIN)/$(PYTEST)
ON_CARD := $(BIN)/python -m tests.softcard $(PYTEST)
# The oldest and the newest that pyproject.toml allows. Each brings the Triton that it was released with.
TORCHES := 2.11.0 2.16.0
MINUTES ?= 60
# A GPU machine's own torch suits its driver, so `make gpu` builds the .venv only where a package is missing.
NEEDED := torch triton transformers pyarrow pydantic tomli_w typer pynvml matplotlib hypothesis xdist pytest_timeout
NEEDED += psutil accelerate peft trl datasets chardet xopen python_calamine xlsxwriter
FIND_ALL := import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))

# Python compiles only what is imported, and once; pip would compile everything, on one core.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-main test-versions lint imports gpu

demo: $(VENV)/installed
	$(BIN)/domino-triton train --tp 2 --share-gpu --out run --overwrite

test: $(VENV)/installed
	$(MAKE) --no-print-directory -j 2 lint imports
	$(NO_CARD) -m "not gpu and not slow"
	$(MAKE) --no-print-directory test-main

test-all: test
	$(NO_CARD) -m "not gpu and slow"
	$(ON_CARD) -m "(gpu or softcard) and not main"

test-main: $(VENV)/installed
	$(ON_CARD) -m main

test-versions:
	for version in $(TORCHES); do $(MAKE) test-main VENV=.venv-$$version PINS=torch==$$version || exit; done

# Builds the simulated card and compiles the tests' imports while mypy has the other core. The tests report what fails.
imports:
	@$(BIN)/python -m tests.softcard pytest --collect-only >/dev/null 2>&1 || true

gpu:
	@python=$(PYTHON); \
	$$python -c "$(FIND_ALL)" $(NEEDED) || { $(MAKE) $(VENV)/peers && python=$(BIN)/python; } && \
	$$python -m bench.gpu --minutes $(MINUTES) $(FLAGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy domino_triton
	$(BIN)/python bench/tables.py --check

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(VENV_PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile $(PINS) --editable ".[dev]"
	touch $@

$(VENV)/peers: $(VENV)/installed
	$(BIN)/pip install --quiet --no-compile $(PINS) --editable ".[bench]"
	touch $@
