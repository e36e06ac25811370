PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt $(PIP_FLAGS)

DATA ?= data

.PHONY: bench demo install test test-all lint

demo: .venv/.base
	$(BIN)/python examples/demo.py

install: .venv/.dev

bench: .venv/.dev
	$(BIN)/python benchmarks/speed.py --folder $(DATA) $(ARGS)

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow'

test-all: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch goes first: DeepSpeed's build looks for it, and no other package may choose its version.
.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable .
	touch $@

.venv/.dev: .venv/.base
	$(PIP) --editable '.[dev]'
	touch $@
