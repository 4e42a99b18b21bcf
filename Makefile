PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The tests start thousands of Pythons, which would each compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal -rsfE

# A simulation scans the heap and a recording forks it, so their tests get small processes.
ifdef ARGS
pytest = $(PYTEST) -m "$(1)" $(ARGS)
else
define pytest
$(PYTEST) -m "$(1)" tests/testing/sim tests/test_lease_example.py
$(PYTEST) -m "$(1)" tests/testing --ignore tests/testing/sim
$(PYTEST) -m "$(1)" --ignore tests/testing --ignore tests/test_lease_example.py
endef
endif

.PHONY: demo test test-slow lint docs bench

demo: $(VENV)/.with-test
	$(BIN)/python examples/tour.py

test: $(VENV)/.with-dev
	$(call pytest,not slow)

test-slow: $(VENV)/.with-dev
	$(call pytest,slow)

lint: $(VENV)/.with-dev $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict tfenv
	$(BIN)/lint-imports

# The pages are gathered with the files that they link to, so a link works here and in the site.
docs: $(VENV)/.with-docs
	rm -rf build/pages && mkdir -p build/pages
	cp -r --parents *.md docs examples/*.py tests/test_*_example.py build/pages
	$(BIN)/zensical build --clean --strict

bench: $(VENV)/.with-dev $(VENV)/.with-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the project with one of its extras.
$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
