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

find_program(TAPELINE_PYTORCH_PYTHON python PATHS ${PROJECT_BINARY_DIR}/tools/pytorch/bin NO_DEFAULT_PATH
  DOC "An interpreter with PyTorch, of the version that the package is for")
foreach(name compile module op_info)
  if(TAPELINE_PYTORCH_PYTHON)
    add_test(NAME pytorch_${name} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
      COMMAND ${TAPELINE_PYTORCH_PYTHON} -B -m pytest -q -p no:cacheprovider -p no:logging pytorch/${name}_test.py)
    set_tests_properties(pytorch_${name} PROPERTIES COST 20 ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python)
  else()
    add_test(NAME pytorch_${name} COMMAND ${CMAKE_COMMAND} -E echo "Skipped: ./dev test --all installs PyTorch")
    set_tests_properties(pytorch_${name} PROPERTIES SKIP_REGULAR_EXPRESSION Skipped)
  endif()
endforeach()
