# Defines `torch::cpu` from the torch in TORCH_ROOT, for the build and for the installed package.
#
# Torch's own CMake package demands a CUDA toolkit whenever torch is a CUDA build. Shardwise reaches
# accelerators through c10 alone, so it links the two libraries that every build of torch has.

# An imported target makes its headers system headers, for the compiler and for clang-tidy.
add_library(torch::cpu INTERFACE IMPORTED)
target_include_directories(torch::cpu INTERFACE
  "${TORCH_ROOT}/include" "${TORCH_ROOT}/include/torch/csrc/api/include")
target_link_libraries(torch::cpu INTERFACE
  "${TORCH_ROOT}/lib/libc10.so" "${TORCH_ROOT}/lib/libtorch_cpu.so")
target_compile_definitions(torch::cpu INTERFACE _GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})
