# To test on a second Python: make test PYTHON=python3.15 VENV=.venv-3.15
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install -q
# The pytest workers already occupy the cores, so NumPy's and PyTorch's thread pools would only spin.
PYTEST := OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest -q -rfEs
PARALLEL := -n auto --maxprocesses 4 --dist worksteal
# Packages are installed without bytecode. If none is cached, every subprocess compiles its imports.
unexport PYTHONDONTWRITEBYTECODE

# On Linux the tests compile the CUDA kernels, which needs no GPU. macOS has no CUDA wheels.
EXTRAS_test := mpi,onnx,tables,test
ifeq ($(shell uname -s),Linux)
EXTRAS_test := cuda,$(EXTRAS_test)
endif
EXTRAS_benchmark := benchmark,mpi,onnx

.PHONY: demo test lint test-fast test-slow test-cuda test-processors test-windows test-arm64
.PHONY: benchmark reference

demo: $(VENV)/.installed
	$(BIN)/charrnn train data/shakespeare.txt -o demo.safetensors --force
	$(BIN)/charrnn sample demo.safetensors --prime 'Ham.' --temperature 0.7 --length 600

test: lint test-fast

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-fast: $(VENV)/.installed-test
	$(PYTEST) $(PARALLEL)

test-slow: $(VENV)/.installed-test
	$(PYTEST) $(PARALLEL) -m slow

# Needs an NVIDIA GPU, and a driver for CUDA 13.
test-cuda: $(VENV)/.installed-test
	CHARRNN_TEST_GPU=1 $(PYTEST) -k 'cuda or backends_agree'
	$(BIN)/python scripts/benchmark_cuda.py $(ARGS)

test-processors: $(VENV)/.installed-test
	$(PYTEST) $(PARALLEL) -m slow tests/backends/cpu/test_instruction_sets.py

test-windows test-arm64: test-%: $(VENV)/.installed
	$(BIN)/python scripts/other_systems.py $* $(ARGS)

benchmark: $(VENV)/.installed-benchmark
	$(BIN)/python scripts/benchmark.py $(ARGS)

reference: $(VENV)/.installed
	$(BIN)/python scripts/reference.py > docs/commands.md

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

# One pip command, so that the extras and PyTorch resolve to the same CUDA libraries.
$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(INSTALL) --no-compile -e '.[$(EXTRAS_$*)]' --group baselines
	touch $@
