find_package(GTest REQUIRED)
include(GoogleTest)

# The objects of each library and of those below it. Tests link them, since the libraries hide their internals.
set(core_objects tapeline_core_objects)
set(train_objects tapeline_train_objects ${core_objects})
set(imaging_objects tapeline_imaging_objects ${train_objects})

# One program for a library, from the *_test.cpp files in the current folder and the further sources given.
function(tapeline_add_tests name library)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cpp)
  add_executable(${name} ${sources} ${ARGN})
  tapeline_internal(${name})
  # Tests spend their time in the library, and compile three times as fast this way.
  target_compile_options(${name} PRIVATE -O0)
  tapeline_unify(${name} <gmock/gmock.h>)
  # Plugins find the public names in the program.
  set_target_properties(${name} PROPERTIES ENABLE_EXPORTS ON)
  target_link_libraries(${name} PRIVATE ${${library}_objects} GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endfunction()

add_test(NAME layers COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/layers.sh ${PROJECT_SOURCE_DIR})
foreach(library ${TAPELINE_LIBRARIES})
  add_test(NAME exports_of_${library}
    COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/exports.sh ${PROJECT_SOURCE_DIR} $<TARGET_FILE:${library}>)
endforeach()

add_test(NAME without_imaging
  COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/without_imaging.sh ${PROJECT_SOURCE_DIR} $<TARGET_FILE:tapeline_train>)

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
if(NOT TAPELINE_IMAGING)
  list(FILTER folders INCLUDE REGEX "/tests/(framework|ops|models|optim|tasks)/")
endif()
foreach(list_file ${folders})
  get_filename_component(folder ${list_file} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
