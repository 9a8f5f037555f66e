PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
SOURCES := pyproject.toml setup.py $(shell find csrc -type f)

.PHONY: demo test test-slow test-transformers-4 lint bench

demo: $(VENV)/.package
	$(BIN)/rlkernels audit
	$(BIN)/python examples/quickstart.py

# Two workers of one thread each; tests of threading set their own count.
test: $(VENV)/.package $(VENV)/.tools
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: $(VENV)/.package $(VENV)/.tools
	$(BIN)/pytest -m slow

# Inference Endpoints runs the handler on this older Transformers. The newer hub's pytest plugin cannot load beside it.
test-transformers-4: $(VENV)/.package $(VENV)/.tools
	$(INSTALL) --no-deps --upgrade --target $(VENV)/transformers-4 \
		transformers==4.51.3 tokenizers==0.21.4 huggingface-hub==0.36.2
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(abspath $(VENV))/transformers-4 $(BIN)/pytest tests/serving

lint: $(VENV)/.package $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.package $(VENV)/.tools
	$(BIN)/pytest benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: $(SOURCES) constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

$(VENV)/.tools: requirements-dev.txt requirements-nodeps.txt constraints.txt | $(VENV)/.package
	$(INSTALL) --requirement requirements-dev.txt
	$(INSTALL) --no-deps --requirement requirements-nodeps.txt
	touch $@
