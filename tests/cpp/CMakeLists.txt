include(FetchContent)
set(INSTALL_GTEST OFF)
# The system's GoogleTest if there is one.
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  SYSTEM
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)
include(GoogleTest)

add_executable(core_tests kernels_test.cpp layout_test.cpp shm_test.cpp)
target_link_libraries(core_tests PRIVATE shardwise_core GTest::gtest_main)

# The library as a LibTorch program uses it, with no Python in the process.
add_executable(library_tests library_test.cpp)
target_link_libraries(library_tests PRIVATE shardwise GTest::gtest_main)

foreach(tests core_tests library_tests)
  target_compile_options(${tests} PRIVATE -O1)
  gtest_discover_tests(${tests} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 120 PROPERTIES TIMEOUT 120)
endforeach()
