tapeline_add_tests(release_tests imaging)

add_executable(released_program released_program.cpp)
tapeline_internal(released_program)
target_compile_options(released_program PRIVATE -O0)
target_link_libraries(released_program PRIVATE tapeline)

add_dependencies(release_tests released_program)
target_compile_definitions(release_tests PRIVATE
  FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}" RELEASED_PROGRAM="$<TARGET_FILE:released_program>")
