PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu lint

demo: .venv/installed
	$(BIN)/stepwatch bench resnet18 -b 8 --img-size 112 --detail

test: .venv/installed
	$(BIN)/pytest -n 2 -m "not gpu"

test-gpu: .venv/installed
	$(BIN)/pytest -m gpu

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[all,dev]"
	touch $@
