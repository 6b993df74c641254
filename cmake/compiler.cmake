set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

find_package(fmt REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)

# Settings for every target that sees the project's internal headers.
function(tapeline_internal target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE fmt::fmt Threads::Threads)
  # The same bits everywhere: a multiply-add is fused only where the source says so.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno -fno-trapping-math -fopenmp-simd
    -Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare -Wno-psabi $<$<BOOL:${TAPELINE_WERROR}>:-Werror>
    # GCC 12 reports overlaps that cannot happen in std::string's operator+.
    $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict -fno-semantic-interposition>
    # Under sanitizers clang cannot vectorise, and says so.
    $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>
    # GCC collects its garbage less often, which shortens the first build and changes no code.
    $<$<AND:$<CXX_COMPILER_ID:GNU>,$<CONFIG:Release>>:--param=ggc-min-heapsize=500000>)
endfunction()

# The same, for object files that go into the shared library.
function(tapeline_library_part target)
  tapeline_internal(${target})
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()

# Parsing these is a third of the build. A compiler cache does better without.
function(tapeline_precompile target)
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    target_precompile_headers(${target} PRIVATE <algorithm> <array> <atomic> <cmath> <filesystem> <functional> <map>
      <memory> <mutex> <optional> <span> <string> <variant> <vector> <fmt/core.h> ${ARGN})
  endif()
endfunction()

# For sources that need no speed. Optimising those that use JSON takes several times as long as compiling them.
function(tapeline_compile_cheaply level)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  set_property(SOURCE ${sources} TARGET_DIRECTORY ${TAPELINE_OBJECTS} APPEND PROPERTY COMPILE_OPTIONS ${level})
  # The precompiled header was made with optimisation on. GCC cannot use it without, nor clang at any other level.
  if(level STREQUAL -O0 OR CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    set_property(SOURCE ${sources} TARGET_DIRECTORY ${TAPELINE_OBJECTS} PROPERTY SKIP_PRECOMPILE_HEADERS ON)
  endif()
endfunction()

# Adds the current folder's sources to the library that was declared last, but for those that match EXCLUDE.
function(tapeline_add_sources)
  cmake_parse_arguments(ARG "" "EXCLUDE" "" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
  if(ARG_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX ${ARG_EXCLUDE})
  endif()
  if(NOT TAPELINE_CUDA)
    list(FILTER sources EXCLUDE REGEX "(^|/)cuda/|_cuda\\.cpp$")
  endif()
  target_sources(${TAPELINE_OBJECTS} PRIVATE ${sources})
endfunction()
