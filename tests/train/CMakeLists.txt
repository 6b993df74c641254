tapeline_add_tests(train_tests imaging project.cpp)

# One source gives a good plugin and two broken ones.
foreach(variant good other_abi no_entry_point)
  add_library(test_plugin_${variant} MODULE plugins/test_plugin.cpp)
  tapeline_internal(test_plugin_${variant})
  target_include_directories(test_plugin_${variant} PRIVATE $<TARGET_PROPERTY:tapeline,INTERFACE_INCLUDE_DIRECTORIES>)
  string(TOUPPER ${variant} upper)
  target_compile_definitions(test_plugin_${variant} PRIVATE VARIANT_${upper})
  target_compile_definitions(train_tests PRIVATE PLUGIN_${upper}="$<TARGET_FILE:test_plugin_${variant}>")
  add_dependencies(train_tests test_plugin_${variant})
endforeach()

add_library(no_locks MODULE plugins/no_locks.cpp)

add_dependencies(train_tests tapeline_command no_locks)
target_compile_definitions(train_tests PRIVATE
  TAPELINE_COMMAND="$<TARGET_FILE:tapeline_command>"
  NO_LOCKS="$<TARGET_FILE:no_locks>"
  TAPELINE_CONFIGS="${PROJECT_SOURCE_DIR}/configs"
  TAPELINE_MPIRUN="$<$<AND:$<TARGET_EXISTS:tapeline_mpi>,$<BOOL:${MPIEXEC_EXECUTABLE}>>:${MPIEXEC_EXECUTABLE}>")
