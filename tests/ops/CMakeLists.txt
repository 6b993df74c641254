find_package(Eigen3 REQUIRED NO_MODULE)

tapeline_add_tests(ops_tests core)
target_link_libraries(ops_tests PRIVATE Eigen3::Eigen)
target_compile_definitions(ops_tests PRIVATE TAPELINE_OPS_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}")
