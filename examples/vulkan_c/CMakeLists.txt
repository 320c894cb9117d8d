# cmake -S examples/vulkan_c -B build/vulkan_c && cmake --build build/vulkan_c && build/vulkan_c/example
cmake_minimum_required(VERSION 3.18)
project(deg_example C)
set(CMAKE_C_STANDARD 99)

set(DEG_TARGET portable CACHE STRING "What to tile for: portable, native, a name such as sm_90, or a file")
find_program(DEG_COMPILE deg-compile REQUIRED)
find_package(Vulkan REQUIRED)

set(specs ${CMAKE_CURRENT_SOURCE_DIR}/kernels.deg)
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated/spirv)
add_custom_command(
  OUTPUT ${generated}/deg.c ${generated}/deg.h
  COMMAND ${DEG_COMPILE} ${specs} --backend spirv --target ${DEG_TARGET}
  DEPENDS ${specs}
  VERBATIM)

add_library(kernels ${generated}/deg.c)
target_include_directories(kernels PUBLIC ${generated})
target_link_libraries(kernels PUBLIC Vulkan::Vulkan $<$<BOOL:${UNIX}>:m>)

add_executable(example main.c)
target_link_libraries(example PRIVATE kernels)
