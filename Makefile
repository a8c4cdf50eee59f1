PYTHON ?= python3
TORCH ?= torch==2.13.0
PROCESSES ?= 1
KILLS ?= 50
CONFIG ?= run_configs/quickstart.json
BIN := .venv/bin
# DeepSpeed looks for ninja on the PATH.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install train test test-quick test-gpu lint docs bench bench-data bench-checkpoints chaos

install: .venv/.installed

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install '$(TORCH)'
	DS_BUILD_OPS=0 $(BIN)/pip install '$(TORCH)' -e '.[dev]'
	touch $@

train: install
	$(BIN)/torchrun --standalone --nproc_per_node $(PROCESSES) -m hf_clm.run $(CONFIG) $(ARGS)

# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would otherwise compile the package anew.
test: install
	$(BIN)/python -m compileall -q hf_clm
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-quick: install
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slow' $(ARGS)

test-gpu: install
	$(BIN)/pytest -m gpu $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python -m hf_clm.config.reference > docs/options.md

bench: install
	$(BIN)/python -m benchmarks.training $(ARGS)

bench-data: install
	$(BIN)/python -m benchmarks.data $(ARGS)

bench-checkpoints: install
	$(BIN)/python -m benchmarks.checkpoints $(ARGS)

chaos: install
	$(BIN)/python -m benchmarks.chaos --kills $(KILLS) $(ARGS)
