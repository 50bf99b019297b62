PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Python must keep what it compiles; see the rule for .test.
export PYTHONDONTWRITEBYTECODE :=

TRAINERS := $(patsubst tests/trainers/environments/%.txt,$(VENV)/trainers/%,$(wildcard tests/trainers/environments/*.txt))
# Which of tests/real_writers/environments to test. `clis` has the coding agents from npm.
WRITERS ?= sdks agents
WRITERS_PYTHON := $(abspath $(VENV))/writers/python

.PHONY: dataset view test test-services test-trainers test-writers lint schemas expected benchmark

dataset: $(VENV)/.base  ## Build data-samples/ into out/
	$(BIN)/build-dataset data-samples -o out

view: dataset $(VENV)/.view  ## Open those in a browser
	$(BIN)/tracemill view out $(ARGS)

test: $(VENV)/.test  ## Every test that needs no server
	$(BIN)/pytest -n auto --dist worksteal --ignore=tests/services --ignore=tests/trainers

test-services: $(VENV)/.test $(VENV)/.peers  ## The S3 and Ray tests; see docs/scale.md
	PATH="$(abspath $(BIN)):$$PATH" scripts/with-services pytest -n 4 --dist loadgroup tests/services

test-trainers: $(VENV)/.test $(VENV)/.peers $(TRAINERS)  ## Our files in other trainers' own loaders
	TRACEMILL_TRAINERS=$(VENV)/trainers $(BIN)/pytest -n auto tests/trainers

test-writers: $(VENV)/.test $(WRITERS:%=$(VENV)/writers/%/.installed)  ## Real writers' logs against what a mock model received
	TRACEMILL_WRITERS="$(WRITERS:%=$(VENV)/writers/%)" scripts/on-loopback \
		$(BIN)/pytest -q -n auto --dist loadgroup tests/real_writers $(ARGS)

lint: $(VENV)/.test $(VENV)/.peers $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

schemas: $(VENV)/.base  ## Write again what follows from the declarations
	$(BIN)/python scripts/generate.py

expected: $(VENV)/.base  ## Write again the expected output beside each format's fixture
	$(BIN)/python scripts/expected.py

benchmark: $(VENV)/.test $(VENV)/.peers  ## See docs/performance.md
	$(BIN)/python benchmarks/compare.py $(ARGS)

# The pip that comes with Python 3.11 takes twice as long to choose versions.
$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q src
	touch $@

# A trainer and the versions that it needs, to go before the packages of $(VENV), whose torch it shares.
# torchaudio's compiled part needs CUDA, and it imports without it.
$(VENV)/trainers/%: tests/trainers/environments/%.txt | $(BIN)/python
	rm -rf $@ $@.partial
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@.partial --requirement $<
	rm -rf $@.partial/torchaudio/lib
	mv $@.partial $@

# OpenHands needs Python 3.12, and pi Node.js 22.
$(WRITERS_PYTHON)/bin/uv:
	micromamba create --quiet --yes --prefix $(WRITERS_PYTHON) --channel conda-forge python=3.12 uv

$(VENV)/writers/%/.installed: tests/real_writers/environments/%.txt | $(WRITERS_PYTHON)/bin/uv
	$(WRITERS_PYTHON)/bin/uv venv --quiet --clear --python $(WRITERS_PYTHON)/bin/python $(@D)
	$(WRITERS_PYTHON)/bin/uv pip install --quiet --no-deps --python $(@D) --requirement $<
	touch $@

$(VENV)/writers/clis/.installed: tests/real_writers/environments/clis.json
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge python=3.12 nodejs=22
	cp $< $(@D)/package.json
	PATH="$(abspath $(@D))/bin:$$PATH" npm install --prefix $(@D) --ignore-scripts --no-audit --no-fund --loglevel error
	touch $@

# Compiling every module of these packages takes longer than installing them, and the tests import few.
$(VENV)/.test: PIP_FLAGS := --no-compile

# One extra of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable ".[$*]"
	$(BIN)/python -m compileall -q -j 0 src
	touch $@
