include(FetchContent)
set(INSTALL_GTEST OFF)
# The system's GoogleTest if there is one.
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  SYSTEM
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)
include(GoogleTest)

function(add_tests name library)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ${library} GTest::gtest_main)
  target_compile_options(${name} PRIVATE -O1 -fopenmp-simd)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 120 PROPERTIES TIMEOUT 300)
endfunction()

add_tests(core_tests shardwise_core kernels_test.cpp layout_test.cpp mixture_test.cpp
          packing_test.cpp panels_test.cpp pieces_test.cpp plan_test.cpp planner_test.cpp
          recovery_test.cpp residency_test.cpp schedule_test.cpp sequences_test.cpp shm_test.cpp
          task_graph_test.cpp)
# These need no torch, and have threads for the sanitizers to watch.
target_sources(core_tests PRIVATE scheduler_test.cpp spill_file_test.cpp
               "${PROJECT_SOURCE_DIR}/src/shardwise/moe/profile.cpp"
               "${PROJECT_SOURCE_DIR}/src/shardwise/moe/scheduler.cpp"
               "${PROJECT_SOURCE_DIR}/src/shardwise/offload/spill_file.cpp")
# ThreadSanitizer cannot see an order that is kept by way of another process.
if(NOT SHARDWISE_SANITIZER STREQUAL "thread")
  target_sources(core_tests PRIVATE chaos_test.cpp)
endif()
if(NOT SHARDWISE_SANITIZER)
  # The library as a LibTorch program uses it, with no Python in the process.
  add_tests(library_tests shardwise library_test.cpp)
endif()
