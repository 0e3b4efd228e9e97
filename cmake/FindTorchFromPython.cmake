# Defines `torch::cpu` and `torch::python` from the torch package of `Python_EXECUTABLE`.
#
# Torch's own CMake package demands a CUDA toolkit whenever torch is a CUDA build. Shardwise reaches
# accelerators through c10 alone, so it links the two libraries that every build of torch has.

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c [[
import os, torch
print(os.path.dirname(torch.__file__), torch.__version__, int(torch.compiled_with_cxx11_abi()), sep=";")]]
  OUTPUT_VARIABLE torch_facts
  OUTPUT_STRIP_TRAILING_WHITESPACE
  RESULT_VARIABLE torch_status)
if(NOT torch_status EQUAL 0)
  message(FATAL_ERROR "${Python_EXECUTABLE} cannot import torch. Install it, or run `make build`.")
endif()
list(POP_FRONT torch_facts TORCH_ROOT TORCH_VERSION TORCH_CXX11_ABI)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${TORCH_ROOT}/version.py")

# Imported targets make their headers system headers, for the compiler and for clang-tidy.
add_library(torch::cpu INTERFACE IMPORTED)
target_include_directories(torch::cpu INTERFACE
  "${TORCH_ROOT}/include" "${TORCH_ROOT}/include/torch/csrc/api/include")
target_link_libraries(torch::cpu INTERFACE
  "${TORCH_ROOT}/lib/libc10.so" "${TORCH_ROOT}/lib/libtorch_cpu.so")
add_compile_definitions(_GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})

add_library(torch::python INTERFACE IMPORTED)
target_link_libraries(torch::python INTERFACE torch::cpu "${TORCH_ROOT}/lib/libtorch_python.so")
