# Adds the CUDA half to the kernel library: the families' host code, and their kernels.
file(REAL_PATH ${TORCH_OPS_NVCC} nvcc)
cmake_path(SET CUDAToolkit_ROOT NORMALIZE ${nvcc}/../..)
find_package(CUDAToolkit REQUIRED)
if(CUDAToolkit_VERSION VERSION_LESS 13.0)
  message(FATAL_ERROR "torch_ops needs CUDA 13, but ${TORCH_OPS_NVCC} is ${CUDAToolkit_VERSION}. "
                      "Point CUDA_HOME at another toolkit, or at none for the CPU paths alone.")
endif()
# Linked by soname, so the process uses the copies that PyTorch has loaded.
target_link_libraries(torch_ops PUBLIC CUDA::cudart PRIVATE CUDA::cublasLt CUDA::cusparse CUDA::nvrtc ${CMAKE_DL_LIBS})
set_property(TARGET torch_ops PROPERTY INSTALL_RPATH "$ORIGIN/../nvidia/cu13/lib" ${CUDAToolkit_LIBRARY_DIR}
             /usr/local/cuda/lib64)

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} csrc/*.cpp)
list(FILTER host_sources EXCLUDE REGEX "^csrc/(core|ops|python)/")
target_sources(torch_ops PRIVATE ${host_sources})
target_include_directories(torch_ops PRIVATE csrc)

set(sm90_kernel_count 0)
if(TORCH_OPS_SM90)
  set(table ${PROJECT_SOURCE_DIR}/include/torch_ops/core/gemm/sm90/kernel_table.h)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${table})
  file(STRINGS ${table} rows REGEX "^ +KernelRow{")
  list(LENGTH rows sm90_kernel_count)
endif()
set_property(SOURCE csrc/gemm/sm90/compiled_kernels.cpp csrc/runtime/device_query.cpp
             PROPERTY COMPILE_DEFINITIONS TORCH_OPS_SM90_KERNELS=${sm90_kernel_count})
list(JOIN TORCH_OPS_PORTABLE_TARGETS " " targets)
set_property(SOURCE csrc/runtime/cuda_check.cpp PROPERTY COMPILE_DEFINITIONS
             "TORCH_OPS_PORTABLE_TARGETS=\"${targets}\"")

set(kernels ${TORCH_OPS_BUILT_KERNELS})
if(NOT kernels)
  include(cmake/cuda_kernels.cmake)
  set(kernels torch_ops_kernels)
endif()
target_link_libraries(torch_ops PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,${kernels}>")
set_target_properties(torch_ops PROPERTIES LINKER_LANGUAGE CXX CUDA_RUNTIME_LIBRARY None)
