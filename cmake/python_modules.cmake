# The two thin Python modules over the kernel library: _C without PyTorch, _ops with it.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

function(add_python_module name)
  Python_add_library(${name} MODULE WITH_SOABI ${ARGN})
  target_link_libraries(${name} PRIVATE torch_ops)
  target_include_directories(${name} PRIVATE csrc)
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN")
  install(TARGETS ${name} DESTINATION .)
endfunction()

file(GLOB sources CONFIGURE_DEPENDS csrc/python/*.cpp)
if(NOT TORCH_OPS_NVCC)
  list(FILTER sources EXCLUDE REGEX "_cuda\\.cpp$")
endif()
add_python_module(_C ${sources})
set_target_properties(_C PROPERTIES UNITY_BUILD ON)
target_include_directories(_C SYSTEM PRIVATE ${TORCH_OPS_PYBIND11_INCLUDE_DIR})
if(TORCH_OPS_NVCC)
  target_compile_definitions(_C PRIVATE TORCH_OPS_WITH_CUDA)
endif()

if(TORCH_OPS_TORCH_VERSION)
  include(cmake/torch_glue.cmake)
endif()
install(DIRECTORY csrc/ops DESTINATION glue)

set(targets "")
if(TORCH_OPS_NVCC)
  set(targets ${TORCH_OPS_PORTABLE_TARGETS})
  if(TORCH_OPS_SM90)
    list(PREPEND targets sm_90a)
  endif()
endif()
list(REMOVE_DUPLICATES targets)
list(JOIN targets " " targets)
file(CONFIGURE OUTPUT _build_info.py CONTENT [[
import torch

TORCH_VERSION = "@TORCH_OPS_TORCH_VERSION@"
TORCH_COMMIT = "@TORCH_OPS_TORCH_COMMIT@"
TORCH_CUDA_VERSION = "@TORCH_OPS_TORCH_CUDA_VERSION@"
CUDA_VERSION = "@CUDAToolkit_VERSION@"
CUDA_TARGETS = "@targets@"
CUDA_OPS = bool(CUDA_VERSION and torch.version.cuda)
]] @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/_build_info.py DESTINATION .)
