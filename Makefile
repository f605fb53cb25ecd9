# `make demo` and `make test` set up .venv by themselves.
# With PYTHON=/path/to/python they use that interpreter as it is, offline; it must have torch.
# With TORCH=torch, or any other requirement, .venv gets that release.

TORCH ?= torch==2.13.0
BASE_PYTHON ?= python3
PYTEST_FLAGS ?=

ifeq ($(origin PYTHON),undefined)
PYTHON := .venv/bin/python
RUNTIME := .venv/.runtime
TOOLS := .venv/.tools
# Compiling every installed module takes a minute. Those that are used are compiled once, as they are imported.
INSTALL := $(PYTHON) -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
endif

export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))

ENGINES_PIP := .venv-engines/bin/python -m pip install --quiet --no-warn-conflicts

has = $(PYTHON) -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$(1)'))"
# Runs a tool, or says that this Python lacks it.
optional = if $(call has,$(1)); then (set -x; $(PYTHON) -m $(1) $(2)); \
	else echo "SKIPPED: $(1) $(2): $(PYTHON) has no $(1)"; fi

.PHONY: demo test test-all lint types pytest test-amd test-engines test-transformers

demo: $(RUNTIME)
	$(PYTHON) -m pagefill demo

# The slowest tests run a quarter of their cases, to keep this under 15 minutes on two cores.
test: SAMPLE = --sample
test: test-all

test-all: lint types pytest

lint: $(TOOLS)
	@$(call optional,ruff,check .)
	@$(call optional,ruff,format --check .)

types: $(TOOLS)
	@$(call optional,mypy,src)

# One thread a worker, since the workers fill the cores between them.
pytest: $(TOOLS)
	@workers=$$($(call has,xdist) && echo "-n auto --maxprocesses 16 --dist worksteal"); set -x; \
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest $$workers $(SAMPLE) $(PYTEST_FLAGS)

# AMD's machine code in the emulator: attention with its planner, and the kernels that write and gather.
AMD_CHIPS ?= gfx90a gfx942 gfx950
test-amd: $(TOOLS)
	for chip in $(AMD_CHIPS); do \
		OMP_NUM_THREADS=1 $(PYTHON) -m pytest --emulate $$chip -k "interpreter or its_planner" $(PYTEST_FLAGS) \
			tests/backends/test_amd_emulated.py tests/api/test_write.py tests/api/test_gather.py || exit; \
	done

# The real vLLM and SGLang, on the CPU, in an environment of their own.
test-engines: .venv-engines/.ready
	OMP_NUM_THREADS=1 .venv-engines/bin/python -m pytest --noconftest tests/engines $(PYTEST_FLAGS)

# Every model type of transformers against eager attention. It goes on from the types that SWEEP holds.
SWEEP ?= .pytest_cache/sweep.jsonl
test-transformers: $(TOOLS)
	OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 $(PYTHON) tests/support/sweep.py $(SWEEP) $(MODELS)

# torch warns at every start without numpy.
.venv/.runtime: pyproject.toml
	test -x $(PYTHON) || $(BASE_PYTHON) -m venv .venv
	$(INSTALL) '$(TORCH)' numpy
	$(INSTALL) --editable .
	touch $@

# A CPU build of torch brings no Triton. The tests then use the oldest that is supported.
.venv/.tools: .venv/.runtime
	$(call has,triton) || test "$$(uname)" != Linux || $(INSTALL) 'triton==3.6.*'
	$(INSTALL) --editable '.[dev]'
	touch $@

# Only SGLang may see torchvision, so it goes in a folder that vLLM does not search.
.venv-engines/.ready: pyproject.toml $(wildcard tests/engines/requirements*.txt)
	test -x .venv-engines/bin/python || $(BASE_PYTHON) -m venv .venv-engines
	$(ENGINES_PIP) torch==2.13.0
	$(ENGINES_PIP) --requirement tests/engines/requirements.txt --editable .
	$(ENGINES_PIP) --no-deps --requirement tests/engines/requirements-no-deps.txt
	$(ENGINES_PIP) --no-deps --upgrade --target .venv-engines/sglang-only torchvision==0.28.0
	touch $@
