cmake_minimum_required(VERSION 3.22)
project(tapeline VERSION 0.3.0 DESCRIPTION "Fast, reproducible training of UNet-like models" LANGUAGES CXX)

option(TAPELINE_IMAGING "Build the imaging library and the command, which need the image libraries" ON)
option(TAPELINE_PYTHON "Build the Python package, which needs nanobind" OFF)
option(TAPELINE_TESTS "Build the tests" OFF)
option(TAPELINE_GOLDEN_ONLY "Build just the test of golden fingerprints, which needs no test framework" OFF)
option(TAPELINE_WERROR "Treat compiler warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/compiler.cmake)
include(cmake/unity.cmake)
include(cmake/libraries.cmake)

tapeline_library(core FOLDERS framework ops models optim)
include(cmake/cuda.cmake)
foreach(folder framework ops models optim)
  add_subdirectory(${folder})
endforeach()
tapeline_unify(tapeline_core_objects)

tapeline_library(train FOLDERS train ABOVE core)
add_subdirectory(train)
tapeline_unify(tapeline_train_objects)

if(TAPELINE_IMAGING)
  tapeline_library(imaging FOLDERS train/imaging ABOVE train)
  add_subdirectory(train/imaging)
  tapeline_unify(tapeline_imaging_objects)
  add_subdirectory(train/cli)
  add_subdirectory(train/export/onnx)
endif()

add_library(tapeline INTERFACE)
add_library(tapeline::tapeline ALIAS tapeline)
target_link_libraries(tapeline INTERFACE ${TAPELINE_LIBRARIES})
# A program may name an imaging task in a config and call nothing of that library, which registers it as it loads.
target_link_options(tapeline INTERFACE LINKER:--no-as-needed)

include(cmake/install.cmake)

if(TAPELINE_PYTHON)
  add_subdirectory(python)
endif()

if(TAPELINE_GOLDEN_ONLY)
  enable_testing()
  add_subdirectory(tests/golden)
elseif(TAPELINE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
