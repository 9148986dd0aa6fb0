# Each target makes the environment that it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable

.PHONY: demo test lint docs benchmark gpu

demo: .venv/.package
	$(BIN)/fewsync compare demo

test: lint
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build
	@echo "Open build/site/index.html"

benchmark: .venv/.development
	$(BIN)/python -m benchmarks.speed $(ARGS)

gpu: .venv/.development
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU.')"
	$(BIN)/pytest -q tests/test_cuda.py
	$(BIN)/python -m benchmarks.speed --device cuda --contenders plain fewsync \
		--workloads many-small paper-resnet18 --out runs/gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.package: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.development: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev,datasets,flower,privacy,tensorboard,torchft,transformers]"
	touch $@ .venv/.package

.venv/.docs: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[docs]"
	touch $@ .venv/.package
