tapeline_add_sources()

# The cases that the tests and `tapeline selftest` run. Their references need no speed, so they compile cheaply.
file(GLOB table_sources CONFIGURE_DEPENDS check/*table*.cpp)
set_source_files_properties(${table_sources} TARGET_DIRECTORY tapeline_objects PROPERTIES COMPILE_OPTIONS -Og)
