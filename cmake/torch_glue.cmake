# _ops, for the PyTorch of this build. Its flags come from torch_ops/_loading/glue_flags.py.
# Not find_package(Torch): it insists on its own CUDA flags and on libraries that we do not use.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/ops/*.cpp)
if(NOT (TORCH_OPS_NVCC AND TORCH_OPS_TORCH_CUDA_VERSION))
  list(FILTER sources EXCLUDE REGEX "cuda\\.cpp$")
endif()
add_library(glue OBJECT ${sources})
# Most of a file's time goes into PyTorch's headers, so they all compile as one.
set_target_properties(glue PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(glue BEFORE PRIVATE ${TORCH_OPS_GLUE_COMPILE_FLAGS})
target_include_directories(glue PRIVATE csrc include)
target_link_libraries(glue PRIVATE Python::Module $<TARGET_NAME_IF_EXISTS:CUDA::cudart>)
# Ninja starts the longest chains first. Left for last, this one file would idle the other cores.
if(TARGET torch_ops_kernels)
  add_dependencies(torch_ops_kernels glue)
endif()

add_python_module(_ops $<TARGET_OBJECTS:glue>)
target_link_libraries(_ops PRIVATE ${TORCH_OPS_GLUE_LINK_FLAGS})
