find_package(GTest QUIET)
if(GTest_FOUND)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  if(NOT TORCH_OPS_NVCC)
    list(FILTER sources EXCLUDE REGEX "(multicast|runtime)_test")
  endif()
  add_executable(host_tests ${sources})
  target_link_libraries(host_tests PRIVATE torch_ops GTest::gtest_main)
  target_compile_options(host_tests PRIVATE -O0)  # Optimising takes far longer than they run.
  add_custom_target(run_host_tests COMMAND host_tests --gtest_brief=1 USES_TERMINAL)
else()
  # PyPI does not have it, and the Python suite should still run on a machine that is offline.
  add_custom_target(run_host_tests VERBATIM USES_TERMINAL
    COMMAND echo "SKIPPED: the C++ tests need GoogleTest (Debian: libgtest-dev, conda: gtest)"
    COMMAND sh -c "test -z \"$CI\"")
endif()
