PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
# cuda12 or cuda13 if an NVIDIA driver answers. A newer driver runs CUDA 13 programs too.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA (UMD )?Version: *([0-9]+).*/\2/p' | sed -E 's/^12$$/cuda12/; s/^1[3-9]$$/cuda13/; /^[0-9]/d')
comma := ,
INSTALL_PACKAGES ?= $(BIN)/python -m pip install --no-compile --quiet --disable-pip-version-check
# Python then compiles only the modules that are used, once. pip would spend half of its time compiling them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench gpu-check

demo: $(VENV)/.has-demo $(VENV)/.compiled
	$(BIN)/gpuanom demo

test: $(VENV)/.has-test $(VENV)/.compiled
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench $(VENV)/.compiled
	$(BIN)/python -m bench

gpu-check: $(VENV)/.has-test $(VENV)/.compiled
	$(BIN)/python -m bench.gpu_check

EXTRAS_demo := $(CUDA)
EXTRAS_test := test,$(or $(CUDA),$(if $(filter Linux,$(shell uname)),compile,s3))
EXTRAS_bench := bench$(if $(CUDA),$(comma)$(CUDA))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(INSTALL_PACKAGES) -e '.$(if $(EXTRAS_$*),[$(EXTRAS_$*)])'
	touch $@

# Numba notices a change to a cached function's own file, but not to the files that it calls into.
$(VENV)/.compiled: $(shell grep -rl --include='*.py' numba gpuanom) | $(BIN)/python
	find gpuanom -name '*.nb[ic]' -delete
	touch $@
