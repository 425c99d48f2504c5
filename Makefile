# Every target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS := dev,export$(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)
INSTALLED := $(VENV)/installed-$(EXTRAS)

.PHONY: install demo test test-slow test-all lint reference gpu-check

install: $(INSTALLED)

$(INSTALLED): setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

demo: install
	$(BIN)/python examples/demo.py

# The tests use logical CPU devices, also on a machine with GPUs.
PYTEST := CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -q \
	--numprocesses=3 --dist=loadfile --no-loadscope-reorder

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

test-all: test test-slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: install
	$(BIN)/python docs/write_reference.py

gpu-check: install
	$(BIN)/tfmgpu devices
	$(BIN)/python -m pytest -q -rs -m gpu
	$(BIN)/python benchmarks/scaling.py
