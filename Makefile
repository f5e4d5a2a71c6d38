# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN = .venv/bin
# One more than CI has cores, since tests spend part of their time waiting.
WORKERS ?= 3

LOWEST = build/lowest
# Between them, these use every direct dependency.
LOWEST_TESTS = tests/protocol/test_codec.py tests/backends tests/daemon/test_config.py tests/runtime/test_instruments.py \
	tests/client/test_capture.py tests/client/test_tls.py tests/analysis/test_export.py tests/page/test_drawing.py \
	tests/analysis/test_profiles.py \
	tests/cli/test_commands.py tests/cli/test_help.py tests/cli/test_metrics.py tests/cli/test_top.py

# The PyTorch that CI and the published figures use.
TORCH ?= torch==2.13.0

.PHONY: demo frameworks test test-lowest lint bench pictures fuzz soak

demo: .venv/has-base
	$(BIN)/profiling-daemon demo

# Adds PyTorch and the rest, whose tests otherwise skip.
frameworks: .venv/has-frameworks

test: .venv/has-test
	$(BIN)/pytest -n $(WORKERS)

# Tries the lowest version of each dependency that pyproject.toml allows, in an environment of its own.
test-lowest: .venv/has-lowest
	rm -rf $(LOWEST)
	$(BIN)/uv venv --quiet --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct pyproject.toml \
		--extra parquet --extra opencl --extra onnx --output-file $(LOWEST)/versions.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --compile-bytecode --constraint $(LOWEST)/versions.txt \
		--editable '.[test]'
	$(LOWEST)/bin/pytest -n $(WORKERS) -k 'not memory_does_not_grow' $(LOWEST_TESTS)

lint: .venv/has-lint .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench .venv/has-test .venv/has-frameworks
	$(BIN)/python -m benchmarks $(ROWS)

pictures: .venv/has-test .venv/has-frameworks
	$(BIN)/python -m benchmarks.pictures

fuzz: .venv/has-fuzz
	for target in parser stream capture; do $(BIN)/python -m tests.stress.fuzz $$target -max_total_time=120 || exit; done

soak: .venv/has-test
	$(BIN)/pytest -s tests/stress/soak.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-frameworks: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[frameworks]' '$(TORCH)'
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(if $(filter base,$*),,[$*])'
	touch $@
