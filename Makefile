PYTHON ?= python3
BIN := .venv/bin
MINUTES ?= 60
# A GPU machine's own torch suits its driver, so `make gpu` builds the .venv only where a package is missing.
NEEDED := torch triton transformers pyarrow pydantic tomli_w typer pynvml matplotlib hypothesis xdist pytest_timeout
NEEDED += accelerate peft trl datasets
FIND_ALL := import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))

.PHONY: demo test lint gpu

demo: .venv/installed
	$(BIN)/domino-triton train --tp 2 --share-gpu --out run --overwrite

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

gpu:
	@python=$(PYTHON); \
	$$python -c "$(FIND_ALL)" $(NEEDED) || { $(MAKE) .venv/installed && python=$(BIN)/python; } && \
	$$python -m bench.gpu --minutes $(MINUTES) $(FLAGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy domino_triton
	$(BIN)/python bench/tables.py --check

# pip would compile on one core. A few packages ship files that this Python cannot compile, and never imports.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib domino_triton domino_triton/kernels/ domino_triton/scheduler/ || true
	touch $@
