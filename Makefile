PYTHON ?= python3
VENV ?= .venv
MODEL ?= google-bert/bert-base-uncased
RESULTS ?= benchmarks/results/gpu-check
STAGES ?=
ARGS ?=

BIN := $(abspath $(VENV))/bin
RUN := PATH="$(BIN):$$PATH"
# Each worker has a core to itself, so torch's idle threads must sleep and not spin.
PYTEST := $(RUN) OMP_WAIT_POLICY=passive python -m pytest -n auto --maxprocesses 8 --dist worksteal -q
CPP_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build test test-full bench suite report tune lint format gpu-check gpu-rehearse clean

$(VENV)/installed: requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(RUN) python -m pip install -q -r requirements-dev.txt
	$(RUN) python -m pip install -q --no-build-isolation --no-deps -e .
	touch $@

build: $(VENV)/installed
	$(RUN) python setup.py -q build_ext --inplace

test: build
	$(PYTEST) -m "not slow" $(ARGS)

test-full: build
	$(PYTEST) $(ARGS)

bench: build
	$(RUN) python -m transformer_kernels bench $(MODEL) $(ARGS)

suite: build
	$(RUN) python -m benchmarks.suite $(ARGS)

report: build
	$(RUN) python -m benchmarks.report

tune: build
	$(RUN) python -m benchmarks.tuning $(ARGS)

lint: $(VENV)/installed
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) clang-format --dry-run --Werror $(CPP_FILES)

format: $(VENV)/installed
	$(RUN) ruff check -q --fix-only .
	$(RUN) ruff format -q .
	$(RUN) clang-format -i $(CPP_FILES)

# Uses the packages that $(PYTHON) already has, and no network.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py --results $(RESULTS) $(STAGES)

gpu-rehearse: $(VENV)/installed
	$(RUN) python benchmarks/gpu_check.py --rehearse --results build/rehearsal/gpu-check $(STAGES)

clean:
	rm -rf build transformer_kernels/*.so
