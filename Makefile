PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt --editable
FOR_RUNNING := .venv/.installed-for-running
FOR_DEVELOPING := .venv/.installed-for-developing

# More processes than two cores can run, as many tests mostly wait. tests/conftest.py orders the files.
JOBS ?= 4
IN_PARALLEL := -n $(JOBS) --dist loadfile --no-loadscope-reorder
TORCH_oldest := torch==2.6.*
TORCH_newest := torch
PROBE_TESTS := $(wildcard tests/probe) $(patsubst %,tests/end_to_end/test_%.py, \
	commands diagnoses evidence findings generated_loops guard loops odd_losses parallel profilers \
	reporting speedups tune work workers)

# Or each of the tests' many Pythons would compile gputui again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-gpu test-torch unit lint screenshots
.PRECIOUS: .venvs/torch-%/.installed

run: $(FOR_RUNNING)
	$(BIN)/gputui $(ARGS)

test: $(FOR_DEVELOPING)
	$(BIN)/pytest $(IN_PARALLEL) $(ARGS)

# Each test by itself, as no two of these share a fixture.
test-gpu: $(FOR_DEVELOPING)
	$(BIN)/pytest -n 6 tests/gpu $(ARGS)

test-torch: test-torch-oldest test-torch-newest

test-torch-%: .venvs/torch-%/.installed
	.venvs/torch-$*/bin/python -c 'import torch; print("torch", torch.__version__)'
	.venvs/torch-$*/bin/pytest $(IN_PARALLEL) $(PROBE_TESTS) $(ARGS)

unit: $(FOR_DEVELOPING)
	$(BIN)/pytest tests/unit tests/probe $(ARGS)

lint: $(FOR_DEVELOPING)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

screenshots: $(FOR_RUNNING)
	$(BIN)/python screenshots/draw.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(FOR_RUNNING): pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

$(FOR_DEVELOPING): pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch $@ $(FOR_RUNNING)

# Everything but torch keeps its version from constraints.txt. Remove the folder to get a later release.
.venvs/torch-%/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	grep -v '^torch==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/pip install --constraint $(@D)/constraints.txt --upgrade '$(TORCH_$*)' --editable '.[dev]'
	touch $@
