PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test jobs oldest lint benchmark architectures gpu

demo: $(READY)
	$(BIN)/python -m benchmarks.demo

test: $(READY)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

# Whole jobs: torchrun, four ranks, LoRA and diffusers. It installs the last two in .venv-recipes.
jobs: $(READY)
	$(BIN)/python -m tools.jobs

# Two training steps on the oldest PyTorch and Triton that we support, which it installs in .venv-torch2.11.
oldest: $(READY)
	$(BIN)/python -m tools.versions --torch 2.11 --short

benchmark: $(READY)
	$(BIN)/python -m benchmarks

# It installs timm and diffusers in .venv-architectures.
architectures: $(READY)
	$(BIN)/python -m tools.architectures

# This one installs nothing, so that it runs on a GPU machine with no network.
gpu:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m tools.gpu

# mypy cannot follow package_dir, so it reads a tree of links that has the installed shape.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -rs $(CURDIR)/refcompiler build/typed/
	cp -rs $(CURDIR)/ir $(CURDIR)/backends build/typed/refcompiler/
	cd build/typed && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir ../mypy -p refcompiler

# Triton has wheels for Linux only. Elsewhere its tests skip.
EXTRAS := dev,conformance,benchmarks$(if $(filter Linux,$(shell uname -s)),$(shell echo ,triton))

$(READY): setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@
