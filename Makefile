PYTHON ?= python3
BIN := .venv/bin
# The install compiles nothing, so each process would compile torch again without a cache.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run install redis postgresql test test-gpu lint check-deploy bench

run: install
	exec $(BIN)/celeriac serve $(ARGS)

install: .venv/installed redis

redis:
	@scripts/ensure-installed redis

# After Redis, since a package manager takes one command at a time.
postgresql: redis
	@scripts/ensure-installed postgresql

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Celeriac needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[all,dev]'
	touch $@

# The tests spend much of their time waiting, so there are more runners than a small machine has cores.
test: install postgresql
	$(BIN)/pytest --numprocesses 4 --dist loadfile $(ARGS)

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
