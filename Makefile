# A front for CMake. Each target first installs the Debian or Ubuntu packages that are missing.
#
#   make              the libraries in build/lib, and the command build/bin/kintsu
#   make demo         replay twelve PyTorch jobs, on the GPU if there is one
#   make test         build and run the tests (PRESET=asan, tsan or jemalloc for those builds)
#   make test-torch   install PyTorch and the Python package into .deps, and test them
#   make lint         clang-format, clang-tidy, ruff, mypy and shellcheck
#   make fuzz         fuzz each of the report's readers, RUNS times from a fixed seed
#   make bench        the memory and speed benchmarks
#   make clean

PRESET ?= default
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
RUNS ?= 5000

BUILD := $(if $(filter default,$(PRESET)),build,build-$(PRESET))
COMPILE := cmake --build $(BUILD) --parallel $(JOBS)

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: build configure everything demo test test-torch lint fuzz bench clean

build: configure
	$(COMPILE) --target kintsu kintsu_archive kintsu_command

configure:
	@scripts/install-packages.sh build
	cmake --preset $(PRESET) $(CMAKE_FLAGS)

everything: configure
	$(COMPILE)

demo: build
	@scripts/demo.sh $(BUILD)

# ctest hides what passing tests print, and with it the reasons for skips.
test: everything
	@scripts/install-packages.sh browser || echo "Chromium could not be installed"
	ctest --preset $(PRESET) --parallel $(JOBS)
	@grep '^SKIPPED' $(BUILD)/Testing/Temporary/LastTest.log | sort -u

test-torch: everything
	@scripts/install-packages.sh lint
	@scripts/test-torch.sh $(BUILD) $(JOBS)

lint: configure
	@scripts/install-packages.sh lint
	@scripts/lint.sh $(BUILD) $(JOBS)

fuzz: build
	@scripts/install-packages.sh fuzz
	cmake --preset fuzz
	cmake --build build-fuzz --parallel $(JOBS) --target fuzz_report
	python3 tests/fuzz/run.py $(BUILD)/bin/kintsu build-fuzz --runs $(RUNS) --jobs $(JOBS)

bench: everything
	@scripts/install-packages.sh bench
	@scripts/install-packages.sh browser || echo "Chromium could not be installed"
	@scripts/bench.sh $(BUILD)

clean:
	rm -rf build build-asan build-tsan build-fuzz build-jemalloc
