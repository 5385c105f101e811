# `make run` and `make test` set up everything they need. The others are parts of `make test`.
# With `--jobs` the parts overlap, so that one with work for a single core leaves none idle.

# CMake, Ninja and the Python tools come from the project's environment.
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# tools/setup.sh leaves modules to be compiled at their first import, and that must be kept.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin
JOBS ?= $(shell nproc)
# Their verdicts differ between versions, and CI has 14.
CLANG_FORMAT ?= $(shell command -v clang-format-14 || echo clang-format)
CLANG_TIDY ?= $(shell command -v clang-tidy-14 || echo clang-tidy)
DEVICES ?= cpu emulator $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda)

# Each worker imports PyTorch and Transformers, and warms up torch.compile or the emulator's
# precompiled headers. With 0, pytest runs the tests itself.
WORKERS ?= $(JOBS)
CPU_WORKERS ?= $(WORKERS)
# A Python suite may have one process, and must not finish last and alone. So what can use every
# core gives way to it.
YIELD := nice -n 11

PYTHON_CHECKS := $(DEVICES:%=check-%)
CTEST := $(BIN)/ctest --test-dir build --parallel $(JOBS) --output-on-failure --no-tests=error
PYTEST := $(BIN)/pytest -q --maxprocesses 12 --dist worksteal --durations 5
CONFIGURE := $(BIN)/cmake -B build -G Ninja --log-level=WARNING -DTREADLE_BUILD_PYTHON=ON \
	-DTREADLE_QUICK_BUILD=ON -DTREADLE_HOST_OPTIMIZATION=$(HOST_OPTIMIZATION) \
	-DTREADLE_TEST_CLANG=$(TEST_CLANG)
CXX_FILES = $(shell find $(wildcard adapters) benchmarks examples include kernels python src tests \
	tools -name '*.cpp' -o -name '*.h' -o -name '*.cuh' -o -name '*.cu')

.PHONY: run test configure setup build lint lint-cpp lint-python check check-cpp $(PYTHON_CHECKS) \
	memcheck format api wheel clean

run:
	tools/setup.sh run
	$(CONFIGURE)
	$(BIN)/cmake --build build --parallel $(JOBS) --target treadle_python
	$(BIN)/python examples/python/attention.py

test: setup build lint check

configure:
	tools/setup.sh build
	$(CONFIGURE) -DTREADLE_BUILD_TESTS=ON -DTREADLE_BUILD_EMULATOR=ON

setup: configure
	tools/setup.sh test

build: configure
	$(BIN)/cmake --build build --parallel $(JOBS)

lint: lint-cpp lint-python

# This one can run while PyTorch is being installed.
lint-cpp: configure
	@echo clang-format
	@$(CLANG_FORMAT) --dry-run --Werror $(CXX_FILES)
	$(YIELD) $(BIN)/python tools/tidy.py --jobs $(JOBS) --clang-tidy $(CLANG_TIDY) build

lint-python: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

check: $(PYTHON_CHECKS) check-cpp

# Without a CUDA toolkit, NVRTC comes with PyTorch.
check-cpp: setup build
	$(YIELD) $(CTEST)
	$(if $(filter cuda,$(DEVICES)),TREADLE_TEST_DEVICE=cuda $(CTEST) --label-regex device)

$(PYTHON_CHECKS): check-%: setup build
	TREADLE_TEST_DEVICE=$* $(PYTEST) --numprocesses $(if $(filter cpu,$*),$(CPU_WORKERS),$(WORKERS))

memcheck: setup build
	$(BIN)/python tools/memcheck.py --numprocesses $(JOBS) --maxprocesses 4

format: setup
	@$(CLANG_FORMAT) -i $(CXX_FILES)
	$(BIN)/ruff format

api: setup build
	$(BIN)/python tools/api_index.py

# Before Python 3.12 the setting is ignored, and the wheel serves one version.
wheel:
	$(or $(PYTHON),python3) -m pip wheel . --no-deps --wheel-dir dist \
		--config-settings wheel.py-api=cp312

clean:
	rm -rf build python/treadle/_core.*.so
