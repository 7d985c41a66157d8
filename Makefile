# Each target makes its own virtual environment on first use. PYTHON must be 3.11 or later.
PYTHON ?= python3

# Each worker keeps to one core, and they share the modules that either has compiled.
PYTEST = OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 \
	PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX="$(CURDIR)/.venv-dev/pycache" .venv-dev/bin/pytest

.PHONY: demo test test-lowest collect lint docs bench

demo: .venv-demo/ready
	.venv-demo/bin/shrinkage demo

test: .venv-dev/ready
	$(PYTEST) --numprocesses 2 --dist loadfile

test-lowest: .venv-lowest/ready
	$(subst .venv-dev,.venv-lowest,$(PYTEST)) --numprocesses 2 --dist loadfile

# Compiles what the tests import, which both of their workers would otherwise do at once.
collect: .venv-dev/ready
	$(PYTEST) --collect-only -qq >/dev/null

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

docs: .venv-dev/ready
	.venv-dev/bin/mkdocs build --strict

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(SUITES)

PIP = $(@D)/bin/pip install --quiet --no-compile --disable-pip-version-check

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(PIP) --editable .
	touch $@

# uv is several times faster. PyTorch is left to pip, whose settings may name a CPU build.
.venv-dev/ready .venv-bench/ready: .venv-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(PIP) --no-deps uv torch==2.13.0
	$(@D)/bin/uv pip install --quiet --python $(@D) --editable ".[$*]"
	touch $@

# The lowest declared version of each dependency, and then the test tools that go with those.
.venv-lowest/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(PIP) --no-deps uv torch==2.13.0
	$(@D)/bin/uv pip install --quiet --python $(@D) --resolution lowest-direct \
		--editable ".[dask,parquet,video]"
	$(@D)/bin/uv pip freeze --quiet --python $(@D) --exclude-editable --exclude setuptools >$(@D)/lowest.txt
	$(@D)/bin/uv pip install --quiet --python $(@D) --constraints $(@D)/lowest.txt --editable ".[dev]"
	touch $@
