PYTHON ?= python3
VENV ?= .venv
# Extra requirements for the environment, such as a jax version.
PINS ?=
BIN = $(VENV)/bin
COMPILE_CHECKS = $(VENV)-compilers/bin/python -m pytest tests/compilation

.PHONY: demo test lint package-check compile-check counts device-check

demo: $(VENV)/.installed
	$(BIN)/python main.py --config=configs/quickstart.py

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs a built wheel, and the last commit by git URL, and runs each away from the checkout.
package-check: $(VENV)/.installed
	bash .ci/package-check $(BIN)/python

# Compiles for TPUs and an H100 with their real compilers. Needs x86-64 Linux, and no device.
compile-check: $(VENV)-compilers/.installed
	$(COMPILE_CHECKS) -m 'not counts'

counts: $(VENV)-compilers/.installed
	$(COMPILE_CHECKS) -m counts -s

# Run this on a GPU or TPU machine, with the Python in which jax sees the device.
device-check:
	bash .ci/device-check $(PYTHON)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable . $(PINS)
	touch $@

$(VENV)/.installed-test: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[test]' $(PINS)
	touch $@

$(VENV)-compilers/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)-compilers
	$(VENV)-compilers/bin/pip install --quiet --editable '.[compilers]' $(PINS)
	touch $@
