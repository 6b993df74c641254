if(NOT TAPELINE_PYTHON)
  return()
endif()

file(GLOB tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.py)
foreach(file ${tests})
  string(REPLACE _test.py "" name ${file})
  add_test(NAME python_${name} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    COMMAND ${Python_EXECUTABLE} -B -m pytest -q -p no:cacheprovider ${file})
  set_tests_properties(python_${name} PROPERTIES COST 5
    ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;TAPELINE_COMMAND=$<TARGET_FILE:tapeline_command>")
endforeach()
