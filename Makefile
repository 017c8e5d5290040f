# Every target first makes its environment if it is missing, or older than what it is made from.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
INSTALLING := .venv/.installing
PEERS := .venv/.peers
TRITON := .venv/triton
PY38 := .venv-py38
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
# The models are tiny, so processes use the cores better than threads do.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8
# Or each of the hundreds of processes that tests start would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-peers test test-slow test-triton test-gpu test-py38 soak lint demo
.PHONY: bench bench-memory

install: $(READY)

install-peers: $(PEERS)

test: $(READY)
	$(PYTEST) -m "not slow and not soak" --dist worksteal

test-slow: $(READY)
	$(PYTEST) -m "slow and not soak" --dist loadfile --maxprocesses 2

test-py38: $(PY38)/.ready
	$(PY38)/bin/python tests/sdk/on_python38.py

# A process either interprets Triton or compiles it. The longest part starts first.
test-triton: $(TRITON)/.ready
	$(MAKE) --no-print-directory --jobs 2 --keep-going triton-models triton-compiling triton-kernels

triton-%: $(TRITON)/.ready
	OMP_NUM_THREADS=1 PYTHONPATH=$(TRITON) TRITON_HOME="$(CURDIR)/$(TRITON)" \
		TRITON_INTERPRET=$(if $(filter compiling,$*),0,1) \
		$(BIN)/python -m pytest --quiet tests/gpu/kernels/test_gpu_$*.py

# It installs nothing, so that it needs no network. Without .venv, it takes PYTHON as it is.
test-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(ARGS)

soak: $(READY)
	$(BIN)/python -m pytest -m soak

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=popxl_torch/api $(BIN)/lint-imports --no-logo

demo: $(READY)
	$(BIN)/python examples/demo.py

bench: $(PEERS)
	$(BIN)/python -m benchmarks $(ARGS)
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.serving

bench-memory: $(READY)
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.loading
	$(BIN)/python -m benchmarks.loading --quantize int4 --tp 1

# An interrupted install can leave half a package that pip takes for whole, so start afresh then.
$(READY): requirements.txt requirements-harness.txt pyproject.toml
	@if [ -e $(INSTALLING) ] || ! $(BIN)/python -m pip --version >/dev/null 2>&1; then \
		$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("requirements.txt needs Python 3.11 or later. Try: make PYTHON=python3.11")' \
		&& echo "Making .venv" && $(PYTHON) -m venv --clear .venv; \
	fi
	@rm -f $(READY) && touch $(INSTALLING)
	$(PIP_INSTALL) -r requirements.txt
	$(PIP_INSTALL) -r requirements-harness.txt
	$(PIP_INSTALL) --no-deps -r requirements.txt --editable .
	@rm $(INSTALLING) && touch $(READY)

$(PEERS): $(READY) requirements-bench.txt
	$(PIP_INSTALL) -r requirements-bench.txt
	@touch $@

# In a folder of its own, where no other target finds it.
$(TRITON)/.ready: $(READY) requirements-triton.txt
	rm -rf $(TRITON)
	$(PIP_INSTALL) --quiet --no-deps --target $(TRITON) -r requirements-triton.txt
	@touch $@

# The versions that go with the Poplar SDK. PyPI's torch 2.4 would bring gigabytes of CUDA.
$(PY38)/.ready: pyproject.toml Makefile
	@command -v micromamba >/dev/null || { \
		echo "make test-py38 needs micromamba, to fetch Python 3.8 and PyTorch 2.4 from conda-forge." \
			"Install it and put it on PATH." >&2; exit 1; }
	rm -rf $(PY38)
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(PY38)" --override-channels \
		--channel conda-forge python=3.8 'pytorch=2.4.*=cpu*' 'numpy<2' pip
	$(PY38)/bin/python -m pip install --disable-pip-version-check --quiet \
		--editable '.[serve]' 'transformers==4.46.*'
	@touch $@
