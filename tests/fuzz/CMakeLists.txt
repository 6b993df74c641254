# Each *_fuzzer.cpp is a libFuzzer program:
#   CXX=clang++ cmake -B build-fuzz -DTAPELINE_TESTS=ON -DTAPELINE_FUZZ=ON
#   cmake --build build-fuzz --target png_fuzzer && build-fuzz/tests/fuzz/png_fuzzer -max_total_time=60
option(TAPELINE_FUZZ "Build the fuzzers, with clang" OFF)

find_package(ZLIB REQUIRED)
file(GLOB fuzzers CONFIGURE_DEPENDS *_fuzzer.cpp)
if(NOT TAPELINE_FUZZ)
  # Still compiled, so that they keep up with the code.
  add_library(fuzzer_objects OBJECT ${fuzzers})
  tapeline_internal(fuzzer_objects)
  target_link_libraries(fuzzer_objects PRIVATE ${imaging_objects})
  return()
endif()

if(NOT CMAKE_CXX_COMPILER_ID MATCHES Clang)
  message(FATAL_ERROR "TAPELINE_FUZZ needs clang")
endif()
set(sanitizers -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
target_compile_options(tapeline_core_objects PUBLIC ${sanitizers} -g -O1)
target_link_options(tapeline_core_objects PUBLIC ${sanitizers})
foreach(source ${fuzzers})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  tapeline_internal(${name})
  target_link_libraries(${name} PRIVATE ${imaging_objects} ZLIB::ZLIB)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
endforeach()
