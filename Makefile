PYTHON ?= python3
BIN := .venv/bin
# CuPy and its CUDA libraries are large, so they are installed only beside a driver.
DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p')
CUDA_EXTRA := $(if $(DRIVER_CUDA),$(if $(filter 12,$(DRIVER_CUDA)),cuda12,cuda),emulator)
# The tests pin CUDA 13's packages in .venv, and CUDA 12's must not mix with those.
RUN := $(if $(filter 12,$(DRIVER_CUDA)),.venv-cuda12,.venv)

.PHONY: demo test notebooks gpu gpu-tests gpu-memcheck gpu-racecheck gpu-bench gpu-wheels

demo: $(RUN)/.demo
	$(RUN)/bin/refkernels demo

# Many tests start a Python of their own, which would otherwise compile the packages again.
test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONDONTWRITEBYTECODE= OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal -q

# JupyterLab hides the saved pictures of a notebook until it is trusted.
notebooks: $(RUN)/.notebooks
	$(RUN)/bin/jupyter trust notebooks/*.ipynb
	$(RUN)/bin/jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) --LabApp.default_url=/lab/tree/notebooks/1-fragments.ipynb

.venv/bin/python .venv-cuda12/bin/python: %/bin/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $*

$(RUN)/.demo: pyproject.toml | $(RUN)/bin/python
	$(RUN)/bin/python -m pip install -q -e '.[$(CUDA_EXTRA)]'
	touch $@

$(RUN)/.notebooks: pyproject.toml | $(RUN)/bin/python
	$(RUN)/bin/python -m pip install -q -e '.[$(CUDA_EXTRA),notebooks]'
	touch $@

.venv/.test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[test]'
	touch $@

# These use $(PYTHON) as it is, with the wheels in build/wheels if there are any, and need no network.
RESULTS ?= build/gpu
GPU_SECONDS ?= 540
TEST_SECONDS ?= 60
WHEELS := $(wildcard build/wheels/*.whl)
ON_GPU = PYTHONPATH="$(CURDIR)/build/site$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m tests.gpu.run \
  --results '$(RESULTS)' --seconds $(GPU_SECONDS) --test-seconds $(TEST_SECONDS)

gpu: build/site
	@$(ON_GPU)

gpu-tests gpu-memcheck gpu-racecheck gpu-bench: gpu-%: build/site
	@$(ON_GPU) --parts $*

build/site: $(WHEELS)
	@rm -rf $@ && mkdir -p $@
	$(if $^,$(PYTHON) -m pip install -q --no-index --no-deps --target $@ $^)

# Run this where there is a network, and take build/wheels along to a GPU machine that has none.
gpu-wheels:
	$(PYTHON) -m pip download -q --no-deps --only-binary=:all: --platform manylinux_2_28_x86_64 \
	  -d build/wheels humming-kernels==0.1.21.post1 tabulate pytest-timeout pytest-xdist execnet gguf platformdirs
