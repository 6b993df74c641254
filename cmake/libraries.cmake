# Declares libtapeline_NAME.so, and the objects that it is made of, which tests link to reach what it hides.
# It exports what the public headers in its FOLDERS declare, and sees only that of the library that it stands ABOVE.
function(tapeline_library name)
  cmake_parse_arguments(ARG "" "ABOVE" "FOLDERS" ${ARGN})
  set(library tapeline_${name})
  add_library(${library}_objects OBJECT)
  tapeline_library_part(${library}_objects)
  tapeline_precompile(${library}_objects)

  add_library(${library} SHARED)
  add_library(tapeline::${name} ALIAS ${library})
  target_compile_features(${library} PUBLIC cxx_std_20)
  set_target_properties(${library} PROPERTIES
    EXPORT_NAME ${name} VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} INSTALL_RPATH $ORIGIN)
  target_link_libraries(${library} PRIVATE $<BUILD_INTERFACE:${library}_objects>)
  target_link_options(${library} PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
  # So that a call of anything above it, or of what is hidden below it, fails here. Sanitizers link their runtimes later.
  if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize AND NOT TAPELINE_FUZZ)
    target_link_options(${library} PRIVATE LINKER:--no-undefined)
  endif()

  foreach(folder ${ARG_FOLDERS})
    foreach(target ${library} ${library}_objects)
      target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/${folder}/include>)
    endforeach()
    install(DIRECTORY ${folder}/include/ TYPE INCLUDE)
  endforeach()
  if(ARG_ABOVE)
    target_link_libraries(${library} PUBLIC tapeline_${ARG_ABOVE})
    target_include_directories(${library}_objects PUBLIC
      $<TARGET_PROPERTY:tapeline_${ARG_ABOVE},INTERFACE_INCLUDE_DIRECTORIES>)
  endif()

  set(TAPELINE_LIBRARIES ${library} ${TAPELINE_LIBRARIES} PARENT_SCOPE)
  set(TAPELINE_OBJECTS ${library}_objects PARENT_SCOPE)
endfunction()
