# Two components: `cpp` is the package for find_package, and `python` the payload of a wheel.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/shardwise")
install(TARGETS shardwise EXPORT shardwise COMPONENT cpp)
install(DIRECTORY src/shardwise TYPE INCLUDE COMPONENT cpp FILES_MATCHING PATTERN "*.h")
install(EXPORT shardwise FILE shardwiseTargets.cmake NAMESPACE shardwise::
  DESTINATION "${package_dir}" COMPONENT cpp)
configure_file(cmake/shardwiseConfig.cmake.in shardwiseConfig.cmake @ONLY)
write_basic_package_version_file(shardwiseConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/TorchTargets.cmake "${PROJECT_BINARY_DIR}/shardwiseConfig.cmake"
  "${PROJECT_BINARY_DIR}/shardwiseConfigVersion.cmake" DESTINATION "${package_dir}" COMPONENT cpp)

if(SHARDWISE_PYTHON)
  string(REGEX REPLACE "\\+.*" "" variant "torch-${TORCH_VERSION}")
  install(TARGETS shardwise _C
    LIBRARY DESTINATION "shardwise/_payload/${variant}" COMPONENT python EXCLUDE_FROM_ALL)
  install(CODE "
    execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
      \"${Python_EXECUTABLE}\" \"${PROJECT_SOURCE_DIR}/build_support/write_manifest.py\"
      \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/shardwise/_payload\"
      --torch ${TORCH_VERSION} --cxx11-abi ${TORCH_CXX11_ABI}
      --compiler \"${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}\"
      --core ${variant}/$<TARGET_FILE_NAME:shardwise>
      --extension ${variant}/$<TARGET_FILE_NAME:_C>)"
    COMPONENT python EXCLUDE_FROM_ALL)
endif()
