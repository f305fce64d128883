PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-cluster test-gpu lint bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/nasmith demo

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder -m "not cluster and not gpu"

test-cluster: install
	$(BIN)/python -m pytest -m cluster

# Runs on CUDA if torch finds a GPU, and otherwise on the CPU.
test-gpu: install
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 6 --dist loadgroup --no-loadscope-reorder -m gpu

# The short benchmarks of docs/benchmarks.md. DATA is a directory with CIFAR-10.
bench: install
	@test -n "$(DATA)" || { echo "usage: make bench DATA=path/to/cifar10"; exit 2; }
	$(BIN)/python -m benchmarks.throughput --data "$(DATA)"
	$(BIN)/python -m benchmarks.commands --data "$(DATA)"
	$(BIN)/python -m benchmarks.large_inputs --images 11800
	$(BIN)/python -m benchmarks.scale --trials 12000
	$(BIN)/python -m benchmarks.ask_latency --asks 100
	$(BIN)/python -m benchmarks.solvers

# Any one benchmark at its full size, as in: make bench-head_to_head ARGS="--data cifar10 --out runs"
bench-%: install
	$(BIN)/python -m benchmarks.$* $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
