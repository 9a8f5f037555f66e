PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
SOURCES := pyproject.toml setup.py $(shell find csrc -type f)
READY := $(VENV)/.package $(VENV)/.tools

# Most modules of the hosts are never imported. Python compiles the rest on first use, and must be free to keep them.
INSTALL := $(BIN)/pip install --quiet --no-compile $(addprefix --constraint ,$(CONSTRAINTS))
unexport PYTHONDONTWRITEBYTECODE
# A user's install may go without the C++ module, but not one that is about to be tested.
export RLKERNELS_BUILD_CPP := 1

.PHONY: demo lint test test-slow test-ops test-oldest test-newest test-oldest-hosts test-oldest-triton
.PHONY: test-transformers-4 test-verl-pins test-sanitizers test-clang test-aarch64 test-bfloat16 test-install bench gpu-report

demo: $(VENV)/.package
	$(INSTALL) transformers
	$(BIN)/rlkernels audit
	$(BIN)/python examples/quickstart.py
	$(BIN)/python examples/whole_step.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Two workers of one thread each; tests of threading set their own count.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -m slow $(ARGS)

# The ops and the reports without the hosts, which have requirements of their own.
test-ops: $(VENV)/.package
	$(INSTALL) matplotlib $(shell grep -oE '^(hypothesis|psutil|pytest|pytest-xdist)==[0-9.]+' requirements-dev.txt)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile \
		$(addprefix tests/,files objectives backends ops recording audit diagnostics test_package.py) $(ARGS)

# This and the next two each make an environment of their own, of 6 to 7 GB.
test-oldest:
	$(MAKE) test-ops VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

# Delete its environment to move on to later releases.
test-newest:
	$(MAKE) test-ops VENV=.venv-newest CONSTRAINTS=

# The whole suite on the oldest supported Triton and extras.
test-oldest-hosts:
	$(MAKE) test VENV=.venv-oldest-hosts CONSTRAINTS=constraints-oldest-hosts.txt

# Compiles and launches every kernel on the Triton that vLLM pins, without a second environment.
test-oldest-triton: $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/oldest-triton triton==3.6.0
	PYTHONPATH=$(abspath $(VENV))/oldest-triton $(BIN)/pytest tests/backends/triton $(ARGS)

# Inference Endpoints runs the handler on this older Transformers. The newer hub's pytest plugin cannot load beside it.
test-transformers-4: $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/transformers-4 \
		transformers==4.51.3 tokenizers==0.21.4 huggingface-hub==0.36.2
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(abspath $(VENV))/transformers-4 $(BIN)/pytest tests/serving

# verl pins a Transformers that TRL cannot use. Only there can it rewrite Qwen-VL and Qwen3.5.
test-verl-pins: $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/verl-pins \
		transformers==5.9.0 tokenizers==0.22.2 huggingface-hub==1.33.0 kernels==0.12.3
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(abspath $(VENV))/verl-pins $(BIN)/pytest tests/integrations/verl \
		-k "not Jamba" $(ARGS)  # which would download a kernel

# Each builds a copy of the checkout. On Debian, test-clang needs clang and libomp-dev, test-aarch64 needs
# g++-aarch64-linux-gnu and qemu-user, and test-install needs git and 7 GB of disk.
test-sanitizers test-clang test-aarch64 test-bfloat16 test-install: test-%: $(READY)
	$(BIN)/pytest --capture=no tests/release/check_$*.py $(ARGS)

bench: $(READY)
	$(BIN)/pytest benchmarks --publish $(ARGS)

# On the Python that the machine has, since a rented GPU often has no network.
gpu-report:
	$(PYTHON) -m tests.gpu.report $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: $(SOURCES) $(CONSTRAINTS) | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

$(VENV)/.tools: requirements-dev.txt requirements-nodeps.txt $(CONSTRAINTS) | $(VENV)/.package
	$(INSTALL) --requirement requirements-dev.txt
	$(INSTALL) --no-deps --requirement requirements-nodeps.txt
	touch $@
