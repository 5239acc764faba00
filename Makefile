PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: run test test-targets conformance lint

run: $(VENV)/installed
	$(BIN)/fusedrnn bench

# Two test processes may share two cores, where idle threads that spin would slow each other.
test: lint
	GOMP_SPINCOUNT=1000 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# Exported code on every target, under QEMU, Wine, Node, valgrind and Chromium. It takes minutes.
test-targets: $(VENV)/installed
	$(BIN)/pytest --numprocesses 2 tests/export/outside_targets.py tests/export/outside_examples.py

# Every case of ONNX's for the compiler's operators, and then hundreds of random graphs. It takes minutes.
conformance: $(VENV)/installed
	$(BIN)/python tests/onnx/conformance.py
	FUZZ_TIMES=25 $(BIN)/pytest --numprocesses 2 tests/onnx/test_compiled_random.py tests/onnx/test_compiled_limits.py

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# PyTorch's CPU build is a small fraction of the CUDA one that PyPI serves on Linux. Take it from wherever pip
# already looks, or else from PyTorch's own index; other systems' builds on PyPI are CPU builds.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0+cpu 2>/dev/null \
		|| $(BIN)/pip install --quiet torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu \
		|| $(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
