# _ops, for the PyTorch of this build. torch_ops/_glue.py builds the same for any other.
# Not find_package(Torch): it insists on its own CUDA flags and on libraries that we do not use.
file(GLOB sources CONFIGURE_DEPENDS csrc/ops/*.cpp)
set(torch_libraries c10 torch_cpu torch_python)
if(TORCH_OPS_NVCC AND TORCH_OPS_TORCH_CUDA_VERSION)
  set(with_cuda_ops True)
  list(APPEND torch_libraries c10_cuda torch_cuda)
else()
  set(with_cuda_ops False)
  list(FILTER sources EXCLUDE REGEX "_cuda\\.cpp$")
endif()
add_python_module(_ops ${sources})
set(headers ${TORCH_OPS_TORCH_DIR}/include)
if(NOT EXISTS ${headers}/ATen)  # conda-forge's are in the prefix, beside the real libraries.
  file(REAL_PATH ${TORCH_OPS_TORCH_DIR}/lib/libc10.so library)
  cmake_path(SET headers NORMALIZE ${library}/../../include)
endif()
target_include_directories(_ops SYSTEM PRIVATE ${headers} ${headers}/torch/csrc/api/include)
# Most of a file's time goes into PyTorch's headers, so they all compile as one.
set_target_properties(_ops PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_directories(_ops PRIVATE ${TORCH_OPS_TORCH_DIR}/lib)
target_link_libraries(_ops PRIVATE ${torch_libraries})
target_compile_definitions(_ops PRIVATE AT_PER_OPERATOR_HEADERS NDEBUG
                           $<$<BOOL:${with_cuda_ops}>:TORCH_OPS_WITH_CUDA>)
