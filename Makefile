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

CXX_FILES := $(shell find src bindings bench tests/cpp -name '*.cpp' -o -name '*.h')
# Folders are listed too, so that removing a file counts as a change.
BUILD_INPUTS := $(shell find src bindings cmake) $(shell find python -name __init__.py) CMakeLists.txt

.PHONY: build demo test opinfo lint format wheel clean cpp-tests sanitize
.PHONY: bench bench-collectives bench-dtensor bench-muon bench-step

build: $(VENV)/.built

demo: build
	$(BIN)/python examples/demo.py

test: build cpp-tests sanitize $(VENV)/.test-group
	ctest --test-dir $(CMAKE_DIR) --output-on-failure --no-tests=error
	$(BIN)/pytest

opinfo: build $(VENV)/.test-group
	PYTHONPATH=tests/python $(BIN)/python tests/python/opinfo.py

lint: build $(VENV)/.test-group $(VENV)/.bench-group $(VENV)/.lint-group
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	cmake -S . -B build/tidy -G Ninja -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python \
	  -DSHARDWISE_TESTS=ON -DOPENMPI_ROOT=$(CURDIR)/$(VENV) \
	  -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON --log-level=WARNING
	printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy -p build/tidy --quiet

format: $(VENV)/.lint-group
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

bench: bench-collectives bench-dtensor bench-muon bench-step

bench-collectives: build $(VENV)/.bench-group
	cmake -S . -B $(CMAKE_DIR) -DOPENMPI_ROOT=$(CURDIR)/$(VENV) --log-level=WARNING
	cmake --build $(CMAKE_DIR) --target collectives_bench
	$(BIN)/python bench/collectives.py $(CMAKE_DIR)/bench/collectives_bench

bench-dtensor: build $(VENV)/.bench-group
	$(BIN)/python bench/dtensor_ops.py

bench-muon: build $(VENV)/.bench-group
	$(BIN)/python bench/muon_step.py

bench-step: build $(VENV)/.bench-group
	$(BIN)/python bench/training_step.py

wheel: $(VENV)/.build-group
	$(BIN)/pip wheel --no-build-isolation --no-deps --wheel-dir dist -Cbuild-dir=build/wheel .

clean:
	rm -rf build dist $(VENV)

# Apart from `build`, which needs no GoogleTest.
cpp-tests: build
	cmake -S . -B $(CMAKE_DIR) -DSHARDWISE_TESTS=ON --log-level=WARNING
	cmake --build $(CMAKE_DIR)

# ThreadSanitizer cannot map its memory where addresses are randomised too widely.
sanitize: $(VENV)/.build-group
	for kind in thread address,undefined; do \
	  folder=build/$${kind%,*}-sanitizer; \
	  cmake -S . -B $$folder -G Ninja -DSHARDWISE_SANITIZER=$$kind -DSHARDWISE_TESTS=ON --log-level=WARNING \
	  && cmake --build $$folder \
	  && $$(setarch -R true && echo setarch -R) ctest --test-dir $$folder --output-on-failure --no-tests=error -j 2 \
	  || exit; \
	done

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
