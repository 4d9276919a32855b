PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: quickstart demo test test-slow lint docs

quickstart: .venv/installed
	$(BIN)/reroll quickstart

demo: .venv/installed
	$(BIN)/reroll demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-slow: .venv/installed-dev .venv/openenv/installed .venv/gem/installed .venv/fla/installed .venv/verifiers/installed \
		.venv/transformers-4/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/mkdocs build

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@

# OpenEnv needs an older `mcp` than ours, so its server runs from a virtual environment of its own.
.venv/openenv/installed: | .venv/installed
	$(PYTHON) -m venv .venv/openenv
	.venv/openenv/bin/python -m pip install --quiet --disable-pip-version-check openenv==0.10.0
	touch $@

# GEM pins older versions of other libraries and of Python. Its games need none of those, so it is installed alone.
.venv/gem/installed: | .venv/installed
	$(INSTALL) --target .venv/gem --upgrade --no-deps --ignore-requires-python gem-llm==0.1.0
	touch $@

# transformers uses fla wherever it is installed, so it stays apart, for the one test that asks for it.
.venv/fla/installed: | .venv/installed
	$(INSTALL) --target .venv/fla --upgrade --no-deps fla-core==0.6.2 einops
	touch $@

# The library verifiers needs an older `openai` than ours, so its episodes run from a virtual environment of their own.
.venv/verifiers/installed: | .venv/installed
	$(PYTHON) -m venv .venv/verifiers
	.venv/verifiers/bin/python -m pip install --quiet --disable-pip-version-check verifiers==0.4.0 uv
	touch $@

# An export must also open in the version of transformers that llama.cpp's converter pins.
.venv/transformers-4/installed: | .venv/installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --target .venv/transformers-4 --upgrade --no-deps \
		transformers==4.57.6 tokenizers==0.22.2 huggingface-hub==0.36.2 sentencepiece
	touch $@
