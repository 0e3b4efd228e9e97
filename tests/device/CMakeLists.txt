Python_add_library(_simulated_device MODULE WITH_SOABI backend.cpp kernels.cpp module.cpp runtime.cpp)
target_link_libraries(_simulated_device PRIVATE torch::python)
target_compile_options(_simulated_device PRIVATE -O0 -fvisibility=hidden)
