# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc python_tests/emulator -name '*.h' -o -name '*.cpp' -o -name '*.cu')
SOURCES := $(NATIVE) CMakeLists.txt csrc/native.cmake python_tests/emulator/CMakeLists.txt pyproject.toml
# The GPUs to compile for, if not the usual ones. One, as in `make test ARCHITECTURES=86`, builds sooner.
ARCHITECTURES ?=
# The builds share a folder, so each source is compiled once. CMake remembers options, so each sets them all.
BUILD := --quiet --no-build-isolation -Cbuild-dir=build/dev '-Ccmake.define.VISIONKERN_ARCHITECTURES=$(ARCHITECTURES)'
options = $(addprefix -Ccmake.define.VISIONKERN_,NATIVE=$(1) EMULATOR=$(2) NO_SPILLS=$(2))
FOR_THIS_MACHINE := $(BUILD) $(call options,ON,OFF)
EVERYTHING := $(BUILD) $(call options,OFF,ON)
# The tools are installed without bytecode, most of which is never used. Imports must then keep theirs.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-installs lint lint-sources docs format benchmark figures gpu-check gpu-wheels

# After `make test`, its build serves.
demo: $(if $(wildcard .venv/built),.venv/built,.venv/built-for-this-machine)
	$(BIN)/python examples/demo.py
	$(BIN)/visionkern bench --quick

# The tools are installed and run while the kernels compile.
# Then two processes, since the emulator uses one core. Their idle threads must not spin.
test:
	$(MAKE) --no-print-directory -j 2 lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# From a git URL, at the oldest versions that we allow, and with each extra alone.
test-installs: .venv/built
	$(BIN)/pytest python_tests/installs/every_install.py

lint: lint-sources docs

lint-sources: .venv/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

# Into build/manual. It needs the build, since the reference shows what `--help` prints.
docs: .venv/built
	$(BIN)/mkdocs build --strict

format: .venv/tools
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

benchmark: .venv/built
	$(BIN)/pytest benchmarks --benchmark-columns=median,iqr,rounds --benchmark-sort=name

# Measures every published figure again. LABELS is a COCO file, and TABLES may name fewer tables.
figures: .venv/built
	$(BIN)/pip install --quiet --group compilers
	$(BIN)/python -m benchmarks $(if $(LABELS),--labels '$(LABELS)') $(TABLES)

# Builds in build/gpu, and needs no network. CHECK names stages and options, as in CHECK="tests --out results".
gpu-check:
	$(PYTHON) -m python_tests.gpu_check $(CHECK)

# What gpu-check needs beyond a plain torch image, for its Python and not for this one.
gpu-wheels:
	rm -rf build/wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 \
	  $(foreach glibc,2_28 2_17,--platform manylinux_$(glibc)_x86_64) \
	  --dest build/wheels --requirement python_tests/gpu_check/wheels.txt
	@du -sh build/wheels
	@test $$(du -sm build/wheels | cut -f1) -lt 60 || { echo "with the checkout, that would pass 64 MiB"; exit 1; }

# The build tools stay installed, so that a rebuild compiles only what changed.
$(BIN)/ninja:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade "pip>=25.1" scikit-build-core pybind11 cmake ninja

.venv/built-for-this-machine: $(SOURCES) | $(BIN)/ninja
	$(BIN)/pip install $(FOR_THIS_MACHINE) --editable .
	touch $@

# The wheel that users would get. The emulator is compiled with it, and left out.
# Ninja would take `test`'s two jobs as its own limit.
build/wheel/built: $(SOURCES) $(shell find src -name '*.py' -o -name '*.html') | $(BIN)/ninja
	rm -rf build/wheel
	MAKEFLAGS= $(BIN)/pip wheel $(EVERYTHING) -Cinstall.components=kernels --no-deps --wheel-dir build/wheel .
	touch $@

.venv/built: build/wheel/built .venv/tools
	$(BIN)/pip install $(EVERYTHING) --no-warn-conflicts --editable .
	touch $@

.venv/tools: pyproject.toml | $(BIN)/ninja
	$(BIN)/pip install --quiet --no-compile --group dev
	$(BIN)/pip install --quiet --no-deps --group oracles
	touch $@
