PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint faults bench lock

demo: .venv/product
	$(BIN)/shunter demo

# Many tests wait, so three processes suit two cores.
test: .venv/tools
	$(BIN)/pytest -q -n 3 --dist loadfile -m "not slow"

# Its files differ widely in length, so a process that has finished takes tests from the other.
test-slow: .venv/tools
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: .venv/tools
	$(BIN)/python -m tests.faults $(ARGS)

bench:
	$(PYTHON) -m bench $(ARGS)

lock: .venv/tools
	$(BIN)/uv pip compile -q pyproject.toml --all-extras --group dev --universal --python-version 3.10 \
		--no-header --no-annotate -o requirements-dev.txt

.venv/product: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c requirements-dev.txt -e .
	touch $@

.venv/tools: .venv/product
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@
