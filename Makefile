# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test lint bench fuzz soak

demo: .venv/has-base
	$(BIN)/profiling-daemon demo

test: .venv/has-test
	$(BIN)/pytest -n 2

lint: .venv/has-lint .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench .venv/has-test
	$(BIN)/python -m benchmarks $(ROWS)

fuzz: .venv/has-fuzz
	for target in parser stream capture; do $(BIN)/python -m tests.stress.fuzz $$target -max_total_time=120 || exit; done

soak: .venv/has-test
	$(BIN)/pytest -s tests/stress/soak.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(if $(filter base,$*),,[$*])'
	touch $@
