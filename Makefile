PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
WITH_TORCH := .venv/installed-baselines

.PHONY: demo baseline test lint format peer

$(INSTALLED): setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

$(WITH_TORCH): $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable ".[dev,baselines,labeling,onnx,viewer]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/laa3d demo demo --force

baseline: $(WITH_TORCH)
	$(BIN)/laa3d-baselines demo build/baseline

# Collection order starts with the slowest files, the baselines, so that no worker is left with them at the end.
test: $(WITH_TORCH)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: $(WITH_TORCH)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# The peers that benchmarks and parity tests run; they cannot share our NumPy and OpenCV.
peer: build/peer/installed

build/peer/installed: Makefile
	$(PYTHON) -m venv build/peer
	build/peer/bin/python -m pip install --quiet --no-compile nuscenes-devkit "pyarrow<18" filterpy pycocotools trackeval
	touch $@
