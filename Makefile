SHELL := bash
.SHELLFLAGS := -o pipefail -c
PYTHON ?= python3
# Compiling against torch takes about 2 GiB a job.
JOBS ?= $(shell n=$$(nproc); echo $$((n < 8 ? n : 8)))
DEVICE ?= cuda
REPORT ?= build/gpu-report
HOST_PYTHON ?= 3.12

# Any other version of torch gets an environment and a build of its own. `make wheel` takes several.
USUAL_TORCH := 2.14.1
OLDEST_TORCH := 2.11.0
NEWEST_TORCH := 2.15.0
TORCH ?= $(USUAL_TORCH)
THIS_TORCH := $(lastword $(TORCH))
OTHER_TORCHES := $(filter-out $(THIS_TORCH),$(TORCH))
home_of = build$(if $(filter $(USUAL_TORCH),$(1)),,/torch-$(1))

VENV := $(if $(filter $(USUAL_TORCH),$(THIS_TORCH)),.venv,$(call home_of,$(THIS_TORCH))/venv)
BIN := $(VENV)/bin
BUILD := $(call home_of,$(THIS_TORCH))
CMAKE_DIR := $(BUILD)/cmake
export SHARDWISE_BUILD_DIR := $(CURDIR)/$(BUILD)
export PATH := $(CURDIR)/$(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

CXX_FILES := $(shell find src bindings bench examples tests -name '*.cpp' -o -name '*.h')
# Folders are listed too, so that removing a file counts as a change.
BUILD_INPUTS := $(shell find src bindings cmake) $(shell find python -name __init__.py) CMakeLists.txt
BUILD_INPUTS += $(wildcard build_support/*.py $(VENV)/lib/*/site-packages/torch/version.py)

.PHONY: build environment demo lint format wheel sdist payload clean
.PHONY: test test-suite rehearsal gpu-report gpu-wheels test-install test-fine-tuning opinfo families learning-rates cpp-tests cpp-example sanitize
.PHONY: bench bench-attach bench-checkpoint bench-collectives bench-dtensor bench-experts bench-fine-tuning bench-import bench-muon bench-offload bench-parallel bench-pipeline bench-planner bench-quantized bench-recovery bench-scaling bench-start bench-step bench-vision

build: $(VENV)/.built

environment: build $(VENV)/.test-group $(VENV)/.bench-group $(VENV)/.lint-group

demo: build
	$(BIN)/python examples/demo.py

test: test-suite sanitize

REHEARSE := $(BIN)/python bench/gpu_report.py --device sim --build $(BUILD) --output $(BUILD)/sim-report

test-suite: cpp-tests cpp-example $(VENV)/.test-group
	ctest --test-dir $(CMAKE_DIR) --output-on-failure --no-tests=error
	$(BIN)/pytest -m "not accelerator"
	$(REHEARSE) build two-ranks two-ranks-compiled

rehearsal: cpp-tests $(VENV)/.test-group
	$(REHEARSE)

# This uses the host's own Python and torch, and downloads nothing.
gpu-report:
	$(PYTHON) bench/gpu_report.py --device $(DEVICE) --output $(REPORT) $(PARTS)

gpu-wheels:
	$(PYTHON) bench/gpu_report.py --wheels-for $(HOST_PYTHON)

test-install: build sdist $(VENV)/.test-group
	$(MAKE) wheel TORCH="$(OLDEST_TORCH) $(NEWEST_TORCH)"
	$(BIN)/pytest tests/install
	$(MAKE) test-suite TORCH=$(OLDEST_TORCH)
	$(MAKE) test-suite TORCH=$(NEWEST_TORCH)

test-fine-tuning: build $(VENV)/.test-group
	$(BIN)/pytest --capture=no --timeout=3600 tests/fine_tuning

opinfo: build $(VENV)/.test-group
	PYTHONPATH=tests/python $(BIN)/python tests/python/opinfo.py

families: build $(VENV)/.test-group
	$(BIN)/python tests/python/family_sweep.py $(FAMILIES) $(OPTIONS)

learning-rates: build $(VENV)/.bench-group
	$(BIN)/python bench/learning_rates.py

lint: environment
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	cmake -S . -B build/tidy -G Ninja -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python \
	  -DSHARDWISE_TESTS=ON -DOPENMPI_ROOT=$(CURDIR)/$(VENV) \
	  -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON --log-level=WARNING
	sed -n 's/^ *"file": "\(.*\)",*$$/\1/p' build/tidy/compile_commands.json | grep -v /_deps/ \
	  | xargs -d '\n' -P $(JOBS) -n 1 $(BIN)/clang-tidy -p build/tidy --quiet

format: $(VENV)/.lint-group
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

# One at a time, and all of them even if one misses a target.
bench:
	$(MAKE) -j1 --keep-going bench-attach bench-checkpoint bench-collectives bench-dtensor bench-experts bench-fine-tuning bench-import bench-muon bench-offload bench-parallel bench-pipeline bench-planner bench-quantized bench-recovery bench-scaling bench-start bench-step bench-vision

bench-attach: build $(VENV)/.bench-group
	$(BIN)/python bench/attached_trl.py

bench-checkpoint: build $(VENV)/.bench-group
	$(BIN)/python bench/checkpoint_io.py

bench-collectives: build $(VENV)/.bench-group
	cmake -S . -B $(CMAKE_DIR) -DOPENMPI_ROOT=$(CURDIR)/$(VENV) --log-level=WARNING
	cmake --build $(CMAKE_DIR) --target collectives_bench
	$(BIN)/python bench/collectives.py $(CMAKE_DIR)/bench/collectives_bench

bench-dtensor: build $(VENV)/.bench-group
	$(BIN)/python bench/dtensor_ops.py

bench-experts: build $(VENV)/.bench-group
	$(BIN)/python bench/expert_layer.py

bench-fine-tuning: build $(VENV)/.bench-group
	$(BIN)/python bench/fine_tuning.py

bench-import: build
	$(BIN)/python bench/import_time.py

bench-muon: build $(VENV)/.bench-group
	$(BIN)/python bench/muon_step.py

bench-offload: build $(VENV)/.bench-group
	$(BIN)/python bench/offload_step.py

bench-parallel: build $(VENV)/.bench-group
	$(BIN)/python bench/model_parallel.py

bench-planner: build $(VENV)/.bench-group
	$(BIN)/python bench/planner.py

bench-pipeline: build $(VENV)/.bench-group
	$(BIN)/python bench/pipeline_step.py

bench-quantized: build $(VENV)/.bench-group
	$(BIN)/python bench/quantized_training.py

bench-recovery: build $(VENV)/.bench-group
	$(BIN)/python bench/recovery.py

bench-scaling: build $(VENV)/.bench-group
	$(BIN)/python bench/long_run.py

bench-start: build $(VENV)/.bench-group
	$(BIN)/python bench/start_up.py

bench-vision: build $(VENV)/.bench-group
	$(BIN)/python bench/vision_training.py

bench-step: build $(VENV)/.bench-group
	$(BIN)/python bench/training_step.py

wheel: build
	for version in $(OTHER_TORCHES); do $(MAKE) payload TORCH=$$version || exit; done
	SHARDWISE_OTHER_PAYLOADS="$(foreach version,$(OTHER_TORCHES),$(call home_of,$(version))/shardwise/_payload)" \
	  $(BIN)/pip wheel --no-build-isolation --no-deps --wheel-dir dist -Cbuild-dir=$(CMAKE_DIR) .

payload: build
	rm -rf $(BUILD)/shardwise
	cmake --install $(CMAKE_DIR) --component python --prefix $(BUILD) --strip

sdist: $(VENV)/.build-group
	git rev-parse HEAD > COMMIT
	$(BIN)/python -m build --sdist --no-isolation; status=$$?; rm COMMIT; exit $$status

clean:
	rm -rf build dist $(VENV)

# Apart from `build`, which needs no GoogleTest.
cpp-tests: build
	cmake -S . -B $(CMAKE_DIR) -DSHARDWISE_TESTS=ON --log-level=WARNING
	cmake --build $(CMAKE_DIR)

# As a user would: against an installed package.
cpp-example: build
	cmake --install $(CMAKE_DIR) --component cpp --prefix $(BUILD)/install --strip > /dev/null
	cmake -S examples/cpp -B $(BUILD)/example -G Ninja -DCMAKE_PREFIX_PATH=$(CURDIR)/$(BUILD)/install --log-level=WARNING
	cmake --build $(BUILD)/example
	! ldd $(BUILD)/example/train_mlp | grep -E 'lib(torch_)?python'
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --local-addr localhost --no-python --nproc-per-node 2 $(BUILD)/example/train_mlp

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
	$(BIN)/pip install torch==$(THIS_TORCH)
	touch $@

$(VENV)/.%-group: pyproject.toml | $(VENV)/.created
	$(BIN)/pip install --group $*
	touch $@

$(VENV)/.built: $(VENV)/.build-group $(BUILD_INPUTS)
	$(BIN)/pip install --no-build-isolation -Cbuild-dir=$(CMAKE_DIR) --editable '.[plot,train,vision]' --verbose \
	  2>&1 | grep -v 'Requirement already satisfied'
	touch $@
