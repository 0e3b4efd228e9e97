cmake_minimum_required(VERSION 3.26)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9.]+[0-9]" version "${version}")
project(shardwise VERSION ${version} LANGUAGES CXX)

option(SHARDWISE_PYTHON "Build the Python extension" ON)
option(SHARDWISE_TESTS "Build the C++ tests" OFF)
set(SHARDWISE_SANITIZER "" CACHE STRING "Build only the layers without torch, with this -fsanitize")
set(OPENMPI_ROOT "" CACHE PATH "Build the benchmark, against the Open MPI under this prefix")

if(NOT CMAKE_BUILD_TYPE AND NOT SHARDWISE_SANITIZER)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-restrict)  # It fires on plain std::string concatenation.
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE}")
endif()

find_package(Threads REQUIRED)
if(SHARDWISE_SANITIZER)
  add_compile_options(-fsanitize=${SHARDWISE_SANITIZER} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${SHARDWISE_SANITIZER})
else()
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/build_support/torch_binding.py"
    OUTPUT_VARIABLE torch_facts OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  list(POP_FRONT torch_facts TORCH_ROOT TORCH_VERSION TORCH_CXX11_ABI)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${TORCH_ROOT}/version.py")
  add_compile_definitions(_GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})
  # Installers keep the headers' old dates, so only this makes another torch recompile everything.
  add_compile_definitions(SHARDWISE_TORCH_VERSION="${TORCH_VERSION}")
  include(cmake/TorchTargets.cmake)
endif()

# A folder's files compile as one, since most of the time would go to reading torch's headers.
set(CMAKE_UNITY_BUILD ON)
# GCC then takes them for headers, which should not have anonymous namespaces.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
function(sources_in result)
  list(TRANSFORM ARGN APPEND "/*.cpp")
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${ARGN})
  foreach(file IN LISTS files)
    cmake_path(GET file PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    set_source_files_properties(${file} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
  set(${result} ${files} PARENT_SCOPE)
endfunction()

# The layers that know nothing of torch.
sources_in(core_sources src/shardwise/kernels src/shardwise/layout src/shardwise/plan
           src/shardwise/recovery src/shardwise/shm src/shardwise/transport)
add_library(shardwise_core OBJECT ${core_sources})
set_target_properties(shardwise_core PROPERTIES UNITY_BUILD_MODE GROUP)
target_include_directories(shardwise_core PUBLIC src)
target_link_libraries(shardwise_core PUBLIC Threads::Threads)
# The same bits from every instruction set, and selects in place of branches so that loops vectorise.
target_compile_options(shardwise_core PRIVATE -ffp-contract=off -fno-trapping-math -fno-math-errno
                       -fopenmp-simd)

if(SHARDWISE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(OPENMPI_ROOT)
  add_subdirectory(bench)
endif()
if(SHARDWISE_SANITIZER)
  return()
endif()

sources_in(torch_sources src/shardwise/autograd src/shardwise/checkpoint src/shardwise/comm
           src/shardwise/cpu src/shardwise/debug src/shardwise/device src/shardwise/dtensor src/shardwise/fsdp
           src/shardwise/moe src/shardwise/nn src/shardwise/offload src/shardwise/ops
           src/shardwise/optim src/shardwise/pipeline)
add_library(shardwise SHARED ${torch_sources})
set_target_properties(shardwise PROPERTIES UNITY_BUILD_MODE GROUP)
target_link_libraries(shardwise PRIVATE $<BUILD_LOCAL_INTERFACE:shardwise_core>
                      PUBLIC torch::cpu Threads::Threads)
target_include_directories(shardwise PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>
                           $<INSTALL_INTERFACE:include>)
target_compile_features(shardwise PUBLIC cxx_std_20)
target_compile_options(shardwise PRIVATE -O2)
target_link_options(shardwise PRIVATE LINKER:--no-undefined)
target_precompile_headers(shardwise PRIVATE
  <torch/csrc/autograd/function.h> <torch/csrc/distributed/c10d/ProcessGroup.hpp>)
# at::parallel_for is inline OpenMP. Torch ships GNU's runtime, and a second one would fight it.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(shardwise PRIVATE -fopenmp)
  target_link_options(shardwise PRIVATE -fopenmp)
endif()

if(SHARDWISE_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  add_library(torch::python INTERFACE IMPORTED)
  target_link_libraries(torch::python INTERFACE torch::cpu "${TORCH_ROOT}/lib/libtorch_python.so")
  sources_in(binding_sources bindings)
  Python_add_library(_C MODULE WITH_SOABI ${binding_sources})
  target_link_libraries(_C PRIVATE shardwise torch::python)
  target_compile_options(_C PRIVATE -O1 -fvisibility=hidden)
  target_precompile_headers(_C PRIVATE <torch/csrc/utils/pybind.h> <pybind11/chrono.h>
    <torch/csrc/distributed/c10d/ProcessGroup.hpp>)
  # Torch's libraries need no path: whoever loads this has loaded them.
  set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN")
  if(SHARDWISE_TESTS)
    add_subdirectory(tests/device)
  else()
    add_subdirectory(tests/device EXCLUDE_FROM_ALL)
  endif()
endif()

# Only so that the linter sees it. `make cpp-example` builds it against the installed package.
add_executable(train_mlp EXCLUDE_FROM_ALL examples/cpp/train_mlp.cpp)
target_link_libraries(train_mlp PRIVATE shardwise)

include(cmake/Install.cmake)
