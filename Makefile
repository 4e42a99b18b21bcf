PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint bench

demo: $(VENV)/.with-test
	$(BIN)/python examples/tour.py

test: $(VENV)/.with-dev
	$(BIN)/pytest -n 2 --dist worksteal -rsfE -m "not slow" $(ARGS)

test-slow: $(VENV)/.with-dev
	$(BIN)/pytest -n 2 --dist worksteal -rsfE -m slow $(ARGS)

lint: $(VENV)/.with-dev $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict tfenv
	$(BIN)/lint-imports

bench: $(VENV)/.with-dev $(VENV)/.with-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the project with one of its extras.
$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
