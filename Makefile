PYTHON ?= python3
BIN := .venv/bin
MINUTES ?= 60
# A GPU machine's own torch suits its driver, so `make gpu` builds the .venv only where a package is missing.
NEEDED := torch triton transformers pyarrow pydantic tomli_w typer pynvml matplotlib hypothesis xdist pytest_timeout
NEEDED += psutil accelerate peft trl datasets
FIND_ALL := import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))

# Python compiles only what is imported, and once; pip would compile everything, on one core.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint imports gpu

demo: .venv/installed
	$(BIN)/domino-triton train --tp 2 --share-gpu --out run --overwrite

test: .venv/installed
	$(MAKE) --no-print-directory -j 2 lint imports
	$(BIN)/pytest -n 2 --dist worksteal

# Compiles the tests' imports while mypy has the other core. The tests themselves report what fails.
imports:
	@$(BIN)/pytest --collect-only >/dev/null || true

gpu:
	@python=$(PYTHON); \
	$$python -c "$(FIND_ALL)" $(NEEDED) || { $(MAKE) .venv/peers && python=$(BIN)/python; } && \
	$$python -m bench.gpu --minutes $(MINUTES) $(FLAGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy domino_triton
	$(BIN)/python bench/tables.py --check

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@

.venv/peers: .venv/installed
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[bench]"
	touch $@
