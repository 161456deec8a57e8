PYTHON ?= python3
BIN := .venv/bin
# Tests and benchmarks start many processes, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench chaos demo fuzz test lint lock

demo: .venv/installed
	$(BIN)/towpath demo

test: lint
	$(BIN)/pytest -n auto --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-bench/installed
	@.venv-bench/bin/python -m bench $(ONLY) $(ARGS)

chaos: .venv/installed
	@$(BIN)/python -m tests.chaos $(ARGS)

fuzz: .venv-fuzz/installed
	@.venv-fuzz/bin/python -m tests.fuzz $(ONLY) $(ARGS)

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.15 --no-header --no-annotate \
		--all-extras --group dev pyproject.toml -o requirements.lock
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.15 --no-header --no-annotate \
		-c requirements.lock bench/requirements.in -o bench/requirements.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv

.venv/installed: pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python -r requirements.lock -e .
	touch $@

.venv-bench/installed: pyproject.toml requirements.lock bench/requirements.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-bench
	$(BIN)/uv pip install --quiet --python .venv-bench/bin/python -c requirements.lock -r bench/requirements.txt -e .
	touch $@

.venv-fuzz/installed: pyproject.toml requirements.lock tests/fuzz/requirements.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-fuzz
	$(BIN)/uv pip install --quiet --python .venv-fuzz/bin/python -c requirements.lock -r tests/fuzz/requirements.txt -e .
	touch $@
