# Every target first makes .venv if it is missing, or older than what it is made from.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
INSTALLING := .venv/.installing

.PHONY: install test test-slow soak lint demo bench

install: $(READY)

test: $(READY)
	$(BIN)/python -m pytest -m "not slow and not soak"

test-slow: $(READY)
	$(BIN)/python -m pytest -m "slow and not soak"

soak: $(READY)
	$(BIN)/python -m pytest -m soak

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=popxl_torch/api $(BIN)/lint-imports --no-logo

demo: $(READY)
	$(BIN)/python examples/demo.py

bench: $(READY)
	$(BIN)/python -m benchmarks

# An interrupted install can leave half a package that pip takes for whole, so start afresh then.
$(READY): requirements.txt pyproject.toml
	@if [ -e $(INSTALLING) ] || ! $(BIN)/python -m pip --version >/dev/null 2>&1; then \
		$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("requirements.txt needs Python 3.11 or later. Try: make PYTHON=python3.11")' \
		&& echo "Making .venv" && $(PYTHON) -m venv --clear .venv; \
	fi
	@rm -f $(READY) && touch $(INSTALLING)
	$(BIN)/python -m pip install --disable-pip-version-check -r requirements.txt
	$(BIN)/python -m pip install --disable-pip-version-check --no-deps --editable .
	@rm $(INSTALLING) && touch $(READY)
