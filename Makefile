# Each target makes its own virtual environment on first use. PYTHON must be 3.11 or later.
PYTHON ?= python3

.PHONY: demo test lint docs bench

demo: .venv-demo/ready
	.venv-demo/bin/shrinkage demo

# Each worker keeps to one core, and they share the modules that either has compiled.
test: .venv-dev/ready
	OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 \
		PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX="$(CURDIR)/.venv-dev/pycache" \
		.venv-dev/bin/pytest --numprocesses 2 --dist loadfile

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

docs: .venv-dev/ready
	.venv-dev/bin/mkdocs build --strict

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(SUITES)

.venv-dev/ready: EXTRAS = [dev]
.venv-bench/ready: EXTRAS = [bench]
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --disable-pip-version-check --editable ".$(EXTRAS)"
	touch $@
