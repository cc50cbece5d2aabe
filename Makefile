# Every target sets up what it needs; a new machine needs only Python and make.

BIN := .venv/bin
UV := $(or $(shell command -v uv),.uv/bin/uv)
INSTALL := $(UV) pip install --compile-bytecode --python $(BIN)/python --constraints constraints.txt --editable .

.PHONY: demo install test test-slow test-lowest lint bench docs constraints
.DELETE_ON_ERROR:

demo: install
	$(BIN)/concept-bayes run configs/nile.toml --out out/nile --force

install: .venv/.group-dev

test: install
	$(BIN)/pytest -n 2

test-slow: install
	$(BIN)/pytest -n 2 -m slow

test-lowest: .lowest/pins.txt
	.lowest/bin/pytest -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

# The peers need an older NumPy than the pinned one, so they get an environment of their own.
bench: | $(UV)
	$(UV) venv --allow-existing .peers
	$(UV) pip install --compile-bytecode --python .peers/bin/python --editable . --group peers
	.peers/bin/python -m benchmarks
	.peers/bin/python -m benchmarks.operations out/scaling.png

docs: install .venv/.group-docs
	$(BIN)/mkdocs build --strict

# Pins what pyproject.toml has gained, and keeps the other pins. To upgrade: make constraints ARGS=--upgrade
constraints: | $(UV)
	$(UV) pip compile pyproject.toml --all-extras --group dev --group docs --universal \
		--python-version 3.14 --no-header --no-annotate --quiet --output-file constraints.txt $(ARGS)

.venv/.group-%: pyproject.toml constraints.txt | $(BIN)/python $(UV)
	$(INSTALL) --group $*
	touch $@

# The oldest Python and dependencies that pyproject.toml allows. The test tools come second, and move none of them.
.lowest/pins.txt: pyproject.toml | $(UV)
	$(UV) venv --clear --python 3.14 .lowest
	$(UV) pip install --python .lowest/bin/python --resolution lowest-direct --editable '.[dask,geo,mesh]'
	$(UV) pip freeze --python .lowest/bin/python --exclude-editable > $@
	$(UV) pip install --python .lowest/bin/python --constraints $@ --group dev

# uv reads .python-version, and finds or fetches that Python.
$(BIN)/python: | $(UV)
	$(UV) venv --allow-existing .venv

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/python -m pip install --quiet uv
