PYTHON ?= python3
BIN := .venv/bin
# CuPy and its CUDA libraries are large, so the demo installs them only beside a driver.
DEMO_EXTRA := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),[cuda])

.PHONY: demo test notebooks gpu gpu-tests gpu-memcheck gpu-racecheck gpu-bench

demo: .venv/.demo
	$(BIN)/refkernels demo

test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 -q

# JupyterLab hides the saved pictures of a notebook until it is trusted.
notebooks: .venv/.notebooks
	$(BIN)/jupyter trust notebooks/*.ipynb
	$(BIN)/jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) --LabApp.default_url=/lab/tree/notebooks/1-fragments.ipynb

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.$(DEMO_EXTRA)'
	touch $@

.venv/.notebooks: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[notebooks]'
	touch $@

.venv/.test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[test]'
	touch $@

# These use $(PYTHON) as it is and install nothing. One part's failure does not stop the others,
# and their limits add up to under 9 minutes.
GPU_TESTS := $(PYTHON) -m pytest -q tests/refkernels
SANITIZE := compute-sanitizer --error-exitcode 1 --report-api-errors no --tool

gpu:
	@$(PYTHON) -c 'import ml_dtypes, xdist, cupy; assert cupy.cuda.is_available()' 2>/dev/null || \
	  { echo "make gpu needs a GPU, and a PYTHON= with CuPy and the test dependencies"; exit 1; }
	mkdir -p build
	PYTHONUNBUFFERED=1 REFKERNELS_CACHE_DIR=build/cache $(MAKE) -k gpu-tests gpu-bench gpu-memcheck gpu-racecheck

gpu-tests:
	OPENBLAS_NUM_THREADS=1 timeout 180 $(GPU_TESTS) -m 'gpu and not slow' -n auto --maxprocesses 8

gpu-bench:
	timeout 220 $(PYTHON) -m refkernels bench --quick --tune --json build/bench.json --plot build/bench.png

gpu-memcheck gpu-racecheck: gpu-%:
	timeout 60 $(SANITIZE) $* $(GPU_TESTS) -m 'gpu and sanitize'
