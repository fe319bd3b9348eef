PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs clients gpu

demo: $(BIN)/spmd-types
	! $(BIN)/spmd-types verify --nproc 2 examples/ddp.py --fault
	$(BIN)/spmd-types check --world-size 16384 examples/llama_405b.py

test: $(VENV)/installed
	$(BIN)/pytest -q -n 2 --dist loadfile

gpu: $(VENV)/installed
	$(BIN)/pytest -q -rsfE -m gpu

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/spmd-types lint examples
	$(BIN)/spmd-types check

docs: $(VENV)/installed
	$(BIN)/mkdocs build --strict --quiet

clients: export PYTHONPATH := $(CURDIR)
clients: .venv-clients/installed .venv-frameworks/installed .venv-deepspeed/installed
	.venv-clients/bin/python clients/run.py
	.venv-clients/bin/python -m pytest -q tests/script/test_triton.py
	.venv-clients/bin/python clients/stacks.py clients
	.venv-frameworks/bin/python clients/stacks.py frameworks
	.venv-deepspeed/bin/python clients/stacks.py deepspeed

# With the torch of the tests, so that `make test` does not download another. It warns without NumPy.
$(BIN)/spmd-types:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable . numpy $$(grep -om1 'torch==[0-9.]*' pyproject.toml)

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

.venv-%/installed: clients/requirements-%.txt
	$(PYTHON) -m venv $(@D)
	DS_BUILD_OPS=0 $(@D)/bin/pip install --quiet -r $<
	touch $@
