PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt --editable
FOR_RUNNING := .venv/.installed-for-running
FOR_DEVELOPING := .venv/.installed-for-developing

.PHONY: run test unit lint screenshots

run: $(FOR_RUNNING)
	$(BIN)/gputui $(ARGS)

test: $(FOR_DEVELOPING)
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

unit: $(FOR_DEVELOPING)
	$(BIN)/pytest tests/unit $(ARGS)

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
