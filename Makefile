# Each target sets up the environment that it needs.
PYTHON ?= python3
BUILD_INPUTS = pyproject.toml setup.py src/tensorhaul/_engine/_kernels.c
BIN = .venv-test/bin
PADDLE_TESTS = tests/test_frameworks.py tests/test_paddle.py tests/test_paddle_formats.py tests/test_dropin.py

.PHONY: demo test test-hub lint bench bench-ranks
.PRECIOUS: .venv-%/ready

.venv-%/ready: requirements/%.txt $(BUILD_INPUTS)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $< --editable .
	touch $@

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py $(if $(FILE),"$(FILE)")

lint: .venv-test/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint .venv-paddle30/ready
	TENSORHAUL_TEST_FRAMEWORKS=paddle .venv-paddle30/bin/pytest -q $(PADDLE_TESTS)
	$(BIN)/pytest -q -n 2

test-hub: .venv-test/ready
	$(BIN)/pytest -q -m hub

bench: .venv-test/ready
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-ranks: .venv-test/ready
	$(BIN)/python benchmarks/ranks.py
