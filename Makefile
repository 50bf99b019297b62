PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: dataset test test-services lint schemas benchmark

dataset: $(VENV)/.base  ## Build data-samples/ into out/
	$(BIN)/build-dataset data-samples -o out

test: $(VENV)/.test  ## Every test that needs no server
	$(BIN)/pytest -n auto --ignore=tests/services

test-services: $(VENV)/.test $(VENV)/.peers  ## The S3 and Ray tests; see docs/scale.md
	PATH="$(abspath $(BIN)):$$PATH" scripts/with-services pytest tests/services

lint: $(VENV)/.test $(VENV)/.peers $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

schemas: $(VENV)/.base  ## Write again what follows from the declarations
	$(BIN)/python scripts/generate.py

benchmark: $(VENV)/.test $(VENV)/.peers  ## See docs/performance.md
	$(BIN)/python benchmarks/compare.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q src
	touch $@

# One extra of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	$(BIN)/python -m compileall -q src
	touch $@
