# Each target first sets up .venv, with the libraries built from this checkout.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(wildcard csrc_*/*.cpp csrc_*/*.cu csrc_*/*.h csrc_*/*/*.h backends/native/*.h)

.PHONY: verify test bench lint format clean

verify: .venv/installed
	$(BIN)/accelops verify $(ARGS)

test: .venv/installed
	$(BIN)/pytest $(ARGS)

bench: .venv/installed
	$(BIN)/accelops bench $(ARGS)

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

clean:
	rm -rf .venv build *.egg-info backends/*/libaccelops_*

.venv/tools: ci/requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r ci/requirements.txt
	touch $@

.venv/installed: .venv/tools pyproject.toml setup.py $(wildcard backends/native/*.py) $(NATIVE)
	$(BIN)/pip install --quiet --editable .
	touch $@
