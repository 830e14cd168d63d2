# Adds the CUDA half to the kernel library.
set(CMAKE_CUDA_COMPILER ${TORCH_OPS_NVCC})
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13.0)
  message(FATAL_ERROR "torch_ops needs CUDA 13, but ${TORCH_OPS_NVCC} is ${CMAKE_CUDA_COMPILER_VERSION}. "
                      "Point CUDA_HOME at another toolkit, or at none for the CPU paths alone.")
endif()
set(on_finding warn)
if(TORCH_OPS_STRICT_BUILD)
  set(on_finding fail)
endif()
set(CMAKE_CUDA_COMPILER_LAUNCHER bash ${PROJECT_SOURCE_DIR}/scripts/checked_nvcc.sh ${on_finding})
set_property(TARGET torch_ops PROPERTY CUDA_COMPILER_LAUNCHER ${CMAKE_CUDA_COMPILER_LAUNCHER})
set_target_properties(torch_ops PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY None CUDA_STANDARD 20)

# Linked by soname, so the process uses the copies that PyTorch has loaded.
find_package(CUDAToolkit REQUIRED)
target_link_libraries(torch_ops PUBLIC CUDA::cudart PRIVATE CUDA::cublasLt CUDA::cusparse CUDA::nvrtc ${CMAKE_DL_LIBS})
set_property(TARGET torch_ops PROPERTY INSTALL_RPATH "$ORIGIN/../nvidia/cu13/lib" ${CUDAToolkit_LIBRARY_DIR}
             /usr/local/cuda/lib64)

file(GLOB portable_sources CONFIGURE_DEPENDS csrc/runtime/*.cpp csrc/runtime/*.cu csrc/gemm/*.cpp
     csrc/gemm/*.cu csrc/gemm/sm90/*.cpp csrc/blas1/*.cpp csrc/blas1/*.cu csrc/sparse/*.cpp
     csrc/sparse/*.cu csrc/jit/*.cpp csrc/copy/*.cpp csrc/copy/*.cu csrc/texture/*.cu)
target_sources(torch_ops PRIVATE ${portable_sources})
target_include_directories(torch_ops PRIVATE csrc)
foreach(code IN LISTS TORCH_OPS_PORTABLE_TARGETS)
  string(REPLACE sm_ compute_ arch ${code})
  target_compile_options(torch_ops PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=${arch},code=${code}>")
endforeach()
list(JOIN TORCH_OPS_PORTABLE_TARGETS " " targets)
set_property(SOURCE csrc/runtime/cuda_check.cpp PROPERTY COMPILE_DEFINITIONS
             "TORCH_OPS_PORTABLE_TARGETS=\"${targets}\"")

set(config_count 0)
if(TORCH_OPS_SM90)
  include(cmake/wgmma_instructions.cmake)
  write_wgmma_instructions(${PROJECT_SOURCE_DIR}/include/torch_ops/device/wgmma_instruction.cuh.in
                           ${PROJECT_BINARY_DIR}/generated/torch_ops/device/wgmma_instructions.cuh)

  set(config_table ${PROJECT_SOURCE_DIR}/include/torch_ops/core/sm90_config.h)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${config_table})
  file(STRINGS ${config_table} config_rows REGEX "^ +KernelConfig{")
  foreach(row IN LISTS config_rows)
    set(instance sm90_config_${config_count})
    add_library(${instance} OBJECT csrc/gemm/sm90/instance.cu)
    target_include_directories(${instance} PRIVATE include csrc ${PROJECT_BINARY_DIR}/generated)
    target_compile_definitions(${instance} PRIVATE TORCH_OPS_SM90_CONFIG=${config_count})
    target_compile_options(${instance} PRIVATE -gencode=arch=compute_90a,code=sm_90a)
    target_link_libraries(torch_ops PRIVATE ${instance})
    math(EXPR config_count "${config_count} + 1")
  endforeach()
endif()
set_property(SOURCE csrc/gemm/sm90/kernel_table.cpp PROPERTY COMPILE_DEFINITIONS
             TORCH_OPS_SM90_CONFIGS=${config_count})
