#!/usr/bin/env bash
# sanitize_host.sh PYTHON [PYTEST ARGUMENTS...]
# Builds the .cpp files with ASan and UBSan, and runs the tests that reach them; with a GPU, the
# launchers' too. It works in a copy, since the two builds share file names, and takes the kernels
# from the checkout's build.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1
shift
export TORCH_OPS_BUILT_KERNELS=$PWD/build/cmake/libtorch_ops_kernels.a

copy=build/sanitized
mkdir -p $copy
rm -rf $copy/{cmake,csrc,examples,include,scripts,tests,torch_ops}
cp -rp CMakeLists.txt README.md pyproject.toml setup.py cmake csrc examples include scripts tests torch_ops $copy
cd $copy
TORCH_OPS_SANITIZE=1 "$python" setup.py -q build_ext --inplace

# CUDA maps memory into ASan's shadow gap.
export ASAN_OPTIONS=protect_shadow_gap=0
cmake --build build/cmake --target run_host_tests
# Python and PyTorch free little at exit. ASan has to find the C++ library to intercept a throw.
ASAN_OPTIONS+=:detect_leaks=0
LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
  "$python" -m pytest -q -m "not alone" "$@" tests/all_ops/test_{properties,parser_fuzzing}.py \
  tests/{blas1/test_numpy,gemm/test_linear_errors,sparse/test_matrix}.py \
  tests/jit/test_{arguments,launch}.py tests/cuda/test_{copies,textures}.py
