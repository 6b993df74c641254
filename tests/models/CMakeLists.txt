tapeline_add_tests(models_tests core)
target_compile_definitions(models_tests PRIVATE TAPELINE_MODELS_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}")
