# Every target installs what it lacks (scripts/environment.py) and builds first.
PYTHON ?= python3

BUILD_NEEDS := 'torch>=2.11' 'setuptools>=70.1' 'cmake>=3.26' 'pybind11>=2.12' ninja numpy tqdm
TEST_NEEDS := accelerate hypothesis onnxruntime onnxscript peft pytest scipy torch-geometric \
              'transformers>=5'
LINT_NEEDS := clang-format==23.1.5 clang-tidy==23.1.7 ruff==0.17.8 mypy==2.5.0 types-setuptools types-tqdm \
              matplotlib onnxscript scipy 'transformers>=5'

BASE_BIN := $(shell $(PYTHON) -c 'import os, sys; print(os.path.dirname(sys.executable))')

# Puts a Python that has the build's needs and $(1) first on the PATH of the command that follows.
# A .venv inherits packages, but their programs stay beside $(PYTHON).
using = python=$$($(PYTHON) scripts/environment.py $(BUILD_NEEDS) $(1)) && \
        export PATH="$$(dirname "$$python"):$(BASE_BIN):$$PATH" &&
PYTEST := "$$python" -m pytest $(if $(filter-out 0,$(REQUIRE_GPU)),--require-gpu)
NATIVE_SOURCES = $(shell git ls-files -co --exclude-standard '*.h' '*.cpp' '*.cu' '*.cuh')

.PHONY: run build test bench sanitize sanitize-host sanitize-gpu lint format clean

run: build
	@$(call using) "$$python" -m bench.first_run

build:
	@$(call using) "$$python" setup.py -q build_ext --inplace

# REQUIRE_GPU=1 fails the GPU tests that would be skipped.
test: build
	@$(call using) cmake --build build/cmake --target run_host_tests
	@$(call using,$(TEST_NEEDS)) $(PYTEST) $(ARGS)

bench: build
	@$(call using,matplotlib) "$$python" -m bench.gemm $(ARGS)

sanitize: sanitize-host sanitize-gpu

sanitize-host:
	@$(call using,$(TEST_NEEDS)) bash scripts/sanitize_host.sh "$$python" $(ARGS)

# Without PyTorch's caching, every tensor is an allocation of its own, whose ends memcheck knows.
# racecheck aborts in cuBLAS's 16-bit Hopper kernels, under F.linear too. Ours around them have no
# shared memory for it to check.
sanitize-gpu: build
	@$(call using,$(TEST_NEEDS)) for tool in memcheck racecheck synccheck; do \
	  stops=$$(test $$tool != racecheck || echo 'not cublaslt'); \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	    --kernel-name kns=torch_ops $(PYTEST) -q --require-gpu tests/test_sanitizer_tour.py \
	    -k "$$stops" || exit; \
	done

lint: build
	@$(call using,$(LINT_NEEDS)) ruff check && ruff format --check && "$$python" -m mypy && \
	  clang-format --dry-run --Werror $(NATIVE_SOURCES) && \
	  grep -oP '"file": "\K.*\.(cpp|cxx)(?=")' build/cmake/compile_commands.json | \
	    xargs -P "$$(nproc)" -n 1 clang-tidy --quiet -p build/cmake

format:
	@$(call using,$(LINT_NEEDS)) ruff check --fix-only -q && ruff format -q && \
	  clang-format -i $(NATIVE_SOURCES)

clean:
	rm -rf build torch_ops/*.so torch_ops/_build_info.py torch_ops/glue torch_ops/include
