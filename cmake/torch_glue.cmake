# _ops, for the PyTorch of this build. Its flags come from torch_ops/_loading/glue_flags.py.
# Not find_package(Torch): it insists on its own CUDA flags and on libraries that we do not use.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/ops/*.cpp)
if(NOT (TORCH_OPS_NVCC AND TORCH_OPS_TORCH_CUDA_VERSION))
  list(FILTER sources EXCLUDE REGEX "cuda\\.cpp$")
endif()
add_python_module(_ops ${sources})
# Most of a file's time goes into PyTorch's headers, so they all compile as one.
set_target_properties(_ops PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(_ops BEFORE PRIVATE ${TORCH_OPS_GLUE_COMPILE_FLAGS})
target_link_libraries(_ops PRIVATE ${TORCH_OPS_GLUE_LINK_FLAGS})
