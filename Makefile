PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo lint test test-slow test-versions

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python train.py --aug=dani --reject=qaddrs

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

test-slow: install
	$(BIN)/pytest -m slow

# Every dependency at its lower bound, and then at its newest release.
test-versions: test-on-lowest-direct test-on-highest

test-on-%: install
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --seed --allow-existing --python $(BIN)/python .venvs/$*
	$(BIN)/uv pip install --quiet --python .venvs/$* --upgrade --resolution $* --extra onnx --extra lsun -r pyproject.toml
	$(BIN)/uv pip install --quiet --python .venvs/$* --editable ".[dev]"
	.venvs/$*/bin/python train.py --version
	.venvs/$*/bin/pytest -n 2 --dist worksteal
	.venvs/$*/bin/pytest -m slow "tests/test_checks.py::test_really_compiled_phases_pass[stylegan2-fp32]"
