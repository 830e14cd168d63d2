# Every target installs what it lacks of pyproject.toml's requirements, and builds first.
PYTHON ?= python3

BASE_BIN := $(shell $(PYTHON) -c 'import os, sys; print(os.path.dirname(sys.executable))')

# Puts a Python that has the build's needs and the extra $(1) first on the PATH of the command that follows.
# A .venv inherits packages, but their programs stay beside $(PYTHON).
using = python=$$($(PYTHON) scripts/environment.py $(1)) && \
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
	@$(call using,test) $(PYTEST) $(ARGS)

bench: build
	@$(call using,bench) "$$python" -m bench.gemm $(ARGS)

sanitize: sanitize-host sanitize-gpu

sanitize-host: build
	@$(call using,test) bash scripts/sanitize_host.sh "$$python" $(ARGS)

# Without PyTorch's caching, every tensor is an allocation of its own, whose ends memcheck knows.
# racecheck aborts in cuBLAS's 16-bit Hopper kernels, under F.linear too. Ours around them have no
# shared memory for it to check.
sanitize-gpu: build
	@$(call using,test) for tool in memcheck racecheck synccheck; do \
	  stops=$$(test $$tool != racecheck || echo 'not cublaslt'); \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	    --kernel-name kns=torch_ops $(PYTEST) -q --require-gpu tests/all_ops/test_sanitizer_tour.py \
	    -k "$$stops" || exit; \
	done

lint: build
	@$(call using,lint) ruff check && ruff format --check && "$$python" -m mypy && \
	  clang-format --dry-run --Werror $(NATIVE_SOURCES) && \
	  grep -oP '"file": "\K.*\.(cpp|cxx)(?=")' build/cmake/compile_commands.json | \
	    xargs -P "$$(nproc)" -n 1 clang-tidy --quiet -p build/cmake

format:
	@$(call using,lint) ruff check --fix-only -q && ruff format -q && \
	  clang-format -i $(NATIVE_SOURCES)

clean:
	rm -rf build torch_ops/*.so torch_ops/_build_info.py torch_ops/glue torch_ops/include
