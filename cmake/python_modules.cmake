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
add_python_module(_C ${sources})
target_include_directories(_C SYSTEM PRIVATE ${TORCH_OPS_PYBIND11_INCLUDE_DIR})
if(TORCH_OPS_NVCC)
  target_compile_definitions(_C PRIVATE TORCH_OPS_WITH_CUDA)
endif()

# Not find_package(Torch): it insists on its own CUDA flags and on libraries that we do not use.
file(GLOB sources CONFIGURE_DEPENDS csrc/ops/*.cpp)
set(torch_libraries c10 torch_cpu torch_python)
if(TORCH_OPS_NVCC AND TORCH_OPS_TORCH_HAS_CUDA)
  set(with_cuda_ops True)
  list(APPEND torch_libraries c10_cuda torch_cuda)
else()
  set(with_cuda_ops False)
  list(FILTER sources EXCLUDE REGEX "_cuda\\.cpp$")
endif()
add_python_module(_ops ${sources})
target_include_directories(_ops SYSTEM PRIVATE ${TORCH_OPS_TORCH_DIR}/include
                           ${TORCH_OPS_TORCH_DIR}/include/torch/csrc/api/include)
# Most of a file's time goes into PyTorch's headers, so the files of one layer compile as one.
set_target_properties(_ops PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
  if(source MATCHES "_auto(grad|cast)\\.cpp$")
    set_property(SOURCE ${source} PROPERTY UNITY_GROUP differentiation)
  elseif(NOT source MATCHES "(_cuda|/bindings)\\.cpp$")
    set_property(SOURCE ${source} PROPERTY UNITY_GROUP operators)
  endif()
endforeach()
target_link_directories(_ops PRIVATE ${TORCH_OPS_TORCH_DIR}/lib)
target_link_libraries(_ops PRIVATE ${torch_libraries})
target_compile_definitions(_ops PRIVATE AT_PER_OPERATOR_HEADERS
                           $<$<BOOL:${with_cuda_ops}>:TORCH_OPS_WITH_CUDA>)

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
TORCH_VERSION = "@TORCH_OPS_TORCH_VERSION@"
CUDA_VERSION = "@CMAKE_CUDA_COMPILER_VERSION@"
CUDA_TARGETS = "@targets@"
CUDA_OPS = @with_cuda_ops@
]] @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/_build_info.py DESTINATION .)
