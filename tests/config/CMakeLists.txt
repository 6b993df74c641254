tapeline_add_tests(config_tests imaging)
target_compile_definitions(config_tests PRIVATE CONFIG_PAGE="${PROJECT_SOURCE_DIR}/docs/config.md")
