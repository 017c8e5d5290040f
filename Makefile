# Every target first makes its environment if it is missing, or older than what it is made from.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
INSTALLING := .venv/.installing
PY38 := .venv-py38

.PHONY: install test test-slow test-py38 soak lint demo bench bench-memory

install: $(READY)

test: $(READY)
	$(BIN)/python -m pytest -m "not slow and not soak"

test-slow: $(READY)
	$(BIN)/python -m pytest -m "slow and not soak"

test-py38: $(PY38)/.ready
	$(PY38)/bin/python tests/sdk/on_python38.py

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

bench-memory: $(READY)
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.loading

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

# The versions that go with the Poplar SDK. PyPI's torch 2.4 would bring gigabytes of CUDA.
$(PY38)/.ready: pyproject.toml
	@command -v micromamba >/dev/null || { \
		echo "make test-py38 needs micromamba, to fetch Python 3.8 and PyTorch 2.4 from conda-forge." \
			"Install it and put it on PATH." >&2; exit 1; }
	rm -rf $(PY38)
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(PY38)" --override-channels \
		--channel conda-forge python=3.8 'pytorch=2.4.*=cpu*' 'numpy<2' pip
	$(PY38)/bin/python -m pip install --disable-pip-version-check --quiet \
		--editable . 'transformers==4.46.*'
	@touch $@
