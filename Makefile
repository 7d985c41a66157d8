# Each target makes its own virtual environment on first use. PYTHON must be 3.11 or later.
PYTHON ?= python3

.PHONY: demo test lint bench

demo: .venv-demo/ready
	.venv-demo/bin/shrinkage demo

test: .venv-dev/ready
	.venv-dev/bin/pytest

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(SUITES)

.venv-dev/ready: EXTRAS = [dev]
.venv-bench/ready: EXTRAS = [bench]
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --editable ".$(EXTRAS)"
	touch $@
