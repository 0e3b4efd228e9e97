SHELL := bash
.SHELLFLAGS := -o pipefail -c
PYTHON ?= python3
# Compiling against torch takes about 2 GiB a job.
JOBS ?= $(shell n=$$(nproc); echo $$((n < 8 ? n : 8)))

VENV := .venv
BIN := $(VENV)/bin
CMAKE_DIR := build/cmake
export PATH := $(CURDIR)/$(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

CXX_FILES := $(shell find src bindings tests/cpp -name '*.cpp' -o -name '*.h')
# Folders are listed too, so that removing a file counts as a change.
BUILD_INPUTS := $(shell find src bindings cmake) CMakeLists.txt

.PHONY: build demo test lint format bench wheel clean cpp-tests

build: $(VENV)/.built

demo: build
	$(BIN)/python examples/demo.py

test: build cpp-tests $(VENV)/.test-group
	ctest --test-dir $(CMAKE_DIR) --output-on-failure --no-tests=error
	$(BIN)/pytest

lint: build $(VENV)/.test-group $(VENV)/.lint-group
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	cmake -S . -B build/tidy -G Ninja -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python \
	  -DSHARDWISE_TESTS=ON -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON --log-level=WARNING
	printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy -p build/tidy --quiet

format: $(VENV)/.lint-group
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

bench: build $(VENV)/.test-group
	$(BIN)/python bench/training_step.py

wheel: $(VENV)/.build-group
	$(BIN)/pip wheel --no-build-isolation --no-deps --wheel-dir dist -Cbuild-dir=build/wheel .

clean:
	rm -rf build dist $(VENV)

# Apart from `build`, which needs no GoogleTest.
cpp-tests: build
	cmake -S . -B $(CMAKE_DIR) -DSHARDWISE_TESTS=ON --log-level=WARNING
	cmake --build $(CMAKE_DIR)

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	touch $@

$(VENV)/.%-group: pyproject.toml | $(VENV)/.created
	$(BIN)/pip install --group $*
	touch $@

$(VENV)/.built: $(VENV)/.build-group $(BUILD_INPUTS)
	$(BIN)/pip install --no-build-isolation -Cbuild-dir=$(CMAKE_DIR) --editable '.[train]' --verbose \
	  2>&1 | grep -v 'Requirement already satisfied'
	touch $@
