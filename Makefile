PYTHON ?= python3
BIN := .venv/bin
# The install compiles nothing, so each process would compile torch again without a cache.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run install test test-gpu lint check-deploy bench

run: install
	exec $(BIN)/celeriac serve $(ARGS)

install: .venv/installed
	@scripts/ensure-installed redis

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Celeriac needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[all,dev]'
	touch $@

# The tests spend much of their time waiting, so there are more runners than a small machine has cores.
test: install
	@scripts/ensure-installed postgresql
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

# Needs only torch, transformers and pytest, so it also runs where nothing can be installed.
test-gpu:
	PYTHONPATH=.:core:workers $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m pytest -c /dev/null --rootdir . --noconftest tests/gpu

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

check-deploy: install
	$(BIN)/pytest tests/deploy/validate.py

bench: install
	$(BIN)/python -m benchmarks.peers $(ARGS)
