PYTHON ?= python3
PROFILE ?= recorded
DEVICE ?= cuda
BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: book test test-quick lint gpu-check lab install

book: $(INSTALLED)
	$(BIN)/isotropy-icl build --profile $(PROFILE)

test: $(INSTALLED)
	$(PYTEST)

test-quick: $(INSTALLED)
	$(PYTEST) -m "not book"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing: a GPU host brings its own PyTorch, and may have no network.
gpu-check:
	$(PYTHON) .ci/gpu_check.py --device $(DEVICE)

lab: $(INSTALLED)
	$(BIN)/pip install --quiet jupyterlab
	$(BIN)/jupyter lab notebooks

install: $(INSTALLED)

# pip would compile on one core. Like pip, pass over the files that are written for another Python.
$(INSTALLED): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --requirement requirements.txt
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	touch $@
