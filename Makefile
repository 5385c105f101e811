# `make run` and `make test` set up everything they need. The others are parts of `make test`.

# CMake, Ninja and the Python tools come from the project's environment.
export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin
JOBS ?= $(shell nproc)
# Their verdicts differ between versions, and CI has 14.
CLANG_FORMAT ?= $(shell command -v clang-format-14 || echo clang-format)
CLANG_TIDY ?= $(shell command -v clang-tidy-14 || echo clang-tidy)
DEVICES ?= cpu emulator $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda)

CTEST := $(BIN)/ctest --test-dir build --parallel $(JOBS) --output-on-failure --no-tests=error
CONFIGURE := $(BIN)/cmake -B build -G Ninja --log-level=WARNING -DTREADLE_BUILD_PYTHON=ON
CXX_FILES = $(shell find $(wildcard adapters) benchmarks examples include kernels python src tests \
	-name '*.cpp' -o -name '*.h' -o -name '*.cuh' -o -name '*.cu')

.PHONY: run test setup build lint check format clean
.NOTPARALLEL:

run:
	tools/setup.sh run
	$(CONFIGURE)
	$(BIN)/cmake --build build --parallel $(JOBS) --target treadle_python
	$(BIN)/python examples/python/attention.py

test: lint check

setup:
	tools/setup.sh test

build: setup
	$(CONFIGURE) -DTREADLE_BUILD_TESTS=ON -DTREADLE_BUILD_EMULATOR=ON
	$(BIN)/cmake --build build --parallel $(JOBS)

lint: build
	@echo clang-format
	@$(CLANG_FORMAT) --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python tools/tidy.py --jobs $(JOBS) --clang-tidy $(CLANG_TIDY) build

check: build
	$(CTEST)
	$(if $(filter cuda,$(DEVICES)),TREADLE_TEST_DEVICE=cuda $(CTEST) --label-regex device)
	for device in $(DEVICES); do TREADLE_TEST_DEVICE=$$device $(BIN)/pytest -q || exit 1; done

format: setup
	@$(CLANG_FORMAT) -i $(CXX_FILES)
	$(BIN)/ruff format

clean:
	rm -rf build python/treadle/_core.*.so
