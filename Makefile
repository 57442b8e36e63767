# Each target first sets up .venv, with the libraries built from this checkout.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc_* -name '*.cpp' -o -name '*.cu' -o -name '*.h')

.PHONY: verify test bench wheel headers reference lint format clean

verify: .venv/installed
	$(BIN)/accelops verify $(ARGS)

test: .venv/installed
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile $(ARGS)

bench: .venv/installed
	$(BIN)/accelops bench $(ARGS)

# With every toolkit of this machine. auditwheel tags it with the glibc that it needs; torch brings libgomp.
wheel: .venv/tools
	$(BIN)/pip install --quiet auditwheel patchelf build
	rm -rf dist build/wheel
	ACCELOPS_BUILD=$${ACCELOPS_BUILD:-all} $(BIN)/pip wheel --quiet --no-deps --wheel-dir build/wheel .
	PATH=$(CURDIR)/$(BIN):$$PATH auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/wheel/*.whl

# After a change to an operator's arguments. It builds nothing first, since the kernels may need the new header.
headers: .venv/tools
	$(BIN)/python -m backends.builder._header

reference: .venv/installed
	$(BIN)/python ci/reference.py >docs/api.md

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE) ci/*.cpp ci/*/*.c

format: .venv/tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE) ci/*.cpp ci/*/*.c

clean:
	rm -rf .venv build dist *.egg-info backends/*/libaccelops_*

.venv/tools: ci/requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r ci/requirements.txt
	touch $@

.venv/installed: .venv/tools pyproject.toml setup.py $(wildcard backends/builder/*.py) $(NATIVE)
	$(BIN)/pip install --quiet --editable .
	touch $@
