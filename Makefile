BIN := .venv/bin
# uv finds or fetches the Python of .python-version. Where there is no uv, any python3 can install one in .uv.
UV ?= $(or $(shell command -v uv),.uv/bin/uv)

.PHONY: demo test test-slow lint

demo: .venv/installed
	$(BIN)/python jobs/stage2.py

test: .venv/installed-test
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-slow: .venv/installed-test
	$(BIN)/python -m pytest -m slow

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# From another folder, since pyenv's python3 refuses to run beside a .python-version that it does not have.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv

.venv/created: .python-version | $(filter .uv/%,$(UV))
	"$(UV)" venv --quiet --clear --seed .venv
	touch $@

# Ray starts many processes, and each would compile torch again wherever Python may not write bytecode itself.
.venv/installed: pyproject.toml .venv/created
	"$(UV)" pip install --quiet --compile-bytecode --python .venv --editable .
	touch $@

.venv/installed-test: pyproject.toml .venv/created
	"$(UV)" pip install --quiet --compile-bytecode --python .venv --editable '.[test]'
	touch $@ .venv/installed
