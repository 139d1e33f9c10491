PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Modules are compiled when first imported, since most of PyTorch never is.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile

# The tests start hundreds of processes, which would each compile the project again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-frameworks test-pgbouncer lint bench up

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/pytest -n 2 -m "not frameworks"

test-frameworks: $(VENV)/.frameworks
	$(BIN)/pytest -n 2 -m frameworks

test-pgbouncer: $(VENV)/.test
	$(BIN)/pytest -n 2 -m "not frameworks" --pgbouncer

lint: $(VENV)/.frameworks $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	scratch=$$(mktemp -d) && export OBSERVER_DIR=$$scratch OBSERVER_DATABASE_URL= \
		&& $(BIN)/alembic upgrade head && $(BIN)/alembic check && rm -r $$scratch

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks.peers

up:
	deploy/up.sh

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --upgrade "pip>=25.1"
	$(INSTALL) --editable .
	touch $@

# Each stamp stands for the dependency group of that name in pyproject.toml.
$(VENV)/.demo $(VENV)/.test $(VENV)/.frameworks $(VENV)/.lint: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --group $*
	touch $@
