# Each target makes the environment that it needs.
PYTHON ?= python3
BIN := .venv/bin
INSTALL = $(PYTHON) scripts/install.py --goal $(or $(firstword $(MAKECMDGOALS)),demo)

.PHONY: demo test pytest lint docs oldest benchmark gpu

demo: .venv/.package
	$(BIN)/fewsync compare demo

test: lint pytest

pytest: .venv/.development
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal $(ARGS)

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build
	@echo "Open build/site/index.html"

# Flower, torchft and transformers need newer releases of some of these, so they are left out.
oldest:
	@$(INSTALL) --versions lowest .venv-oldest test datasets privacy tensorboard
	.venv-oldest/bin/pytest -q --numprocesses 2 -m "not slow"

benchmark: .venv/.development
	$(BIN)/python -m benchmarks.speed $(ARGS)

gpu: .venv/.development
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU.')"
	$(BIN)/pytest -q tests/cuda
	$(BIN)/python -m benchmarks.speed --device cuda --contenders plain fewsync \
		--workloads many-small paper-resnet18 --out runs/gpu

.venv/.package: pyproject.toml constraints.txt
	@$(INSTALL) .venv
	@touch $@

.venv/.development: pyproject.toml constraints.txt
	@$(INSTALL) .venv dev docs datasets deploy flower privacy tensorboard torchft transformers
	@touch $@ .venv/.package .venv/.docs

.venv/.docs: pyproject.toml constraints.txt
	@$(INSTALL) .venv docs
	@touch $@ .venv/.package
