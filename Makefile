# Everything is installed into .venv. The first target that needs it builds it.

PYTHON ?= python3
MODEL ?= smollm2:360m
PROMPT ?= Why is the sky blue?

BIN := .venv/bin
NATIVE := $(shell find csrc -name '*.cpp' -o -name '*.h')
CXX_FILES := $(NATIVE) $(wildcard tests/kernels/*.cpp tests/kernels/*.h)

# Builds only the parts of llama.cpp that Tenuto calls, and optimizes only what is hot. Add your own flags through CMAKE_ARGS.
LEAN := -DGGML_RPC=ON -DCMAKE_PROJECT_llama.cpp_INCLUDE='$(CURDIR)/cmake/llama-lean.cmake'
LLAMA := $(shell grep -o 'llama-cpp-python==[0-9.]*' pyproject.toml)

# `make install GPU=cuda` builds llama.cpp for that back end. It stays until GPU names another.
FOR_cuda := -DGGML_CUDA=ON
FOR_vulkan := -DGGML_VULKAN=ON
FOR_metal := -DGGML_METAL=ON
FOR_none := -DGGML_CUDA=OFF

CHOSEN_GPU = $(shell ls .venv | sed -n 's/^for-//p')
SEES = $(shell find .venv/lib -path '*/llama_cpp/lib/*mtmd*')
ALL_KERNELS := $(if $(filter all test%,$(KERNELS) $(MAKECMDGOALS)),.venv/all-kernels,$(wildcard .venv/all-kernels))

.PHONY: run install wheels test test-emulated test-sanitized lint format

run: install
	$(BIN)/tenuto run "$(MODEL)" "$(PROMPT)"

install: .venv/has-tenuto

# A pair that needs no compiler where it is installed: `pip install dist/*.whl`.
wheels: .venv/has-pip
	CMAKE_ARGS="-DCMAKE_PROJECT_llama.cpp_INCLUDE='$(CURDIR)/cmake/llama-portable.cmake'" $(BIN)/pip wheel --no-cache-dir --no-deps --wheel-dir dist $(LLAMA)
	$(BIN)/pip wheel --no-deps --wheel-dir dist -Cbuild-dir=build/wheel .

test: .venv/has-tenuto .venv/has-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# The kernels of other processors, through QEMU and SIMDe.
test-emulated: .venv/has-tenuto .venv/has-test .venv/has-native
	$(BIN)/pytest tests/kernels --emulated

test-sanitized: .venv/has-tenuto .venv/has-test .venv/has-native
	$(BIN)/python tests/kernels/sanitized.py tests/kernels tests/decoding/test_sampling.py

lint: .venv/has-tenuto .venv/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/has-lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

.venv/has-pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tenuto needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	@touch $@

.venv/has-llama: .venv/has-pip pyproject.toml | $(GPU:%=.venv/for-%)
	@echo "Compiling llama.cpp for this processor takes a few minutes, once."
	CMAKE_ARGS="$(LEAN) $(FOR_$(CHOSEN_GPU)) $(CMAKE_ARGS)" $(BIN)/pip install --no-cache-dir --no-deps $(if $(SEES),,--force-reinstall) $(LLAMA)
	@touch $@

# Only this processor's kernels, unless all have been asked for: the tests run each set.
.venv/has-tenuto: .venv/has-llama CMakeLists.txt $(NATIVE) $(ALL_KERNELS)
	$(BIN)/pip install --quiet --editable . -Ccmake.define.TENUTO_THIS_PROCESSOR=$(if $(ALL_KERNELS),OFF,ON)
	$(BIN)/python -m compileall -q src
	@touch $@

.venv/all-kernels: | .venv/has-pip
	@touch $@

.venv/for-%: .venv/has-pip
	$(if $(FOR_$*),,$(error GPU must be cuda, vulkan, metal or none))
	CMAKE_ARGS="$(LEAN) $(FOR_$*) $(CMAKE_ARGS)" $(BIN)/pip install --force-reinstall --no-cache-dir --no-deps $(LLAMA)
	@rm -f .venv/for-*
	@touch $@

.venv/has-test .venv/has-lint .venv/has-native: .venv/has-%: .venv/has-pip pyproject.toml
	$(BIN)/pip install --quiet --group $*
	@touch $@
