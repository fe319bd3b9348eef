PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs clients

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/spmd-types lint examples
	$(BIN)/spmd-types check

docs: $(VENV)/installed
	$(BIN)/mkdocs build --strict --quiet

clients: .venv-clients/installed
	PYTHONPATH=$(CURDIR) .venv-clients/bin/python clients/run.py

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# Its dependencies would bring the other package of this name, since this one is not installed there.
.venv-clients/installed: clients/requirements.txt
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --quiet -r clients/requirements.txt
	.venv-clients/bin/pip install --quiet --no-deps torchtitan==0.4.0
	touch $@
