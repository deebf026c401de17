# IREE's runtime under zig. Cargo names the target, and maturin names zig's tools for it.
string(REPLACE "-" "_" target "$ENV{TARGET}")
string(REGEX MATCH "^[^-]+" CMAKE_SYSTEM_PROCESSOR "$ENV{TARGET}")
if(target MATCHES "darwin")
  set(CMAKE_SYSTEM_NAME Darwin)
  set(CMAKE_INSTALL_NAME_TOOL true CACHE FILEPATH "Only static libraries are built")
else()
  set(CMAKE_SYSTEM_NAME Linux)
endif()
set(CMAKE_C_COMPILER "$ENV{CC_${target}}")
set(CMAKE_CXX_COMPILER "$ENV{CXX_${target}}")
set(CMAKE_AR "$ENV{AR_${target}}" CACHE FILEPATH "")
set(CMAKE_RANLIB "$ENV{RANLIB_${target}}" CACHE FILEPATH "")
# zig switches off each feature that the baseline CPU lacks, so -mavx512f alone would give no 512-bit registers.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_compile_options(-mevex512)
endif()
# zig's linker writes no dependency file.
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)

set(IREE_HOST_BIN_DIR "$ENV{IREE_HOST_BIN_DIR}" CACHE STRING "" FORCE)
set(IREE_ENABLE_WERROR_FLAG OFF CACHE BOOL "" FORCE)
# Parity has no Metal device, and the driver would need Apple's SDK.
set(IREE_HAL_DRIVER_METAL OFF CACHE BOOL "" FORCE)
