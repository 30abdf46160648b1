# Each target does its own set-up, in .venv, and repeats only the part that a change outdates.
PYTHON ?= python3
# A config file may name its own model.
MODEL ?= $(if $(findstring --config,$(ARGS)),,HuggingFaceTB/SmolLM2-360M-Instruct)

BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --no-warn-conflicts --constraint constraints.txt
NATIVE := $(wildcard csrc/*.cpp csrc/*.h csrc/*/*.cpp csrc/*/*.h)
export PATH := $(CURDIR)/$(BIN):$(PATH)

# A file's tests share its servers.
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: serve test test-slow emulate sanitize fuzz soak dist installs clients check-gguf check format docs

serve: .venv/built
	exec $(BIN)/tokenmill serve $(MODEL) $(ARGS)

test: .venv/built .venv/dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/built .venv/dev
	$(PYTEST) -m slow $(ARGS)

emulate sanitize dist installs clients: .venv/built .venv/dev
	$(BIN)/python scripts/$@.py $(ARGS)

# ARGS gives llama.cpp's source folder, and the folder of its programs.
check-gguf: .venv/built .venv/dev
	$(BIN)/python scripts/check_gguf.py $(ARGS)

fuzz: .venv/built .venv/dev
	FUZZ_SCALE=30 FUZZ_SEED=$$(date +%s) $(BIN)/pytest --timeout 3600 tests/product/test_fuzz.py $(ARGS)

soak: .venv/built .venv/dev
	SOAK_MINUTES=30 $(BIN)/pytest --capture no tests/product/test_soak.py $(ARGS)

check: .venv/built .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/python scripts/settings_page.py --check

docs: .venv/dev
	$(BIN)/python scripts/docs_site.py

format: .venv/dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)
	$(BIN)/python scripts/settings_page.py

.venv/tools: constraints.txt
	@$(PYTHON) scripts/check_machine.py "$(CXX)"
	$(PYTHON) -m venv .venv
	$(INSTALL) scikit-build-core nanobind cmake ninja
	@touch $@

.venv/built: .venv/tools pyproject.toml CMakeLists.txt $(NATIVE)
	@echo "Installing dependencies and compiling the kernels; the first time takes a few minutes."
	$(INSTALL) --no-build-isolation --editable .
	@touch $@

# The tests read only trl's chat templates, and one plain Python file each from AutoAWQ and AutoGPTQ, which have no
# builds for most machines. They also compare tokenizers 1 with the older line that transformers needs.
.venv/dev: .venv/tools pyproject.toml | .venv/built
	$(INSTALL) torch
	$(INSTALL) --no-deps trl
	$(INSTALL) --no-deps --no-compile --upgrade --target .venv/packers --only-binary :all: \
		--platform manylinux2014_x86_64 --python-version 3.11 autoawq==0.2.6 auto-gptq==0.7.1
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/tokenizers-1 'tokenizers>=1,<2'
	$(INSTALL) --no-build-isolation --editable '.[dev]'
	@touch $@
