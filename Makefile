# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc python_tests/emulator -name '*.h' -o -name '*.cpp' -o -name '*.cu')
SOURCES := $(NATIVE) CMakeLists.txt python_tests/emulator/CMakeLists.txt pyproject.toml
# The GPUs to compile for. One, as in `make test ARCHITECTURES=86`, builds sooner.
ARCHITECTURES ?= 75-real;80-real;86-real;90

.PHONY: demo test lint format benchmark figures gpu-check

demo: .venv/built
	$(BIN)/pip install --quiet scikit-image
	$(BIN)/python examples/demo.py
	$(BIN)/visionkern bench --quick

# Two processes, since the emulator uses one core. Their idle threads must not spin.
test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile

lint: .venv/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/tools
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

benchmark: .venv/tools
	$(BIN)/pytest benchmarks --benchmark-columns=median,iqr,rounds --benchmark-sort=name

# Measures every published figure again. LABELS is a COCO file, and TABLES may name fewer tables.
figures: .venv/tools
	$(BIN)/pip install --quiet --group compilers
	$(BIN)/python -m benchmarks $(if $(LABELS),--labels '$(LABELS)') $(TABLES)

# Installs nothing, and needs no network. CHECK names stages and options, as in CHECK="tests --out results".
gpu-check: build/gpu/built
	PYTHONPATH=$(CURDIR)/build/gpu/site$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) python_tests/gpu_check.py $(CHECK)

build/gpu/built: $(SOURCES) $(shell find src -name '*.py')
	$(PYTHON) -m pip install --no-index --no-deps --no-build-isolation --upgrade --target build/gpu/site . \
	  --config-settings=build-dir=build/gpu/cmake --config-settings=cmake.define.VISIONKERN_EMULATOR=ON \
	  '--config-settings=cmake.define.VISIONKERN_ARCHITECTURES=$(ARCHITECTURES)'
	touch $@

# The build tools stay installed, so that a rebuild compiles only what changed.
$(BIN)/ninja:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade "pip>=25.1" scikit-build-core pybind11 cmake ninja

.venv/built: $(SOURCES) | $(BIN)/ninja
	$(BIN)/pip install --quiet --no-build-isolation -Cbuild-dir=build/dev --editable . \
	  -Ccmake.define.VISIONKERN_EMULATOR=ON -Ccmake.define.VISIONKERN_NO_SPILLS=ON \
	  '-Ccmake.define.VISIONKERN_ARCHITECTURES=$(ARCHITECTURES)'
	touch $@

.venv/tools: pyproject.toml | .venv/built
	$(BIN)/pip install --quiet --group dev
	$(BIN)/pip install --quiet --no-deps --group oracles
	touch $@
