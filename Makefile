PYTHON ?= python3
VENV ?= .venv
MODEL ?= google-bert/bert-base-uncased --head classifier
RESULTS ?= benchmarks/results/$@
STAGES ?=
ARGS ?=

BIN := $(abspath $(VENV))/bin
OLDEST := $(abspath $(VENV))-oldest
COPY := build/rehearsal/copy
RUN := PATH="$(BIN):$$PATH"
RUN_OLDEST := PATH="$(OLDEST)/bin:$$PATH" PYTHONPATH="$(CURDIR)"
# Each worker has a core to itself, so torch's idle threads must sleep and not spin.
PYTEST := OMP_WAIT_POLICY=passive python -m pytest -n auto --maxprocesses 8 --dist worksteal -q
CPP_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build test test-full test-sanitized test-oldest lint format clean
.PHONY: bench suite report tune gpu-first gpu-first-rehearse gpu-check gpu-rehearse

# timm lies apart, since transformers has other architectures where it finds timm.
$(VENV)/installed: requirements-dev.txt requirements-test.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(RUN) python -m pip install -q -r requirements-dev.txt
	$(RUN) python -m pip install -q --no-build-isolation --no-deps -e .
	$(RUN) python -m pip install -q --no-deps --upgrade --target $(VENV)/timm timm
	touch $@

# The same Python as $(VENV), and no copy of the package: it imports the checkout's build.
$(OLDEST)/installed: requirements-oldest.txt requirements-test.txt | $(VENV)/installed
	$(RUN) uv venv -q --clear --python "$(BIN)/python" "$(OLDEST)"
	$(RUN) uv pip install -q --compile-bytecode --python "$(OLDEST)" -r requirements-oldest.txt
	touch $@

build: $(VENV)/installed
	$(RUN) python setup.py -q build_ext --inplace

test: build
	$(RUN) $(PYTEST) -m "not slow" $(ARGS)

test-full: build
	$(RUN) $(PYTEST) $(ARGS)

test-sanitized: build
	$(RUN) $(PYTEST) tests/ops --backends sanitized -k sanitized $(ARGS)

test-oldest: build $(OLDEST)/installed
	$(RUN) python .ci/same_binary.py "$(OLDEST)/bin/python"
	$(RUN_OLDEST) $(PYTEST) -m "not slow and not any_version" $(ARGS)

bench: build
	$(RUN) python -m transformer_kernels bench $(MODEL) $(ARGS)

suite: build
	$(RUN) python -m benchmarks.suite $(ARGS)

report: build
	$(RUN) python -m benchmarks.report

tune: build
	$(RUN) python -m transformer_kernels tune $(ARGS)

lint: $(VENV)/installed
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports --no-logo
	$(RUN) clang-format --dry-run --Werror $(CPP_FILES)

format: $(VENV)/installed
	$(RUN) ruff check -q --fix-only .
	$(RUN) ruff format -q .
	$(RUN) clang-format -i $(CPP_FILES)

# These two use the packages that $(PYTHON) already has, and no network.
gpu-first:
	$(PYTHON) -m benchmarks.gpu_check --first --results $(RESULTS) $(STAGES)

gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --results $(RESULTS) $(STAGES)

# Under the oldest torch, and in a copy, so that its build leaves the checkout's alone.
gpu-first-rehearse: $(OLDEST)/installed
	mkdir -p $(COPY) && find $(COPY) -mindepth 1 -maxdepth 1 ! -name build -exec rm -r {} +
	git ls-files -co --exclude-standard | tar -cT - --ignore-failed-read | tar -xC $(COPY)
	cd $(COPY) && "$(OLDEST)/bin/python" -m benchmarks.gpu_check --first --rehearse --results ../gpu-first $(STAGES)

gpu-rehearse: $(VENV)/installed
	$(RUN) python -m benchmarks.gpu_check --rehearse --results build/rehearsal/gpu-check $(STAGES)

clean:
	rm -rf build transformer_kernels/*.so
