PYTHON ?= python3
BIN := .venv/bin
KERNELS := workers/celeriac_workers/kernels
# This library stands for all, which are built together. Other platforms have none.
ifeq ($(shell uname -sm),Linux x86_64)
LIBRARY := $(KERNELS)/avx2.so
endif
# The install compiles no Python, so each process would compile torch again without a cache.
unexport PYTHONDONTWRITEBYTECODE

# What `make run` needs. Once everything has been installed, that is what is kept up to date.
RUNNABLE := $(firstword $(wildcard .venv/installed) .venv/runnable)

.PHONY: run install kernels redis compiler postgresql chromium llama-server test test-lowest test-gpu lint check-deploy check-frameworks check-models bench

run: redis $(RUNNABLE) kernels
	@exec $(BIN)/celeriac serve $(ARGS)

install: .venv/installed redis kernels

redis:
	@scripts/ensure-installed redis

# One after another, since a package manager takes one command at a time.
compiler: redis
ifdef LIBRARY
	@scripts/ensure-installed g++ || true
endif

postgresql: compiler
	@scripts/ensure-installed postgresql

chromium: postgresql
	@scripts/ensure-installed chromium

# For the tests of the openai runtime, which are skipped where there is neither program.
llama-server: .venv/installed
	@command -v llama-server >/dev/null || test -x .venv/llama.cpp/bin/llama-server || ! command -v micromamba >/dev/null \
	  || micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/llama.cpp" --override-channels --channel conda-forge 'llama.cpp=9222=cpu*'

kernels: $(LIBRARY)

# Celeriac runs without its kernels, but not with stale ones.
$(KERNELS)/avx2.so: $(KERNELS)/build.py $(KERNELS)/csrc $(wildcard $(KERNELS)/csrc/*) | compiler
	@scripts/quietly "Compiling the CPU kernels" $(PYTHON) $(KERNELS)/build.py || rm -f $(KERNELS)/*.so

.venv/runnable: EXTRAS := text
.venv/installed: EXTRAS := all,dev
# The rule above compiles the kernels, so pip need not.
.venv/runnable .venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Celeriac needs Python 3.11 or later: make PYTHON=python3.11")'
	@scripts/quietly "Making .venv" $(PYTHON) -m venv .venv
	@CELERIAC_BUILD_KERNELS=0 scripts/quietly "Installing .[$(EXTRAS)], which can take minutes" \
	  $(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[$(EXTRAS)]'
	@touch $@

# The tests spend much of their time waiting, so there are more runners than a small machine has cores.
test: install postgresql chromium llama-server
ifdef LIBRARY
	@test -f $(LIBRARY) || { echo "The tests need the CPU kernels, which were not built." >&2; exit 1; }
endif
	$(BIN)/pytest --numprocesses 4 --dist loadfile $(ARGS)

# The quick tests, with each direct dependency at the lowest version that pyproject.toml allows.
# torch is that of .venv, since another is a download of several GB.
LOWEST := .venv/lowest
LOWEST_INSTALL := CELERIAC_BUILD_KERNELS=0 $(LOWEST)/bin/uv pip install --quiet --python $(LOWEST)
TORCH_NEEDS := filelock jinja2 networkx sympy
TEST_TOOLS := flask flask-cors httpx hypothesis jsonschema-rs ml-dtypes 'moto[s3]' openai \
  pytest pytest-timeout skl2onnx standardwebhooks
QUICK_TESTS := tests/units tests/queue tests/system/test_jobs.py tests/cli/test_commands.py tests/test_celery.py
test-lowest: install
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	echo torch > $(LOWEST)/borrowed.txt
	$(LOWEST_INSTALL) --resolution lowest-direct --excludes $(LOWEST)/borrowed.txt --editable '.[all]'
	$(LOWEST)/bin/pip freeze --exclude-editable > $(LOWEST)/versions.txt
	$(LOWEST_INSTALL) --constraint $(LOWEST)/versions.txt $(TORCH_NEEDS) $(TEST_TOOLS)
	ln -s $(abspath $(BIN)/..)/lib/*/site-packages/*torch* $(LOWEST)/lib/*/site-packages
	$(LOWEST)/bin/pytest $(or $(ARGS),$(QUICK_TESTS))

# Needs only torch, transformers and pytest, so it also runs where nothing can be installed.
test-gpu:
	PYTHONPATH=.:core:workers $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m pytest -c /dev/null --rootdir . --noconftest tests/gpu

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
ifdef LIBRARY
	folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT && $(BIN)/python $(KERNELS)/build.py --strict "$$folder"
endif

check-deploy: install
	$(BIN)/pytest tests/deploy/validate.py

.venv/frameworks/installed: tests/frameworks/requirements.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --requirement $<
	touch $@

check-frameworks: install .venv/frameworks/installed
	$(BIN)/pytest --capture no tests/frameworks/check.py

# The runtimes against their libraries, on real weights that are too large for CI.
check-models: install
	@scripts/ensure-installed espeak-ng
	$(BIN)/pytest $(or $(ARGS),tests/large_models/check_*.py)

bench: install
	$(BIN)/python -m benchmarks.peers $(ARGS)
