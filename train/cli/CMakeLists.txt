# The commands use the imaging library's internals, so they are in it, and the executable only calls them.
find_package(CLI11 REQUIRED)
file(GLOB command_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER command_sources EXCLUDE REGEX "executable\\.cpp$")
add_library(tapeline_cli OBJECT ${command_sources})
tapeline_library_part(tapeline_cli)
# They only parse and print, and compile several times as fast this way.
target_compile_options(tapeline_cli PRIVATE -O0)
tapeline_unify(tapeline_cli <nlohmann/json.hpp>)
target_link_libraries(tapeline_cli PRIVATE tapeline_imaging_objects CLI11::CLI11)
target_link_libraries(tapeline_imaging PRIVATE $<BUILD_INTERFACE:tapeline_cli>)

add_executable(tapeline_command executable.cpp)
target_link_libraries(tapeline_command PRIVATE tapeline_imaging)
# Relative, so that an installed prefix can be moved.
file(RELATIVE_PATH library_from_command ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(tapeline_command PROPERTIES
  OUTPUT_NAME tapeline RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH $ORIGIN/${library_from_command})
install(TARGETS tapeline_command)
