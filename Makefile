PYTHON ?= python3
BIN := .venv/bin
RUNNABLE := .venv/.runnable
INSTALLED := .venv/.installed
PIP := $(BIN)/python -m pip install --quiet

.PHONY: install demo test test-slow test-pages test-faults test-kernels test-gpu test-lowest test-package lint bench-scan

install: $(INSTALLED)

$(RUNNABLE): pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

# The overlap check's library has wheels for only some systems. Its tests are skipped on the others.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[dev,overlap]' || { echo "Installing without the overlap check."; $(PIP) --editable '.[dev]'; }
	touch $(RUNNABLE) $@

demo: $(RUNNABLE)
	$(BIN)/fedaim demo

test: $(INSTALLED)
	$(BIN)/pytest -n 2

test-slow: $(INSTALLED)
	$(BIN)/pytest -n 2 -m slow

# Needs chromium on PATH.
test-pages: $(INSTALLED)
	$(BIN)/pytest -m browser

test-faults: $(INSTALLED)
	$(BIN)/pytest -m faults

test-kernels: $(INSTALLED)
	$(BIN)/pytest -m "" tests/kernels

# Installs nothing, so that it runs with no network: in .venv if there is one, and otherwise in PYTHON.
test-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m tests.gpu $(GPU_OPTIONS)

# The tests, with each dependency at the lowest version that pyproject.toml allows. Flower brings uv.
test-lowest: $(RUNNABLE)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/lowest
	$(BIN)/uv pip install --quiet --python build/lowest --only-binary :all: --resolution lowest-direct -r pyproject.toml
	$(BIN)/uv pip install --quiet --python build/lowest --editable '.[dev]'
	build/lowest/bin/pytest -n 2

# The demo outside the checkout, from a wheel and then from the last commit by its git URL.
test-package: $(RUNNABLE)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/package
	$(BIN)/uv build --quiet --wheel --clear --out-dir build/wheel
	set -e; for source in build/wheel/*.whl 'git+file://$(CURDIR)'; do \
	    $(BIN)/uv pip install --quiet --python build/package --reinstall-package fedaim "$$source"; \
	    (cd "$$(mktemp -d)" && env -u PYTHONPATH '$(CURDIR)/build/package/bin/fedaim' demo); \
	done

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-scan: $(INSTALLED)
	$(PIP) --editable '.[bench]'
	$(BIN)/python -m benchmarks.scan
